"""Cuts batches from large in-memory arrays as they are needed. Stock Keras first copies each whole into a tensor.

Keras's own pipeline still runs, on row numbers in place of those arrays, so the order of the rows is Keras's.
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from surefit.compat import keras_tensorflow
from surefit.compat.hooks import Function, Hook, Target

_SMALL_BYTES = 4 << 20  # copying this much costs nothing, and a call into Python for each batch does
_BATCHES_AHEAD = 2  # left to tune itself, tf.data fills much of the free memory


def _hook_arrays_as_dataset(original: Function) -> Function:
    def get_tf_dataset(adapter: Any) -> Any:
        arrays = keras.tree.lists_to_tuples(keras_tensorflow.arrays_of(adapter))
        leaves = keras.tree.flatten(arrays)
        large = _large_arrays(leaves)
        if not large:
            return _without_autotune(original(adapter))
        with tf.device("CPU:0"):
            numbers = tf.range(leaves[min(large)].shape[0], dtype=tf.int64)
            stand_ins = [numbers if position in large else leaf for position, leaf in enumerate(leaves)]
            dataset = original(keras_tensorflow.with_arrays(adapter, keras.tree.pack_sequence_as(arrays, stand_ins)))
            return _without_autotune(_with_rows(dataset, large))

    return get_tf_dataset


def _without_autotune(dataset: Any) -> Any:
    """Turns off tf.data's autotuning, which slicing arrays doesn't need.

    Freeing an iterator often waits for the tuner, whose sleep doubles each time. That can double an epoch's time.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def _hook_validation_split(original: Function) -> Function:
    """Splits large arrays into views. Keras, which would cast or slice each into a copy, gets empty stand-ins."""

    def split(arrays: Any, validation_split: float) -> Any:
        leaves = [_as_view(leaf) for leaf in keras.tree.flatten(arrays)]
        large = _large_arrays(leaves)
        if not large:
            return original(arrays, validation_split)
        stand_ins = [np.empty((len(leaf), 0)) if at in large else leaf for at, leaf in enumerate(leaves)]
        halves = original(keras.tree.pack_sequence_as(arrays, stand_ins), validation_split)
        first, second = map(keras.tree.flatten, halves)
        for position, rows in large.items():
            edge = len(first[position])
            first[position], second[position] = rows[:edge], rows[edge : edge + len(second[position])]
        return tuple(keras.tree.pack_sequence_as(arrays, half) for half in (first, second))

    return split


def _as_view(leaf: Any) -> Any:
    is_on_the_host = isinstance(leaf, tf.Tensor) and "CPU" in leaf.device and leaf.dtype.is_numpy_compatible
    is_viewable = is_on_the_host and np.dtype(leaf.dtype.as_numpy_dtype).kind in "iuf"
    return np.asarray(memoryview(leaf)) if is_viewable else leaf


class _Hdf5Rows:
    """An HDF5 data set that takes row numbers in any order. h5py takes only ascending ones."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, numbers: Any) -> Any:
        if isinstance(numbers, slice):
            return self._dataset[numbers]
        ascending, places = np.unique(numbers, return_inverse=True)
        return self._dataset[ascending][places]


def _large_arrays(leaves: list[Any]) -> dict[int, Any]:
    """The host's numeric arrays by position, to be indexed by row numbers. Empty unless together they are large."""
    found = {position: indexed for position, leaf in enumerate(leaves) if (indexed := _indexed(leaf))}
    is_large = sum(size for _, size in found.values()) > _SMALL_BYTES
    return {position: rows for position, (rows, _) in found.items() if is_large}


def _indexed(leaf: Any) -> tuple[Any, int] | None:
    pandas, h5py = sys.modules.get("pandas"), sys.modules.get("h5py")
    if pandas and isinstance(leaf, pandas.DataFrame | pandas.Series):
        rows, dtypes = leaf.iloc, list(np.atleast_1d(leaf.dtypes))
    elif h5py and isinstance(leaf, h5py.Dataset):
        rows, dtypes = _Hdf5Rows(leaf), [leaf.dtype]
    elif isinstance(leaf, np.ndarray):
        rows, dtypes = leaf, [leaf.dtype]
    else:
        return None
    are_numbers = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
    return (rows, leaf.size * dtypes[0].itemsize) if leaf.ndim and leaf.size and are_numbers else None


def _with_rows(dataset: Any, large: dict[int, Any]) -> Any:
    samples = [tf.convert_to_tensor(keras_tensorflow.as_keras_would_feed(rows[:1])) for rows in large.values()]

    def read(numbers: Any) -> list[Any]:
        return [
            np.asarray(rows[numbers], sample.dtype.as_numpy_dtype).reshape(len(numbers), *sample.shape[1:])
            for rows, sample in zip(large.values(), samples, strict=True)
        ]

    def fill_in(*batch: Any) -> Any:
        element = batch if isinstance(dataset.element_spec, tuple) else batch[0]
        leaves = keras.tree.flatten(element)
        numbers = leaves[min(large)]
        filled = tf.numpy_function(read, [numbers], [sample.dtype for sample in samples], stateful=False)
        for position, rows, sample in zip(large, tf.nest.flatten(filled), samples, strict=True):
            leaves[position] = tf.ensure_shape(rows, [numbers.shape[0], *sample.shape[1:]])
        return keras.tree.pack_sequence_as(element, leaves)

    return dataset.map(tf.autograph.experimental.do_not_convert(fill_in)).prefetch(_BATCHES_AHEAD)


HOOKS: dict[Target, Hook] = {
    keras_tensorflow.ARRAYS_AS_DATASET: _hook_arrays_as_dataset,
    keras_tensorflow.VALIDATION_SPLIT: _hook_validation_split,
}
