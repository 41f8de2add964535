"""Fingerprints of arrays that forgive rounding, since two hosts' processors may prepare one input differently."""

import functools
import math
from typing import Any

import keras
import numpy as np

from surefit.state import fingerprints

FEW, MANY = 1 << 12, 1 << 20
"""How many elements are read of an array that comes often, and of one that comes once."""

Sketch = str | list[Any]
"""A fingerprint: a text that must be equal, alone or with a projection's two coordinates, the norm and a precision."""


class Sample:
    """Some of an array's elements. They stay on their device until `sketch`, so that taking them waits for nothing."""

    def __init__(self, array: Any, most: int = FEW) -> None:
        self._values = None
        if not _is_dense(array):
            self._label = fingerprints.of_table(array) if fingerprints.is_table(array) else _describe(array)
            return
        self._label = f"{str(array.dtype).removeprefix('torch.')} {tuple(array.shape)}"
        size = math.prod(array.shape)
        stride = 1 if size <= most else size // FEW | 1
        while stride > 1 and math.gcd(stride, size) > 1:  # else it could see only some of the columns
            stride += 2
        if isinstance(array, np.ndarray):
            self._values = array.flat[::stride]
        elif hasattr(array, "detach"):
            self._values = array.detach().reshape(-1)[::stride].clone()
        else:
            self._values = array if stride == 1 else array.reshape(-1)[::stride]

    def sketch(self) -> Sketch:
        if self._values is None:
            return self._label
        values = self._values
        values = np.ravel(values if isinstance(values, np.ndarray) else keras.ops.convert_to_numpy(values))
        if values.dtype.kind in "biu":
            return f"{self._label}, {fingerprints.of_table(values).rpartition(' ')[2]}"
        values = np.concatenate([values.real, values.imag]) if values.dtype.kind == "c" else values
        # The logarithm keeps a column of large numbers from hiding the others.
        values = np.nan_to_num(np.arcsinh(values.astype(np.float64)), nan=-1.0, posinf=2.0, neginf=-2.0)
        projection = values @ _directions(1 << len(values).bit_length())[: len(values)]
        precision = 1e-2 if "float16" in self._label else 0.0
        return [self._label, *projection.tolist(), float(np.linalg.norm(values)), precision]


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
