"""Where a tensor has its rows, as read from its shapes in two traces with different numbers of rows."""

from dataclasses import dataclass
from typing import Any

from surefit.backends.torch.parallel.trace import Seen


class UnprovenError(Exception):
    """A call can't be proven to treat rows apart. The argument, if any, says why."""


def require(condition: object, *why: str) -> None:
    if not condition:
        raise UnprovenError(*why)


@dataclass(frozen=True)
class Kind:
    """A tensor's shape and the axis of its rows. Without an axis, it is the same whichever rows the call gets."""

    shape: tuple[int, ...]
    """The shape in the smaller trace."""
    axis: int | None = None
    per_row: int = 0
    """Entries a row: above 1 where a reshape has merged the rows with the axes after them."""

    @property
    def from_end(self) -> int | None:
        return None if self.axis is None else len(self.shape) - self.axis


class Varies:
    """A value that isn't a tensor and changes with the number of rows."""


@dataclass(frozen=True)
class Sizes:
    """The numbers of rows in a call's two traces."""

    small: int
    large: int

    def pair(self, small: Any, large: Any) -> Any:
        """Merges a value from the two traces into one. A tensor becomes a `Kind`."""
        if isinstance(small, list):
            require(isinstance(large, list) and len(small) == len(large))
            return list(map(self.pair, small, large))
        if isinstance(small, Seen):
            require(isinstance(large, Seen) and (small.dtype, small.origin) == (large.dtype, large.origin))
            return self._kind(small, large)
        return small if small == large or (small != small and large != large) else Varies

    def _kind(self, small: Seen, large: Seen) -> Kind:
        require(len(small.shape) == len(large.shape))
        axes = [axis for axis, size in enumerate(small.shape) if size != large.shape[axis]]
        if not axes:
            return Kind(small.shape)
        per_row = small.shape[axes[0]] // self.small
        require(len(axes) == 1 and small.origin is None)
        require((small.shape[axes[0]], large.shape[axes[0]]) == (per_row * self.small, per_row * self.large))
        return Kind(small.shape, axes[0], per_row)


def flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list) else [value]


def with_rows(value: Any) -> list[Kind]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, Kind) and leaf.axis is not None]
