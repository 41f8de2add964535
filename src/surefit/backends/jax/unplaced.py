"""A batch that stays on the host, to be stacked with others."""

from collections.abc import Hashable
from typing import Any

import jax
import keras
import numpy as np


class Unplaced:
    """A batch on the host, as its leaves."""

    __slots__ = ("form", "leaves", "structure")

    def __init__(self, batch: Any) -> None:
        leaves, self.structure = jax.tree_util.tree_flatten(batch)
        # Copies, since a generator may fill the same array again for its next batch.
        self.leaves = [np.array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        self.form: Hashable = (
            self.structure,
            *[(leaf.shape, leaf.dtype) if type(leaf) is np.ndarray else None for leaf in self.leaves],
        )
        """Its structure, shapes and types. Batches of one form can share a stack, if `is_stackable`."""

    @property
    def is_stackable(self) -> bool:
        """Whether all leaves are dense. To Keras a sparse matrix is a leaf, and to JAX its parts are."""
        return all(leaf is None or type(leaf) is np.ndarray for leaf in keras.tree.flatten(self.batch))

    @property
    def batch(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


def stack(batches: list[Unplaced], capacity: int) -> Any:
    """The batches along a new first axis, which zeros fill up to `capacity`."""
    stacks = []
    for leaves in zip(*(batch.leaves for batch in batches), strict=True):
        stacks.append(np.zeros((capacity, *leaves[0].shape), leaves[0].dtype))
        stacks[-1][: len(leaves)] = leaves
    return jax.tree.unflatten(batches[0].structure, stacks)
