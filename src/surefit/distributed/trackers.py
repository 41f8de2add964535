"""Has experiment trackers log from rank 0 alone.

MLflow's client makes each change in rank 0, and gives its result to all, so that they hold the same run and read the
same store. W&B is put into its disabled mode in the other ranks. There, all trackers' Keras callbacks are muted.
"""

import base64
import contextlib
import functools
import importlib
import inspect
import io
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from surefit.compat import hooks
from surefit.compat.hooks import Function, Target
from surefit.distributed.access_order import FileAccessOrder, Note, OverdueError, order_of
from surefit.protocol.job import Member

_PACKAGES = ("aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "swanlab", "trackio", "wandb")
"""The starts of the names of the packages whose callbacks are muted."""
_MLFLOW_CLIENT = "mlflow.tracking.client"
_MLFLOW_CHANGES = re.compile(r"_?(create|record)_|(copy|delete|finalize|log|rename|restore|set|transition|update)_")
_MLFLOW_RESULTS = ("mlflow.entities.", "mlflow.exceptions.")


def silencers(member: Member) -> dict[str, Callable[[ModuleType], object]]:
    """The functions that prepare each tracker after its import, by its module."""
    found: dict[str, Callable[[ModuleType], object]] = {_MLFLOW_CLIENT: _MlflowChanges(member).install}
    if not member.leads:
        found["wandb"] = _disable_wandb
    return found


def mute_callbacks(callbacks: Iterable[Any]) -> None:
    """Empties the events that a tracker's classes define. What a script's subclass adds to them still runs."""
    for kinds in (type(callback).__mro__ for callback in callbacks):
        if any(kind.__name__ == "ModelCheckpoint" for kind in kinds):  # all keep its state, and rank 0 alone saves
            continue
        for kind in kinds:
            if re.match(rf"({'|'.join(_PACKAGES)})(\b|_)", kind.__module__):
                for name in [name for name in vars(kind) if re.fullmatch(r"on_\w+_(begin|end)", name)]:
                    setattr(kind, name, _do_nothing)


def _do_nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def _disable_wandb(wandb: ModuleType) -> None:
    """A disabled run has its config, and would answer None to a script that asks it for an artifact."""

    def use_artifact(artifact_or_name: Any, type: str | None = None, *_: Any, **__: Any) -> Any:
        return wandb.Api().artifact(artifact_or_name, type) if isinstance(artifact_or_name, str) else artifact_or_name

    def hook(original: Function) -> Function:
        def init(*arguments: Any, **keywords: Any) -> Any:
            run = original(*arguments, **{**keywords, "mode": "disabled"})
            if hasattr(run, "use_artifact"):
                run.use_artifact = wandb.use_artifact = use_artifact  # type: ignore[attr-defined]
            return run

        return init

    os.environ["WANDB_MODE"] = "disabled"  # for `login`, which would ask for a key
    hooks.install({Target("wandb", "init"): hook})


class _Finished:
    """Stands for the handle of an asynchronous change, which rank 0 has."""

    def wait(self) -> None:
        pass


class _MlflowChanges:
    """Hooks the methods of `MlflowClient` that change the store. MLflow's functions and callbacks all use those."""

    def __init__(self, member: Member) -> None:
        self._member, self._process = member, os.getpid()
        self._has_opened = False

    def install(self, module: ModuleType) -> None:
        methods = [name for name, one in vars(module.MlflowClient).items() if inspect.isfunction(one)]
        changes = {name: self._hook_change for name in methods if _MLFLOW_CHANGES.match(name)}
        owner = f"{_MLFLOW_CLIENT}:MlflowClient"
        hooks.install({Target(owner, name): hook for name, hook in {**changes, "__init__": self._hook_open}.items()})

    def _order(self) -> FileAccessOrder | None:
        """The order in which to take a turn. None where this call has no place among those of the other processes."""
        is_alone = (gate := self._member.gate) and gate.decision() == "closed"
        if is_alone or os.getpid() != self._process or threading.current_thread() is not threading.main_thread():
            return None
        importlib.import_module(self._member.backend)  # JAX's store exists only after that
        return None if (order := order_of(self._member)).is_closed else order

    def _hook_open(self, original: Function) -> Function:
        """Lets rank 0 go first, since the first client makes the store's folders or tables."""

        def initialize(*arguments: Any, **keywords: Any) -> None:
            if self._has_opened or not (order := self._order()) or order.is_taken:
                original(*arguments, **keywords)
                return
            self._has_opened = True
            with order.take() as turn:
                if not self._member.leads:
                    with contextlib.suppress(OverdueError):
                        order.note_of(0, turn, gives_up=True)
                with order.busy():
                    original(*arguments, **keywords)

        return initialize

    def _hook_change(self, original: Function) -> Function:
        def change(*arguments: Any, **keywords: Any) -> Any:
            make, order = functools.partial(original, *arguments, **keywords), self._order()
            if order is None:  # the script needs what it creates
                return make() if self._member.leads or "create_" in original.__name__ else _Finished()
            if order.is_taken:
                return make()
            with order.take() as turn:
                if not self._member.leads:
                    note = order.note_of(0, turn)
                    return make() if note is None else _outcome_in(note)
                try:
                    with order.busy():
                        result = make()
                except Exception as error:
                    order.post(turn, {"error": _pack(error), "text": str(error)})
                    raise
                order.post(turn, {"result": _pack(result)})
                return result

        return change


class _Unpickler(pickle.Unpickler):
    """Makes only MLflow's records and errors, since anyone who reaches the job's store can write to it."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "builtins" or f"{module}.".startswith(_MLFLOW_RESULTS):
            found = super().find_class(module, name)
            is_a_class = isinstance(found, type) and found.__module__ == module
            if is_a_class and (module != "builtins" or issubclass(found, Exception)):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is none of MLflow's records")


def _pack(value: Any) -> str:
    try:
        return base64.b64encode(pickle.dumps(value)).decode()
    except Exception:
        return ""


def _outcome_in(note: Note) -> Any:
    """Returns rank 0's result, or raises its error."""
    try:
        value = _Unpickler(io.BytesIO(base64.b64decode(note.get("error") or note["result"]))).load()
    except Exception:
        value = RuntimeError(note["text"]) if "error" in note else _Finished()
    if "error" in note:
        raise value
    return value
