"""Private names that Surefit uses on Keras's TensorFlow backend."""

import copy
import functools
import types
from typing import Any

import keras
import tensorflow as tf

from surefit.compat.hooks import Target, attributes
from surefit.compat.keras_common import IN_SYMBOLIC_SCOPE, RNN_CALL
from surefit.compat.keras_loop import ARRAY_ADAPTER
from surefit.compat.tensorflow_distribute import first_replicas_spec

_TRAINER = "keras:Model"
_SLICING = "keras.src.trainers.data_adapters.array_slicing"
_ITERATOR = "keras.src.backend.tensorflow.trainer:TFEpochIterator"

STRATEGY = Target(_TRAINER, "distribute_strategy")
JIT_COMPILE = Target("keras:Model", "jit_compile")
AUTO_JIT = Target(_TRAINER, "_resolve_auto_jit_compile", "self")
BUILD_IN_SCOPE = Target(_TRAINER, "_maybe_symbolic_build", "self iterator data_batch")
MAKE_TRAIN_FUNCTION = Target(_TRAINER, "make_train_function", "self force")
NEW_ITERATOR = Target(_ITERATOR, "__init__", "self distribute_strategy args kwargs")
ARRAYS_AS_DATASET = Target(ARRAY_ADAPTER, "get_tf_dataset", "self")
VALIDATION_SPLIT = Target(_SLICING, "train_validation_split", "arrays validation_split")
GENERIC_LOOP = Target("keras.layers:RNN", "inner_loop", RNN_CALL)
CUDNN_OK = Target("keras.src.backend.tensorflow.rnn", "cudnn_ok")

STEP_FUNCTIONS = {
    *("one_step_on_data", "one_step_on_data_distributed", "multi_step_on_data", "multi_step_on_iterator"),
    "surefit_step",
}
"""The names of the `tf.function`s in which Keras, or Surefit for it, traces a step. No export holds them."""

_DROPOUT_MASKS = "_dropout_mask _recurrent_dropout_mask"

stateless_scope_now = Target("keras.src.backend.common.stateless_scope", "get_stateless_scope", "")
data_adapter = Target("keras.src.trainers.data_adapters", "get_data_adapter")
match_input_spec = Target("keras:Layer", "_assert_input_compatibility", "self arg_0")
_SHUFFLE = Target(ARRAY_ADAPTER, "_tf_shuffle", "self tensors")
_MAKE_FUNCTION = Target(_TRAINER, "_make_function")
_AS_SLICEABLE = Target(_SLICING, "convert_to_sliceable")

PARALLEL_NEEDS = [
    stateless_scope_now,
    data_adapter,
    match_input_spec,
    Target(_TRAINER, "_should_eval", "self epoch validation_freq"),
    IN_SYMBOLIC_SCOPE,
    *attributes("keras.layers:LSTMCell", _DROPOUT_MASKS),
    *attributes(_ITERATOR, "_distributed_dataset"),
    *attributes("keras:Variable", "_value"),
]
ARRAYS_NEEDS = [
    _AS_SLICEABLE,
    *attributes(ARRAY_ADAPTER, "_inputs _shuffle _num_samples _batch_size _partial_batch_size"),
]
SMALL_ARRAYS_NEEDS = [*ARRAYS_NEEDS, data_adapter, _MAKE_FUNCTION]
SCRIPTS_STRATEGY = attributes(_TRAINER, "_distribute_strategy")


def scripts_strategy(model: Any) -> Any:
    """The strategy under which the model was made or is now used, or None."""
    return model._distribute_strategy or (tf.distribute.get_strategy() if tf.distribute.has_strategy() else None)


def stored_value(variable: Any) -> Any:
    """The variable's own tensor. `variable.value` would be cast to the dtype that the calling layer computes in."""
    return variable._value


def drawn_masks(cell: Any) -> dict[str, Any]:
    """The dropout masks that a recurrent cell holds for its layer's call, by attribute. Each may be a list."""
    masks = {name: mask for name in _DROPOUT_MASKS.split() if (mask := getattr(cell, name, None)) is not None}
    return {name: list(mask) if isinstance(mask, list) else mask for name, mask in masks.items()}


def dataset_of(iterator: Any) -> Any:
    return iterator._distributed_dataset


def batch_spec(dataset: Any) -> Any:
    """The specs of a batch of `dataset`, as one replica gets it."""

    def plain(spec: Any) -> Any:
        spec = first_replicas_spec(spec)
        return spec if hasattr(spec, "dtype") else None

    return keras.tree.map_structure(plain, dataset.element_spec)


def shuffle_of(adapter: Any) -> Any:
    return adapter._shuffle


def shuffled(numbers: Any) -> Any:
    """Row numbers as Keras 3.16 shuffles them in a new adapter, whose first epoch is the seed."""
    return _SHUFFLE(types.SimpleNamespace(_epoch=0), numbers)


def shuffles_by_epoch() -> bool:
    return _SHUFFLE.exists()


@functools.cache
def steps_read_in_python() -> bool:
    """Whether a train or test function reads its batch outside its graph, as from Keras 3.16 on."""
    made = _MAKE_FUNCTION.find().__code__.co_consts
    return any(getattr(one, "co_name", "") == "function" and "get_next_as_optional" in one.co_names for one in made)


def with_arrays(adapter: Any, arrays: Any, batch_size: int) -> Any:
    """A copy of `adapter` that cuts other arrays, of as many rows, into batches of `batch_size`."""
    other = copy.copy(adapter)
    other._inputs, other._batch_size = arrays, batch_size
    other._partial_batch_size = adapter._num_samples % batch_size
    return other


def as_keras_would_feed(array: Any) -> Any:
    return _AS_SLICEABLE(array, target_backend="tensorflow")


def peeked_batch(iterator: Any) -> Any:
    """A generator's first batch, which Keras has already read. None for other data."""
    return next(iter(getattr(iterator.data_adapter, "_first_batches", ())), None)
