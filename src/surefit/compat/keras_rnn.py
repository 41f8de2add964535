"""Private names in Keras's recurrent layers, and the way their cells apply dropout."""

import inspect
from typing import Any, NamedTuple

import keras

from surefit.compat import keras_common
from surefit.compat.hooks import Target

_BIDIRECTIONAL = "keras.layers:Bidirectional"

INNER_LOOPS = (*keras_common.INNER_LOOPS, Target("keras.layers:SimpleRNN", "inner_loop", keras_common.RNN_CALL))
BIDIRECTIONAL_CALL = Target(_BIDIRECTIONAL, "call", keras_common.RNN_CALL)
_SHORTCUTS = (Target(_BIDIRECTIONAL, f"_can_attempt_fused_{cell}") for cell in ("gru", "lstm"))
BIDIRECTIONAL_SHORTCUTS = tuple(
    Target(one.owner, one.name, "self mask initial_state") for one in _SHORTCUTS if one.exists()
)
"""The tests by which Bidirectional, from Keras 3.15 on, may give both directions to cuDNN and pass `inner_loop` by."""
DROPOUT_MASKS = tuple(
    Target(f"keras.layers:{cell}Cell", f"{verb}_{kind}_mask", parameters)
    for cell in ("GRU", "LSTM", "SimpleRNN")
    for kind in ("dropout", "recurrent_dropout")
    for verb, parameters in (("get", "self step_input"), ("reset", "self"))
)


class DropoutMasks(NamedTuple):
    """A cell's dropout masks. Each field is empty, or has one mask for all gates, or one for each."""

    inputs: tuple[Any, ...] = ()
    state: tuple[Any, ...] = ()


def has_cudnn_path(backend: str, cell: str) -> bool:
    """Whether this Keras can give a `gru` or an `lstm` to cuDNN. Older ones have a stub in place of some."""
    if (backend, cell) == ("jax", "gru") or not (path := Target(f"keras.src.backend.{backend}.rnn", cell)).exists():
        return False
    return "args" not in inspect.signature(path.find()).parameters


def finds_cudnn(backend: str) -> bool:
    """Whether Keras takes this machine for one with cuDNN."""
    check = Target(f"keras.src.backend.{backend}.rnn", "cudnn_ok").find()
    return bool(check(keras.activations.tanh, keras.activations.sigmoid, unroll=False, use_bias=True))


def dropout_masks(cell: Any, sequences: Any, state: Any) -> DropoutMasks:
    """What `cell` applies in training.

    The cell keeps its masks until its layer's call ends, so asking early draws nothing more. Both are drawn, used or
    not, and in Keras's order, since on torch all layers may share one generator.
    """
    if not (cell.dropout or cell.recurrent_dropout):
        return DropoutMasks()
    inputs, recurrent = _as_tuple(cell.get_dropout_mask(sequences[:, 0, :])), cell.get_recurrent_dropout_mask(state)
    if not hasattr(cell, "implementation"):
        return DropoutMasks(inputs, _as_tuple(recurrent))
    # Unlike SimpleRNN's, the gated cells ignore a rate of 1.
    drops_state = cell.recurrent_dropout < 1 and cell.implementation == 1
    return DropoutMasks(inputs if cell.dropout < 1 else (), _as_tuple(recurrent) if drops_state else ())


def tries_one_cudnn_call(bidirectional: Any, mask: Any, initial_state: Any) -> bool:
    return any(getattr(bidirectional, target.name)(mask, initial_state) for target in BIDIRECTIONAL_SHORTCUTS)


def _as_tuple(masks: Any) -> tuple[Any, ...]:
    return () if masks is None else tuple(masks) if isinstance(masks, list) else (masks,)
