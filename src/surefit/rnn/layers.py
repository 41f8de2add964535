"""From a Keras layer's call to a kernel's operands, and back from its results."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from surefit.compat import keras_rnn
from surefit.rnn.recurrence import CELLS, Operands, Recurrence, Results

_MOST_LINES = 2**31 - 1  # the kernels count rows times steps in 32 bits


def unfit_sizes(sequences: Any, mask: Any) -> str | None:
    """Why the kernel can't take these arrays. It reads raw memory, so it gets only what it was written for."""
    shape = tuple(sequences.shape)
    if len(shape) != 3 or 0 in shape:
        return f"its input has shape {shape}"
    if (shape[0] or 1) * (shape[1] or 1) > _MOST_LINES:
        return f"its input has more than {_MOST_LINES} steps in all"
    if mask is not None and not _fits(mask, shape[:2]):
        return f"its mask doesn't have the shape {shape[:2]}"
    return None


def unfit_values(recurrence: Recurrence, sequences: Any, states: list[Any]) -> str | None:
    if keras.backend.standardize_dtype(sequences.dtype) != recurrence.dtype:
        return f"its input is not {recurrence.dtype}"
    shape, count = (sequences.shape[0], recurrence.units), CELLS[recurrence.cell].states
    if len(states) != count or not all(_fits(state, shape) and state.shape[1] for state in states):
        return f"its initial state doesn't have the shapes {[shape] * count}"
    return None


def _fits(array: Any, sizes: Sequence[int | None]) -> bool:
    """Whether `array` has these sizes. One that a TensorFlow graph leaves open is checked as the step runs."""
    shape = tuple(getattr(array, "shape", None) or ())
    return len(shape) == len(sizes) and all(
        None in pair or pair[0] == pair[1] for pair in zip(shape, sizes, strict=True)
    )


def starting_states(layer: Any, given: Any, sequences: Any) -> list[Any]:
    """The states that `layer` will start from when it is called with `initial_state=given`."""
    if given is None:
        given = layer.states if layer.stateful else layer.get_initial_state(ops.shape(sequences)[0])
    return [ops.convert_to_tensor(state, layer.cell.compute_dtype) for state in keras.tree.flatten(given)]


def operands(layer: Any, sequences: Any, states: list[Any], training: bool) -> Operands:
    cell = layer.cell
    if sequences.shape[2] not in (None, cell.kernel.shape[0]):  # the stock layer then raises this in its own words
        raise ValueError(f"{layer.name} takes {cell.kernel.shape[0]} features; got {sequences.shape[2]}")
    kernel, recurrent_kernel = (_read(weight, cell.compute_dtype) for weight in (cell.kernel, cell.recurrent_kernel))
    bias, recurrent_bias = _read(cell.bias, cell.compute_dtype) if cell.use_bias else None, None
    if bias is not None and len(bias.shape) == 2:  # a GRU's, with `reset_after`
        bias, recurrent_bias = ops.unstack(bias)
    masks = keras_rnn.dropout_masks(cell, sequences, states[0]) if training else keras_rnn.DropoutMasks()
    input_dropout, state_dropout = (ops.stack(list(own), axis=1) if own else None for own in masks)
    # On torch a stateful layer overwrites its states in place, before the backward pass.
    initial = tuple(map(ops.copy, states) if layer.stateful else states)
    return Operands(kernel, bias, recurrent_kernel, recurrent_bias, input_dropout, state_dropout, initial)


def _read(weight: Any, dtype: str) -> Any:
    return ops.convert_to_tensor(weight.value, dtype)


def as_inner_loop(layer: Any, results: Results, mask: Any) -> tuple[Any, Any, list[Any]]:
    """`results` as Keras's generic loop returns them: last output, outputs in the order computed, states."""
    last, outputs = results.final[0], results.outputs
    shown = _steps_shown(layer, mask)
    if shown is not None:
        zero = ops.zeros((), last.dtype)
        last = ops.where(shown[:, 0 if layer.go_backwards else -1, None], last, zero)
        outputs = None if outputs is None else ops.where(shown[:, :, None], outputs, zero)
    if outputs is not None and mask is not None and _is_padded_as_by_cudnn(layer):
        outputs = ops.where(mask[:, :, None], outputs, ops.zeros((), last.dtype))
    if outputs is None:
        return last, last[:, None, :], list(results.final)
    return last, ops.flip(outputs, 1) if layer.go_backwards else outputs, list(results.final)


def _is_padded_as_by_cudnn(layer: Any) -> bool:
    """Whether the stock layer gives zeros at padded steps, as cuDNN does. Only on TensorFlow does it take a mask."""
    if keras.backend.backend() != "tensorflow":
        return False
    from surefit.rnn import cudnn

    return cudnn.has_cudnn() and not cudnn.why_not_cudnn(layer)


def _steps_shown(layer: Any, mask: Any) -> Any:
    """[B, T]: where the output is the state, and not zero. None for everywhere."""
    if mask is None or layer.zero_output_for_mask:
        return mask
    if keras.backend.backend() == "jax":
        return None
    # Elsewhere a masked step repeats the last output, not the state: zero, until a step has counted.
    counts = ops.cast(mask, "int32")
    counted = ops.cumsum(counts, 1)
    return counted[:, -1:] - counted + counts > 0 if layer.go_backwards else counted > 0
