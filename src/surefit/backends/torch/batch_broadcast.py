"""Gives every process rank 0's batches, where threads make them and they come out differently.

Threads that draw from one random generator take its numbers in any order, so no seed makes two processes agree. Two
runs on one device differ in the same way, and rank 0's batches are as good as either's.
"""

from typing import Any

import keras
import torch
from torch import Tensor

from surefit.backends.torch.parallel.group import Group
from surefit.distributed.sketches import Sample
from surefit.findings import finding
from surefit.protocol.journal import Journal


class BatchBroadcaster:
    """Passes each batch through until the processes' differ, and from then on replaces it by rank 0's."""

    def __init__(self, model_name: str, group: Group, journal: Journal) -> None:
        self._model_name, self._group, self._journal = model_name, group, journal
        self._have_differed = False

    def __call__(self, batch: Any) -> Any:
        group, leaves = self._group, keras.tree.flatten(batch)
        own = [leaf for leaf in leaves if _is_dense(leaf)]
        if not self._have_differed:
            if group.agrees_on([Sample(tensor).sketch() for tensor in own]):
                return batch
            if not group.agrees_on([(tensor.dtype, tensor.ndim) for tensor in own]):
                return batch  # no race explains that, and the consistency check stops the job
            self._have_differed = True
            summary = f"the processes make different batches for {self._model_name}"
            seen, did = "the input pipeline runs in threads", "sending rank 0's batches to all"
            self._journal.add(finding("batches-from-rank-0", summary, seen=seen, did=did))
        shapes = [torch.tensor(tensor.shape, dtype=torch.int64) for tensor in own]
        group.broadcast(shapes)
        if group.rank:
            own = [tensor.new_empty(shape.tolist()) for tensor, shape in zip(own, shapes, strict=True)]
        group.broadcast(own)
        copies = iter(own)
        return keras.tree.pack_sequence_as(batch, [next(copies) if _is_dense(leaf) else leaf for leaf in leaves])


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided
