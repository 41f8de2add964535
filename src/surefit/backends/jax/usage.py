"""Counts each device's rows, from how a step's batch lies on the devices."""

import functools
from typing import Any

import jax

from surefit.backends.jax.parallel.batches import Padded
from surefit.compat import keras_jax
from surefit.loop.call import current_call
from surefit.loop.rows import count_rows


def count(batch: Any, devices: tuple[Any, ...], steps: int | None = None) -> None:
    """Counts what one call of a step function took. With `steps`, that is a stack of which so many were used."""
    if isinstance(batch, list) and keras_jax.is_batch_list(batch):
        for one in batch:
            _count(one, devices, 0, 1)
        return
    call = current_call()
    is_a_stack = bool(steps or (call and call.has_loop and call.model.steps_per_execution > 1))
    _count(batch, devices, int(is_a_stack), steps)


def _count(batch: Any, devices: tuple[Any, ...], axis: int, steps: int | None) -> None:
    for leaf in jax.tree.leaves(batch, is_leaf=lambda node: hasattr(node, "shape")):
        if len(getattr(leaf, "shape", ())) > axis:
            array, shape = leaf.array if isinstance(leaf, Padded) else leaf, leaf.shape
            rows = _rows_on(devices, getattr(array, "sharding", None), array.shape, axis, shape[axis])
            count_rows(rows, steps or (shape[0] if axis else 1))
            return


@functools.lru_cache(maxsize=256)
def _rows_on(devices: tuple[Any, ...], sharding: Any, padded_shape: tuple[int, ...], axis: int, rows: int) -> list[int]:
    own = [device for device in devices if device.process_index == jax.process_index()]
    parts = sharding.devices_indices_map(padded_shape) if sharding else {}
    # A step copies a batch to those of its devices that don't have it.
    return [len(range(rows)[parts[device][axis]]) if device in parts else rows for device in own]
