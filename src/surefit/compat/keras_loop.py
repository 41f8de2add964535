"""Private names in the loop that `fit`, `evaluate` and `predict` share, and in their step functions."""

import inspect
from typing import Any

import keras

from surefit.compat.hooks import Target
from surefit.compat.keras_common import is_stock_step_function

_CALLBACKS = "keras.callbacks:CallbackList"

PHASES = {"fit": "train", "evaluate": "test", "predict": "predict"}
"""Keras's word for the steps of each call, as in `train_function` and `on_train_batch_end`."""

ENUMERATE_STEPS = Target("keras.src.trainers.epoch_iterator:EpochIterator", "_enumerate_iterator", "self")
SYMBOLIC_BUILD = Target("keras:Model", "_symbolic_build", "self iterator data_batch")
CALL_EDGES = tuple(
    Target(_CALLBACKS, f"on_{phase}_{edge}", "self logs") for phase in PHASES.values() for edge in ("begin", "end")
)
EPOCH_BEGIN, EPOCH_END = (Target(_CALLBACKS, f"on_epoch_{edge}", "self epoch logs") for edge in ("begin", "end"))
STEP_ENDS = tuple(Target(_CALLBACKS, f"on_{phase}_batch_end", "self batch logs") for phase in PHASES.values())
TRAIN_STEP_END = STEP_ENDS[0]


def is_validation(keywords: dict[str, Any]) -> bool:
    """Whether `evaluate` with these keywords is called by `fit`."""
    return bool(keywords.get("_use_cached_eval_dataset"))


def model_of(callbacks: Any) -> Any:
    """That of a `CallbackList`. On JAX, its public `model` would wait for the device and fetch the weights."""
    model = getattr(callbacks, "_model", None)
    return model if isinstance(model, keras.Model) else None  # a script's own loop may give it anything


def is_validating(model: Any, callbacks: Any) -> bool:
    """Whether the `evaluate` that has these callbacks is called by `fit`, which gives it its own."""
    return getattr(model, "history", None) in callbacks.callbacks


def steps_after(iterator: Any, step: int) -> int | None:
    """How many steps Keras will still offer in this epoch. None if it goes on until the data ends."""
    in_epoch, in_data = iterator.steps_per_epoch or iterator._num_batches, iterator._num_batches
    if not in_epoch or in_epoch < 0:
        return None
    return int(min(in_epoch - step - 1, in_data - iterator._steps_seen if in_data else in_epoch))


def skip_steps(iterator: Any, count: int) -> None:
    for _ in range(count):
        next(iterator._epoch_iterator)


def jitted_step(function: Any) -> Any:
    """The `jax.jit` of one step, from the function of a state and an iterator that Keras wraps around it."""
    return inspect.getclosurevars(function).nonlocals["step_function"]


def traced_step(function: Any) -> Any:
    """The `tf.function` of one step, from a model's train, test or predict function. None if it is the script's."""
    if not is_stock_step_function(function):
        return None
    if inspect.isfunction(function):
        function = inspect.getclosurevars(function).nonlocals.get("one_step_on_data")
        function = getattr(function, "__wrapped__", None)
    return function if hasattr(function, "get_concrete_function") else None


def profiles_batches(tensorboard: Any) -> bool:
    return bool(tensorboard._should_trace)
