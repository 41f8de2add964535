"""The state of a fit's callbacks and their files, its validation data, and what its steps change outside the model."""

import collections
import csv
import glob
import os
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np

from surefit.checkpoints import variables
from surefit.checkpoints.outer import outer_variables
from surefit.compat import keras_fit
from surefit.compat.keras_common import all_layers
from surefit.distributed import output
from surefit.state import loaders, values
from surefit.state.attributes import Attributes
from surefit.state.values import Tree

_MOST_FILE_BYTES = 1 << 30
_PLACEHOLDER = re.compile(r"\{[^}]*\}")


class CallbackState:
    """Saves and restores callbacks and data sets.

    Each is known by its class and its place among those of that class, so a rerun may drop a callback.
    """

    def __init__(self, model: Any, callbacks: list[Any], validation_data: Any, leads: bool) -> None:
        self._leads = leads
        stateful = [callback for callback in callbacks if not isinstance(callback, keras.callbacks.ProgbarLogger)]
        datasets = [dataset] if (dataset := loaders.dataset_of(validation_data)) is not None else []
        tracked = [
            *(Attributes(callback, model, _callback_attributes) for callback in stateful),
            *(Attributes(dataset, model) for dataset in datasets),
            *loaders.ordering(validation_data, model),
        ]
        counts = collections.Counter[str]()
        self._tracked: dict[str, Attributes] = {}
        for attributes in tracked:
            counts[kind := type(attributes.owner).__name__] += 1
            self._tracked[f"{kind} {counts[kind]}"] = attributes
        self._outer = [Attributes(owner, model, outer_variables) for owner in (*stateful, *datasets)]
        own = {type(layer): layer for layer in all_layers(model) if values.is_scripts_own(type(layer).__module__)}
        for layer in own.values():
            self._outer.append(Attributes(layer, model, lambda owner: variables.outside(model, outer_variables(owner))))
        self._on_modules: list[Attributes] = []
        if keras.backend.backend() == "torch":
            from surefit.state import torch_state

            modules = torch_state.scripts_own(all_layers(model))
            self._on_modules = [Attributes(module, model, torch_state.unsaved) for module in modules]
        self._held = {id(owner) for owner in (*stateful, *datasets)}
        self.appends_to_a_log = any(_is_a_log(callback) and callback.append for callback in callbacks)

    def note_changes(self) -> None:
        for attributes in self._tracked.values():
            attributes.note_changes()

    def of(self, owner: Any) -> Attributes | None:
        return next((attributes for attributes in self._tracked.values() if attributes.owner is owner), None)

    def save(self) -> Tree:
        owners = {name: {**part.save(), **_save_extras(part.owner)} for name, part in self._tracked.items()}
        unsaved = {name for outer in self._outer for name in self._unsaved(outer)}
        for attributes in self._on_modules:
            attributes.note_changes()
            unsaved |= attributes.changed
        return {"owners": owners, "outer": sorted(unsaved)}

    def _unsaved(self, outer: Attributes) -> set[str]:
        outer.note_changes()
        now = outer_variables(outer.owner)
        held = self._held | {id(value) for part in self._tracked.values() for value in vars(part.owner).values()}
        # A small number is one object wherever it occurs, so it says nothing that an attribute has it too.
        return {name for name in outer.changed if isinstance(now.get(name), int) or id(now.get(name)) not in held}

    def restore(self, saved: Tree) -> list[str]:
        """Restores them, and returns the names of what it couldn't."""
        lost = [f"the variable `{name}`" for name in saved["outer"]]
        for name, attributes in self._tracked.items():
            if fields := saved["owners"].get(name):
                lost += attributes.restore(fields) + _restore_extras(attributes.owner, fields, self._leads)
            elif isinstance(attributes.owner, keras.callbacks.Callback):
                lost.append(f"{type(attributes.owner).__name__}, which the earlier run didn't have")
        return lost


def without_weights(saved: Tree) -> Tree:
    def slim(fields: Tree) -> Tree:
        return {
            **{name: item for name, item in fields.items() if name != "model_file"},
            "attributes": {name: item for name, item in fields["attributes"].items() if name != "best_weights"},
        }

    return {**saved, "owners": {name: slim(fields) for name, fields in saved["owners"].items()}}


def _callback_attributes(callback: Any) -> dict[str, Any]:
    left_out = {"monitor_op", *keras_fit.CALLBACK_WIRING}
    if keras_fit.chooses_direction_lazily(callback):
        left_out.add("min_delta")
    if _is_a_log(callback):
        left_out |= {"csv_file", "writer"}
    if isinstance(callback, keras.callbacks.TensorBoard):
        left_out |= keras_fit.TENSORBOARD_WIRING
    return {name: value for name, value in vars(callback).items() if name not in left_out}


def _save_extras(owner: Any) -> Tree:
    has_direction = keras_fit.chooses_direction_lazily(owner) and owner.monitor_op is not None
    return {"has_direction": has_direction, **_save_file(owner)}


def _restore_extras(owner: Any, saved: Tree, leads: bool) -> list[str]:
    if saved["has_direction"]:
        keras_fit.choose_direction(owner)
    return _restore_file(owner, saved, leads)


def _is_a_log(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.CSVLogger)


def _save_file(callback: Any) -> Tree:
    """Returns the file that a CSVLogger or ModelCheckpoint has written.

    A script reads it after a fit, and by the time of a rerun a later epoch or a later fit may have written over it.
    """
    if _is_a_log(callback) and Path(callback.filename).is_file():
        # The text and not its length, since the rerun's logger empties the file.
        text = np.fromfile(callback.filename, np.uint8)
        log = {"text": text, "has_writer": callback.writer is not None, "wants_header": callback.append_header}
        return {"log": log}
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        path = Path(callback.filepath)
        is_kept = path.is_file() and path.stat().st_size <= _MOST_FILE_BYTES
        return {"stamps": _stamps(callback), **({"model_file": np.fromfile(path, np.uint8)} if is_kept else {})}
    return {}


def _restore_file(callback: Any, saved: Tree, leads: bool) -> list[str]:
    """Puts the callback's file back, and returns the names of what it couldn't restore."""
    try:
        if _is_a_log(callback):
            return [] if _restore_log(callback, saved.get("log")) else [f"the log {callback.filename}"]
        if "model_file" in saved:
            output.write(callback.filepath, lambda path: _put(Path(path), saved["model_file"].tobytes()))
        elif leads and saved.get("stamps") and not saved["stamps"].items() <= _stamps(callback).items():
            return [f"the file {callback.filepath}"]
    except OSError as error:
        return [f"a file of {type(callback).__name__} ({error})"]
    return []


def _stamps(callback: Any) -> dict[str, str]:
    """The size and time of each of the callback's files: enough to notice that those which aren't kept have changed."""
    pattern = "*".join(map(glob.escape, _PLACEHOLDER.split(str(callback.filepath))))
    found = {path: Path(path).stat() for path in glob.glob(pattern)}  # noqa: PTH207  # the pattern may be absolute
    return {path: f"{status.st_size} {status.st_mtime_ns}" for path, status in found.items()}


def _restore_log(logger: Any, saved: Tree | None) -> bool:
    is_open = getattr(logger, "csv_file", None) is not None and not logger.csv_file.closed
    if saved is None:  # it is no local file
        return not is_open
    text = saved["text"].tobytes()
    if not is_open:
        return _restore_closed_log(logger, text)
    path = Path(logger.csv_file.name)  # in a job, only rank 0 has the script's file open
    now = _content(path)
    if logger.append and not (text.startswith(now) or now.startswith(text)):
        return False
    _put(path, text)  # the fit will write the later rows again
    logger.csv_file.seek(0, os.SEEK_END)
    logger.append_header = saved["wants_header"]
    if saved["has_writer"]:  # left to make its own, the logger would repeat the header
        logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *logger.keys], delimiter=logger.sep)
    return True


def _restore_closed_log(logger: Any, text: bytes) -> bool:
    path = Path(logger.filename)

    def put(target: Any) -> None:
        if not logger.append or text.startswith(_content(path)):  # rows that it has gained may be another run's
            _put(Path(target), text)

    output.write(path, put)
    return _content(path).startswith(text)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _put(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
