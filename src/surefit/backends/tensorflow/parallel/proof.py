"""Proves that computing a layer call piece by piece gives the whole batch's result, from the call's graph.

Trying it on sample data would miss a layer that mixes rows only now and then, as one that clips by the batch's norm.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import keras
import tensorflow as tf

from surefit.backends.tensorflow.parallel.axes import UnprovenError, require
from surefit.backends.tensorflow.parallel.calls import LayerCall, is_dense, with_attachments
from surefit.backends.tensorflow.parallel.rules import EMPTY, SAME, SEEDED, Kind, Mixed, Rows, result_kinds
from surefit.compat import tensorflow_graphs
from surefit.compat.keras_common import all_layers, is_seed
from surefit.findings import describe_error

Result = TypeVar("Result")

_ONLY_RESHAPES = {"Reshape", "Identity", "EnsureShape", "ExpandDims", "Squeeze", "BroadcastTo"}
_NEEDS_NO_VALUES = {"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}
_READS = {
    *("ReadVariableOp", "ResourceGather", "VariableShape"),
    *("LookupTableFindV2", "LookupTableSizeV2", "CheckNumerics"),
}
_HOST_CALLBACKS = {"PyFunc", "EagerPyFunc", "PrintV2"}  # they run on each device, as under a strategy


@dataclass(frozen=True)
class SplitPlan:
    """How to split a layer call that is proven to treat rows apart."""

    sources: list[list[Any]]
    """The operands that the rows of each result and attachment come from. With none, it has no rows."""
    captured: list[Any]
    """What the call took from the step's graph, other than its cut operands."""
    arithmetic: Counter[Any] | None
    """What the call computes with an unknown number of rows, if the script's own code could see that number."""


def probe(call: LayerCall) -> SplitPlan | str:
    """Returns how to split `call`, or why it must run whole. It traces the call in a scratch graph that never runs."""
    if call.has_composite_operand():
        return "an input is sparse or ragged"
    try:
        plan = _in_scratch_graph(_plan_call, call)
        arithmetic = plan.arithmetic if isinstance(plan, SplitPlan) else None
        if arithmetic is not None and arithmetic != _in_scratch_graph(_arithmetic_with_fixed_rows, call):
            return "it computes something else when it knows the number of rows"
    except EffectError as error:
        return f"its {error} operation has an effect"
    except Exception as error:
        return f"it fails without a fixed number of rows ({describe_error(error)[:120]})"
    return plan


def _in_scratch_graph(work: Callable[[LayerCall], Result], call: LayerCall) -> Result:
    results = []
    tf.function(lambda: results.append(work(call)), autograph=False).get_concrete_function()
    return results[0]


def _arithmetic_with_fixed_rows(call: LayerCall) -> Counter[Any]:
    operands = {whole.ref(): tf.compat.v1.placeholder(whole.dtype, whole.shape) for whole in call.batched()}
    call.on(operands, [])
    return _arithmetic(tf.compat.v1.get_default_graph(), list(operands.values()))


def _plan_call(call: LayerCall) -> SplitPlan | str:
    graph, placeholder = tf.compat.v1.get_default_graph(), tf.compat.v1.placeholder
    operands = [(whole, placeholder(whole.dtype, [None, *whole.shape[1:]])) for whole in call.batched()]
    seeds = [(seed, placeholder(seed.dtype, seed.shape)) for seed in call.layer.variables if is_seed(seed)]
    outputs, state = call.on({whole.ref(): piece for whole, piece in operands}, seeds)
    may_see_rows = call.batched()[0].shape[0] is not None and _has_scripts_own_code(call.layer)
    arithmetic = _arithmetic(graph, [piece for _, piece in operands]) if may_see_rows else None
    if state.losses:
        return "it adds a loss"
    proof = Proof(graph, [*((piece, Rows(0)) for _, piece in operands), *((value, SEEDED) for _, value in seeds)])

    for variable, value in state.updates.values():
        if getattr(value, "graph", graph) is not graph:
            return "it changes state inside a loop or a branch"
        if proof.kind(value) != (SEEDED if is_seed(variable) else SAME):
            return "it has no seed generator of its own" if is_seed(variable) else "it keeps state from the batch"
    sources = []
    for result in with_attachments(outputs):
        if result is not None and not is_dense(result):
            return "a result is not a dense tensor"
        kind = SAME if result is None else proof.kind(result)
        if isinstance(kind, Mixed):
            return f"its {kind.op_type} may mix rows"
        if kind not in (SAME, Rows(0)):
            return "a result doesn't have the rows first"
        reached = frozenset() if result is None else proof.origins(result)
        sources.append([whole for whole, piece in operands if piece.name in reached])
    return SplitPlan(sources, list(graph.external_captures), arithmetic)


def _has_scripts_own_code(layer: Any) -> bool:
    kinds = map(type, all_layers(layer))
    return any(kind is keras.layers.Lambda or not kind.__module__.startswith("keras.") for kind in kinds)


def _arithmetic(graph: Any, operands: list[Any]) -> Counter[Any]:
    """Counts the operations on the operands' values, with their constant factors. Those on shapes are left out."""
    reached, found = {operand.name for operand in operands}, Counter[Any]()
    for op in graph.get_operations():
        if op.type not in _NEEDS_NO_VALUES and any(operand.name in reached for operand in op.inputs):
            reached.update(output.name for output in op.outputs)
            scalars = [x for x in op.inputs if x.dtype.is_floating and x.shape.rank == 0 and x.name not in reached]
            if op.type not in _ONLY_RESHAPES:
                found[op.type, *(repr(tf.get_static_value(scalar)) for scalar in scalars)] += 1
    return found


class EffectError(Exception):
    """The graph does something that must happen once. The argument is the operation's type."""


class Proof:
    """The kind of every tensor in a graph, inferred from those of its inputs."""

    def __init__(self, graph: Any, given: Sequence[tuple[Any, Kind]]) -> None:
        """Infers the kinds. Placeholders that aren't in `given` are the same on every device."""
        self._graph = graph
        self._kinds = {tensor.name: kind for tensor, kind in given}
        self._origins = {tensor.name: frozenset([tensor.name]) for tensor, kind in given if kind != SAME}
        self._is_in_gradient = False
        self._follow(graph.get_operations())

    def kind(self, tensor: Any) -> Kind:
        return self._kinds[tensor.name] if tensor.graph is self._graph else SAME

    def origins(self, tensor: Any) -> frozenset[str]:
        """The names of the given tensors that its rows, or its count of rows, come from."""
        return frozenset() if self.kind(tensor) == SAME else self._origins[tensor.name]

    def _follow(self, ops: list[Any]) -> None:
        for op in ops:
            origins = frozenset[str]().union(*map(self.origins, op.inputs))
            for output, kind in zip(op.outputs, self._results(op), strict=True):
                self._kinds.setdefault(output.name, kind)
                self._origins.setdefault(output.name, origins)

    def _results(self, op: Any) -> list[Kind]:
        kinds = [self._kinds[operand.name] for operand in op.inputs]
        mixed: list[Kind] = [next((kind for kind in kinds if isinstance(kind, Mixed)), Mixed(op.type))]
        if op.type in ("While", "StatelessWhile"):
            return _loop(op, kinds)
        if op.type in ("If", "StatelessIf"):
            results = list(map(_either, *(_call(branch, kinds[1:]) for branch in tensorflow_graphs.branches(op))))
            return results if kinds[0] == SAME else mixed * len(op.outputs)
        if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            return _call(tensorflow_graphs.called_function(op), kinds)
        if op.type == "IdentityN":
            return kinds if self._gradient_keeps_rows(op, kinds) else [Mixed("custom gradient")] * len(kinds)
        if op.type in _HOST_CALLBACKS:
            return mixed * len(op.outputs)
        if op.op_def.is_stateful and op.type not in _READS and not (op.type == "Assert" and set(kinds) == {SAME}):
            raise EffectError(op.type)
        try:
            require(not any(isinstance(kind, Mixed) for kind in kinds))
            # Another operand may have another number of rows, and so be cut at other places.
            require(op.type != "Reshape" or self.origins(op.inputs[1]) <= self.origins(op.inputs[0]))
            return result_kinds(op, kinds)
        except UnprovenError:
            return mixed * len(op.outputs)

    def _gradient_keeps_rows(self, op: Any, kinds: list[Kind]) -> bool:
        """Whether a `tf.custom_gradient`'s backward pass, which may be any code, treats rows apart.

        `op` is the IdentityN of its results and operands, in which it ends.
        """
        backward = tensorflow_graphs.custom_gradient(op)
        if backward is None:
            return True
        if self._is_in_gradient or any(operand.dtype == tf.resource for operand in op.inputs):
            return False
        known = len(self._graph.get_operations())
        with self._graph.as_default():
            incoming = [tf.compat.v1.placeholder(output.dtype, output.shape) for output in op.outputs]
            outgoing = backward(op, *incoming)
        self._kinds.update({tensor.name: kind for tensor, kind in zip(incoming, kinds, strict=True)})
        self._origins.update({new.name: self.origins(old) for new, old in zip(incoming, op.inputs, strict=True)})
        self._is_in_gradient = True  # a gradient that calls its own function would be followed for ever
        self._follow(self._graph.get_operations()[known:])
        self._is_in_gradient = False
        return all(
            tf.get_static_value(operand) is not None or (isinstance(kind, Rows) and self.kind(gradient) == kind)
            for operand, kind, gradient in zip(op.inputs, kinds, outgoing, strict=True)
            if gradient is not None
        )


def _call(function: Any, kinds: list[Kind]) -> list[Kind]:
    proof = Proof(function, list(zip(function.inputs, kinds, strict=True)))
    return [proof.kind(output) for output in function.outputs]


def _either(first: Kind, second: Kind) -> Kind:
    if isinstance(first, Mixed) or second in (first, EMPTY):
        return first
    return second if isinstance(second, Mixed) or first == EMPTY else Mixed("loop or branch")


def _loop(op: Any, kinds: list[Kind]) -> list[Kind]:
    condition, body = tensorflow_graphs.loop_parts(op)
    while (widened := list(map(_either, kinds, _call(body, kinds)))) != kinds:
        kinds = widened
    return kinds if _call(condition, kinds) == [SAME] else [Mixed("loop condition")] * len(kinds)
