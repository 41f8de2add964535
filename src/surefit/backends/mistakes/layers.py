"""Finds the layer in which a batch stops being finite, by calling the model once more with no effect on its state."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from surefit.backends.mistakes.batches import is_finite
from surefit.compat import hooks, keras_common, keras_losses
from surefit.compat.hooks import Function
from surefit.compat.script_code import find_script_code
from surefit.loop.call import Call
from surefit.rnn.framework import run_in_new_thread
from surefit.state import randomness

Weights = list[tuple[Any, Any]]
"""Variables, each with a value."""


@dataclass(frozen=True)
class Origin:
    """Where the first value arises that isn't finite."""

    words: str
    is_in_weights: bool = False


def why_not_callable(model: Any, training: bool) -> str | None:
    """Why calling `model` could change it."""
    layers = keras_common.all_layers(model)
    if any(isinstance(layer, keras.layers.TorchModuleWrapper) for layer in layers):
        return "a torch module would update its state"
    is_called_by_its_step = model.built and _has_stock_step(model, training)
    return None if is_called_by_its_step or all(layer.built for layer in layers) else "its step doesn't call it whole"


def find_origin(call: Call, batch: Any, weights: Weights) -> Origin | None:
    """The first layer, or else the loss, whose output isn't finite with these weights."""
    with _undoing_python(call):
        return run_in_new_thread(lambda: _call_watched(call.model, batch, weights, call.phase == "train"))


def _call_watched(model: Any, batch: Any, weights: Weights, training: bool) -> Origin | None:
    thread, values = threading.get_ident(), {id(variable): value for variable, value in weights}
    found: list[Origin] = []
    running: list[Any] = []

    def hook(original: Function) -> Function:
        def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            if found or threading.get_ident() != thread:
                return original(layer, *arguments, **keywords)
            if running and not is_finite(arguments):
                found.append(Origin(f"the code of {_name(running[-1])} gives {layer.name} a value that isn't finite"))
            running.append(layer)
            outputs = original(layer, *arguments, **keywords)
            running.pop()
            if not found and not is_finite(outputs):
                own = [values.get(id(variable)) for variable in getattr(layer, "weights", ())]
                found.append(
                    Origin(f"the first output that isn't finite is that of {_name(layer)}", not is_finite(own))
                )
            return outputs

        return call

    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    metrics = [(variable, np.zeros(variable.shape)) for variable in model.metrics_variables]
    no_tape = sys.modules["torch"].no_grad() if keras.backend.backend() == "torch" else contextlib.nullcontext()
    with no_tape, keras.StatelessScope([*metrics, *weights], collect_losses=True, initialize_variables=False):
        with hooks.install({keras_common.OPERATION_CALL: hook}):
            outputs = model(x, training=training) if keras_common.takes_training(model) else model(x)
        if (
            not found
            and _has_stock_step(model, training)
            and not is_finite(keras_losses.compute_loss(model, x, y, outputs, sample_weight))
        ):
            return Origin("every layer's output is finite, and the loss that is computed from them isn't")
    return found[0] if found else None


def _has_stock_step(model: Any, training: bool) -> bool:
    return keras_common.is_keras_code(model.train_step if training else model.test_step)


def _name(layer: Any) -> str:
    return f"{layer.name} ({type(layer).__name__})"


@contextlib.contextmanager
def _undoing_python(call: Call) -> Iterator[None]:
    """Puts back the layers' attributes, and what the script's own layers draw from the global generators."""
    attributes = [(vars(layer), dict(vars(layer))) for layer in keras_common.all_layers(call.model)]
    drawn = randomness.save() if find_script_code(call.model) else {}
    drawn.pop("keras", None)  # the thread has its own
    source = call.arguments["x"]
    in_threads = keras.backend.backend() == "tensorflow" or hasattr(source, "prefetch") or _workers(source) > 1
    if in_threads and find_script_code(source):  # going back would have the data draw its numbers twice
        drawn = {}
    try:
        yield
    finally:
        randomness.restore(drawn)
        for now, before in attributes:
            now.update(before)


def _workers(source: Any) -> int:
    return int(source.workers) if isinstance(source, keras.utils.PyDataset) else 0
