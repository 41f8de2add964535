"""Short digests of arrays and tables, cheap however large these are."""

import hashlib
import math
from typing import Any

import keras
import numpy as np

_ELEMENTS_READ_WHOLE = 1 << 22
_ROWS_SAMPLED = 128
_BYTES_SUMMED = 1 << 30


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def is_table(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, type) and not callable(value.shape)


def of_table(table: Any) -> str:
    """A digest of any array, tensor, pandas table, HDF5 data set or sparse matrix."""
    shape = tuple(table.shape)
    if hasattr(table, "tocoo"):
        table = table.tocoo(copy=False)
        return digest(f"{shape} {[of_table(part) for part in (table.row, table.col, table.data)]}")
    if getattr(table, "is_sparse", None) is True and hasattr(table, "coalesce"):  # torch's
        table = table.coalesce()
        return digest(f"{shape} {of_table(table.indices())} {of_table(table.values())}")
    for parts in (("indices", "values"), ("indices", "data"), ("row_splits", "values")):  # sparse or ragged tensors
        if all(_has_field(table, part) for part in parts):
            return digest(f"{shape} {[of_table(getattr(table, part)) for part in parts]}")
    if math.prod(shape) <= _ELEMENTS_READ_WHOLE and str(getattr(table, "dtype", "")) != "object":
        pieces = [table]
    else:
        rows = getattr(table, "iloc", table)
        pieces = [rows[row : row + 1] for row in spread(shape[0], _ROWS_SAMPLED)]
    hashed = hashlib.sha256()
    for array in map(_as_array, pieces):
        hashed.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return f"{shape} {hashed.hexdigest()[:16]}"


def _has_field(table: Any, name: str) -> bool:
    """Whether `name` is data and no method. Every torch tensor has the methods `indices` and `values`."""
    if hasattr(type(table), name):
        return not callable(getattr(type(table), name))
    return name in getattr(table, "__dict__", ())


def in_any_order(value: Any) -> str | None:
    """A digest that shuffling doesn't change, if `value` is something that has one."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= _BYTES_SUMMED:
        return f"{value.shape} {value.view(f'u{value.itemsize}').sum(dtype=np.uint64)}"
    if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        return digest(repr(sorted(map(str, value))))
    return None


def spread(length: int, most: int) -> list[int]:
    """Up to `most` positions, with the first and the last."""
    return list(range(length)) if length <= most else [(length - 1) * step // (most - 1) for step in range(most)]


def _as_array(piece: Any) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(piece) if keras.ops.is_tensor(piece) else piece)
