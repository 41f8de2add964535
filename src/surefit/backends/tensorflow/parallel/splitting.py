"""Splits the layer calls of one trace of a step.

The outermost call that can be split is, with all that is inside it. One that can't runs whole, and the calls that it
makes are tried in turn. Consecutive split calls hand their pieces straight on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from surefit.backends.layer_calls import merge_moments
from surefit.backends.tensorflow.parallel.calls import (
    LayerCall,
    RecordingScope,
    hook_function_call,
    is_dense,
    replace_tensors,
    with_attachments,
)
from surefit.backends.tensorflow.parallel.op_placer import OpPlacer, Role
from surefit.backends.tensorflow.parallel.proof import SplitPlan, probe
from surefit.compat import keras_common, keras_tensorflow, tensorflow_graphs
from surefit.compat.hooks import Function, Hook, Target

_current: ContextVar["Splitter | None"] = ContextVar("surefit_splitter", default=None)


@dataclass(frozen=True)
class SplitTensor:
    """A batch as one piece a device, and its number of rows."""

    rows: Any
    pieces: list[Any]


def split_rows(whole: Any, count: int) -> SplitTensor:
    """Splits a batch. A device with no row of its own repeats the last one, since cuDNN refuses an empty batch."""
    # The proof knew no number of rows, so the layer must not see one now.
    rows = tf.compat.v1.placeholder_with_default(tf.shape(whole)[0], [])
    indices = tf.range(count + 1)
    edges = indices * (rows // count) + tf.minimum(indices, rows % count)
    starts, ends = tf.unstack(tf.minimum(edges[:-1], rows - 1)), tf.unstack(edges[1:])
    return SplitTensor(rows, [whole[start:end] for start, end in zip(starts, ends, strict=True)])


def join(split: SplitTensor, static_rows: int | None) -> Any:
    """Concatenates the pieces. Repeated rows are dropped, and so their gradients are zero."""
    producer = split.pieces[0].op
    if producer.type in ("Softmax", "Sigmoid"):
        # Keras's losses look for these operations, to take the logits from them and not to clip.
        logits = join(SplitTensor(split.rows, [piece.op.inputs[0] for piece in split.pieces]), static_rows)
        whole = tf.nn.softmax(logits) if producer.type == "Softmax" else tf.sigmoid(logits)
    else:
        whole = tf.concat(split.pieces, 0)[: split.rows]
    whole.set_shape([static_rows, *split.pieces[0].shape[1:]])
    return whole


class _Unsynchronized:
    """A BatchNormalization with `synchronized` off, since a step has no replicas to synchronize with."""

    synchronized = False

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _whole_moments(
    moments: Callable[..., Any], inputs: SplitTensor, mask: SplitTensor | None, dtype: Any, op_placer: OpPlacer
) -> Any:
    """Returns the whole batch's moments. `moments(inputs, mask)` is Keras's own, and runs on each piece."""
    parts = []
    for index, piece in enumerate(inputs.pieces):
        with op_placer.on(index):
            own_mask = mask and mask.pieces[index]
            size = tf.shape(piece)[0] if mask is None else tf.math.count_nonzero(tf.cast(own_mask, tf.bool))
            is_repeat = index >= inputs.rows
            weight = tf.where(is_repeat, tf.zeros([], dtype), tf.cast(size, dtype))
            mean, variance = moments(tf.cast(piece, dtype), own_mask)
            parts.append((weight + tf.zeros_like(mean), mean, variance))
    counts, means, variances = (tf.stack(column) for column in zip(*parts, strict=True))
    return merge_moments(counts, means, variances, add_up=lambda terms: tf.reduce_sum(terms, 0))


@dataclass
class RetraceHints:
    """Facts that show only late in a trace. A trace that adds one is thrown away, and the next one uses it."""

    whole: dict[Any, str] = field(default_factory=dict)
    """Layers that must run whole, and why."""
    differentiated: set[Any] = field(default_factory=set)
    """Layers with respect to whose result a gradient is taken. Their pieces must not bypass the joined result."""

    def __len__(self) -> int:
        return len(self.whole) + len(self.differentiated)

    def note_leak(self, layer: Any) -> None:
        """Marks a layer that stores a tensor, as in an attribute, for other code to use."""
        self.whole[layer] = "other code uses a tensor that it stores"

    def note_linked_results(self, layer: Any) -> None:
        """Marks a layer with a differentiated result, from which its other results may be computed."""
        self.whole.setdefault(layer, "a gradient is taken by one of its results")


class Splitter:
    """Runs each layer call of one trace on all devices, or whole if it can't be split."""

    def __init__(self, devices: Sequence[str], hints: RetraceHints) -> None:
        self.op_placer = OpPlacer(tf.compat.v1.get_default_graph(), devices, hints.note_leak)
        self.whole_layers: dict[Any, str] = {}
        """Each layer that ran whole, and why."""
        self.draws_random_numbers = self.takes_gradients = False
        self.is_probing = False
        self._hints = hints
        self._joined: dict[Any, tuple[SplitTensor, Any]] = {}
        """The pieces behind a joined tensor, and the layer that made them. An unused join is pruned."""
        self._one_of_several: dict[Any, Any] = {}
        """The layer behind each joined tensor that was returned with others."""
        self._call: LayerCall | None = None
        """The call that is being probed or split."""
        self._splits: dict[Any, SplitTensor] = {}
        self._moments: Any = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.op_placer.graph.device(self.op_placer):
                yield
        finally:
            _current.reset(token)

    def call(self, call: LayerCall) -> Any:
        if self._call or self.op_placer.role is not Role.WHOLE or not (call.batched() or call.has_composite_operand()):
            return call.whole()
        self._call, self._moments = call, None
        try:
            plan = self._plan(call)
            if isinstance(plan, SplitPlan):
                return self._split(call, plan)
        finally:
            self._call = None
        if not _only_connects_layers(call.layer):
            self.whole_layers.setdefault(call.layer, plan)
        return call.whole()

    def _plan(self, call: LayerCall) -> SplitPlan | str:
        if reason := self._hints.whole.get(call.layer):
            return reason
        if tf.compat.v1.get_default_graph() is not self.op_placer.graph or keras_tensorflow.stateless_scope_now():
            return "it is called inside a loop, a branch, a tf.function or a stateless call"
        self.is_probing = True
        try:
            return probe(call)
        finally:
            self.is_probing = False

    def _split(self, call: LayerCall, plan: SplitPlan) -> Any:
        op_placer = self.op_placer
        for tensor in (*call.batched(), *plan.captured):
            op_placer.check(tensor)
        with op_placer.in_role(Role.SPLIT_OR_JOIN):
            splits = self._splits = {whole.ref(): self._pieces_of(whole) for whole in call.batched()}
            originals: dict[Any, Any] = {}
            results, states = [], list[RecordingScope]()
            for index in range(len(op_placer.devices)):
                with op_placer.on(index):
                    operands = {key: tf.identity(split.pieces[index]) for key, split in splits.items()}
                    originals.update({piece.ref(): key.deref() for key, piece in operands.items()})
                    values = [(variable, _starting_value(variable, states)) for variable in call.layer.variables]
                with op_placer.replica(call.layer, index):
                    outputs, state = call.on(operands, values)
                results.append(outputs)
                states.append(state)

            for key, (variable, value) in states[0].updates.items():
                variable.assign(states[-1].updates[key][1] if keras_common.is_seed(variable) else value)
                self.draws_random_numbers |= keras_common.is_seed(variable)
            joined = dict(originals)  # a layer that returns its operand returns the whole one, as it does in stock
            for sources, *pieces in zip(plan.sources, *map(with_attachments, results), strict=True):
                if pieces[0] is not None and pieces[0].ref() not in joined:
                    joined[pieces[0].ref()] = self._join(call.layer, pieces, sources)
            made = [whole for key, whole in joined.items() if key not in originals and whole.dtype.is_floating]
            if len(made) > 1:
                self._one_of_several.update({whole.ref(): call.layer for whole in made})
            return replace_tensors(results[0], lambda piece: joined[piece.ref()])

    def _pieces_of(self, whole: Any) -> SplitTensor:
        """The pieces of `whole`. A new split isn't kept, since a tape that needs it may not be recording yet."""
        if whole.ref() in self._joined:
            return self._joined[whole.ref()][0]
        return split_rows(whole, len(self.op_placer.devices))

    def _join(self, layer: Any, pieces: list[Any], sources: list[Any]) -> Any:
        if not sources:
            return tf.identity(pieces[0])
        # An operand that turns out to have one row is broadcast, here as on each device.
        counts = {id(split.rows): split.rows for split in (self._splits[source.ref()] for source in sources)}
        split = SplitTensor(functools.reduce(tf.maximum, counts.values()), pieces)
        whole = join(split, sources[0].shape[0])
        if layer not in self._hints.differentiated:
            self._joined[whole.ref()] = split, layer
        return whole

    def note_differentiated(self, tensors: Any) -> None:
        self.takes_gradients = True
        for tensor in filter(is_dense, keras.tree.flatten(tensors)):
            self.op_placer.check(tensor)
            if tensor.ref() in self._one_of_several:
                self._hints.note_linked_results(self._one_of_several[tensor.ref()])
            elif tensor.ref() in self._joined:
                self._hints.differentiated.add(self._joined[tensor.ref()][1])

    def moments(self, stock: Function, layer: Any, inputs: Any, mask: Any) -> Any:
        call = self._call
        is_plain = type(layer) is keras.layers.BatchNormalization and layer.axis % inputs.shape.rank != 0
        if call is None or call.layer is not layer or not is_plain or len(call.arguments) != 1:
            return stock(inputs, mask)
        (whole,) = call.arguments
        masks = (call.keywords.get("mask"), getattr(whole, keras_tensorflow.MASK, None))
        whole_mask: Any = next((given for given in masks if given is not None), None)
        if self.is_probing:
            return [tf.compat.v1.placeholder(inputs.dtype, moment.shape) for moment in stock(inputs, mask)]
        if self._moments is None:
            with self.op_placer.in_role(Role.SPLIT_OR_JOIN):
                own, own_mask = self._splits[whole.ref()], None if mask is None else self._splits[whole_mask.ref()]
                self._moments = _whole_moments(stock, own, own_mask, inputs.dtype, self.op_placer)
        return self._moments


def _starting_value(variable: Any, earlier: list[RecordingScope]) -> Any:
    """A variable's value for the next device. A seed goes on from the last device's, so that their draws differ."""
    if earlier and keras_common.is_seed(variable):
        return tf.identity(earlier[-1].get_current_value(variable))
    return tf.identity(keras_tensorflow.stored_value(variable))


def _only_connects_layers(layer: Any) -> bool:
    if isinstance(layer, keras.Function):
        return all(isinstance(operation, keras.Layer) for operation in layer.operations)
    return type(layer) is keras.Sequential


def is_probing() -> bool:
    splitter = _current.get()
    return splitter is not None and splitter.is_probing


def _hook_layer_call(original: Function) -> Function:
    def call(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if splitter := _current.get():
            return splitter.call(LayerCall(layer, original, arguments, keywords))
        return original(layer, *arguments, **keywords)

    return call


def _hook_moments(original: Function) -> Function:
    def moments(layer: Any, inputs: Any, mask: Any) -> Any:
        splitter = _current.get()
        if splitter is None:
            return original(layer, inputs, mask)
        return splitter.moments(functools.partial(original, _Unsynchronized(layer)), layer, inputs, mask)

    return moments


def _hook_watch(original: Function) -> Function:
    """Hooks a function whose second argument is what a derivative is taken with respect to."""

    def watch(first: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        if splitter := _tracing_the_step():
            splitter.note_differentiated(tensor)
        return original(first, tensor, *arguments, **keywords)

    return watch


def _hook_graph_gradients(original: Function) -> Function:
    return lambda ys, xs, *arguments, **keywords: _hook_watch(original)(ys, xs, *arguments, **keywords)


def _hook_gradient(original: Function) -> Function:
    def gradient(tape: Any, target: Any, sources: Any, *arguments: Any, **keywords: Any) -> Any:
        splitter = _tracing_the_step()
        if splitter:
            splitter.note_differentiated(sources)
            for tensor in keras.tree.flatten((target, arguments, keywords)):
                splitter.op_placer.check(tensor)
        with splitter.op_placer.in_role(Role.BACKWARD) if splitter else contextlib.nullcontext():
            return original(tape, target, sources, *arguments, **keywords)

    return gradient


def _tracing_the_step() -> Splitter | None:
    """The splitter, unless this is within a split layer or a gradient."""
    splitter = _current.get()
    return splitter if splitter and splitter.op_placer.role is Role.WHOLE and not splitter.is_probing else None


HOOKS: dict[Target, Hook] = {
    keras_common.LAYER_CALL: _hook_layer_call,
    keras_common.MOMENTS: _hook_moments,
    tensorflow_graphs.FUNCTION_CALL: hook_function_call,
    tensorflow_graphs.GRAPH_GRADIENTS: _hook_graph_gradients,
    tensorflow_graphs.FORWARD_WATCH: _hook_watch,
    Target("tensorflow:GradientTape", "watch", "self tensor"): _hook_watch,
    Target("tensorflow:GradientTape", "gradient"): _hook_gradient,
}
