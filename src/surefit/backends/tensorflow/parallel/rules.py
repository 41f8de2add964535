"""Proves that an operation can be computed piece by piece, from its description. Otherwise raises `UnprovenError`.

Trying it on sample data would miss a layer that mixes rows only now and then, as one that clips by the batch's norm.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from surefit.backends.tensorflow.parallel.axes import (
    DESCRIPTIONS,
    SHAPE_OPERANDS,
    UnprovenError,
    constant,
    rank,
    require,
)
from surefit.backends.tensorflow.parallel.pieces import Cut, Layout, broadcast
from surefit.backends.tensorflow.parallel.sizes import Sizes


@dataclass(frozen=True)
class Plan:
    """How to compute an operation piece by piece."""

    operands: Sequence[Layout | None]
    """How each operand is cut. With None, every device takes all of it."""
    cut: Cut
    results: Layout | None
    """Where the rows lie in the results. With None, the whole result is the sum of the devices'."""


def plan_for(op: Any, layouts: Sequence[Layout | None], sizes: Sizes) -> Plan:
    """Plans `op`, whose operands have their rows as `layouts` says. The first that can be followed decides."""
    require(not op.op_def.is_stateful and all(output.shape.rank is not None for output in op.outputs))
    if op.type in _RULES:
        return _RULES[op.type](op, layouts[0], sizes)
    require(op.type in DESCRIPTIONS)
    for position, layout in enumerate(layouts):
        with contextlib.suppress(UnprovenError):
            if layout:
                return _by_labels(op, layouts, position, layout, sizes)
    raise UnprovenError


def _by_labels(op: Any, layouts: Sequence[Layout | None], position: int, lead: Layout, sizes: Sizes) -> Plan:
    described, result = DESCRIPTIONS[op.type](op)
    labelled = [list(labels or ()) for _, labels in itertools.zip_longest(op.inputs, described)]
    require(lead.axis < len(labelled[position]))
    label = labelled[position][lead.axis]
    if label is None and op.type in ("Sum", "Mean") and position == 0:
        require(lead.is_contiguous and op.inputs[0].dtype in (tf.float32, tf.float64))  # 16 bits would round each part
        return Plan([lead, None], lead.cut, None)
    require(label is not None and list(result).count(label) == 1)
    axis = list(result).index(label)

    operands: list[Layout | None] = []
    for tensor, layout, labels in zip(op.inputs, layouts, labelled, strict=True):
        require(labels.count(label) <= 1)
        wanted = replace(lead, axis=labels.index(label)) if label in labels else None
        if wanted is None or (layout and layout.lies_like(wanted)):
            operands.append(wanted and layout)
        elif tensor.shape[wanted.axis] == 1:  # it is broadcast over the rows
            operands.append(None)
        else:
            operands.append(sizes.layout_like(tensor, wanted))
    if op.type == "BroadcastTo":  # one row may become many
        require(sizes.is_stated(op.inputs[1], op.outputs[0], replace(lead, axis=axis)))
    if op.type in SHAPE_OPERANDS:
        require(lead.is_contiguous and op.inputs[SHAPE_OPERANDS[op.type]].shape == [rank(op.outputs[0])])
    cut = broadcast([layout.cut for layout in operands if layout])
    return Plan(operands, cut, Layout(cut, axis, lead.per_row))


def _reshape(op: Any, layout: Layout | None, sizes: Sizes) -> Plan:
    """The rule for a reshape. If the axes before the rows stay, so does each row's stretch of memory."""
    if layout is None or not isinstance(layout.per_row, int):
        raise UnprovenError
    before, after, axis, cut = op.inputs[0].shape, op.outputs[0].shape, layout.axis, layout.cut
    require(axis < after.rank and before[:axis].is_fully_defined() and before[:axis] == after[:axis])
    elements = before[axis + 1 :].num_elements(), after[axis + 1 :].num_elements()
    if cut.is_static and after[axis]:
        per_row, rest = divmod(after[axis], cut.rows)
    elif all(elements):
        per_row, rest = divmod(layout.per_row * elements[0], elements[1])
    else:
        per_row, rest = 1, not sizes.is_stated(op.inputs[1], op.outputs[0], Layout(cut, axis))
    require(not rest)
    return Plan([layout, None], cut, Layout(cut, axis, per_row))


def _dilation(op: Any, layout: Layout | None, sizes: Sizes) -> Plan:
    """The rule for a dilated convolution, which repeats the batch for each offset: a row is no longer one stretch."""
    interleaved = f"interleaved by {constant(op.inputs[1])}"
    source, result = (1, interleaved) if op.type == "SpaceToBatchND" else (interleaved, 1)
    if layout is None or (layout.axis, layout.per_row) != (0, source):
        raise UnprovenError
    return Plan([layout, None, None], layout.cut, Layout(layout.cut, 0, result))


_RULES = {"Reshape": _reshape, "SpaceToBatchND": _dilation, "BatchToSpaceND": _dilation}
