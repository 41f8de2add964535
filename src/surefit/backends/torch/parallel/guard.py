"""Stops the script's code before it has an effect, while it runs on anything but the whole batch.

Code that only computes its results can be traced, split and run again, and nobody can tell. So each of its lines is
judged just before it runs, as a debugger would see it. If one may have an effect, the call is rolled back and runs
whole, once, as under `python`.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import keras

from surefit.backends.torch.parallel.lines import has_try, lines_of
from surefit.backends.torch.parallel.reach import LIBRARIES, Reach, UnsafeError
from surefit.compat import keras_fit, keras_torch
from surefit.state.values import is_scripts_own

_MAKERS = {
    inspect.unwrap(function).__code__: what
    for function, what in [
        (keras.Layer.__new__, "a layer"),
        (keras.Metric.__init__, "a metric"),
        (keras.Variable.__init__, "a variable"),
        (keras.random.SeedGenerator.__init__, "a seed generator"),
    ]
}
"""Keras numbers these objects' names, and draws their seeds from Python's generator."""
_library_files: set[str] = set()


class MustRunWholeError(BaseException):
    """A layer must run on the whole batch, and so must those around it. This passes a layer's `except Exception`.

    It has no reason if only this call must, as when the layer is yet to be built.
    """

    def __init__(self, reason: str = "", layer: Any = None) -> None:
        self.reason, self.layer = reason, layer


@contextlib.contextmanager
def blaming(layer: Any) -> Iterator[None]:
    """Names `layer` in a MustRunWholeError, unless one inside it has been named."""
    try:
        yield
    except MustRunWholeError as error:
        error.layer = layer if error.layer is None else error.layer
        raise


def refuse_hooks(modules: Iterable[tuple[Any, Any]]) -> None:
    """Raises if a hook would see a call. Each module comes with the layer that it belongs to."""
    if keras_torch.has_global_hooks():
        raise MustRunWholeError("a global hook sees every layer's call")
    for layer, module in modules:
        if keras_torch.has_hooks(module):
            raise MustRunWholeError("a hook sees its call", layer)


class Guard:
    """Judges the script's code in one run of a layer call."""

    def __init__(self) -> None:
        self._reach = Reach()
        self._places: dict[int, str] = {}
        """Where each copied container was first named, by its `id`."""
        self._is_interrupted = False
        self.functions_run = 0

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        """Turns judging on or off. It slows all Python code, so it is off where only Keras's runs."""
        before = sys.gettrace()
        if on == (before == self._on_call):
            yield
            return
        sys.settrace(self._on_call if on else None)
        try:
            yield
        finally:
            sys.settrace(before)

    def check(self) -> None:
        """Raises if a container has changed."""
        for key, copy in self._reach.copies.items():
            if copy.has_changed():
                kind = type(copy.original).__name__.removeprefix("Tracked").lower()
                raise MustRunWholeError(f"its code changes a {kind} ({self._places[key]})")

    def roll_back(self) -> None:
        while self._reach.copies:
            self._reach.copies.popitem()[1].restore()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code.co_filename in _library_files and code.co_name not in ("__new__", "__init__"):
            return None
        if self._is_interrupted or _package_of(frame).startswith("namedtuple_"):
            return None
        if _package_of(frame) in LIBRARIES:
            if code.co_filename != "<string>":
                _library_files.add(code.co_filename)
            if code in _MAKERS:
                is_global_seed = keras_fit.global_seed() is None and _package_of(frame.f_back) == "keras"
                raise MustRunWholeError("" if is_global_seed else f"its code makes {_MAKERS[code]}")
            return None
        if _is_an_interruption(frame):
            self._is_interrupted = True
            return self._on_interruption
        is_called_by_model = self._is_judged(frame.f_back) or _package_of(frame.f_back) in ("keras", "torch")
        if not (is_called_by_model or is_scripts_own(frame.f_globals.get("__name__"))):
            return None
        self.functions_run += 1
        if has_try(code) or code.co_name == "__enter__":  # Python stops tracing once a tracer has raised
            raise MustRunWholeError(f"its code handles exceptions ({_place_of(frame)})")
        return self._on_event

    def _is_judged(self, frame: FrameType | None) -> bool:
        return frame is not None and frame.f_trace == self._on_event

    def _on_interruption(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._is_interrupted = event != "return"
        return self._on_interruption

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        copied = len(self._reach.copies)
        try:
            if event == "line":
                self._judge_line(frame)
            elif event == "return" and (caller := frame.f_back) and self._is_judged(caller):
                self._reach.follow(argument, lines_of(caller.f_code)[caller.f_lineno].attributes, is_local=True)
        except UnsafeError as error:
            raise MustRunWholeError(f"its code may have an effect through `{error}` ({_place_of(frame)})") from None
        if len(self._reach.copies) > copied:
            self._places = dict.fromkeys(self._reach.copies, _place_of(frame)) | self._places
        return self._on_event

    def _judge_line(self, frame: FrameType) -> None:
        line = lines_of(frame.f_code)[frame.f_lineno]
        if line.stored:
            raise MustRunWholeError(f"its code stores `{line.stored}` ({_place_of(frame)})")
        attributes = line.attributes | (line.global_names & {"getattr"})
        for name in line.modules:
            if name not in sys.modules:
                raise UnsafeError(f"import {name}")
            self._reach.follow(sys.modules[name], attributes, is_local=False)
        for name in line.global_names:
            self._reach.follow(frame.f_globals.get(name, frame.f_builtins.get(name)), attributes, is_local=False)
        if line.variables:
            values, given = frame.f_locals, self._given_to(frame)
            for name in line.variables:
                self._reach.follow(values.get(name), attributes, is_local=name not in given)

    def _given_to(self, frame: FrameType) -> tuple[str, ...]:
        """The variables whose values may be older than the call: an argument may be a default, such as a list."""
        code, caller = frame.f_code, frame.f_back
        arguments = code.co_varnames[code.co_varnames[:1] == (".0",) : code.co_argcount + code.co_kwonlyargcount]
        if caller and self._is_judged(caller) and any(code is constant for constant in caller.f_code.co_consts):
            return *arguments, *(name for name in code.co_freevars if name in self._given_to(caller))
        return *arguments, *code.co_freevars


def _package_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__")).partition(".")[0]


def _is_an_interruption(frame: FrameType) -> bool:
    """Whether this is a finalizer or a signal's handler, which is given the frame that it interrupts."""
    given = [part for value in frame.f_locals.values() for part in (value if type(value) is tuple else [value])]
    return frame.f_code.co_name == "__del__" or any(part is frame.f_back for part in given)


def _place_of(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
