"""The rows of a batch that one process computes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefit.backends.torch.parallel.group import Group


@dataclass(frozen=True)
class Window:
    """The rows of a batch that one process computes.

    All windows have one size, so that every process runs the same operations. The last ones therefore begin early, with
    rows that belong to another process. Their results are dropped, and their gradients are zero. A tensor may have
    several entries a row along its axis, as after a reshape.
    """

    group: Group
    rows: int
    """The rows of the whole batch."""
    size: int

    @property
    def start(self) -> int:
        return min(self.group.rank * self.size, self.rows - self.size)

    @property
    def repeats(self) -> int:
        return min(self.group.rank * self.size - self.start, self.size)

    def of(self, whole: Tensor, axis: int) -> Tensor:
        per_row = whole.shape[axis] // self.rows
        return whole.narrow(axis, self.start * per_row, self.size * per_row)

    def without_repeats(self, whole: Tensor, axis: int) -> Tensor:
        """The window of `whole`, with zeros in place of another process's rows."""
        piece = self.of(whole, axis)
        if self.repeats:
            piece = piece.clone()
            piece.narrow(axis, 0, self.repeats * piece.shape[axis] // self.size).zero_()
        return piece

    def gather(self, piece: Tensor, axis: int) -> Tensor:
        own, per_row = piece.movedim(axis, 0), piece.shape[axis] // self.size
        if 0 < self.repeats < self.size:
            own = own.roll(-self.repeats * per_row, 0)
        whole = self.group.gather(own)[: self.rows * per_row].movedim(0, axis)
        return whole if axis == 0 and piece.is_contiguous() else self.empty_whole(piece, axis).copy_(whole)

    def whole_shape(self, shape: tuple[int, ...], axis: int) -> list[int]:
        return [size * self.rows // self.size if index == axis else size for index, size in enumerate(shape)]

    def empty_whole(self, piece: Tensor, axis: int) -> Tensor:
        """An empty whole tensor in the piece's memory layout, which decides which element gets which random number."""
        order = sorted(range(piece.ndim), key=lambda index: -piece.stride()[index])
        return torch.empty_permuted(self.whole_shape(piece.shape, axis), order, dtype=piece.dtype, device=piece.device)
