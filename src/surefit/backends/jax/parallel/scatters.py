"""Gives every scatter int32 indices.

XLA's partitioner pads unevenly split indices with an int32 constant, and aborts the process if they have another type.
The gradients of `sort`, `median` and an int64 `Embedding` are such scatters.
"""

from typing import Any

import jax
import numpy as np

from surefit.compat.hooks import Function, Hook, Target

_INT32 = np.iinfo(np.int32)


def _hook_bind(original: Function) -> Function:
    def bind(operand: Any, indices: Any, *rest: Any, **parameters: Any) -> Any:
        if indices.dtype != np.int32 and all(isinstance(size, int) and size < _INT32.max for size in operand.shape):
            own = np.iinfo(indices.dtype)  # an index that is out of bounds must stay so
            low, high = (np.array(bound, own.dtype) for bound in (max(own.min, _INT32.min), min(own.max, _INT32.max)))
            indices = jax.lax.convert_element_type(jax.lax.clamp(low, indices, high), np.int32)
        return original(operand, indices, *rest, **parameters)

    return bind


HOOKS: dict[Target, Hook] = {
    Target(f"jax.lax:scatter{kind}_p", "bind"): _hook_bind for kind in ("", "_add", "_sub", "_mul", "_min", "_max")
}
