"""What TensorFlow and torch both need to split a layer call: tensors' attachments, and the whole batch's moments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras


@dataclass(frozen=True)
class Attachments:
    """Walks the tensors of a structure with those that Keras attaches to them, such as a sequence's mask."""

    tensor_type: Any
    names: tuple[str, ...]

    def leaves(self, structure: Any) -> Iterator[Any]:
        """Yields each leaf, and after a tensor its attachments."""
        for leaf in keras.tree.flatten(structure):
            yield leaf
            for name in self.names if isinstance(leaf, self.tensor_type) else ():
                yield from self.leaves(getattr(leaf, name, None))

    def replace(self, structure: Any, replacement: Callable[[Any], Any]) -> Any:
        """Returns `structure` with each tensor replaced. A new tensor carries the replacements of its attachments."""

        def replace_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, self.tensor_type):
                return leaf
            attached = {name: self.replace(getattr(leaf, name, None), replacement) for name in self.names}
            new = replacement(leaf)
            for name, value in attached.items():
                if value is not None or hasattr(new, name):
                    setattr(new, name, value)
            return new

        return keras.tree.map_structure(replace_leaf, structure)


def merge_moments(counts: Any, means: Any, variances: Any, add_up: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Returns the whole batch's mean and variance. Given those, BatchNormalization treats rows apart.

    Each operand has one entry a piece along its first axis, which `add_up` sums. All counts may be zero.
    """
    shares = counts / (add_up(counts) + 1e-30)
    mean = add_up(shares * means)
    deviations = means - mean
    return mean, add_up(shares * (variances + deviations * deviations))
