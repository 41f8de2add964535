"""Private names in the loop of `fit`: its epoch iterator, data adapters and callbacks."""

import contextlib
import itertools
import queue
import sys
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.utils import module_utils

from surefit.compat.hooks import Target

_ITERATOR = "keras.src.trainers.epoch_iterator:EpochIterator"
_PY_DATASET_ADAPTER = "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter"
_CALLBACKS = "keras.callbacks:CallbackList"

FIT = Target("keras:Model", "fit")
RESET_ITERATOR = Target(_ITERATOR, "reset", "self")
OPEN_TORCH_PASS = Target("keras.src.backend.torch.trainer:TorchEpochIterator", "_get_iterator", "self")
READ_BATCH = Target(_PY_DATASET_ADAPTER, "_standardize_batch", "self batch")
PY_DATASET_AS_DATASET = Target(_PY_DATASET_ADAPTER, "get_tf_dataset", "self")
TRAIN_BEGIN = Target(_CALLBACKS, "on_train_begin", "self logs")
TRAIN_END = Target(_CALLBACKS, "on_train_end", "self logs")
STEP_BEGIN = Target(_CALLBACKS, "on_train_batch_begin", "self batch logs")
ARRAY_ADAPTER = Target("keras.src.trainers.data_adapters.array_data_adapter", "ArrayDataAdapter")

CALLBACK_WIRING = frozenset({"_model", "params"})
"""The attributes that each `fit` sets anew."""
TENSORBOARD_WIRING = frozenset(
    {"_writers", "_prev_summary_state", "_summary_module", "_batch_trace_context", "_is_tracing", "_profiler_started"}
)
"""Its open files and its profiler, which belong to one process."""


@contextlib.contextmanager
def without_importing_tensorflow() -> Iterator[None]:
    """Keras's `get_config` would, for seconds, only to see whether a value is one of TensorFlow's."""
    lazy = module_utils.tensorflow
    is_unknown = lazy._available is None and "tensorflow" not in sys.modules
    if is_unknown:
        lazy._available = False
    try:
        yield
    finally:
        if is_unknown:
            lazy._available = None


def compile_arguments(model: Any) -> dict[str, Any]:
    return dict(model._compile_config.config) if model.compiled else {}


def compilation_of(model: Any) -> Any:
    """An object that each `compile` replaces."""
    return model._compile_config if model.compiled else model


def start_at_epoch(model: Any, epoch: int | None) -> None:
    """`fit` reads this after `on_train_begin`, and prefers it to `initial_epoch`."""
    model._initial_epoch = epoch


def finish_queued_callbacks(callbacks: Any) -> None:
    for future in list(callbacks._futures):
        future.result()


def chooses_direction_lazily(callback: Any) -> bool:
    """Such a callback sets `monitor_op` at its first epoch's end, and may then flip the sign of `min_delta`."""
    return hasattr(callback, "_set_monitor_op")


def choose_direction(callback: Any) -> None:
    if callback.monitor_op is None:
        callback._set_monitor_op()


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def global_seed() -> Any:
    """The variable behind `keras.random` calls that have no seed, if there has been one."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return generator and generator.state


def make_global_seed() -> Any:
    return seed_generator.global_seed_generator().state


def reads_before_callbacks() -> bool:
    """Whether the loop reads a step's batches before `on_train_batch_begin`. Elsewhere the step reads them."""
    return bool(keras.backend.backend() == "torch")


def reads_arrays(iterator: Any) -> bool:
    return isinstance(iterator.data_adapter, ARRAY_ADAPTER.find())


def has_workers(iterator: Any) -> bool:
    return getattr(iterator.data_adapter, "enqueuer", None) is not None


def has_validated(model: Any) -> bool:
    return getattr(model, "_eval_epoch_iterator", None) is not None


def shuffle_epoch(iterator: Any) -> int | None:
    """What the adapter seeds its shuffling with. An older Keras has none, and draws from a global generator."""
    return getattr(iterator.data_adapter, "_epoch", None)


def set_shuffle_epoch(iterator: Any, epoch: int | None) -> None:
    if epoch is not None:
        iterator.data_adapter._epoch = epoch


def reads_done(iterator: Any) -> int:
    """How many calls of the train function have read from this pass over the data, before the one about to."""
    return int(iterator._steps_seen // iterator.steps_per_execution - 1)


def carried_batches(iterator: Any) -> list[Any]:
    """What workers had read ahead when last stopped, as after Keras built the model. A pass begins with it."""
    return list(iterator.data_adapter.enqueuer.ready_queue.queue) if has_workers(iterator) else []


def set_carried_batches(iterator: Any, batches: list[Any]) -> None:
    """This stops the workers, which started with the epoch. They start again when the next pass is first read."""
    if has_workers(iterator):
        iterator.data_adapter.enqueuer.stop()
        iterator.data_adapter.enqueuer.ready_queue = ready = queue.Queue[Any]()
        for batch in batches:
            ready.put(batch)


def open_pass(iterator: Any) -> Iterator[Any]:
    """A new pass over the data, with an item for each call of the train function. JAX's stay on the host."""
    steps = iterator.steps_per_execution
    if keras.backend.backend() == "jax":
        batches = iterator.data_adapter.get_jax_iterator(super_batch=steps if steps > 1 else None)
    else:
        batches = iterator._get_iterator()
    source: Iterator[Any] = iter(batches)
    return source


def skip_reads(iterator: Any, source: Iterator[Any], reads: int) -> None:
    items_a_read = 1 if keras.backend.backend() == "jax" else iterator.steps_per_execution
    for _ in itertools.islice(source, reads * items_a_read):
        pass


def continue_pass(iterator: Any, source: Iterator[Any], reads: int) -> Iterator[Any]:
    """Makes `source`, from which `reads` are gone, the pass that the loop is in. Returns what the step reads from."""
    if keras.backend.backend() == "jax":
        batches = source
        iterator.data_adapter.get_jax_iterator = lambda super_batch: batches
        try:
            source = iter(iterator._get_iterator())
        finally:
            del iterator.data_adapter.get_jax_iterator
    iterator._current_iterator = source
    iterator._steps_seen = (reads + 1) * iterator.steps_per_execution
    return source
