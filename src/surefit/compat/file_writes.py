"""Tells listeners of each change that this process is about to make to a file, through Python's audit events."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from surefit.compat import hooks
from surefit.compat.hooks import Function, Target

Listener = Callable[[str, Any, FrameType | None], None]
"""A function of a verb (`write`, `append`, `make` or `remove`), a path or else anything, and the calling frame."""

_EVENTS = {
    "open": ("write", 0, None),
    "os.truncate": ("write", 0, None),
    "os.rename": ("write", 1, 3),
    "os.link": ("make", 1, 3),
    "os.symlink": ("make", 1, 2),
    "os.mkdir": ("make", 0, 2),
    "os.remove": ("remove", 0, 1),
    "os.rmdir": ("remove", 0, 1),
    "shutil.rmtree": ("remove", 0, None),
}
"""For each audit event, what it does and which of its arguments are the path and the folder's descriptor."""
NO_FILES = ("/dev/null", "/dev/std", "/dev/tty", "/dev/fd/", "/proc/")

_listeners: list[Listener] = []


def listen(listener: Listener) -> contextlib.ExitStack:
    """Adds a listener, until the result is closed."""
    _start_auditing()
    _listeners.append(listener)
    undo = contextlib.ExitStack()
    undo.callback(_listeners.remove, listener)
    return undo


@functools.cache
def hook_library(name: str) -> None:
    """Has `torch` or `h5py`, once imported, tell of its files. They open those in C, which Python doesn't audit."""
    in_c = {"torch": (Target("torch", "save"), _hook_torch), "h5py": (Target("h5py:File", "__init__"), _hook_hdf5)}
    hooks.install(dict([in_c[name]]))


@functools.cache
def _start_auditing() -> None:
    sys.addaudithook(_audit)  # which can't be undone


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _listeners or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    verb, path, folder = _EVENTS[event]
    caller = sys._getframe().f_back
    if (folder is None or arguments[folder] == -1) and not (event == "os.mkdir" and _may_exist(caller)):
        _tell("append" if event == "open" and arguments[2] & os.O_APPEND else verb, arguments[path], caller)


def _tell(verb: str, path: Any, caller: FrameType | None) -> None:
    for listener in list(_listeners):
        listener(verb, path, caller)


def _may_exist(caller: FrameType | None) -> bool:
    """Whether `caller` is `os.makedirs` or `Path.mkdir` with `exist_ok`, which anyone may call again."""
    return bool(caller and caller.f_code.co_name in ("makedirs", "mkdir") and caller.f_locals.get("exist_ok"))


def _hook_torch(original: Function) -> Function:
    def save(obj: Any, f: Any, *arguments: Any, **keywords: Any) -> Any:
        _tell("write", f, sys._getframe(1))
        return original(obj, f, *arguments, **keywords)

    return save


def _hook_hdf5(original: Function) -> Function:
    def initialize(file: Any, name: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> None:
        if mode != "r":
            _tell("write", name, sys._getframe(1))
        original(file, name, mode, *arguments, **keywords)

    return initialize
