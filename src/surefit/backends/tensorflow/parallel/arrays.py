"""Cuts batches from large in-memory arrays as they are needed. Stock Keras first copies each whole into a tensor.

Keras's own pipeline still runs, on row numbers in place of those arrays, so the order of the rows is Keras's.
Stock's copy also hides any later change of an array. So where the script could make one, its arrays are copied too,
once. Where no copy fits, each row that is read is compared with a checksum instead.
"""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

from surefit.backends.tensorflow.small_arrays import OneBatch, has_data_to_itself
from surefit.compat import hooks, keras_loop, keras_tensorflow
from surefit.compat.hooks import Function
from surefit.compat.script_code import find_script_code, runs_in_background
from surefit.findings import finding
from surefit.loop.call import Call, current_call
from surefit.loop.feature import Feature, Proceed
from surefit.protocol.journal import Journal
from surefit.watchdog.free_memory import free_memory

_SMALL_BYTES = 4 << 20  # copying this much costs nothing, and a call into Python for each batch does
_BYTES_A_READ = 1 << 20  # a call into Python takes as long as a small model's step, so it serves several batches
_READS_AHEAD = 2  # left to tune itself, tf.data fills much of the free memory
_BYTES_FOR_STEPS = 1 << 30
_CHANGED = "the script changed an array while Keras was reading it, and there was no memory for a copy"


class HostArrays(Feature):
    """Hooks the two places in which Keras copies arrays."""

    name = "cutting batches on the host"
    shares_batches = True

    def __init__(self, journal: Journal, backend: Feature) -> None:
        self._journal, self.requires = journal, [backend]
        self._split_off: dict[Call | None, dict[int, _Rows]] = {}
        """The rows of a fit's `validation_split` that are already safe from changes, by the id of their array."""

    def install(self) -> contextlib.ExitStack:
        replacements = {
            keras_tensorflow.ARRAYS_AS_DATASET: self._hook_arrays_as_dataset,
            keras_tensorflow.VALIDATION_SPLIT: self._hook_validation_split,
        }
        return hooks.install(replacements, keras_tensorflow.ARRAYS_NEEDS)

    def around(self, proceed: Proceed, call: Call) -> Any:
        try:
            return proceed(call)
        except tf.errors.OpError as error:
            if _CHANGED in str(error):
                seen, did = "a row no longer has its checksum", f"stopping `{call.method}` before it used that row"
                self._journal.add(finding("array-changed-in-call", _CHANGED, seen=seen, did=did))
            raise
        finally:
            self._split_off.pop(call, None)

    def _hook_arrays_as_dataset(self, original: Function) -> Function:
        def get_tf_dataset(adapter: Any) -> Any:
            arrays = keras.tree.lists_to_tuples(keras_loop.arrays_of(adapter))
            leaves, safe = keras.tree.flatten(arrays), self._split_off.get(current_call(), {})
            large = _large_arrays(leaves)
            self._preserve([rows for rows in large.values() if id(rows.array) not in safe])
            large |= {position: safe[id(leaf)] for position, leaf in enumerate(leaves) if id(leaf) in safe}
            if not large:
                return original(adapter)
            rows, batch_size = leaves[min(large)].shape[0], adapter.batch_size
            rows_a_read = batch_size * _batches_a_read(adapter, leaves, large)
            with tf.device("CPU:0"):
                numbers = tf.range(rows, dtype=tf.int64)
                stand_ins = [numbers if position in large else leaf for position, leaf in enumerate(leaves)]
                stand_ins = keras.tree.pack_sequence_as(arrays, stand_ins)
                reads = original(keras_tensorflow.with_arrays(adapter, stand_ins, rows_a_read))
                dataset = _with_rows(reads.as_dataset() if isinstance(reads, OneBatch) else reads, large)
                if rows_a_read == batch_size:
                    return dataset
                return dataset.rebatch(batch_size, drop_remainder=rows % batch_size == 0)

        return get_tf_dataset

    def _hook_validation_split(self, original: Function) -> Function:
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
                first[position], second[position] = rows.source[:edge], rows.source[edge : len(rows.array)]
            # Stock copies validation rows when it first validates, but those that it has to cast it copies now.
            cast = [_Rows(second[position]) for position in large if _needs_cast(second[position])]
            if (call := current_call()) and self._preserve(cast):
                self._split_off[call] = {id(rows.array): rows for rows in cast}
            return tuple(keras.tree.pack_sequence_as(arrays, half) for half in (first, second))

        return split

    def _preserve(self, arrays: list["_Rows"]) -> bool:
        """Keeps later changes of `arrays` from the call, if the script could make any. Returns whether it could."""
        if not arrays or not (cause := _what_may_change(arrays, current_call())):
            return False
        size, free = sum(rows.size for rows in arrays), free_memory()
        if free - size >= max(size // 2, min(8 * size, _BYTES_FOR_STEPS)):
            for rows in arrays:
                rows.copy()
            return True
        for rows in arrays:
            rows.watch()
        summary = f"no copy of {size / 2**20:.0f} MiB of arrays fits beside the steps"
        did = "reading the script's own arrays, and stopping if a row has changed"
        self._journal.add(finding("arrays-not-copied", summary, seen=f"{cause} could change them", did=did))
        return True


def _what_may_change(arrays: list["_Rows"], call: Call | None) -> str | None:
    """Names code of the script's that can run, and so change `arrays`, before `call` ends. None if none can."""
    if name := find_script_code(call.model, call.arguments) if call else "the script":
        return name
    if runs_in_background():
        return "another thread or a signal handler"
    is_shared = any(_is_mapped(rows.array) for rows in arrays) and psutil.Process().children()
    return "a child process" if is_shared else None


def _is_mapped(array: Any) -> bool:
    """Whether `array` lies in a file or in shared memory, which another process can write."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


class _Rows:
    """A numeric array or table on the host, whose rows are read as Keras would feed them."""

    def __init__(self, array: Any) -> None:
        self.array = array
        if isinstance(array, np.ndarray):
            self.source: Any = np.asarray(array)  # stock never calls a subclass's indexing
        else:
            self.source = array.iloc if hasattr(array, "iloc") else _Hdf5Rows(array)
        sample = tf.convert_to_tensor(keras_tensorflow.as_keras_would_feed(self.source[:1]))
        self.dtype, self.row_shape = sample.dtype, tuple(sample.shape[1:])
        self.size: int = len(array) * math.prod(self.row_shape) * self.dtype.size
        self._checksums: np.ndarray | None = None

    def read(self, numbers: Any) -> np.ndarray:
        rows = np.asarray(self.source[numbers], self.dtype.as_numpy_dtype).reshape(-1, *self.row_shape)
        if self._checksums is not None and not np.array_equal(self._checksum(rows), self._checksums[numbers]):
            raise RuntimeError(_CHANGED)
        return rows

    def copy(self) -> None:
        whole = np.empty((len(self.array), *self.row_shape), self.dtype.as_numpy_dtype)
        for piece in self._pieces():
            whole[piece] = self.read(piece)
        self.source = whole

    def watch(self) -> None:
        row_bytes = self.size // len(self.array)
        self._word = np.dtype("uint8" if row_bytes % 4 else "uint32")
        self._factors = np.random.default_rng(0).integers(2**64, size=row_bytes // self._word.itemsize, dtype="uint64")
        checksums = np.empty(len(self.array), "uint32")
        for piece in self._pieces():
            checksums[piece] = self._checksum(self.read(piece))
        self._checksums = checksums

    def _checksum(self, rows: np.ndarray) -> np.ndarray:
        """Each row's multilinear hash, which misses any one change with a chance of about 2 ** -32."""
        words = np.ascontiguousarray(rows).reshape(len(rows), -1).view(self._word)
        sums: np.ndarray = (words @ self._factors) >> 32
        return sums

    def _pieces(self) -> Iterator[slice]:
        """Runs of rows, small enough that casting one takes no memory to speak of."""
        count = max(1, (1 << 20) * len(self.array) // self.size)
        return (slice(start, start + count) for start in range(0, len(self.array), count))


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


def _large_arrays(leaves: list[Any]) -> dict[int, _Rows]:
    """The host's numeric arrays by position. Empty unless together they are large."""
    found = {position: leaf for position, leaf in enumerate(leaves) if _holds_numbers(leaf)}
    is_large = sum(leaf.size * _dtypes(leaf)[0].itemsize for leaf in found.values()) > _SMALL_BYTES
    return {position: _Rows(leaf) for position, leaf in found.items() if is_large}


def _holds_numbers(leaf: Any) -> bool:
    pandas, h5py = sys.modules.get("pandas"), sys.modules.get("h5py")
    kinds = np.ndarray, *((pandas.DataFrame, pandas.Series) if pandas else ()), *((h5py.Dataset,) if h5py else ())
    if not (isinstance(leaf, kinds) and leaf.ndim and leaf.size):
        return False
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in _dtypes(leaf))


def _dtypes(leaf: Any) -> list[Any]:
    return list(np.atleast_1d(leaf.dtypes)) if hasattr(leaf, "iloc") else [leaf.dtype]


def _needs_cast(leaf: Any) -> bool:
    return any(dtype.kind == "f" and dtype.name != keras.config.floatx() for dtype in _dtypes(leaf))


def _batches_a_read(adapter: Any, leaves: list[Any], large: dict[int, _Rows]) -> int:
    """How many batches Keras's pipeline may hand over as one, to be cut apart when their rows have been read."""
    call = current_call()
    are_dense = all(_holds_numbers(leaf) or isinstance(leaf, tf.Tensor) for leaf in leaves)
    if not (call and has_data_to_itself(call) and are_dense) or keras_tensorflow.shuffle_of(adapter) == "batch":
        return 1
    row_bytes = sum(rows.size // len(rows.array) for rows in large.values())
    return max(1, _BYTES_A_READ // (int(adapter.batch_size) * row_bytes))


def _with_rows(dataset: Any, large: dict[int, _Rows]) -> Any:
    def read(numbers: Any) -> list[Any]:
        return [rows.read(numbers) for rows in large.values()]

    def fill_in(*batch: Any) -> Any:
        element = batch if isinstance(dataset.element_spec, tuple) else batch[0]
        leaves = keras.tree.flatten(element)
        numbers = leaves[min(large)]
        filled = tf.numpy_function(read, [numbers], [rows.dtype for rows in large.values()], stateful=False)
        for (position, rows), tensor in zip(large.items(), tf.nest.flatten(filled), strict=True):
            leaves[position] = tf.ensure_shape(tensor, [numbers.shape[0], *rows.row_shape])
        return keras.tree.pack_sequence_as(element, leaves)

    return dataset.map(tf.autograph.experimental.do_not_convert(fill_in)).prefetch(_READS_AHEAD)
