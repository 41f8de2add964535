"""Keeps recurrent layers on TensorFlow away from what cuDNN refuses, and says which of them miss it."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from surefit.compat import keras_tensorflow
from surefit.compat.hooks import Function
from surefit.findings import finding
from surefit.protocol.journal import Journal
from surefit.rnn.coverage import OWN_CHOICE, describe, recurrent_layers
from surefit.rnn.place import Place
from surefit.rnn.recurrence import Recurrence

_GENERIC = "running Keras's generic loop, which is slower"


def why_not_cudnn(layer: Any) -> str | None:
    if not isinstance(layer, keras.layers.GRU | keras.layers.LSTM):
        return f"it is a {type(layer).__name__}"
    cell = layer.cell
    obstacles = {
        OWN_CHOICE: layer.use_cudnn is False,
        "unroll=True": layer.unroll,
        "an activation other than tanh": cell.activation not in (keras.activations.tanh, tf.tanh, keras.ops.tanh),
        "a recurrent activation other than sigmoid": cell.recurrent_activation
        not in (keras.activations.sigmoid, tf.sigmoid, keras.ops.sigmoid),
        "use_bias=False": not cell.use_bias,
        "reset_after=False": not getattr(cell, "reset_after", True),
        "recurrent dropout": cell.recurrent_dropout > 0,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def has_cudnn() -> bool:
    return bool(keras_tensorflow.CUDNN_OK.find()(tf.tanh, tf.sigmoid, unroll=False, use_bias=True))


def report_misses(model: Any, journal: Journal, fused_on: Place | None) -> None:
    """Names the layers that neither cuDNN nor a kernel takes. `fused_on` is None if kernels are off."""
    for layer, name in recurrent_layers(model).items() if has_cudnn() else ():
        reason = why_not_cudnn(layer)
        if reason and reason != OWN_CHOICE and not (fused_on and isinstance(describe(layer, fused_on), Recurrence)):
            journal.add(finding("rnn-not-cudnn-eligible", f"{name} misses cuDNN", seen=reason, did=_GENERIC))


def inner_loop_hook(journal: Journal, in_step: Callable[[], bool]) -> Function:
    def hook(original: Function) -> Function:
        def inner_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
            def generic() -> Any:
                return keras.layers.RNN.inner_loop(layer, sequences, initial_state, mask, training)

            def stock() -> Any:
                return original(layer, sequences, initial_state, mask, training)

            own_mask = mask[0] if keras.tree.is_nested(mask) else mask
            if own_mask is None or not in_step() or why_not_cudnn(layer) or not has_cudnn():
                return stock()
            seen = "it has a mask, and cuDNN takes only rows that are padded at the end and have at least one step"
            summary = f"{layer.name} may miss cuDNN on some batches"
            journal.add(finding("rnn-mask-not-right-padded", summary, seen=seen, did=_GENERIC))
            return tf.cond(
                _suits_cudnn(own_mask), lambda: _alike(stock()), lambda: _as_cudnn(generic(), layer, own_mask)
            )

        return inner_loop

    return hook


def _suits_cudnn(mask: Any) -> Any:
    present = tf.cast(mask, tf.bool)
    return tf.reduce_all(present[:, 0]) & tf.reduce_all(present[:, :-1] | ~present[:, 1:])


def _as_cudnn(results: Any, layer: Any, mask: Any) -> Any:
    """`results` with cuDNN's zeros at padded steps, so that a row's outputs don't depend on the other rows."""
    last, outputs, states = _alike(results)
    if layer.return_sequences:
        present = tf.cast(mask[:, ::-1] if layer.go_backwards else mask, tf.bool)
        outputs = tf.where(present[..., None], outputs, tf.zeros_like(outputs))
    return last, outputs, states


def _alike(results: Any) -> Any:
    last, outputs, states = results
    return last, outputs, keras.tree.flatten(states)
