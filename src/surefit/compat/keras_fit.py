"""Private names in the loop of `fit`: its epoch iterator, data adapters and callbacks."""

import contextlib
import itertools
import queue
import sys
from collections.abc import Iterator
from typing import Any

import keras

from surefit.compat import keras_common, keras_loop
from surefit.compat.hooks import Target, attributes, first_found
from surefit.compat.keras_loop import EPOCH_ITERATOR

_PY_DATASET_ADAPTER = "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter"
_JAX_ITERATOR = "keras.src.backend.jax.trainer:JAXEpochIterator"

RESET_ITERATOR = Target(EPOCH_ITERATOR, "reset", "self")
OPEN_TORCH_PASS = Target("keras.src.backend.torch.trainer:TorchEpochIterator", "_get_iterator", "self")
READ_BATCH = Target(_PY_DATASET_ADAPTER, "_standardize_batch", "self batch")
PY_DATASET_AS_DATASET = Target(_PY_DATASET_ADAPTER, "get_tf_dataset", "self")
RETURN_STATE = first_found(Target("keras:Model", "state_sync", "self"), Target("keras:Model", "jax_state_sync", "self"))
"""The method that, on JAX, puts the values that the steps pass on back into the model's variables."""
COMPILATION = attributes("keras:Model", "_compile_config")
_ARRAY_ADAPTER = Target("keras.src.trainers.data_adapters.array_data_adapter", "ArrayDataAdapter")
_STACKS_STEPS = Target(f"{_ARRAY_ADAPTER.owner}:{_ARRAY_ADAPTER.name}", "get_jax_iterator", "self super_batch")
"""From Keras 3.16 on, JAX's iterator gives all batches of a `steps_per_execution` as one."""
_SHUFFLE_EPOCH = attributes(_STACKS_STEPS.owner, "_epoch")
_IS_OLDER = Target(_STACKS_STEPS.owner, _STACKS_STEPS.name, "self").exists()
"""Whether this is a Keras before 3.16, which stacks nothing, and shuffles with the global generators."""
_PREFETCHES = Target(_JAX_ITERATOR, "_prefetch_numpy_iterator")
_LAZY_TENSORFLOW = Target("keras.src.utils.module_utils", "tensorflow")
_GLOBAL_SEED_GENERATOR = Target("keras.src.random.seed_generator", "global_seed_generator", "")

CALLBACK_WIRING = frozenset({"_model", "params"})
"""The attributes that each `fit` sets anew."""
TENSORBOARD_WIRING = frozenset(
    {"_writers", "_prev_summary_state", "_summary_module", "_batch_trace_context", "_is_tracing", "_profiler_started"}
)
"""TensorBoard's open files and its profiler, which belong to one process."""


def needs() -> list[Target]:
    """What checkpoints read besides the functions that they hook."""
    return [
        *(keras_common.FLATTEN_LAYERS, keras_common.GLOBAL_ATTRIBUTE, keras_loop.SYMBOLIC_BUILD),
        *(_ARRAY_ADAPTER, _LAZY_TENSORFLOW, _GLOBAL_SEED_GENERATOR),
        *([] if _IS_OLDER else [_STACKS_STEPS, *_SHUFFLE_EPOCH]),
        *([RETURN_STATE] if keras.backend.backend() == "jax" else []),
        *attributes("keras:Model", "_initial_epoch _eval_epoch_iterator"),
        *COMPILATION,
        *attributes("keras.callbacks:CallbackList", "_futures"),
        *attributes(EPOCH_ITERATOR, "_steps_seen _current_iterator _get_iterator"),
    ]


def return_state(model: Any) -> None:
    if keras.backend.backend() == "jax":
        getattr(model, RETURN_STATE.name)()


@contextlib.contextmanager
def without_importing_tensorflow() -> Iterator[None]:
    """Keeps `get_config` from importing TensorFlow, for seconds, only to see whether a value is one of its own."""
    lazy = _LAZY_TENSORFLOW.find()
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
    """Sets the first epoch. `fit` reads it after `on_train_begin`, and prefers it to `initial_epoch`."""
    model._initial_epoch = epoch


def finish_queued_callbacks(callbacks: Any) -> None:
    for future in list(callbacks._futures):
        future.result()


def chooses_direction_lazily(callback: Any) -> bool:
    """Whether it sets `monitor_op` at its first epoch's end, and may then flip the sign of `min_delta`."""
    return hasattr(callback, "_set_monitor_op")


def choose_direction(callback: Any) -> None:
    if callback.monitor_op is None:
        callback._set_monitor_op()


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def global_seed() -> Any:
    """The variable behind `keras.random` calls that have no seed, if there has been one."""
    generator = keras_common.GLOBAL_ATTRIBUTE("global_seed_generator")
    return generator and generator.state


def make_global_seed() -> Any:
    return _GLOBAL_SEED_GENERATOR().state


def reads_before_callbacks() -> bool:
    """Whether the loop reads a step's batches before `on_train_batch_begin`. Elsewhere the step reads them."""
    return bool(keras.backend.backend() == "torch")


def reads_one_ahead(iterator: Any) -> bool:
    """Whether JAX's loop has read the next batch when it takes a step. Up to Keras 3.13 it has on the CPU too."""
    if keras.backend.backend() != "jax":
        return False
    is_distributed = keras.distribution.distribution() is not None
    if is_distributed and hasattr(iterator, "_get_distributed_iterator"):
        return False
    return _PREFETCHES.exists() or sys.modules["jax"].default_backend() != "cpu"


def reads_arrays(iterator: Any) -> bool:
    return isinstance(iterator.data_adapter, _ARRAY_ADAPTER.find())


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
    """Replaces them. That stops the workers, which start again when the next pass is first read."""
    if has_workers(iterator):
        iterator.data_adapter.enqueuer.stop()
        iterator.data_adapter.enqueuer.ready_queue = ready = queue.Queue[Any]()
        for batch in batches:
            ready.put(batch)


def open_pass(iterator: Any) -> Iterator[Any]:
    """A new pass over the data. JAX's batches stay on the host."""
    steps = iterator.steps_per_execution
    if keras.backend.backend() == "jax":
        stacking = {"super_batch": steps} if steps > 1 and not _IS_OLDER else {}
        batches = iterator.data_adapter.get_jax_iterator(**stacking)
    else:
        batches = iterator._get_iterator()
    source: Iterator[Any] = iter(batches)
    return source


def skip_reads(iterator: Any, source: Iterator[Any], reads: int) -> None:
    items_a_read = 1 if keras.backend.backend() == "jax" and not _IS_OLDER else iterator.steps_per_execution
    for _ in itertools.islice(source, reads * items_a_read):
        pass


def continue_pass(iterator: Any, source: Iterator[Any], reads: int) -> Iterator[Any]:
    """Makes `source`, from which `reads` are gone, the pass that the loop is in. Returns what the step reads from."""
    if keras.backend.backend() == "jax":
        adapter, batches = iterator.data_adapter, source

        def once(**stacking: Any) -> Iterator[Any]:
            """Stands in until it is called, which under a distribution an older Keras does only at the first read."""
            del adapter.get_jax_iterator
            return batches

        adapter.get_jax_iterator = once
        source = iter(iterator._get_iterator())
    iterator._current_iterator = source
    iterator._steps_seen = (reads + 1) * iterator.steps_per_execution
    return source
