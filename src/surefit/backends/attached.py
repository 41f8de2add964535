"""Keras hangs tensors on tensors, such as a mask on its sequence. Whatever replaces the one must carry the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras


@dataclass(frozen=True)
class Attached:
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
