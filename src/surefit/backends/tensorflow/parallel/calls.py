"""One call of a layer, taken apart so that it can be made again on other tensors and with its effects held back."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from surefit.backends.layer_calls import Attachments
from surefit.compat.hooks import Function
from surefit.compat.keras_tensorflow import ATTACHMENTS, stateless_scope_now, stored_value

_ATTACHED = Attachments(tf.Tensor, ATTACHMENTS)
with_attachments, replace_tensors = _ATTACHED.leaves, _ATTACHED.replace


class RecordingScope(keras.StatelessScope):  # type: ignore[misc]
    """A scope in which variables read as `values`, and writes to them and added losses are only recorded."""

    def __init__(self, values: list[tuple[Any, Any]]) -> None:
        super().__init__(values, collect_losses=True)
        self.updates: dict[int, tuple[Any, Any]] = {}

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = self.updates[id(update[0])] = update
        if value.dtype.is_floating:  # the gradient of a later read goes to the variable, not into what was assigned
            earlier = self.get_current_value(variable)
            earlier = stored_value(variable) if earlier is None else earlier
            value = tf.stop_gradient(value) + (earlier - tf.stop_gradient(earlier) if variable.trainable else 0)
        super().add_update((variable, value))


def hook_function_call(original: Function) -> Function:
    """Inlines a `tf.function` in a `RecordingScope`. It would keep that trace, and reuse it for real calls."""

    def call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(stateless_scope_now(), RecordingScope):
            return function.python_function(*arguments, **keywords)
        return original(function, *arguments, **keywords)

    return call


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


@dataclass(frozen=True)
class LayerCall:
    """A layer, Keras's own `__call__`, and the arguments of one call."""

    layer: Any
    stock: Function
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def leaves(self) -> list[Any]:
        return list(with_attachments((self.arguments, self.keywords)))

    def batched(self) -> list[Any]:
        """The operands to cut. A wrong guess costs only the proof, which holds for any first axis."""
        tensors = {x.ref(): x for x in self.leaves() if is_dense(x) and x.shape.rank and x.shape[0] not in (0, 1)}
        sizes = [tensor.shape[0] for tensor in tensors.values()]
        return [tensor for tensor in tensors.values() if tensor.shape[0] == (None if None in sizes else sizes[0])]

    def has_composite_operand(self) -> bool:
        return any(isinstance(leaf, tf.SparseTensor | tf.RaggedTensor) for leaf in self.leaves())

    def whole(self) -> Any:
        return self.stock(self.layer, *self.arguments, **self.keywords)

    def on(self, pieces: dict[Any, Any], values: list[tuple[Any, Any]]) -> tuple[Any, RecordingScope]:
        """Makes the call with the operands in `pieces`, by reference, replaced, and with variables read as `values`."""
        memo = dict(pieces)

        def replacement(tensor: Any) -> Any:
            if tensor.ref() not in memo:  # a copy, so that the layer hangs no piece's mask on the original
                memo[tensor.ref()] = tf.identity(tensor) if tf.is_symbolic_tensor(tensor) else tf.constant(tensor)
            return memo[tensor.ref()]

        arguments, keywords = replace_tensors((self.arguments, self.keywords), replacement)
        with RecordingScope(values) as state:
            return self.stock(self.layer, *arguments, **keywords), state
