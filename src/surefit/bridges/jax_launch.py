"""Launches a kernel from inside a JAX program."""

import atexit
import contextlib
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefit.bridges import xla_ffi
from surefit.bridges.arguments import Kernel, Launch, Result

_registered: set[str] = set()


def register(kernel: Kernel) -> Launch:
    if kernel.name not in _registered:
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(xla_ffi.handler_of(kernel)))
        jax.ffi.register_ffi_target(kernel.name, capsule, platform="CUDA" if kernel.ordinals else "cpu")
        _registered.add(kernel.name)
        if kernel.xla_handler is None:
            atexit.unregister(_wait_for_queued_steps)
            atexit.register(_wait_for_queued_steps)
    return functools.partial(launch, kernel.name)


def launch(name: str, fields: Sequence[Any]) -> dict[Result, jax.Array]:
    call = xla_ffi.custom_call(fields, lambda count: jnp.zeros(count, jnp.int32))
    shapes = [jax.ShapeDtypeStruct(result.shape, jnp.dtype(result.dtype)) for result in call.results]
    function = jax.ffi.ffi_call(name, shapes, input_output_aliases=call.aliases)
    return dict(zip(call.results, function(*call.operands, words=np.array(call.words, np.int64)), strict=True))


def _wait_for_queued_steps() -> None:
    """Waits for queued steps, which would otherwise call a handler in Python after the interpreter has gone."""
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # its step has failed, so it is no longer queued
            array.block_until_ready()
