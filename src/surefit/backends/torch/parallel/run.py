"""Executes a plan: one layer call, on this process's window of the rows."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import torch
from torch import Tensor

from surefit.backends.layer_calls import merge_moments
from surefit.backends.torch.parallel import draws, sharding
from surefit.backends.torch.parallel.calls import CallHandler, LayerCall, replace_tensors, run_with, tensors_of
from surefit.backends.torch.parallel.guard import Guard, blaming
from surefit.backends.torch.parallel.observer import Observer, name_of, signature_of
from surefit.backends.torch.parallel.proof import ExpectedOp, PlanNode
from surefit.backends.torch.parallel.rules import Kind
from surefit.backends.torch.parallel.sharding import Window
from surefit.backends.torch.parallel.trace import MOMENTS
from surefit.backends.torch.parallel.weights import Weights
from surefit.compat import keras_torch, torch_internals
from surefit.compat.hooks import Function


class DeviationError(BaseException):
    """A layer is about to do what wasn't proven. It happens at the same point in every process."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer


@dataclass
class _Cursor:
    """How far a layer has got through its proven events."""

    node: PlanNode
    remaining: Iterator[ExpectedOp | PlanNode]


class Run(CallHandler):
    """One execution of a plan, which checks that each layer does what was proven."""

    def __init__(self, window: Window, weights: Weights, guard: Guard, run_whole: Function) -> None:
        self._window, self._weights, self._guard, self._run_whole = window, weights, guard, run_whole
        self._observer = Observer(self._on_operation, lambda name, _: self._expect(name))
        self._wholes: dict[int, tuple[Tensor, list[int], Tensor]] = {}
        """Each window that was cut from a whole tensor, with its version and that tensor, by the window's `id`."""

    def compute(self, node: PlanNode, call: LayerCall) -> Any:
        """Returns the window's results."""
        window = self._window
        self._cursor = _Cursor(node, iter([node]))
        with self._weights.shared(window.group):
            piece = call.on(lambda operand: self._enter(operand, call.row_axis(operand)))
            return run_with(self, self.call, piece)

    def gather(self, node: PlanNode, results: Any) -> Any:
        axes = self._axes(results, node.results, node)
        return replace_tensors(results, lambda result: self._leave(result, axes[id(result)]))

    def _enter(self, whole: Tensor, axis: int | None) -> Tensor:
        piece = sharding.enter(whole, axis, self._window)
        self._wholes[id(piece)] = piece, torch_internals.versions([piece]), whole
        return piece

    def _leave(self, piece: Tensor, axis: int | None) -> Tensor:
        """Gathers a result. An operand goes out as the tensor that came in, so the caller can take a gradient by it."""
        if (known := self._wholes.get(id(piece))) and known[1] == torch_internals.versions([piece]):
            return known[2]
        return sharding.leave(piece, axis, self._window)

    def call(self, call: LayerCall) -> Any:
        outer, node = self._cursor, next(self._cursor.remaining, None)
        if outer.node.how == "opaque" and node is None:
            return call.run()
        if not isinstance(node, PlanNode) or node.layer is not call.layer:
            raise DeviationError(outer.node.layer)
        if node.runs_scripts_code or outer.node.runs_scripts_code:
            with blaming(node.layer), self._guard.switched(node.runs_scripts_code):
                results = self._run(node, call)
        else:
            results = self._run(node, call)
        if not node.exposed:
            return results
        with self._observer.switched(False):
            return self._expose(node, results)

    def _expose(self, node: PlanNode, results: Any) -> Any:
        axes = self._axes(results, node.results, node)
        exposed = {id(tensor) for position, tensor in enumerate(tensors_of(results)) if position in node.exposed}

        def by_way_of_whole(piece: Tensor) -> Tensor:
            axis = axes[id(piece)]
            return self._enter(self._leave(piece, axis), axis) if id(piece) in exposed else piece

        return replace_tensors(results, by_way_of_whole)

    def _run(self, node: PlanNode, call: LayerCall) -> Any:
        outer = self._cursor
        if node.how == "whole":
            with self._observer.switched(False):
                return self._run_gathered(node, call)
        if call.layer.activity_regularizer is not None:
            raise DeviationError(node.layer)
        if outer.node.how == "watched":  # it may have passed other tensors, on which the proof doesn't hold
            self._observer.unobserved(self._axes, (call.arguments, call.keywords), node.operands, outer.node)
        self._cursor = cursor = _Cursor(node, iter(node.events))
        try:
            if self._observer.is_on == (node.how == "watched"):
                results = call.run()
            else:
                with self._observer.switched(node.how == "watched"):
                    results = call.run()
        finally:
            self._cursor = outer
        if next(cursor.remaining, None):
            raise DeviationError(node.layer)
        return results

    def _run_gathered(self, node: PlanNode, call: LayerCall) -> Any:
        window = self._window
        axes = self._axes((call.arguments, call.keywords), node.operands, self._cursor.node)
        whole = call.on(lambda operand: sharding.leave(operand, axes[id(operand)], window))
        pieces = dict(zip(map(id, whole.tensors), call.tensors, strict=True))
        with self._weights.unshared():
            results = self._run_whole(whole)
        axes = self._axes(results, node.results, self._cursor.node, are_whole=True)

        def cut(result: Tensor) -> Tensor:
            return pieces[id(result)] if id(result) in pieces else sharding.enter(result, axes[id(result)], window)

        return replace_tensors(results, cut)

    def _axes(
        self, structure: Any, kinds: list[Kind], node: PlanNode, are_whole: bool = False
    ) -> dict[int, int | None]:
        """The axis of each tensor's rows, by its `id`. Its shape must be the proven one."""
        tensors = tensors_of(structure)
        shapes = [
            self._window.whole_shape(kind.shape, kind.axis) if are_whole and kind.axis is not None else [*kind.shape]
            for kind in kinds
        ]
        if [[*tensor.shape] for tensor in tensors] != shapes:
            raise DeviationError(node.layer)
        return {id(tensor): kind.axis for tensor, kind in zip(tensors, kinds, strict=True)}

    def moments(self, stock: Function, layer: Any, inputs: Tensor, mask: Tensor | None) -> Any:
        self._expect(MOMENTS)
        window, axes = self._window, keras_torch.reduction_axes(layer)
        with self._observer.switched(False):
            has_rows = window.repeats < window.size
            first = window.repeats * len(inputs) // window.size if has_rows else 0
            inputs, mask = inputs[first:], None if mask is None else keras.ops.convert_to_tensor(mask)[first:]
            mean, variance = stock(inputs, mask)
            if mask is None:
                count = torch.full_like(mean, inputs.numel() // mean.numel())
            else:
                count = mask.bool().unsqueeze(-1).expand_as(inputs).sum(axes).view_as(mean).to(mean.dtype)
            count = count if has_rows else torch.zeros_like(count)
            one_row_each = Window(window.group, window.group.size, 1)
            parts = sharding.leave(torch.stack([count, mean, variance])[None], 0, one_row_each).unbind(1)
            merged = torch.stack(merge_moments(parts[0], parts[1], parts[2], lambda terms: terms.sum(0)))
            return sharding.enter(merged, None, window).unbind()

    def dropout_mask(self, stock: Function, like: Tensor) -> Any:
        if self._cursor.node.how != "opaque":
            return stock(like)
        masks = stock(self._window.empty_whole(like, 0))
        return replace_tensors(masks, lambda mask: self._window.of(mask, 0))

    def note(self, event: str) -> None:
        if self._observer.is_on:
            self._expect(event)

    def _on_operation(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if name_of(operation) and (plan := self._expect(signature_of(operation, arguments, keywords)).draw):
            return draws.draw(operation, arguments, keywords, plan, self._window)
        return operation(*arguments, **keywords)

    def _expect(self, seen: Hashable) -> ExpectedOp:
        expected = next(self._cursor.remaining, None)
        if not isinstance(expected, ExpectedOp) or expected.signature != seen:
            raise DeviationError(self._cursor.node.layer)
        return expected
