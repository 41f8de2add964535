"""Fingerprints of arrays that forgive rounding, since two hosts' processors may prepare one input differently."""

import functools
import math
from typing import Any

import keras
import numpy as np

from surefit.state import fingerprints

FEW, MANY = 1 << 12, 1 << 20
"""How many elements are read of an array that comes often, and of one that comes once."""
_SUMS = 4093  # a prime, so that rows which change places change their sums

Sketch = str | list[Any]
"""A fingerprint: a text that must be equal, alone or with a projection's two coordinates, the norm and a precision."""


class Sample:
    """Some of an array's elements and, with `reads_all`, sums over all of them, in which the others show.

    They stay on their device until `sketch`, so that taking them waits for nothing.
    """

    def __init__(self, array: Any, most: int = FEW, reads_all: bool = True) -> None:
        self._parts: list[Any] = []
        if not _is_dense(array):
            self._label = fingerprints.of_table(array) if fingerprints.is_table(array) else _describe(array)
            return
        self._label = f"{str(array.dtype).removeprefix('torch.')} {tuple(array.shape)}"
        size = math.prod(array.shape)
        stride = 1 if size <= most else size // FEW | 1
        while stride > 1 and math.gcd(stride, size) > 1:  # else it could see only some of the columns
            stride += 2
        if isinstance(array, np.ndarray):
            self._parts = [array.flat[::stride]]
        elif hasattr(array, "detach"):
            array = array.detach()
            self._parts = [array.reshape(-1)[::stride].clone()]
        else:
            self._parts = [array if stride == 1 else array.reshape(-1)[::stride]]
        if stride > 1 and reads_all:
            self._parts += _sums(array, size)

    def sketch(self) -> Sketch:
        if not self._parts:
            return self._label
        parts = [
            np.ravel(one if isinstance(one, np.ndarray) else keras.ops.convert_to_numpy(one)) for one in self._parts
        ]
        values = parts[0] if len(parts) == 1 else np.concatenate([part.astype(parts[-1].dtype) for part in parts])
        if values.dtype.kind in "biu":
            return f"{self._label}, {fingerprints.of_table(values).rpartition(' ')[2]}"
        values = np.concatenate([values.real, values.imag]) if values.dtype.kind == "c" else values
        # The logarithm keeps a column of large numbers from hiding the others.
        values = np.nan_to_num(np.arcsinh(values.astype(np.float64)), nan=-1.0, posinf=2.0, neginf=-2.0)
        projection = values @ _directions(1 << len(values).bit_length())[: len(values)]
        precision = 1e-2 if "float16" in self._label else 0.0
        return [self._label, *projection.tolist(), float(np.linalg.norm(values)), precision]


def _sums(array: Any, size: int) -> list[Any]:
    """Sums that hold each element once. Those of short floats are taken in float32."""
    flat, whole = array.reshape(-1), size - size % _SUMS
    if "float" in str(array.dtype) and array.dtype.itemsize < 4:
        flat = flat.float() if hasattr(flat, "detach") else flat.astype(np.float32)
    with np.errstate(all="ignore"):
        return [flat[whole:].reshape(1, -1).sum(0), flat[:whole].reshape(-1, _SUMS).sum(0)]


def difference(one: Sketch | None, other: Sketch | None, tolerance: float) -> tuple[str, str] | None:
    """Describes each of two sketches, if they differ. `tolerance` is a share of the norm."""
    if isinstance(one, list) and isinstance(other, list) and one[0] == other[0]:
        if math.dist(one[1:3], other[1:3]) <= max(tolerance, one[4]) * max(one[3], other[3]):
            return None
        return one[0], "the same with other values"
    labels = [sketch[0] if isinstance(sketch, list) else sketch or "absent" for sketch in (one, other)]
    return None if one == other else (labels[0], labels[1])


def _is_dense(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biufc" or "float" in array.dtype.name
    if not keras.ops.is_tensor(array):
        return False
    return str(getattr(array, "layout", "torch.strided")) == "torch.strided" and not hasattr(array, "todense")


def _describe(value: Any) -> str:
    if value is None or isinstance(value, str | int | float):
        return str(value)
    try:
        return f"a {type(value).__name__} of {len(value)}"
    except (TypeError, NotImplementedError):
        return f"a {type(value).__name__}"


@functools.cache
def _directions(count: int) -> Any:
    """Random directions in the plane. All have length 1, so that a change in any one element shows."""
    angles = np.random.RandomState(0).uniform(0, 2 * np.pi, count)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)
