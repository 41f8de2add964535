"""Infers the kinds of an operation's results from its operands'. What no rule proves raises `UnprovenError`.

A kind says how a tensor, computed on one device from a piece of the batch, relates to the whole batch's.
"""

import enum
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from surefit.backends.tensorflow.parallel.axes import DESCRIPTIONS, UnprovenError, constant, rank, require

_INTERLEAVED = "interleaved by"


class Rowless(enum.Enum):
    """The kinds of tensor that have no rows. Each says how it relates to the whole batch's tensor."""

    SAME = "equal to it"
    SEEDED = "drawn from the device's own seed, and without rows"
    EMPTY = "a list with nothing in it yet"


SAME, SEEDED, EMPTY = Rowless


@dataclass(frozen=True)
class Rows:
    """A tensor that is the piece's part of the whole one along `axis`, or a list of such tensors."""

    axis: int
    per_row: int | str = 1
    """Entries a row: not 1 after a reshape has merged the rows with later axes. A name is an unknown number."""


@dataclass(frozen=True)
class RowCount:
    """An integer that is `per_row` times the piece's rows, or a shape that holds one at `index`."""

    index: int | None
    per_row: int | str = 1


@dataclass(frozen=True)
class Mixed:
    """A tensor that isn't known to relate to the whole batch's in any way."""

    op_type: str


Kind = Rowless | Rows | RowCount | Mixed


def result_kinds(op: Any, kinds: list[Kind]) -> list[Kind]:
    if op.type.startswith("TensorList") and op.type != "TensorListFromTensor":
        return [_on_list(op, kinds)]
    if set(kinds) <= {SAME, SEEDED}:
        return [SEEDED if SEEDED in kinds else SAME] * len(op.outputs)
    if op.type in ("Identity", "StopGradient"):
        return kinds
    if op.type == "Shape":
        return [RowCount(_rows(kinds[0]).axis, _rows(kinds[0]).per_row)]
    if op.type == "Rank":
        return [SAME]
    if op.type == "Reshape":
        return [_reshape(op, kinds)]
    if op.type in ("SpaceToBatchND", "BatchToSpaceND"):
        return [_dilation(op, kinds)]
    if not any(isinstance(kind, RowCount) for kind in kinds):
        return [_by_labels(op, kinds)] * len(op.outputs)
    if op.type == "Unpack":
        return [_picked(_count(kinds[0]), position) for position in range(len(op.outputs))]
    rule = _random if op.type.startswith(("StatelessRandom", "StatelessTruncated")) else _ON_COUNTS.get(op.type)
    if rule is None:
        raise UnprovenError
    return [rule(op, kinds)]


def _rows(kind: Kind) -> Rows:
    if not isinstance(kind, Rows):
        raise UnprovenError
    return kind


def _count(kind: Kind) -> RowCount:
    if not isinstance(kind, RowCount):
        raise UnprovenError
    return kind


def _shaped_by(kind: Kind) -> Rows:
    """The kind of a tensor whose shape is of this kind."""
    count = _count(kind)
    if count.index is None:
        raise UnprovenError
    return Rows(count.index, count.per_row)


def _by_labels(op: Any, kinds: list[Kind]) -> Rows:
    require(op.type in DESCRIPTIONS)
    described, result = DESCRIPTIONS[op.type](op)
    operands = [
        (tensor, kind, list(labels or ()))
        for tensor, kind, labels in itertools.zip_longest(op.inputs, kinds, described)
    ]
    splits = set()
    for _, kind, labels in operands:
        if kind != SAME:
            rows = _rows(kind)
            require(rows.axis < len(labels))
            splits.add((labels[rows.axis], rows.per_row))
    require(len(splits) == 1)
    ((label, per_row),) = splits
    require(label is not None and list(result).count(label) == 1)
    for tensor, kind, labels in operands:
        require(labels.count(label) <= 1)
        if kind == SAME and label in labels:  # it must be broadcast over the rows
            require(tensor.shape[labels.index(label)] == 1)
    return Rows(list(result).index(label), per_row)


def _reshape(op: Any, kinds: list[Kind]) -> Rows:
    """The rule for a reshape. With the rows first, each row is one stretch of memory, whatever the shape."""
    source = _rows(kinds[0])
    require(source.axis == 0)
    if kinds[1] != SAME:
        result = _shaped_by(kinds[1])
        require(result.axis == 0 and (result == source or not (_is_interleaved(source) or _is_interleaved(result))))
        return result
    require(constant(op.inputs[1], partial=True)[:1] == [-1])
    elements = _number(source.per_row) * _elements_after_rows(op.inputs[0])
    per_row, rest = divmod(elements, _elements_after_rows(op.outputs[0]))
    require(not rest)
    return Rows(0, per_row)


def _dilation(op: Any, kinds: list[Kind]) -> Rows:
    """The rule for a dilated convolution, which repeats the batch for each offset: a row is no longer one stretch."""
    plain, interleaved = Rows(0), Rows(0, f"{_INTERLEAVED} {constant(op.inputs[1])}")
    source, result = (plain, interleaved) if op.type == "SpaceToBatchND" else (interleaved, plain)
    require(kinds == [source, SAME, SAME])
    return result


def _is_interleaved(rows: Rows) -> bool:
    return str(rows.per_row).startswith(_INTERLEAVED)


def _number(per_row: int | str) -> int:
    if not isinstance(per_row, int):
        raise UnprovenError
    return per_row


def _elements_after_rows(tensor: Any) -> int:
    elements = tensor.shape[1:].num_elements()
    require(elements)
    return int(elements)


def _on_list(op: Any, kinds: list[Kind]) -> Kind:
    """The rule for the lists in which a loop reads inputs and collects outputs. An element's shape is only a hint."""
    match op.type, kinds:
        case "TensorListReserve", [_, length] if length == SAME:
            return EMPTY
        case "TensorListGetItem", [held, index, _] if index == SAME and held != EMPTY:
            return held
        case "TensorListSetItem", [held, index, item] if index == SAME and held in (EMPTY, item):
            require(not isinstance(item, RowCount))
            return item
        case "TensorListStack", [held, _] if held != EMPTY:
            return replace(held, axis=held.axis + 1) if isinstance(held, Rows) else held
    raise UnprovenError


def _fill(op: Any, kinds: list[Kind]) -> Kind:
    require(kinds[1] == SAME)
    return _shaped_by(kinds[0])


def _random(op: Any, kinds: list[Kind]) -> Kind:
    """The rule for a random draw. With a fixed seed, every device would draw the same numbers for different rows."""
    require(kinds[1] == SEEDED and all(kind in (SAME, SEEDED) for kind in kinds[2:]))
    require(op.type.endswith(("Uniform", "UniformV2", "Normal", "NormalV2")))  # others take arrays of parameters
    return _shaped_by(kinds[0])


def _repeat(op: Any, kinds: list[Kind]) -> Kind:
    result = _shaped_by(kinds[1])
    axis = result.axis + rank(op.inputs[0]) - rank(op.outputs[0])
    if kinds[0] == SAME:
        require(axis < 0 or op.inputs[0].shape[axis] == 1)
    else:
        require(op.type == "BroadcastTo" and kinds[0] == replace(result, axis=axis))
    return result


def _transposed_convolution(op: Any, kinds: list[Kind]) -> Kind:
    require(kinds == [RowCount(0), SAME, Rows(0)])
    return Rows(0)


def _picked(count: RowCount, positions: int | list[int]) -> Kind:
    """The kind of the elements at `positions` of a shape."""
    require(count.index is not None)
    if isinstance(positions, int):
        return replace(count, index=None) if positions == count.index else SAME
    require(positions.count(count.index) <= 1)  # type: ignore[arg-type]
    return next((replace(count, index=at) for at, position in enumerate(positions) if position == count.index), SAME)


def _slice_shape(op: Any, kinds: list[Kind]) -> Kind:
    (begin,), (end,), (stride,) = map(constant, op.inputs[1:])
    require(op.inputs[0].shape.is_fully_defined() and not op.get_attr("ellipsis_mask") | op.get_attr("new_axis_mask"))
    positions = list(range(op.inputs[0].shape.num_elements()))
    span = slice(None if op.get_attr("begin_mask") else begin, None if op.get_attr("end_mask") else end, stride)
    return _picked(_count(kinds[0]), positions[begin] if op.get_attr("shrink_axis_mask") else positions[span])


def _gather_shape(op: Any, kinds: list[Kind]) -> Kind:
    require(rank(op.inputs[1]) <= 1)
    return _picked(_count(kinds[0]), constant(op.inputs[1]))


def _build_shape(op: Any, kinds: list[Kind]) -> Kind:
    counted = [position for position, kind in enumerate(kinds) if kind != SAME]
    require(len(counted) == 1 and rank(op.outputs[0]) == 1)
    count, before = _count(kinds[counted[0]]), [operand.shape.num_elements() for operand in op.inputs[: counted[0]]]
    require(None not in before)
    return replace(count, index=sum(before) + (count.index or 0))


def _cast_shape(op: Any, kinds: list[Kind]) -> Kind:
    require(op.outputs[0].dtype.name in ("int32", "int64"))
    return kinds[0]


def _multiply_count(op: Any, kinds: list[Kind]) -> Kind:
    which = kinds.index(SAME) if SAME in kinds else 0
    count, factor = _count(kinds[1 - which]), constant(op.inputs[which])
    require(count.index is None and isinstance(factor, int) and factor > 0)
    return RowCount(None, _number(count.per_row) * factor)


def _multiply_shape(op: Any, kinds: list[Kind]) -> Kind:
    require(_count(kinds[0]).index is not None and rank(op.outputs[0]) == 0)
    return RowCount(None, op.name)


_ON_COUNTS: dict[str, Callable[[Any, list[Kind]], Kind]] = {
    "Fill": _fill,
    "BroadcastTo": _repeat,
    "Tile": _repeat,
    "Conv2DBackpropInput": _transposed_convolution,
    "Conv3DBackpropInputV2": _transposed_convolution,
    "StridedSlice": _slice_shape,
    "GatherV2": _gather_shape,
    "Pack": _build_shape,
    "ConcatV2": _build_shape,
    "Cast": _cast_shape,
    "Mul": _multiply_count,
    "Prod": _multiply_shape,
}
