"""A kernel, and its one parameter: a struct of 8-byte words, which a launch describes as a list of fields.

A field is an array to read, a `Result` or `Counters` to be made, a `Size`, an integer that isn't negative, or None for
null.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class KernelError(RuntimeError):
    """A kernel couldn't be compiled, loaded or launched."""


@dataclass(frozen=True)
class Kernel:
    """A function that is loaded on its device."""

    name: str
    """The unique name, from `name_for`."""
    run: Callable[[Sequence[int], int], None]
    """Launches it, given the words and where the work goes: a GPU's stream, or the address of a `Pool`."""
    ordinals: tuple[int, ...] = ()
    """The GPUs that it is loaded on; none for the CPU."""
    xla_handler: int | None = None
    """The address at which XLA can call it without Python."""


def name_for(image: bytes, *details: object) -> str:
    """A name that is made from a kernel's content, so a program from XLA's disk cache can't reach another kernel."""
    return "surefit_" + hashlib.sha256(image + repr(details).encode()).hexdigest()[:24]


class Pool(ctypes.Structure):
    """The threads that a CPU kernel may use, as in cpu/tasks.h."""

    _fields_ = (("threads", ctypes.c_long), ("parallel", ctypes.c_void_p), ("schedule", ctypes.c_void_p))


@dataclass(frozen=True, eq=False)
class Size:
    """The length of an axis of another field, where a TensorFlow graph leaves it open."""

    array: Any
    axis: int


def size_of(array: Any, axis: int) -> int | Size:
    return Size(array, axis) if array.shape[axis] is None else int(array.shape[axis])


@dataclass(frozen=True, eq=False)
class Result:
    """An array that the kernel writes."""

    shape: tuple[Any, ...]
    """Each axis's length: an integer or a `Size`."""
    dtype: str
    overwrites: Any = None
    """Another field, of this shape and dtype, whose memory the result takes."""

    @classmethod
    def like(cls, array: Any, overwrite: bool = False) -> "Result":
        shape = tuple(array.shape)
        if None in shape:
            shape = tuple(size_of(array, axis) for axis in range(len(shape)))
        return cls(shape, dtype_of(array), array if overwrite else None)


@dataclass(frozen=True)
class Counters:
    """32-bit integers that are zero at the launch."""

    count: int


Launch = Callable[[Sequence[Any]], dict[Result, Any]]
"""Runs a kernel on its fields, and gives the array for each `Result` among them."""
_NO_ARRAYS = int, Size, Result, Counters


def is_array(field: Any) -> bool:
    return not (field is None or isinstance(field, _NO_ARRAYS))


def dtype_of(array: Any) -> str:
    return _name_of(array.dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def check_dtypes(fields: Sequence[Any], dtype: str) -> None:
    """Raises TypeError for an array of another type: a kernel reads raw memory, and would take it for its own."""
    if others := {dtype_of(field) for field in fields if is_array(field)} - {dtype, "bool"}:
        raise TypeError(f"this kernel takes {dtype}; got {', '.join(sorted(others))}")
