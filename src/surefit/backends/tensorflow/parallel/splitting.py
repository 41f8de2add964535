"""Rewrites the graph of a traced step, in place, so that its layers compute on all devices.

First each operation that is proven gets a copy on each device, and so does its gradient. The copies name any whole
tensor by the traced one. Then whatever the step needs is made to read the copies' results instead, and TensorFlow
prunes what nothing reads. No change alters a value, so the graph is a right one at every point.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from surefit.backends.splitting_findings import SUMS_IN_FLOAT16
from surefit.backends.tensorflow.parallel.axes import SHAPE_OPERANDS, UnprovenError, constant, require
from surefit.backends.tensorflow.parallel.pieces import Cut, Layout, Split
from surefit.backends.tensorflow.parallel.rules import Plan, plan_for
from surefit.backends.tensorflow.parallel.sizes import Sizes
from surefit.backends.tensorflow.parallel.trace import IN_A_FUNCTION, GradientCall, Trace
from surefit.compat import tensorflow_graphs

_MEASURES = ("Shape", "ShapeN", "Size")
_HOST_CALLBACKS = ("PyFunc", "EagerPyFunc")
_RUN_FUNCTIONS = ("While", "If", "Case", "PartitionedCall", "TensorListFromTensor")
_SMALL_CONSTANT = 64  # elements


@dataclass(frozen=True)
class _Copies:
    """An operation's plan, and its copy on each device that is used."""

    plan: Plan
    ops: list[Any]
    divisor: Any = None
    """For a mean over the rows, whose copies are sums: the number of its terms."""


class Splitter:
    """Splits the operations of one trace."""

    def __init__(self, trace: Trace, data: Any) -> None:
        self._trace, self._splits, self._sizes = trace, trace.splits, Sizes(trace)
        self._ops = trace.graph.get_operations()
        self._owners = {self._ops[position]: layer for position, layer in trace.owners.items()}
        self._batches = _batches(trace.layer_operands, data)
        """The whole tensors that are cut where a layer first computes on them."""
        self._copies: dict[Any, _Copies] = {}
        self._cut_up: dict[tuple[Any, Layout], Split] = {}
        self._constants: dict[tuple[Any, int], Any] = {}
        self._replacements: dict[Any, Any] = {}
        self._reasons: dict[Any, tuple[Any, str]] = {}
        """For an operation that stays whole, what to say if the step needs it: its layer, and why."""
        self._needed: set[Any] = set()

    def rewrite(self, outputs: Any) -> Any:
        """Rewrites the graph, and returns what now stands for the step's `outputs`."""
        trace, traced = self._trace, self._ops[self._trace.start :]
        self._copy_all()
        outputs = tf.nest.map_structure(lambda leaf: self._replacement(leaf) if trace.holds(leaf) else leaf, outputs)
        returned = [leaf.op for leaf in tf.nest.flatten(outputs, expand_composites=True) if trace.holds(leaf)]
        self._connect([*returned, *filter(tensorflow_graphs.is_stateful, traced)])
        for op in traced:
            if op in self._needed and op in self._reasons:
                trace.whole_layers.setdefault(*self._reasons[op])
        return outputs

    def devices_used(self) -> int:
        """The number of devices on which the rewritten step computes."""
        return len({op.device for op in self._needed} - {"", self._trace.home} | {self._trace.devices[0]})

    def _copy_all(self) -> None:
        gradients = {call.span.start: call for call in self._trace.gradients if call.span}
        differentiated = {call.forward for call in self._trace.gradients}
        position = self._trace.start
        while position < len(self._ops):
            if call := gradients.pop(position, None):
                made = self._ops[call.span.start : call.span.stop]
                if differentiated.isdisjoint(made):
                    with contextlib.suppress(UnprovenError):
                        self._copy_gradient(call, made)
                    position = call.span.stop
                    continue
                # They have gradients of their own, and so are a forward pass like any other.
                self._owners.update(dict.fromkeys(made, self._owners.get(call.forward)))
            self._visit(self._ops[position])
            position += 1

    def _visit(self, op: Any) -> None:
        trace, layer = self._trace, self._owners.get(op)
        if op.type == "IdentityN":
            pairs = zip(op.inputs, op.outputs, strict=True)
            self._splits.update({new.ref(): self._splits[old.ref()] for old, new in pairs if old.ref() in self._splits})
        if op in trace.placed or op.device != trace.home or self._follow_operands(op) or op.type == "IdentityN":
            return
        if layer is None and (op.type != "AddN" or op in self._owners):  # a tape adds up gradients with AddN
            return
        layouts = [self._layout(operand) for operand in op.inputs]
        if not any(layouts) or op.type in _MEASURES:
            return
        try:
            self._copy(op, plan_for(op, layouts, self._sizes))
        except UnprovenError:
            if layer is not None and not any(operand.dtype == tf.resource for operand in op.inputs):
                self._reasons[op] = layer, _reason(op)
            elif layer is not None and op.type.endswith(_RUN_FUNCTIONS):
                self._reasons[op] = layer, IN_A_FUNCTION

    def _follow_operands(self, op: Any) -> bool:
        """Places an operation of a recurrent loop's backward pass, which a tape makes outside any device's scope."""
        placed = self._trace.placed
        indices = {placed[operand.op] for operand in op.inputs if operand.op in placed}
        if len(indices) != 1:
            return False
        placed[op] = indices.pop()
        tensorflow_graphs.set_device(op, self._trace.devices[placed[op]])
        return True

    def _layout(self, tensor: Any) -> Layout | None:
        if split := self._splits.get(tensor.ref()):
            return split.layout
        return self._sizes.layout_along(tensor, 0) if tensor.ref() in self._batches else None

    def _pieces(self, tensor: Any, layout: Layout | None) -> list[Any]:
        """What each device reads for `tensor`."""
        if layout is None:
            return [self._near(tensor, index) for index in range(len(self._trace.devices))]
        split = self._splits.get(tensor.ref())
        if split and split.layout.lies_like(layout):
            return split.pieces
        require(layout.is_contiguous)
        if (key := (tensor.ref(), layout)) not in self._cut_up:
            self._cut_up[key] = layout.split(tensor)
        return self._cut_up[key].pieces

    def _near(self, tensor: Any, index: int) -> Any:
        """`tensor`, or a device's own copy of a small constant, which would otherwise be sent there in each step."""
        if tensor.op.type != "Const" or tensor.shape.num_elements() > _SMALL_CONSTANT:
            return tensor
        if (key := (tensor.ref(), index)) not in self._constants:
            with self._on(index):
                self._constants[key] = tensorflow_graphs.copy_op(tensor.op, []).outputs[0]
        return self._constants[key]

    def _on(self, index: int) -> Any:
        return tf.device(self._trace.devices[index])

    def _copy(self, op: Any, plan: Plan) -> None:
        operands = list(map(self._pieces, op.inputs, plan.operands))
        is_mean, layout, copies = plan.results is None and op.type == "Mean", plan.results, []
        effects = list(filter(tensorflow_graphs.is_stateful, op.control_inputs))
        for index in range(plan.cut.used):
            with self._on(index), tf.control_dependencies(effects):
                own = [pieces[index] for pieces in operands]
                if layout and (at := SHAPE_OPERANDS.get(op.type)) is not None:
                    own[at] = _piece_shape(own[at], op.outputs[0], layout, index)
                op_type = "Sum" if is_mean else op.type
                copies.append(copy := tensorflow_graphs.copy_op(op, own, op_type))
            for whole, piece in zip(op.outputs, copy.outputs, strict=True):
                piece.set_shape(layout.piece_shape(whole, index) if layout else whole.shape)
        divisor = _terms_of_mean(op) if is_mean else None
        self._copies[op] = _Copies(plan, copies, divisor)
        for whole, *pieces in zip(op.outputs, *(copy.outputs for copy in copies), strict=True):
            if layout:
                self._splits[whole.ref()] = Split.of(layout, pieces)
            else:
                total = plan.cut.add_up(pieces)
                self._replacements[whole.ref()] = total / divisor if is_mean else total

    def _copy_gradient(self, call: GradientCall, made: list[Any]) -> None:
        """Differentiates each copy of an operation. If that treats rows apart, then so does its gradient."""
        copies, own_ops = self._copies.get(call.forward), set(made)
        results = {at: one for at, one in enumerate(call.outgoing) if self._trace.holds(one) and one.op in own_ops}
        if not (copies and results and all(one is None or self._trace.holds(one) for one in call.incoming)):
            return
        plan, parts = copies.plan, []
        scaled = call.incoming if copies.divisor is None else [call.incoming[0] / copies.divisor]
        incoming = [None if one is None else self._pieces(one, plan.results) for one in scaled]
        for index, copy in enumerate(copies.ops):
            with self._on(index), tf.name_scope(made[0].name):
                parts.append(tensorflow_graphs.gradients_of(copy, [pieces and pieces[index] for pieces in incoming]))

        for at, result in results.items():
            layout, own = plan.operands[at], [part[at] for part in parts]
            may_be_broadcast = layout and layout.cut is not plan.cut and not layout.cut.is_static
            if not all(map(self._trace.holds, own)):
                continue
            if result.dtype == tf.float16 and (layout is None or may_be_broadcast):
                # A device's part may overflow where the sum doesn't, or the reverse, and that decides if a step counts.
                if (layer := self._owners.get(call.forward)) is not None:
                    self._reasons[result.op] = layer, SUMS_IN_FLOAT16
            elif layout is None:
                self._replacements[result.ref()] = plan.cut.add_up(own)
            else:
                pieces = self._unbroadcast(own, layout, plan.cut) if may_be_broadcast else own
                self._splits[result.ref()] = Split.of(layout, pieces)

    def _unbroadcast(self, gradients: list[Any], layout: Layout, cut: Cut) -> list[Any]:
        """The pieces of the gradient by an operand that may turn out to have one row, where the result has `cut`'s."""
        firsts = [layout.take(gradient, 0, 1) for gradient in self._each_on_its_device(gradients)]
        total, has_all_rows = cut.add_up(firsts), tf.equal(layout.cut.rows, cut.rows)
        return [tf.where(has_all_rows, gradient, total) for gradient in self._each_on_its_device(gradients)]

    def _each_on_its_device(self, pieces: Sequence[Any]) -> Iterator[Any]:
        for index, piece in enumerate(pieces):
            with self._on(index):
                yield piece

    def _connect(self, roots: Iterable[Any]) -> None:
        """Has `roots`, and all that they need, read the copies' results."""
        pending = list(roots)
        while pending:
            if (op := pending.pop()) not in self._needed:
                self._needed.add(op)
                for position, operand in enumerate(list(op.inputs)):
                    if (replacement := self._replacement(operand)) is not operand:
                        tensorflow_graphs.set_operand(op, position, replacement)
                    pending.append(replacement.op)
                pending += op.control_inputs

    def _replacement(self, tensor: Any) -> Any:
        """What has the value of `tensor` in the rewritten graph."""
        op, key = tensor.op, tensor.ref()
        # It ends a custom gradient, and would need all its operands.
        if op.type == "IdentityN" and not op.control_inputs:
            return self._replacement(op.inputs[tensor.value_index])
        if key in self._trace.slices:
            whole, index = self._trace.slices[key]
            split = self._splits.get(whole.ref())
            is_alike = split and (split.layout.axis, split.layout.per_row) == (0, 1)
            return self._replacement(split.pieces[index]) if split and is_alike else tensor
        if key not in self._replacements:
            source = op.inputs[tensor.value_index] if op.type in _MEASURES else tensor
            split = self._splits.get(source.ref())
            if not (split and split.layout.is_contiguous):
                return tensor
            if source is tensor:
                self._replacements[key] = split.join()
            else:
                shape = split.whole_shape(tensor.dtype)
                self._replacements[key] = tf.reduce_prod(shape) if op.type == "Size" else shape
        self._replacements[key].set_shape(tensor.shape)
        return self._replacements[key]


def _batches(operands: list[Any], data: Any) -> set[Any]:
    """Those of the layers' operands that seem to have rows first. A wrong guess costs only time."""
    given = {leaf.shape[0] for leaf in tf.nest.flatten(data) if isinstance(leaf, tf.Tensor) and leaf.shape.rank}

    def has_rows(size: int | None) -> bool:
        return size is None or (size > 1 and any(rows is None or (rows > 1 and size % rows == 0) for rows in given))

    numbers = (one for one in operands if one.dtype.is_floating or one.dtype.is_integer or one.dtype.is_bool)
    return {one.ref() for one in numbers if one.shape.rank and has_rows(one.shape[0])}


def _piece_shape(shape: Any, whole: Any, layout: Layout, index: int) -> Any:
    """For one device, the operand `shape` that states the shape of `whole`."""
    static = layout.piece_shape(whole, index)
    if static.is_fully_defined():
        return tf.constant(static.as_list(), shape.dtype)
    return layout.with_rows(shape, layout.cut.sizes[index])


def _terms_of_mean(op: Any) -> Any:
    operand, axes = op.inputs[0], tf.nest.flatten(constant(op.inputs[1]))
    sizes = tf.gather(tf.shape(operand, tf.int64), sorted({axis % operand.shape.rank for axis in axes}))
    return tf.cast(tf.reduce_prod(sizes), operand.dtype)


def _reason(op: Any) -> str:
    if op.type.endswith(_RUN_FUNCTIONS):
        return IN_A_FUNCTION
    if op.type in _HOST_CALLBACKS or op.type == "StringFormat":
        return "it prints the batch or hands it to Python, which must happen once"
    return f"its {op.type} may mix rows"
