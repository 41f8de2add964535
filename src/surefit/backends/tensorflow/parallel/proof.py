"""Follows the rows through a graph, to prove that computing it piece by piece gives the whole batch's result.

Trying it on sample data would miss a layer that mixes rows only now and then, as one that clips by the batch's norm.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from surefit.backends.tensorflow.parallel.kinds import EMPTY, SAME, Kind, Mixed, Rows, UnprovenError, require
from surefit.backends.tensorflow.parallel.rules import result_kinds
from surefit.compat import tensorflow_graphs

_READS = {
    "ReadVariableOp",
    "ResourceGather",
    "VariableShape",
    "LookupTableFindV2",
    "LookupTableSizeV2",
    "CheckNumerics",
}
_WATCHES = {"PyFunc", "EagerPyFunc", "PrintV2"}  # they run on each device, as under a strategy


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
        if op.type in _WATCHES:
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
