"""Records a call's side effects, so that the call can be rolled back."""

import collections
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

_MOST_ITEMS = 1000  # a larger container is data, and copying it at each call would be slow
_CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = {type(None), bool, int, float, str}
_LIBRARIES = {"keras", "torch", "tensorflow", "numpy", "surefit", *sys.stdlib_module_names} - {"types", "argparse"}


class SideEffects:
    """A snapshot of the global random generators, `tensors`, and whatever the attributes of `layers` lead to."""

    def __init__(self, layers: Iterable[Any], tensors: Iterable[Tensor] = ()) -> None:
        on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
        parts = [random, np.random, torch.default_generator, *on_gpu]
        parts += [part for layer in layers for part in reachable(layer)]
        self._undo = [undo for part in parts if (undo := _undo_for(part))]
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


def reachable(layer: Any) -> Iterator[Any]:
    """The objects behind a layer's attributes, short of other layers and the insides of libraries."""
    seen, waiting = set[int](), [vars(layer)]
    while waiting:
        part: Any = waiting.pop()
        if id(part) in seen or (isinstance(part, (*_CONTAINERS, tuple)) and len(part) > _MOST_ITEMS):
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, (*_CONTAINERS, tuple)):
            waiting += [item for item in _items(part) if type(item) not in _ATOMS]
        elif _is_users_object(part):
            waiting.append(vars(part))


def plain_values(layer: Any) -> list[str]:
    """The numbers and texts behind a layer's attributes."""
    found = []
    for part in reachable(layer):
        if isinstance(part, (*_CONTAINERS, tuple)):
            items = [*part, *part.values()] if isinstance(part, dict) else part
            found += [repr(item) for item in items if type(item) in _ATOMS]
        elif isinstance(part, np.ndarray | np.generic):
            found.append(f"{part.shape} {part.tobytes().hex() if part.size <= _MOST_ITEMS else ''}")
    return found


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_users_object(part: Any) -> bool:
    if isinstance(part, torch.nn.Module):
        return not isinstance(part, keras.Layer | torch.nn.ParameterDict)
    return type(part).__module__.partition(".")[0] not in _LIBRARIES and type(getattr(part, "__dict__", 0)) is dict


def _undo_for(part: Any) -> Callable[[], object] | None:
    state: Any
    if isinstance(part, _CONTAINERS):
        state = dict(part) if isinstance(part, dict) else list(part)
        return lambda: _refill(part, state)
    if part is random or isinstance(part, random.Random):
        state = part.getstate()
        return lambda: part.setstate(state)
    if part is np.random or isinstance(part, np.random.RandomState | torch.Generator):
        state = part.get_state()
        return lambda: part.set_state(state)
    if isinstance(part, np.random.Generator):
        state = part.bit_generator.state
        return lambda: setattr(part.bit_generator, "state", state)
    if isinstance(part, np.ndarray) and part.size <= _MOST_ITEMS and part.flags.writeable:
        state = part.copy()
        return lambda: np.copyto(part, state)
    return None


def _refill(container: Any, items: Any) -> None:
    if list(map(id, _items(container))) == list(map(id, _items(items))):
        return
    if isinstance(container, list):
        list.__setitem__(container, slice(None), items)  # Keras's own kind would track them anew
    else:
        container.clear()
        (container.extend if isinstance(container, collections.deque) else container.update)(items)
