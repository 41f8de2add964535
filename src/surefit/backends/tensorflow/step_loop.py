"""One graph that takes steps for as long as the batches keep their shape."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from surefit.backends.tensorflow import single_threaded
from surefit.compat import tensorflow_data, tensorflow_graphs
from surefit.compat.hooks import Function
from surefit.step_fusion.profile import SECONDS_A_CALL, StepProfile, UnfusableError


class Carried(NamedTuple):
    """What one step of the loop hands to the next."""

    steps: Any
    finite_steps: Any
    reading_seconds: Any
    has_read: Any
    has_batch: Any
    """After the loop, whether a batch of another shape ended the run, and has yet to be used."""
    fits: Any
    batch: Any
    outputs: Any


class Loop:
    """The graph of single steps inside a `tf.while_loop`, which also reads the batches."""

    def __init__(self, traced: Any, iterator: Any, batch: Any, predicts: bool, profile: StepProfile) -> None:
        if not isinstance(iterator, tf.data.Iterator):
            raise UnfusableError("the script's own strategy distributes its batches")
        if not all(leaf is None or isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(batch)):
            raise UnfusableError("its batches aren't dense tensors")
        if any(spec.shape.rank is None for spec in tf.nest.flatten(iterator.element_spec) if hasattr(spec, "shape")):
            raise UnfusableError("its data set doesn't state the rank of its batches")
        self._predicts = predicts
        self._specs = tf.nest.map_structure(lambda leaf: None if leaf is None else tf.TensorSpec(leaf.shape), batch)
        # The graph of the single steps. Tracing again could find other values in the script's Python.
        self._step = traced.get_concrete_function([batch] if predicts else batch)
        self._outputs = _checked_outputs(self._step, predicts)
        rows = max((leaf.shape[0] for leaf in _leaves(batch) if leaf.shape.rank), default=1)
        sizes = (rows * math.prod(leaf.shape[1:]) * leaf.dtype.size for leaf in self._outputs)
        self.capacity = profile.capacity(sum(sizes) if predicts else 0)
        is_suited = single_threaded.suits(self._step)
        self._build(single_threaded.on_one_thread(self._step) if is_suited else self._step, iterator, batch)

    def _build(self, step: Function, iterator: Any, batch: Any) -> None:
        first = [tf.TensorSpec([None] * leaf.shape.rank, leaf.dtype) for leaf in _leaves(batch)]
        self._call_step, function = step, tf.function(self._steps, autograph=False)
        self._graph = function.get_concrete_function(iterator, first, tf.TensorSpec([], tf.int32))
        self.run(iterator, batch, 0)  # no step is taken, so whatever fails here costs the model nothing

    def is_current(self, traced: Any, batch: Any) -> bool:
        """Whether a single step on `batch` would still run the graph in this loop."""
        return traced.get_concrete_function([batch] if self._predicts else batch).graph is self._step.graph

    def run(self, iterator: Any, first: Any, most: int) -> Carried:
        try:
            done: Carried = self._graph(iterator, _leaves(first), tf.constant(most))
        except Exception as error:
            if self._call_step is self._step:
                raise
            if not single_threaded.is_refusal(error):
                error.add_note(single_threaded.NAMES_NO_NODE)
                raise
            self._build(self._step, iterator, first)
            return self.run(iterator, first, most)
        outputs = tf.nest.pack_sequence_as(self._step.structured_outputs, done.outputs)
        return done._replace(steps=int(done.steps), batch=self._packed(done.batch), outputs=outputs)

    def _packed(self, leaves: list[Any]) -> Any:
        remaining = iter(leaves)
        return tf.nest.map_structure(lambda spec: None if spec is None else next(remaining), self._specs)

    def _steps(self, iterator: Any, first: list[Any], most: Any) -> Carried:
        deadline, shapes = tf.timestamp() + SECONDS_A_CALL, [spec.shape for spec in _leaves(self._specs)]

        def one(now: Carried) -> list[Carried]:
            batch = self._packed([tf.ensure_shape(*pair) for pair in zip(now.batch, shapes, strict=True)])
            outputs = self._call_step([batch] if self._predicts else batch)
            flat, finite_steps = tf.nest.flatten(outputs), now.finite_steps
            if isinstance(outputs, dict) and not self._predicts and "loss" in outputs:
                is_finite = tf.reduce_all(tf.math.is_finite(tf.cast(outputs["loss"], tf.float32)))
                finite_steps += tf.cast(is_finite & tf.equal(finite_steps, now.steps), tf.int32)
            # If reading fails, that must not cut a step short.
            with tf.control_dependencies(flat):
                started = tf.timestamp()
            # The loop ends at the first loss that isn't finite, so that its batch can be looked at.
            has_turned = tf.equal(finite_steps, now.steps) & (now.steps > 0)
            reads = (now.steps + 1 < most) & (started < deadline) & ~has_turned
            nothing = False, False, now.batch
            has_batch, fits, leaves = tf.cond(reads, lambda: _read(iterator, shapes, nothing), lambda: nothing)
            with tf.control_dependencies([has_batch]):
                reading = now.reading_seconds + tf.timestamp() - started
            if self._predicts:
                flat = [rows.write(now.steps, new) for rows, new in zip(now.outputs, flat, strict=True)]
            return [Carried(now.steps + 1, finite_steps, reading, reads, has_batch, fits, leaves, flat)]

        blank = [
            tf.TensorArray(leaf.dtype, most, infer_shape=False) if self._predicts else tf.zeros([], leaf.dtype)
            for leaf in self._outputs
        ]
        start = Carried(0, 0, tf.zeros([], tf.float64), False, False, most > 0, first, blank)
        scalar, anything = tf.TensorShape([]), tf.TensorShape(None)
        ranks = [leaf.shape for leaf in first]
        loose = Carried(scalar, scalar, scalar, scalar, scalar, scalar, ranks, [anything] * len(blank))
        (done,) = tf.while_loop(lambda now: now.fits, one, [start], [loose], parallel_iterations=1)
        if self._predicts:
            done = done._replace(outputs=[_joined(rows, done.steps) for rows in done.outputs])
        result: Carried = done
        return result


def _leaves(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]


def _read(iterator: Any, shapes: list[Any], otherwise: Any) -> Any:
    """Whether there is a batch, whether it has `shapes`, and its leaves."""

    def batch() -> Any:
        # Measured here: next to the step, TensorFlow's optimizer infers the sizes from the step's, and drops the test.
        leaves = _leaves(optional.get_value())
        sizes = tf.concat([tf.shape(leaf) for leaf in leaves], 0)
        return True, tf.reduce_all(tf.equal(sizes, [size for shape in shapes for size in shape])), leaves

    optional = iterator.get_next_as_optional()
    return tf.cond(optional.has_value(), batch, lambda: otherwise)


def _joined(rows: Any, steps: Any) -> Any:
    """The steps' predictions. A step may predict any number of rows, so they are concatenated and not stacked."""
    used = tf.raw_ops.TensorListResize(input_handle=rows.flow, size=steps)
    joined = tf.raw_ops.TensorListConcatV2
    return tf.cond(
        steps > 0,
        lambda: joined(input_handle=used, element_shape=-1, leading_dims=[], element_dtype=rows.dtype).tensor,
        lambda: tf.zeros([], rows.dtype),
    )


def _checked_outputs(step: Any, predicts: bool) -> list[Any]:
    if tensorflow_data.calls_python(step):  # which may stop the call, for one
        raise UnfusableError("its step calls back into Python")
    nodes = tensorflow_graphs.all_nodes(step)
    # Such an operation keeps its place in its sequence, and its copy in the loop would start that sequence over.
    if drawn := sorted({node.op for node in nodes if "seed2" in node.attr and not node.op.startswith("CudnnRNN")}):
        raise UnfusableError(f"its step draws with {', '.join(drawn)}, in place of `keras.random`")
    outputs: list[Any] = tf.nest.flatten(step.structured_outputs)
    if not outputs or not all(isinstance(leaf, tf.Tensor) for leaf in outputs):
        raise UnfusableError("its outputs aren't dense tensors")
    if predicts and not all(leaf.shape.rank and leaf.shape[1:].is_fully_defined() for leaf in outputs):
        raise UnfusableError("its predictions aren't rows of one shape")
    return outputs
