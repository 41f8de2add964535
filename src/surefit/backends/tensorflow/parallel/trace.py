"""Watches the one trace of a step, and notes what its graph doesn't show: layers, gradients and folded shapes."""

import contextlib
import string
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from surefit.backends.tensorflow.parallel.pieces import Split
from surefit.compat import keras_common, tensorflow_graphs
from surefit.compat.hooks import Function, Hook, Target

IN_A_FUNCTION = "it computes inside a loop, a branch or a tf.function"

_current: ContextVar["Trace | None"] = ContextVar("surefit_trace", default=None)


@dataclass(frozen=True)
class GradientCall:
    """One call of TensorFlow's own gradient function for an operation."""

    forward: Any
    incoming: Sequence[Any]
    """The gradients by its results."""
    outgoing: Sequence[Any]
    """The gradients by its operands."""
    span: range
    """The positions in the graph of the operations that it made."""


class Trace:
    """The notes on one trace. Tensors are keyed by their `ref()`, and operations by their position in the graph."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.graph, self.devices = tf.compat.v1.get_default_graph(), devices
        self.home: str = tf.no_op().device
        """The device of an operation that the script hasn't placed."""
        self.start = self.position()
        self.owners: dict[int, Any] = {}
        """The innermost layer that made each operation, or None for Surefit's own."""
        self.layer_operands: list[Any] = []
        self.gradients: list[GradientCall] = []
        self.folded_shapes: dict[Any, Any] = {}
        """The tensor behind each constant that `tf.shape` gave."""
        self.whole_layers: dict[Any, str] = {}
        """Each layer that does some of its work on the whole batch, and why."""
        self.splits: dict[Any, Split] = {}
        self.slices: dict[Any, tuple[Any, int]] = {}
        """The whole tensor and the device of each piece that was cut during the trace."""
        self.placed: dict[Any, int] = {}
        """The device of each operation that was traced for one."""
        self.layers: list[Any] = []
        """The layers whose calls are under way."""
        self.device: int | None = None
        """The device for which code is now being traced."""
        self.taped: dict[int, tuple[Any, Any]] = {}
        """Each operation that a tape has recorded, and its attributes, by whose identity the tape names it."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def position(self) -> int:
        return int(self.graph.num_operations())

    def is_building(self) -> bool:
        """Whether new operations go into the step's own graph, and not into a loop, a branch or a function."""
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is self.graph

    def holds(self, value: Any) -> bool:
        return tf.is_symbolic_tensor(value) and value.graph is self.graph

    @contextlib.contextmanager
    def owned_by(self, layer: Any) -> Iterator[None]:
        start = self.position()
        self.layers.append(layer)
        try:
            yield
        finally:
            self.layers.pop()
            for position in range(start, self.position()):
                self.owners.setdefault(position, layer)

    @contextlib.contextmanager
    def on(self, index: int) -> Iterator[None]:
        start, previous, self.device = self.position(), self.device, index
        try:
            with tf.device(self.devices[index]):
                yield
        finally:
            self.device = previous
            self.placed.update(dict.fromkeys(self.graph.get_operations()[start:], index))

    def note_call(self, layer: Any, operands: Any) -> None:
        if self.is_building():
            leaves = keras.tree.flatten(operands)
            self.layer_operands += filter(self.holds, leaves)
            is_innermost = len(keras_common.all_layers(layer)) == 1
            if is_innermost and any(isinstance(leaf, tf.SparseTensor | tf.RaggedTensor) for leaf in leaves):
                self.whole_layers.setdefault(layer, "an input is sparse or ragged")
        elif not (self.layers or tf.executing_eagerly() or keras_common.IN_SYMBOLIC_SCOPE()):
            self.whole_layers.setdefault(layer, IN_A_FUNCTION)


def current_trace() -> Trace | None:
    """The trace of a step that will be split, if new operations go into that step's own graph."""
    trace = _current.get()
    return trace if trace and trace.is_building() else None


def _hook_layer_call(original: Function) -> Function:
    def call(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (trace := _current.get()) is None:
            return original(layer, *arguments, **keywords)
        trace.note_call(layer, (arguments, keywords))
        with trace.owned_by(layer):
            return original(layer, *arguments, **keywords)

    return call


def _hook_shape(original: Function) -> Function:
    def shape(input: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(input, *arguments, **keywords)
        if (trace := current_trace()) and trace.holds(input) and result.op.type == "Const":
            trace.folded_shapes[result.ref()] = input
        return result

    return shape


def _hook_tensordot(original: Function) -> Function:
    """Traces the product of a `Dense` on sequences as one operation. Its reshapes would hide where the rows are."""

    def tensordot(a: Any, b: Any, axes: Any, name: str | None = None) -> Any:
        trace, are_plain = current_trace(), isinstance(axes, list) and all(type(one) is list for one in axes)
        if not (trace and trace.holds(a) and trace.holds(b) and are_plain and axes == [[-1], [0]]):
            return original(a, b, axes, name)
        if a.shape.is_fully_defined() or not (a.shape.rank and b.shape.rank == 2 and a.dtype.is_floating):
            return original(a, b, axes, name)
        kept = string.ascii_uppercase[: a.shape.rank - 1]
        return tf.einsum(f"{kept}i,ij->{kept}j", a, b, name=name)

    return tensordot


def _hook_taping(original: Function) -> Function:
    def record(op_name: str, inputs: Any, attrs: Any, outputs: Any) -> Any:
        if (trace := current_trace()) and attrs and outputs and trace.holds(outputs[0]):
            trace.taped[id(attrs)] = outputs[0].op, attrs
        return original(op_name, inputs, attrs, outputs)

    return record


def _hook_custom_taping(original: Function) -> Function:
    """Makes a custom gradient's operations its layer's. They are proven one by one, like those of the call."""

    def record(
        op_type: str, output_tensors: Any, input_tensors: Any, backward_function: Any, forward_function: Any = None
    ) -> Any:
        if (trace := current_trace()) and trace.layers and backward_function:
            backward_function = trace.owned_by(trace.layers[-1])(backward_function)
        return original(op_type, output_tensors, input_tensors, backward_function, forward_function)

    return record


def _hook_lookup(original: Function) -> Function:
    def lookup(registry: Any, name: str) -> Any:
        function = original(registry, name)
        if not (function and tensorflow_graphs.holds_gradients(registry) and (trace := current_trace())):
            return function

        def noted(op: Any, *incoming: Any) -> Any:
            forward = op if isinstance(op, tf.Operation) else trace.taped.get(id(op.attrs), [None])[0]
            if forward in trace.placed:
                with trace.on(trace.placed[forward]):
                    return function(op, *incoming)
            start, outgoing = trace.position(), function(op, *incoming)
            if forward is not None and forward.type == name:  # the script may have given it another's gradient
                listed = outgoing if isinstance(outgoing, list | tuple) else [outgoing]
                trace.gradients.append(GradientCall(forward, incoming, listed, range(start, trace.position())))
            return outgoing

        return noted

    return lookup


HOOKS: dict[Target, Hook] = {
    keras_common.LAYER_CALL: _hook_layer_call,
    tensorflow_graphs.SHAPE: _hook_shape,
    Target("tensorflow", "tensordot", "a b axes name"): _hook_tensordot,
    tensorflow_graphs.TAPING: _hook_taping,
    tensorflow_graphs.CUSTOM_TAPING: _hook_custom_taping,
    tensorflow_graphs.REGISTRY_LOOKUP: _hook_lookup,
}
