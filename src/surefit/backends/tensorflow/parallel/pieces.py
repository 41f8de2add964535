"""Cuts a tensor into one piece a device, and puts pieces together again."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


class Cut:
    """The rows that each device takes of a number of rows, which is an int or a scalar tensor.

    A device with no row of its own repeats the last one, since cuDNN refuses an empty batch. That also gives every
    device an operand that turns out to have one row, and is broadcast.
    """

    def __init__(self, rows: Any, devices: int, parts: Sequence["Cut"] = ()) -> None:
        """`parts` are the cuts of the operands that were broadcast together to these rows."""
        self.rows, self.devices = rows, devices
        self.is_static = isinstance(rows, int)
        self.sources: frozenset[Cut] = frozenset().union(*(part.sources for part in parts)) or frozenset([self])
        self.used: int = min(rows, devices) if self.is_static else devices
        """The number of devices that have to compute their piece."""
        if self.is_static:
            self.sizes = [rows // devices + (index < rows % devices) for index in range(self.used)]
        else:
            indices = tf.range(devices + 1)
            edges = indices * (rows // devices) + tf.minimum(indices, rows % devices)
            starts = tf.maximum(tf.minimum(edges[:-1], rows - 1), 0)
            self.starts, self.ends, self.sizes = map(tf.unstack, (starts, edges[1:], edges[1:] - starts))
            self._is_real = tf.unstack(indices[:-1] < rows)

    def has_own_rows(self, index: int) -> Any:
        """True, or a tensor that says whether one of the `used` devices has rows that aren't repeats."""
        return True if self.is_static or index == 0 else self._is_real[index]

    def add_up(self, parts: Sequence[Any]) -> Any:
        """The sum of the devices' parts, without those that come from a repeated row."""
        owned = map(self.has_own_rows, range(self.used))
        pairs = zip(owned, parts, strict=True)
        return tf.add_n([part if own is True else tf.where(own, part, tf.zeros([], part.dtype)) for own, part in pairs])


def broadcast(cuts: Sequence[Cut]) -> Cut:
    """The cut of the result of an operation whose operands have these cuts."""
    for cut in cuts:
        if cut.is_static or all(other.sources <= cut.sources for other in cuts):
            return cut
    shape = functools.reduce(tf.broadcast_dynamic_shape, ([cut.rows] for cut in cuts))
    return Cut(shape[0], cuts[0].devices, cuts)


@dataclass(frozen=True)
class Layout:
    """Where the rows lie in a tensor."""

    cut: Cut
    axis: int = 0
    per_row: int | str = 1
    """Entries a row along the axis: more than 1 after a reshape has merged it with later axes. A name stands for an
    order in which a row isn't one stretch, so that such a tensor can be neither cut nor joined."""

    @property
    def is_contiguous(self) -> bool:
        return isinstance(self.per_row, int)

    def lies_like(self, other: "Layout") -> bool:
        return (self.axis, self.per_row) == (other.axis, other.per_row)

    def split(self, whole: Any) -> "Split":
        cut, per_row = self.cut, self.per_row
        if cut.is_static:
            return Split.of(self, tf.split(whole, [size * per_row for size in cut.sizes], self.axis))
        spans = zip(cut.starts, cut.ends, strict=True)
        return Split.of(self, [self.take(whole, self._entries(start), self._entries(end)) for start, end in spans])

    def take(self, tensor: Any, start: Any, end: Any) -> Any:
        return tensor[(*[slice(None)] * self.axis, slice(start, end))]

    def piece_shape(self, whole: Any, index: int) -> Any:
        """The static shape of a device's piece of `whole`."""
        size = self._entries(self.cut.sizes[index]) if self.cut.is_static and self.is_contiguous else None
        return whole.shape[: self.axis].concatenate([size]).concatenate(whole.shape[self.axis + 1 :])

    def with_rows(self, shape: Any, rows: Any) -> Any:
        """The vector `shape`, for this many rows."""
        size = tf.cast([self._entries(rows)], shape.dtype)
        return tf.concat([shape[: self.axis], size, shape[self.axis + 1 :]], 0)

    def _entries(self, rows: Any) -> Any:
        return rows if self.per_row == 1 else rows * self.per_row


@dataclass(frozen=True)
class Split:
    """A tensor as one piece a device."""

    layout: Layout
    pieces: list[Any]

    @classmethod
    def of(cls, layout: Layout, used: Sequence[Any]) -> "Split":
        """From the pieces of the devices that are used. The others repeat the last."""
        return cls(layout, [*used, *[used[-1]] * (layout.cut.devices - len(used))])

    def join(self) -> Any:
        layout, cut = self.layout, self.layout.cut
        joined = tf.concat(self.pieces[: cut.used], layout.axis)
        return joined if cut.is_static else layout.take(joined, 0, cut.rows * layout.per_row)

    def whole_shape(self, dtype: Any) -> Any:
        return self.layout.with_rows(tf.shape(self.pieces[0], dtype), self.layout.cut.rows)
