"""How a tensor, computed on one device from a piece of the batch, relates to the one computed from the whole batch."""

import enum
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


class Plain(enum.Enum):
    """The kinds of tensor that have no rows. Each says how it relates to the whole batch's tensor."""

    SAME = "equal to it"
    SEEDED = "drawn from the device's own seed, and without rows"
    EMPTY = "a list with nothing in it yet"


SAME, SEEDED, EMPTY = Plain


@dataclass(frozen=True)
class Rows:
    """A tensor that is the piece's part of the whole one along `axis`, or a list of such tensors."""

    axis: int
    per_row: int | str = 1
    """Entries a row: not 1 after a reshape has merged the rows with later axes. A name is an unknown number."""


@dataclass(frozen=True)
class Count:
    """An integer that is `per_row` times the piece's rows, or a shape that holds one at `index`."""

    index: int | None
    per_row: int | str = 1


@dataclass(frozen=True)
class Mixed:
    """A tensor that isn't known to relate to the whole batch's in any way."""

    op_type: str


Kind = Plain | Rows | Count | Mixed


class UnprovenError(Exception):
    """A rule doesn't apply to these operands."""


def require(condition: object) -> None:
    if not condition:
        raise UnprovenError


def constant(tensor: Any, partial: bool = False) -> Any:
    """A tensor's static value as Python numbers. With `partial`, elements that aren't known are None."""
    value = tf.get_static_value(tensor, partial=partial)
    require(value is not None)
    return value.tolist() if hasattr(value, "tolist") else value


def rank(tensor: Any) -> int:
    require(tensor.shape.rank is not None)
    return int(tensor.shape.rank)
