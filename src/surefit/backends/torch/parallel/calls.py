"""One call of a layer, taken apart so that it can be made again on other tensors, and whether the layer is stock."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from surefit.backends.layer_calls import Attachments
from surefit.compat import keras_common, keras_torch
from surefit.compat.hooks import Function
from surefit.compat.keras_common import is_keras_code

MASKED = Attachments(Tensor, (keras_torch.MASK,))
_RUN_OTHER_CODE = (keras.layers.Lambda, keras.layers.TorchModuleWrapper)


def tensors_of(structure: Any) -> list[Tensor]:
    return [leaf for leaf in MASKED.leaves(structure) if isinstance(leaf, Tensor)]


def replace_tensors(structure: Any, replacement: Callable[[Tensor], Tensor]) -> Any:
    """Returns `structure` with other tensors. A tensor that occurs twice is replaced once."""
    known: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in known:
            known[id(tensor)] = replacement(tensor)
        return known[id(tensor)]

    return MASKED.replace(structure, once)


@dataclass(frozen=True)
class LayerCall:
    """A layer, Keras's own `__call__`, and the arguments of one call."""

    layer: Any
    stock: Function
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> Any:
        return self.stock(self.layer, *self.arguments, **self.keywords)

    @cached_property
    def leaves(self) -> list[Any]:
        return list(MASKED.leaves((self.arguments, self.keywords)))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @cached_property
    def rows(self) -> int:
        """The batch size, by which operands are cut. A wrong guess costs only the proof, valid for any first axis."""
        return next((tensor.shape[0] for tensor in self.tensors if tensor.ndim and tensor.shape[0] > 1), 1)

    def row_axis(self, operand: Tensor) -> int | None:
        return 0 if operand.ndim and operand.shape[0] == self.rows else None

    def signature(self) -> tuple[Any, ...]:
        """A key for the call's plan: calls with the same key start from the same proof."""
        return (
            self.layer,
            *self.keywords,
            *(
                (leaf.shape, leaf.dtype, leaf.requires_grad)
                if isinstance(leaf, Tensor)
                else (leaf if isinstance(leaf, bool | str) else type(leaf))
                for leaf in self.leaves
            ),
        )

    def on(self, replacement: Callable[[Tensor], Tensor]) -> "LayerCall":
        return LayerCall(self.layer, self.stock, *replace_tensors((self.arguments, self.keywords), replacement))

    def with_arrays_as_tensors(self) -> "LayerCall":
        """The same call with tensors in place of NumPy's arrays, which the `*_on_batch` calls pass on."""
        if not any(map(_is_numeric_array, self.leaves)):
            return self
        converted = keras.tree.map_structure(
            lambda leaf: keras_torch.as_input(self.layer, leaf) if _is_numeric_array(leaf) else leaf,
            (self.arguments, self.keywords),
        )
        return LayerCall(self.layer, self.stock, *converted)


def _is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


class CallHandler:
    """Takes what the hooks intercept while a step runs. By default, Keras's own code runs."""

    def call(self, call: LayerCall) -> Any:
        return call.run()

    def moments(self, stock: Function, layer: Any, inputs: Tensor, mask: Tensor | None) -> Any:
        return stock(inputs, mask)

    def dropout_mask(self, stock: Function, like: Tensor) -> Any:
        return stock(like)

    def note(self, event: str) -> None:
        """Hears of an event that is no operation. Outside a split call, any is allowed."""


handler: ContextVar[CallHandler | None] = ContextVar("surefit_torch_handler", default=None)


def run_with(chosen: CallHandler | None, function: Function, *arguments: Any) -> Any:
    token = handler.set(chosen)
    try:
        return function(*arguments)
    finally:
        handler.reset(token)


def is_stock(layer: Any) -> bool:
    """Whether a layer runs only Keras's code, and so the same for the same shapes. Layers inside it don't count."""
    parts = [type(layer), *(layer.operations if isinstance(layer, keras.Function) else ())]
    if not isinstance(layer, keras.Model):  # a model's functions are its steps
        parts += [value for value in vars(layer).values() if callable(value)]
    elif "call" in vars(layer):
        parts.append(layer.call)
    own_parts = (part for part in parts if not isinstance(part, torch.nn.Module))
    return (
        all(map(is_keras_code, own_parts))
        and not isinstance(layer, _RUN_OTHER_CODE)
        and not keras_torch.is_rematerialized(layer)
    )


def is_known_recurrence(layer: Any) -> bool:
    """Whether this is a stock RNN. It treats rows apart, but may do so in a kernel, into which a proof can't see."""
    return isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and all(
        is_stock(one) and not getattr(one, "stateful", False) and one.activity_regularizer is None
        for one in keras_common.all_layers(layer)
    )
