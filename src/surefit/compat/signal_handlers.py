"""Brings an exception from one of the script's signal handlers, such as a `TimeoutError`, back to the script.

Python raises it wherever the main thread happens to be. Within Surefit, or the compilation cache that it turns on, it
would be taken for a fault to recover from. So it passes through them inside a `BaseException`.
"""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from surefit.compat import hooks
from surefit.compat.hooks import Function, Target
from surefit.compat.packages import is_known_module

T = TypeVar("T")

# Python's `signal` looks these up at each call, so a script's `from signal import signal` is covered too.
_SET, _GET = Target("_signal", "signal"), Target("_signal", "getsignal")


class HandlerRaised(BaseException):
    """Stands in for a handler's exception until `forwarding` is reached."""


class _Pending(threading.local):
    error: Exception | None = None


_pending = _Pending()


def forwarding(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function`, and raises here what a signal handler raised meanwhile."""
    try:
        result = function(*arguments)
    except BaseException:
        if _pending.error is None:
            raise
    error, _pending.error = _pending.error, None
    if error is not None:
        raise error
    return result


def raise_if_pending() -> None:
    """Raises `HandlerRaised` again where it was dropped, as it is in a callback from native code."""
    if _pending.error is not None:
        raise HandlerRaised(repr(_pending.error))


@dataclass(frozen=True)
class _Wrapped:
    handler: Function

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except Exception as error:
            if not _reaches_forwarding(sys._getframe().f_back):
                raise
            _pending.error = error
            raise_if_pending()


def _reaches_forwarding(frame: FrameType | None) -> bool:
    """Whether an exception from `frame` would come to `forwarding` before any `try` or `with` of the script's."""
    while frame and frame.f_code is not forwarding.__code__:
        if frame.f_code.co_exceptiontable and not is_known_module(frame.f_globals.get("__name__")):
            return False
        frame = frame.f_back
    return frame is not None


def _can_fail(handler: Any) -> bool:
    return callable(handler) and handler is not signal.default_int_handler


def _wrap(handler: Any) -> Any:
    return _Wrapped(handler) if _can_fail(handler) else handler


def _unwrap(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Wrapped) else handler


def _set_all_again() -> None:
    """Passes the present handlers through `signal.signal` as it now stands, which wraps or unwraps them."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if _can_fail(handler := _unwrap(signal.getsignal(number))):
                signal.signal(number, handler)


def install() -> ExitStack:
    """Wraps the script's handlers, present and future. `signal.getsignal` still returns them as they were given."""
    replacements: dict[Target, hooks.Hook] = {
        _SET: lambda original: lambda number, handler: _unwrap(original(number, _wrap(handler))),
        _GET: lambda original: lambda number: _unwrap(original(number)),
    }
    undo = ExitStack()
    undo.callback(_set_all_again)
    undo.enter_context(hooks.install(replacements))
    _set_all_again()
    return undo
