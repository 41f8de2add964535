"""Launches a CPU kernel on NumPy's arrays, so that it can be tested without a framework."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefit.bridges.arguments import Kernel, Launch, Pool, Result, is_array

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@ctypes.CFUNCTYPE(None, _WORK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)  # type: ignore[untyped-decorator]
def _parallel(work: Any, data: int, count: int, flags: int) -> None:
    threads = [threading.Thread(target=work, args=(data,)) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def register(kernel: Kernel, threads: int) -> Launch:
    return functools.partial(launch, kernel, Pool(threads, ctypes.cast(_parallel, ctypes.c_void_p)))


def launch(kernel: Kernel, pool: Pool, fields: Sequence[Any]) -> dict[Result, Any]:
    """Runs `kernel` on `fields`. Results start as NaN, so an element that the kernel never wrote shows."""
    made = {field: np.full(field.shape, np.nan, field.dtype) for field in fields if isinstance(field, Result)}
    dense = {id(field): np.ascontiguousarray(field) for field in fields if is_array(field)}
    dense |= {id(result): array for result, array in made.items()}
    kernel.run([dense[id(one)].ctypes.data if id(one) in dense else one or 0 for one in fields], ctypes.addressof(pool))
    return made
