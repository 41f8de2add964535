"""Takes tensors into a split call and out of it, and their gradients the other way, to any order.

Outside, every process has each tensor and its gradient whole. Inside, a tensor with rows is a window of the whole
one. A tensor without rows is whole, but its gradient is only this process's term of a sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefit.backends.torch.parallel.group import Group
from surefit.compat import torch_internals

_Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]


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


def enter(tensor: Tensor, axis: int | None, window: Window) -> Tensor:
    """Takes a whole tensor into a split call. `axis` is the one with the rows, if any."""
    if axis is None:
        return share([tensor], window.group)[0] if tensor.requires_grad else tensor
    return _map(_each(window.of, axis), _each(window.gather, axis), [tensor])[0]


def leave(tensor: Tensor, axis: int | None, window: Window) -> Tensor:
    """Takes a tensor out of a split call, and makes it whole."""
    if axis is None:
        is_first = window.group.rank == 0
        first_term = _each(lambda gradient: gradient if is_first else torch.zeros_like(gradient))
        return _map(list, first_term, [tensor])[0] if tensor.requires_grad else tensor
    return _map(_each(window.gather, axis), _each(window.without_repeats, axis), [tensor])[0]


def share(tensors: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """Does `enter` for many tensors without rows, whose gradients are added up in one collective."""
    return _map(list, group.all_reduce, tensors)


def share_overlapping(tensors: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """Does `share`, but the sum starts as soon as its terms are there, and the backward pass goes on meanwhile."""
    pending: list[Any] = []

    def finish(sums: Sequence[Tensor]) -> Sequence[Tensor]:
        while pending:
            pending.pop().wait()
        return sums

    shared: Sequence[Tensor] = _StartAllReduce.apply(group, pending, *_map(list, finish, tensors))  # type: ignore[no-untyped-call]
    torch_internals.run_when_ready(shared[0].grad_fn)
    return shared


def _each(function: Callable[..., Tensor], *arguments: Any) -> _Map:
    return lambda tensors: [function(tensor, *arguments) for tensor in tensors]


def _map(forward: _Map, backward: _Map, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return forward(tensors)
    mapped: Sequence[Tensor] = _LinearMap.apply(forward, backward, *tensors)  # type: ignore[no-untyped-call]
    return mapped


def _for_those_present(function: _Map, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Maps the gradients that aren't None. An unused weight keeps a gradient of None, as on one device."""
    results = iter(function([gradient for gradient in gradients if gradient is not None]))
    return [None if gradient is None else next(results) for gradient in gradients]


def _map_gradients(forward: _Map, backward: _Map, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    """Maps gradients, one at a time where a vectorised Jacobian passes a stack as one, which no collective takes."""
    stacks = [torch_internals.unbatched(gradient) for gradient in gradients]
    count = max((len(stack) for stack in stacks if stack is not None), default=0)
    if not count:
        return _map(forward, backward, gradients)
    columns = [[one] * count if stack is None else stack.unbind() for one, stack in zip(gradients, stacks, strict=True)]
    mapped = [_map(forward, backward, row) for row in zip(*columns, strict=True)]
    return [torch_internals.batched(torch.stack(column)) for column in zip(*mapped, strict=True)]


class _LinearMap(torch.autograd.Function):
    """A linear map whose derivative is a second one, and the reverse."""

    @staticmethod
    def forward(context: Any, forward: _Map, backward: _Map, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.reverse = backward, forward
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in forward(tensors))  # torch forbids changing a view made here

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        backward, forward = context.reverse
        return None, None, *_for_those_present(lambda present: _map_gradients(backward, forward, present), gradients)


class _StartAllReduce(torch.autograd.Function):
    """The identity, whose backward pass starts an all-reduce and doesn't wait for it."""

    @staticmethod
    def forward(context: Any, group: Group, pending: list[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        context.group, context.pending = group, pending
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        group: Group = context.group

        def start(terms: Sequence[Tensor]) -> Sequence[Tensor]:
            if torch.is_grad_enabled() or any(torch_internals.unbatched(term) is not None for term in terms):
                return _map_gradients(group.all_reduce, list, terms)
            sums, pending = group.start_all_reduce(terms)
            context.pending += pending
            return sums

        return None, None, *_for_those_present(start, gradients)
