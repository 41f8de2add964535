"""Follows a size that the graph leaves open back to the tensor that it was taken from."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from surefit.backends.tensorflow.parallel.axes import ELEMENTWISE, require
from surefit.backends.tensorflow.parallel.pieces import Cut, Layout
from surefit.backends.tensorflow.parallel.trace import Trace

_SHAPED_BY_FIRST_OPERAND = (
    *("Fill", "RandomUniform", "RandomStandardNormal", "TruncatedNormal"),
    *("StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessTruncatedNormalV2"),
)


class Sizes:
    """Gives tensors their cuts. Axes that are known to be equally long get the very same one."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._cuts: dict[Any, Cut] = {}

    def layout_along(self, tensor: Any, axis: int) -> Layout:
        """A layout in which `tensor` can be cut along `axis`."""
        source, at = tensor, axis
        while True:
            split = self._trace.splits.get(source.ref())
            if split and split.layout.axis == at and split.layout.is_contiguous:
                return replace(split.layout, axis=axis)
            if source.shape[at] is not None or not (earlier := self._sized_like(source, at)):
                break
            source, at = earlier
        key = source.shape[at] or (source.ref(), at)
        if key not in self._cuts:
            rows = source.shape[at] if (source.shape[at] or 0) > 1 else tf.shape(source)[at]
            self._cuts[key] = Cut(rows, len(self._trace.devices))
        return Layout(self._cuts[key], axis)

    def layout_like(self, tensor: Any, wanted: Layout) -> Layout:
        """The layout of an operand whose axis meets that of `wanted`. If its size is open, it may be broadcast."""
        require(wanted.is_contiguous)
        if wanted.cut.is_static and tensor.shape[wanted.axis] is not None:
            return wanted
        layout = self.layout_along(tensor, wanted.axis)
        require(layout.lies_like(wanted))
        return layout

    def is_stated(self, shape: Any, shaped: Any, layout: Layout) -> bool:
        """Whether the vector `shape` gives `shaped` the rows of `layout`."""
        if layout.cut.is_static:
            return bool(shaped.shape[layout.axis] == layout.cut.rows * layout.per_row)
        source = self._entry(shape, layout.axis)
        return source is not None and replace(self.layout_along(*source), axis=layout.axis) == layout

    def source(self, size: Any) -> tuple[Any, int] | None:
        """The tensor and the axis whose length the scalar `size` is."""
        op = size.op
        if op.type == "Unpack":
            return self._entry(op.inputs[0], size.value_index)
        if op.type == "StridedSlice" and op.get_attr("shrink_axis_mask") == 1:
            begin = tf.get_static_value(op.inputs[1])
            return None if begin is None else self._entry(op.inputs[0], int(begin[0]))
        return None

    def _entry(self, shape: Any, index: int) -> tuple[Any, int] | None:
        """The tensor and the axis whose length is at `index` of the vector `shape`."""
        op = shape.op
        if shape.shape.rank != 1 or not shape.shape[0]:
            return None
        index %= shape.shape[0]
        measured = op.inputs[0] if op.type == "Shape" else self._trace.folded_shapes.get(shape.ref())
        if measured is not None:
            return None if measured.shape.rank is None else (measured, index)
        if op.type == "Pack":
            return self.source(op.inputs[index])
        if op.type == "ConcatV2" and index < (op.inputs[0].shape.num_elements() or 0):
            return self._entry(op.inputs[0], index)
        if op.type == "StridedSlice" and op.get_attr("begin_mask") == 1 and tf.get_static_value(op.inputs[3]) == 1:
            return self._entry(op.inputs[0], index)
        return None

    def _sized_like(self, tensor: Any, axis: int) -> tuple[Any, int] | None:
        """An earlier tensor's axis that is as long, as for the noise that a layer draws in the shape of its input."""
        op = tensor.op
        if op.type in _SHAPED_BY_FIRST_OPERAND:
            return self._entry(op.inputs[0], axis)
        arrays = [operand for operand in op.inputs if operand.shape.rank != 0]
        is_alike = op.type in ELEMENTWISE and len(arrays) == 1 and arrays[0].shape.rank == tensor.shape.rank
        return (arrays[0], axis) if is_alike else None
