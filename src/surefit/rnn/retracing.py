"""Whether a step can be traced a second time without the script being able to tell.

A compiled step keeps the Python values that it was traced with, and runs the script's code once. So it is traced again
only if it is made of Keras's own code alone, and nothing in the model has been set anew.
"""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from surefit.compat import keras_common, keras_fit

_NOT_IN_A_STEP = {"history", "stop_training", "stop_evaluating", "stop_predicting"}
_STEP_FUNCTIONS = {"train_function", "test_function", "predict_function"}


class _ScriptsCodeError(Exception):
    pass


def fingerprint(model: Any, phase: str) -> list[Any] | None:
    """The values that a trace of the step may read. None if it may run code that isn't Keras's."""
    function = getattr(model, f"{phase}_function", None)
    if not (keras_common.is_stock_step_function(function) or type(function).__module__.startswith("surefit.")):
        return None
    layers = keras_common.all_layers(model)
    parts = [*layers, *(one for layer in layers for one in getattr(layer, "operations", ()))]
    parts += [keras_fit.compile_arguments(model), keras_fit.learning_rate_of(getattr(model, "optimizer", None))]
    try:
        return [*((layer.trainable, layer.compute_dtype) for layer in layers), *_values(parts, set())]
    except _ScriptsCodeError:
        return None


def _values(part: Any, seen: set[int]) -> Iterator[Any]:
    if part is None or isinstance(part, int | float | str | np.generic):
        yield repr(part)
    elif isinstance(part, np.ndarray):
        yield hash(part.tobytes())
    elif isinstance(part, keras.Variable | keras.KerasTensor) or keras.ops.is_tensor(part) or id(part) in seen:
        return
    elif isinstance(part, dict | list | tuple | set):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _values(item, seen)
    elif str(getattr(part, "__module__", None)).startswith("keras."):
        seen.add(id(part))
        yield getattr(part, "__qualname__", type(part).__name__)
        for name, value in getattr(part, "__dict__", {}).items():
            if name[0] != "_" and name not in _NOT_IN_A_STEP | _STEP_FUNCTIONS:
                yield from _values(value, seen)
    elif callable(part):
        raise _ScriptsCodeError
