"""Migrates a checkpoint of format 1. That knew a fit by its position, its configuration and samples of its data."""

import collections
from pathlib import Path
from typing import Any

import keras
import numpy as np

from surefit.checkpoints import variables
from surefit.checkpoints.script_state import ScriptState
from surefit.compat import keras_fit
from surefit.state import configuration, fingerprints, loaders
from surefit.state.values import Tree

_MOST_BYTES_SUMMED = 1 << 30


def describe(model: Any, arguments: dict[str, Any], raised: list[int]) -> dict[str, str]:
    """What format 1 compares, as far as it can be had before the fit begins."""
    found = configuration.of(model, arguments) | {"the list of earlier fits that were cut short": str(raised)}
    kind = "DataLoader" if loaders.is_indexed(arguments["x"]) else "PyDataset"
    for name, value in getattr(loaders.dataset_of(arguments["x"]), "__dict__", {}).items():
        if type(value) is np.ndarray:
            digest = fingerprints.digest(repr(["array", fingerprints.of_table(value)]))
            found[f"data: the {kind}'s {name}"] = f"array {digest}"
            if value.dtype.kind in "biuf" and value.nbytes <= _MOST_BYTES_SUMMED:
                total = value.view(f"u{value.itemsize}").sum(dtype=np.uint64)
                found[f"data: the {kind}'s {name}, in any order,"] = f"{value.shape} {total}"
    return found


def migrate(saved: Tree, now: dict[str, str], model: Any, arguments: dict[str, Any], state: ScriptState) -> Tree:
    then = saved["identity"] | {name: text for name, text in saved["contents"].items() if name in now}
    compared = {name: text for name, text in now.items() if name in then or not name.startswith("data: the ")}
    if difference := configuration.difference(then, compared):
        return {"difference": difference}
    if saved.get("weights_dropped"):
        return {"difference": "its result was kept without its weights"}

    lost = [f"`{name}`" for name in (*saved["companions"]["outer"], *saved["data"]["outer"])]
    lost += [f"`{name}` as the step first traced it" for name in saved["hyperparameters"]["stale"]]
    named: Tree = collections.defaultdict(dict)
    owners = variables.owners(model)
    for position, kind, name, encoded in saved["hyperparameters"]["changed"]:
        if position < len(owners) and (path := state.path_of(owners[position])):
            named[path][name] = encoded
        else:
            lost.append(f"`{name}` of {kind}")

    written: Tree = {"replaced": {}, "appended": {}}
    validation, counts = dict[str, Any](), collections.Counter[str]()
    for owner in (*state.callbacks, *_data_owners(arguments["validation_data"])):
        counts[kind := type(owner).__name__] += 1
        if (fields := saved["companions"]["owners"].get(f"{kind} {counts[kind]}")) and (path := state.path_of(owner)):
            (named if isinstance(owner, keras.callbacks.Callback) else validation)[path] = fields["attributes"]
            lost += [f"`{name}` of {kind}" for name in fields["lost"]]
            _migrate_callback(owner, fields, written)

    def data_state(old: Tree | None) -> Tree | None:
        parts = [old["dataset"], *old.get("ordering", [])] if old else []
        paths = map(state.path_of, _data_owners(arguments["x"]))
        held = {path: part["attributes"] for path, part in zip(paths, parts, strict=False) if path and part}
        return old and {"random": old["random"], "shuffle_epoch": old["shuffle_epoch"], "script": validation | held}

    began = saved["data"]["pass"]
    began = began | {
        "first_batch": None,
        "state": data_state(began["state"]),
        "opening": data_state(began.get("opening")),
    }
    return saved | {
        "epochs": arguments["epochs"],
        "reads_epochs": True,
        "can_go_on": False,
        "inputs": {},
        "destinations": {},
        "script": named,
        "files": written,
        "lost": lost,
        "streams": None,
        "data": {"reads": saved["data"]["reads"], "pass": began, "state": data_state(saved["data"]["state"])},
    }


def _data_owners(data: Any) -> list[Any]:
    loader = [data, *loaders.samplers(data)] if loaders.is_indexed(data) else []
    return [loaders.dataset_of(data), *loader]


def _migrate_callback(callback: Any, fields: Tree, written: Tree) -> None:
    if fields["has_direction"]:
        keras_fit.choose_direction(callback)
    if "model_file" in fields:
        written["replaced"][str(Path(callback.filepath).absolute())] = {"stamp": None, "content": fields["model_file"]}
    elif stamps := fields.get("stamps"):
        written["replaced"] |= {path: {"stamp": stamp, "content": None} for path, stamp in stamps.items()}
    if "log" in fields:
        path, text = str(Path(callback.filename).absolute()), fields["log"]["text"]
        if callback.append:
            written["appended"][path] = {"stretches": [[0, len(text)]], "content": text}
        else:
            written["replaced"][path] = {"stamp": None, "content": text}
