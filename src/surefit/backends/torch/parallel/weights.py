"""Replaces a layer's weights within a split call by stand-ins, whose gradients are added up over the processes.

What a weight gets from outside the call, as from its regularizer, is whole already and must stay out of that sum.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from surefit.backends.torch.parallel import sharding
from surefit.backends.torch.parallel.group import Group
from surefit.compat import keras_torch

BUCKET_BYTES = 25 << 20


class Weights:
    """The weights of a layer and of those inside it."""

    def __init__(self, layer: Any) -> None:
        self._slots = keras_torch.weight_slots(layer)
        self._own: list[Tensor] = []

    def trainable(self) -> tuple[bool, ...]:
        return tuple([tensor.requires_grad for tensor in self._read()])

    @contextlib.contextmanager
    def shared(self, group: Group) -> Iterator[None]:
        self._own = self._read()
        wanted = {id(tensor): tensor for tensor in self._own if tensor.requires_grad and torch.is_grad_enabled()}
        stand_ins: dict[int, Tensor] = {}
        for index, bucket in enumerate(_buckets(list(wanted.values()))):
            # The first layers' gradients come last, so there is nothing left to overlap with.
            overlaps = index and all(tensor.device == group.device for tensor in bucket)
            shared = (sharding.share_overlapping if overlaps else sharding.share)(bucket, group)
            stand_ins.update(zip(map(id, bucket), shared, strict=True))
        with self._holding([stand_ins.get(id(tensor), tensor) for tensor in self._own]):
            yield

    def unshared(self) -> contextlib.AbstractContextManager[None]:
        """Puts the real weights back within `shared`, for a layer that runs whole."""
        return self._holding(self._own)

    def _read(self) -> list[Tensor]:
        return [holder[name] for holder, name in self._slots]

    @contextlib.contextmanager
    def _holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        before = self._read()
        try:
            for (holder, name), tensor in zip(self._slots, tensors, strict=True):
                holder[name] = tensor
            yield
        finally:
            for (holder, name), placed, tensor in zip(self._slots, tensors, before, strict=True):
                if holder[name] is placed:
                    holder[name] = tensor


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket, filled = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        filled += tensor.nbytes
        if filled >= BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket
