"""Where stock Keras departs from its own generic loop, so that speed must not decide between it and a kernel."""

from typing import Any

from surefit.compat import keras_rnn
from surefit.rnn.recurrence import Recurrence


def takes_cudnn(recurrence: Recurrence, backend: str, layer: Any, has_mask: bool) -> bool:
    """Whether stock Keras would give `layer` to cuDNN on a GPU."""
    is_plain = (recurrence.activation, recurrence.recurrent_activation) == ("tanh", "sigmoid") and layer.cell.use_bias
    takes_mask = backend == "tensorflow" or not has_mask
    return bool(
        keras_rnn.has_cudnn_path(backend, recurrence.cell)
        and is_plain
        and takes_mask
        and not recurrence.recurrent_dropout
    )


def fails(on_cudnn: bool, backend: str, layer: Any) -> bool:
    """Whether a step may raise with the stock layer, though the generic loop would work."""
    cell = layer.cell
    has_masks_by_gate = getattr(cell, "implementation", None) == 1 and cell.dropout and not cell.recurrent_dropout
    return bool(has_masks_by_gate or (on_cudnn and _jax_refuses_cudnn(backend, layer)))


def reverses_output(on_cudnn: bool, backend: str, layer: Any) -> bool:
    """Whether the stock layer returns its steps reversed. On JAX, Keras flips cuDNN's output once too often."""
    runs = on_cudnn and backend == "jax" and not _jax_refuses_cudnn(backend, layer)
    return bool(runs and layer.go_backwards and layer.return_sequences)


def swaps_directions(on_cudnn: bool, backend: str, first: Any) -> bool:
    """Whether a Bidirectional's directions get swapped. In one call, cuDNN always runs the first layer forwards."""
    runs = on_cudnn and backend != "tensorflow" and not _jax_refuses_cudnn(backend, first)
    return bool(runs and first.go_backwards)


def _jax_refuses_cudnn(backend: str, layer: Any) -> bool:
    """Whether JAX refuses cuDNN for `layer`. It does so as it compiles, too late for Keras to turn to its loop."""
    return bool(backend == "jax" and layer.compute_dtype != "float32")
