"""Takes tensors into a split call and out of it, and their gradients the other way, to any order.

Outside, every process has each tensor and its gradient whole. Inside, a tensor with rows is a window of the whole
one. A tensor without rows is whole, but its gradient is only this process's term of a sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surefit.backends.torch.parallel.group import Group
from surefit.backends.torch.parallel.window import Window
from surefit.compat import torch_internals

_Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def enter(tensor: Tensor, axis: int | None, window: Window) -> Tensor:
    """Takes a whole tensor into a split call. `axis` is the one with the rows, if any."""
    if axis is None:
        return share([tensor], window.group)[0] if tensor.requires_grad else tensor
    return _cross(_each(window.of, axis), _each(window.gather, axis), [tensor])[0]


def leave(tensor: Tensor, axis: int | None, window: Window) -> Tensor:
    """Takes a tensor out of a split call, and makes it whole."""
    if axis is None:
        is_first = window.group.rank == 0
        first_term = _each(lambda gradient: gradient if is_first else torch.zeros_like(gradient))
        return _cross(list, first_term, [tensor])[0] if tensor.requires_grad else tensor
    return _cross(_each(window.gather, axis), _each(window.without_repeats, axis), [tensor])[0]


def share(tensors: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """Does `enter` for many tensors without rows, whose gradients are added up in one collective."""
    return _cross(list, group.add_up, tensors)


def share_overlapping(tensors: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """Does `share`, but the sum starts as soon as its terms are there, and the backward pass goes on meanwhile."""
    pending: list[Any] = []

    def finish(sums: Sequence[Tensor]) -> Sequence[Tensor]:
        while pending:
            pending.pop().wait()
        return sums

    shared: Sequence[Tensor] = _StartSum.apply(group, pending, *_cross(list, finish, tensors))  # type: ignore[no-untyped-call]
    torch_internals.run_when_ready(shared[0].grad_fn)
    return shared


def _each(function: Callable[..., Tensor], *arguments: Any) -> _Map:
    return lambda tensors: [function(tensor, *arguments) for tensor in tensors]


def _cross(forward: _Map, backward: _Map, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return forward(tensors)
    crossed: Sequence[Tensor] = _Crossing.apply(forward, backward, *tensors)  # type: ignore[no-untyped-call]
    return crossed


def _for_those_present(function: _Map, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Maps the gradients that aren't None. An unused weight keeps a gradient of None, as on one device."""
    results = iter(function([gradient for gradient in gradients if gradient is not None]))
    return [None if gradient is None else next(results) for gradient in gradients]


def _cross_back(forward: _Map, backward: _Map, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    """Maps gradients. A vectorised Jacobian passes a stack of them as one, which no collective takes: it is undone."""
    stacks = [torch_internals.unbatched(gradient) for gradient in gradients]
    count = max((len(stack) for stack in stacks if stack is not None), default=0)
    if not count:
        return _cross(forward, backward, gradients)
    columns = [[one] * count if stack is None else stack.unbind() for one, stack in zip(gradients, stacks, strict=True)]
    crossed = [_cross(forward, backward, row) for row in zip(*columns, strict=True)]
    return [torch_internals.batched(torch.stack(column)) for column in zip(*crossed, strict=True)]


class _Crossing(torch.autograd.Function):
    """A linear map whose derivative is a second one, and the reverse."""

    @staticmethod
    def forward(context: Any, forward: _Map, backward: _Map, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.reverse = backward, forward
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in forward(tensors))  # torch forbids changing a view made here

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        backward, forward = context.reverse
        return None, None, *_for_those_present(lambda present: _cross_back(backward, forward, present), gradients)


class _StartSum(torch.autograd.Function):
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
                return _cross_back(group.add_up, list, terms)
            sums, pending = group.start_adding_up(terms)
            context.pending += pending
            return sums

        return None, None, *_for_those_present(start, gradients)
