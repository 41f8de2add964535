"""Digests of samples of arrays and tables, cheap however large these are. Checkpoints of format 1 hold them too."""

import hashlib
import math
from typing import Any

from surefit.state.digests import as_array, has_field

_ELEMENTS_READ_WHOLE = 1 << 22
_ROWS_SAMPLED = 128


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
        if all(has_field(table, part) for part in parts):
            return digest(f"{shape} {[of_table(getattr(table, part)) for part in parts]}")
    if math.prod(shape) <= _ELEMENTS_READ_WHOLE and str(getattr(table, "dtype", "")) != "object":
        pieces = [table]
    else:
        rows = getattr(table, "iloc", table)
        pieces = [rows[row : row + 1] for row in spread(shape[0], _ROWS_SAMPLED)]
    hashed = hashlib.sha256()
    for array in map(as_array, pieces):
        hashed.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return f"{shape} {hashed.hexdigest()[:16]}"


def spread(length: int, most: int) -> list[int]:
    """Up to `most` positions, with the first and the last."""
    return list(range(length)) if length <= most else [(length - 1) * step // (most - 1) for step in range(most)]
