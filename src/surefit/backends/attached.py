"""Keras hangs tensors on tensors, such as a mask on its sequence. Whatever replaces the one must carry the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras


@dataclass(frozen=True)
class Attached:
    tensor_type: Any
    names: tuple[str, ...]

    def leaves(self, structure: Any) -> Iterator[Any]:
        """Each leaf, and after a tensor what hangs on it."""
        for leaf in keras.tree.flatten(structure):
            yield leaf
            for name in self.names if isinstance(leaf, self.tensor_type) else ():
                yield from self.leaves(getattr(leaf, name, None))

    def replace(self, structure: Any, replacement: Callable[[Any], Any]) -> Any:
        """`structure` with other tensors, on which the replacements of the attachments hang."""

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
