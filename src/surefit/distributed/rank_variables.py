"""Notes when the script learns from RANK, WORLD_SIZE and their kind that it is in a job. It may then shard its data."""

import mmap
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from surefit.distributed.callers import calling_frame, is_installed

_RANKS = ("RANK", "LOCAL_RANK")
_NAMES = (*_RANKS, "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_READ_FOR_THEMSELVES = ("torch.", "jax.", "tensorflow.", "mlflow.", "wandb.")

_was_read: mmap.mmap | bytes = bytes(len(_NAMES))
"""A flag for each name, in memory that forked data workers share."""


def watch(on_read: Callable[[], None]) -> None:
    global _was_read
    was_read = _was_read = mmap.mmap(-1, len(_NAMES))
    base: Any = type(os.environ)

    class Environ(base):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:  # `get`, `in` and `copy` all come here
            if name in _NAMES and _tells_of_the_job(name, sys._getframe(1)):
                was_read[_NAMES.index(name)] = True
                on_read()
            return super().__getitem__(name)

    os.environ.__class__ = Environ


def _tells_of_the_job(name: str, frame: FrameType) -> bool:
    if name in _RANKS and frame.f_code is Mapping.get.__code__ and frame.f_locals["default"] in (0, "0"):
        return False  # rank 0 gets what it would get under `python`
    caller = calling_frame(frame, _READ_FOR_THEMSELVES)
    # Many libraries copy the whole environment. A name that is spelt in the source is interned, unlike a listed one.
    return caller is not None and (name is sys.intern(str(name)) or not is_installed(caller))


def read() -> list[str]:
    """The variables that would have told the script something else under `python`, had it been rank 0."""
    return [name for position, name in enumerate(_NAMES) if _was_read[position]]


def remove() -> None:
    for name in _NAMES:
        os.environ.pop(name, None)
