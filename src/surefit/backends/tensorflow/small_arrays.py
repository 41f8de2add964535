"""Cuts small arrays into batches at once. Stock Keras traces a `tf.data` pipeline for each call, for tens of ms.

The batches, their order and their declared shapes are those of that pipeline.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from surefit.compat import hooks, keras_common, keras_loop, keras_tensorflow
from surefit.compat.hooks import Function
from surefit.loop.call import Call, current_call
from surefit.loop.feature import Feature

_MOST_VALUES = 1 << 19


class SmallArrays(Feature):
    """Stands in for the pipeline that Keras makes of arrays."""

    name = "the short path for small arrays"

    def install(self) -> contextlib.ExitStack:
        return hooks.install({keras_tensorflow.ARRAYS_AS_DATASET: _hook}, keras_tensorflow.SMALL_ARRAYS_NEEDS)


def _hook(original: Function) -> Function:
    @functools.cache
    def knows_shuffle() -> bool:
        """Whether this Keras shuffles every epoch into the order that `_order` gives."""
        if not keras_tensorflow.shuffles_by_epoch():  # before Keras 3.16, the pipeline holds a generator's state
            return False
        adapter = keras_tensorflow.data_adapter(np.arange(64), batch_size=64, shuffle=True)
        dataset, order = original(adapter), _order(64)
        first = next(iter(dataset))
        adapter.on_epoch_end()
        return np.array_equal(first, order) and np.array_equal(next(iter(dataset)), order)

    def short_path(adapter: Any) -> Any:
        """The batches, or None to leave them to Keras."""
        call, arrays = current_call(), keras_loop.arrays_of(adapter)
        if call is None or not has_data_to_itself(call) or not (rows := _rows_if_small(arrays)):
            return None
        shuffle = rows > 1 and keras_tensorflow.shuffle_of(adapter)
        if shuffle and (shuffle == "batch" or not knows_shuffle()):
            return None
        try:
            tensors = _as_tensors(arrays, _order(rows) if shuffle else None)
        except Exception:  # Keras has its own words for arrays that it can't take
            return None
        if rows <= adapter.batch_size and _takes_any_iterator(call):
            return OneBatch(tensors, rows, adapter.batch_size)
        return _dataset(tensors, rows, adapter.batch_size)

    def get_tf_dataset(adapter: Any) -> Any:
        batches = short_path(adapter)
        return _untuned(original(adapter)) if batches is None else batches

    return get_tf_dataset


def has_data_to_itself(call: Call) -> bool:
    """Whether nothing of the script's will divide the data set, or hold it in a graph."""
    is_divided = keras_tensorflow.scripts_strategy(call.model) or keras.distribution.distribution()
    return not is_divided and bool(tf.executing_eagerly())


def _takes_any_iterator(call: Call) -> bool:
    """Whether the steps read in Python. One that reads in its graph is traced for the data set's declared shapes."""
    model = call.model
    if call.phase == "predict":  # Keras's loop reads for it
        return True
    makers = model.make_train_function, model.make_test_function  # a fit also makes its validation's iterator
    functions = filter(None, (*makers, model.train_function, model.test_function))
    is_stock = all(map(keras_common.is_stock_step_function, functions))
    return is_stock and model.steps_per_execution == 1 and keras_tensorflow.steps_read_in_python()


def _rows_if_small(arrays: Any) -> int:
    """The rows of dense arrays in memory that together are small. 0 for any others."""
    pandas = sys.modules.get("pandas")
    kinds = (np.ndarray, pandas.DataFrame, pandas.Series) if pandas else (np.ndarray,)
    leaves = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
    are_dense = all(type(leaf) in kinds or isinstance(leaf, tf.Tensor) for leaf in leaves)
    return int(leaves[0].shape[0]) if are_dense and sum(math.prod(leaf.shape) for leaf in leaves) <= _MOST_VALUES else 0


@functools.lru_cache(maxsize=16)
def _order(rows: int) -> Any:
    with tf.device("CPU:0"):
        return keras_tensorflow.shuffled(tf.range(rows, dtype=tf.int64))


def _as_tensors(arrays: Any, order: Any) -> Any:
    def convert(array: Any) -> Any:
        if array is None:
            return None
        return tf.convert_to_tensor(array) if order is None else tf.gather(tf.convert_to_tensor(array), order)

    fed = keras.tree.lists_to_tuples(keras_tensorflow.as_keras_would_feed(arrays))
    with tf.device("CPU:0"):
        return keras.tree.map_structure(convert, fed)


def _dataset(tensors: Any, rows: int, batch_size: int) -> Any:
    """A data set that needs no trace. Its rows are declared only if all batches are full, as Keras's are."""
    edge = rows - rows % batch_size

    def cut(part: Function) -> Any:
        return keras.tree.map_structure(lambda tensor: None if tensor is None else part(tensor), tensors)

    with tf.device("CPU:0"):
        full = cut(lambda tensor: tf.reshape(tensor[:edge], [rows // batch_size, batch_size, *tensor.shape[1:]]))
        dataset = tf.data.Dataset.from_tensor_slices(full)
        if edge < rows:
            dataset = dataset.concatenate(tf.data.Dataset.from_tensors(cut(lambda tensor: tensor[edge:])))
        return _untuned(dataset)


def _untuned(dataset: Any) -> Any:
    """Turns off tf.data's rewrites and its autotuning, which slicing arrays doesn't need.

    Freeing an iterator often waits for the tuner, whose sleep doubles each time. That can double an epoch's time.
    """
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


class OneBatch:
    """Stands in for the data set of a single batch. Merely opening a real one takes longer than a small step."""

    def __init__(self, batch: Any, rows: int, batch_size: int) -> None:
        self._batch, self._rows, self._batch_size = batch, rows, batch_size

    def __iter__(self) -> Iterator[Any]:
        return iter([self._batch])

    def as_dataset(self) -> Any:
        return _dataset(self._batch, self._rows, self._batch_size)

    @property
    def element_spec(self) -> Any:
        return self.as_dataset().element_spec
