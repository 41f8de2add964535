"""Records what Keras and torch change in a layer call, so that the call can be rolled back."""

import collections
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

MOST_ITEMS = 1000  # a larger container is data, and copying it at each call would be slow
CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = {type(None), bool, int, float, str}


class SideEffects:
    """A snapshot of the global random generators, `tensors`, and the containers behind the attributes of `layers`."""

    def __init__(self, layers: Iterable[Any], tensors: Iterable[Tensor] = ()) -> None:
        on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
        self._undo = [_undo_for(generator) for generator in (random, np.random, torch.default_generator, *on_gpu)]
        parts = (part for layer in layers for part in reachable(layer))
        self._undo += [Copy(part).restore for part in parts if isinstance(part, CONTAINERS)]
        self.tensors: list[Tensor] = []
        for tensor in tensors:
            self.keep(tensor)

    def keep(self, tensor: Tensor) -> None:
        saved = tensor.detach().clone()
        self.tensors.append(tensor.detach())
        self._undo.append(lambda: tensor.data.copy_(saved))

    def roll_back(self) -> None:
        while self._undo:
            self._undo.pop()()


class Copy:
    """The contents of a container or an array at one moment."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.contents = self._read()

    def has_changed(self) -> bool:
        now = self._read()
        if isinstance(self.original, np.ndarray | set):
            return bool(now != self.contents)
        return list(map(id, now)) != list(map(id, self.contents))

    def restore(self) -> None:
        original, contents = self.original, self.contents
        if not self.has_changed():
            return
        if isinstance(original, np.ndarray):
            np.copyto(original, np.frombuffer(contents, original.dtype).reshape(original.shape))
        elif isinstance(original, list):
            list.__setitem__(original, slice(None), contents)  # Keras's own kind would track them anew
        elif isinstance(original, dict):
            original.clear()
            original.update(dict(zip(contents[::2], contents[1::2], strict=True)))
        else:
            original.clear()
            (original.update if isinstance(original, set) else original.extend)(contents)

    def _read(self) -> Any:
        original = self.original
        if isinstance(original, np.ndarray):
            return original.tobytes()
        if isinstance(original, dict):
            return [part for pair in original.items() for part in pair]
        return set(original) if isinstance(original, set) else list(original)


def reachable(layer: Any) -> Iterator[Any]:
    """The objects behind a layer's attributes, through containers and torch's modules, short of other layers."""
    seen, waiting = set[int](), [vars(layer)]
    while waiting:
        part: Any = waiting.pop()
        if id(part) in seen or (isinstance(part, (*CONTAINERS, tuple)) and len(part) > MOST_ITEMS):
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, (*CONTAINERS, tuple)):
            waiting += items_of(part)
        elif isinstance(part, torch.nn.Module) and not isinstance(part, keras.Layer | torch.nn.ParameterDict):
            waiting.append(vars(part))


def items_of(container: Any) -> list[Any]:
    """The items that may lead to other objects."""
    items = container.values() if isinstance(container, dict) else container
    return [item for item in items if type(item) not in _ATOMS]


def _undo_for(generator: Any) -> Callable[[], object]:
    if generator is random:
        words = random.getstate()
        return lambda: random.setstate(words)
    state = generator.get_state()
    return lambda: generator.set_state(state)
