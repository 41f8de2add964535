"""The kernels as one differentiable TensorFlow operation. framework.py describes the functions.

On several devices, a call's `rows` is the function that gives each device its own launch.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from surefit.bridges import tensorflow_launch
from surefit.compat import keras_tensorflow, tensorflow_graphs
from surefit.cpu.processor import usable_cores
from surefit.rnn import reference
from surefit.rnn.place import Place
from surefit.rnn.plan import KernelCall, Wanted
from surefit.rnn.recurrence import Inputs, Results
from surefit.rnn.tuples import filled, flatten, present

NAME, VERSION = "tensorflow", str(tf.__version__)

# Under XLA, their results have a size that only the data decides, which a custom call can't take.
_SIZED_BY_DATA = {"Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff", "XlaSetDynamicDimensionSize"}
_XP = types.SimpleNamespace(einsum=tf.einsum, concatenate=tf.concat, sum=tf.reduce_sum, where=tf.where)

register = tensorflow_launch.register


def place(devices: Sequence[Any]) -> Place:
    specs = [tf.DeviceSpec.from_string(name) for name in devices]
    if specs[0].device_type == "CPU":
        threads = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
        return Place.on_cpu(min(threads, usable_cores()) // len(devices))
    if specs[0].device_type != "GPU" or not tf.test.is_built_with_cuda():
        return Place(f"{specs[0].device_type} of this TensorFlow")
    return Place("gpu", tuple(dict.fromkeys(_ordinals()[spec.device_index or 0] for spec in specs)))


def _ordinals() -> list[int]:
    """CUDA's number for each of TensorFlow's logical GPUs. A script may hide a card, or cut one into several."""
    return [
        int(card.name.rpartition(":")[2])
        for card in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(card) or [None]
    ]


def is_compiling() -> bool:
    return False  # TensorFlow traces by running the code


def why_unfit(sequences: Any) -> str | None:
    if not isinstance(sequences, tf.Tensor) or sequences.shape.rank is None:
        return "its input is not a dense tensor of known rank"
    if not set(tensorflow_graphs.enclosing_functions()) <= keras_tensorflow.STEP_FUNCTIONS:
        return "it is called in the script's own tf.function, whose graph may be exported"
    if not sequences.shape.is_fully_defined() and _SIZED_BY_DATA & tensorflow_graphs.operations_under_xla():
        return "XLA compiles it, and the data may decide the size of its input"
    return None


def recur(call: KernelCall, inputs: Inputs, on_fallback: Callable[[Exception], None]) -> list[Results]:
    inputs = inputs.map(tf.convert_to_tensor, tf.convert_to_tensor)
    if call.rows is None:
        return _launch(call, inputs)

    def launch(batch: Inputs, weights: Inputs) -> list[Results]:
        return _launch(call, tf.nest.map_structure(lambda one, other: other if one is None else one, batch, weights))

    return list(call.rows(launch, inputs.map(lambda array: array, lambda _: None), inputs.map(lambda _: None)))


def _launch(call: KernelCall, inputs: Inputs) -> list[Results]:
    inputs, plan = _with_checked_sizes(inputs), call.kernels.plan
    like_results = tuple(Results(call.return_sequences or None, own.initial) for own in inputs.directions)

    weights = [weight for own in inputs.directions for weight in present(own.weights)]
    taped = Wanted(tensorflow_graphs.is_taped([inputs.sequences]), tensorflow_graphs.is_taped(weights))

    def forward(*tensors: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        results, saved = plan.forward(_XP, call, inputs.with_arrays(tensors), save=call.may_be_differentiated)
        device = results[0].final[0].device

        def gradients(*d_flat: Any) -> list[Any]:
            wanted = Wanted() if tensorflow_graphs.is_in_graph_gradients() else taped
            directions = (own if wanted.weights else own.without_weights() for own in inputs.directions)
            like = Inputs(inputs.sequences if wanted.sequences else None, None, tuple(directions)).differentiable()

            def backward(*both: Any) -> tuple[list[Any], Callable[..., Any]]:
                own, d_results = inputs.with_arrays(both[: len(tensors)]), filled(like_results, both[len(tensors) :])
                with tf.device(device):  # a tape doesn't remember it
                    kept = saved if call.may_be_differentiated else plan.forward(_XP, call, own, save=True)[1]
                    found = present(plan.backward(_XP, call, own, kept, d_results, wanted))
                return found, lambda *dd: _second_derivatives(call, inputs, both, _for_each(inputs, filled(like, dd)))

            found = tensorflow_graphs.call_with_gradient(backward, *tensors, *map(tf.convert_to_tensor, d_flat))
            return _for_each(inputs, filled(like, found))

        return present(tuple(results)), gradients

    return list(filled(like_results, tensorflow_graphs.call_with_gradient(forward, *present(inputs.differentiable()))))


def _for_each(inputs: Inputs, gradients: Inputs) -> list[Any]:
    """A gradient, or None, for each of the arrays that are `differentiable`."""
    pairs = zip(flatten(inputs.differentiable()), flatten(gradients), strict=True)
    return [gradient for array, gradient in pairs if array is not None]


def _with_checked_sizes(inputs: Inputs) -> Inputs:
    """Makes a wrong size raise as the step runs, where the graph leaves it open. A kernel reads raw memory."""
    if all(array.shape.is_fully_defined() for array in present(inputs)):
        return inputs
    sequences = tf.ensure_shape(inputs.sequences, [None, None, inputs.directions[0].kernel.shape[0]])
    rows, steps = keras.ops.shape(sequences)[:2]
    others = Inputs(None, None, inputs.directions).map(lambda array: tf.broadcast_to(array, [rows, *array.shape[1:]]))
    mask = None if inputs.mask is None else tf.broadcast_to(inputs.mask, [rows, steps])
    return Inputs(sequences, mask, others.directions)


def _second_derivatives(call: KernelCall, inputs: Inputs, both: Sequence[Any], dd_tensors: Sequence[Any]) -> Any:
    """The gradients of a backward pass, by its tensors and by the gradients of its results, from the reference."""
    both = [tf.identity(tensor) for tensor in both]  # one tensor may stand in several places
    tensors, d_results = both[: len(dd_tensors)], both[len(dd_tensors) :]
    with tf.GradientTape() as outer:
        outer.watch(both)
        with tf.GradientTape() as inner:
            inner.watch(tensors)
            results = _plain(call, inputs.with_arrays(tensors))
        d_tensors = inner.gradient(results, tensors, d_results, unconnected_gradients="zero")
    pairs = [(d, dd) for d, dd in zip(d_tensors, dd_tensors, strict=True) if dd is not None]
    targets, dd_given = zip(*pairs, strict=True)
    return outer.gradient(list(targets), both, list(dd_given), unconnected_gradients="zero")


def _plain(call: KernelCall, inputs: Inputs) -> list[Any]:
    """The results from the reference, in a loop that needn't know the number of steps."""

    def loop(step: reference.Step, projected: Any, mask: Any, initial: Any, go_backwards: bool) -> Results:
        counts = tf.ones_like(projected[..., 0], tf.bool) if mask is None else mask
        by_step = tf.transpose(projected, (1, 0, 2)), tf.transpose(counts)[..., None]
        states = tf.scan(lambda before, now: step(now[0], now[1], before), by_step, initial, reverse=go_backwards)
        return Results(tf.transpose(states[0], (1, 0, 2)), tuple(one[0 if go_backwards else -1] for one in states))

    return present(reference.recur(_XP, keras.activations.get, call, inputs, loop))


def keep_process_to(place: Place) -> None:
    cards = [tf.config.list_physical_devices("GPU")[ordinal] for ordinal in place.ordinals[:1]]
    tf.config.set_visible_devices(cards, "GPU")
    for card in cards:
        tf.config.experimental.set_memory_growth(card, True)


@contextlib.contextmanager
def computing_on(place: Place, exactly: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(tf.device(f"GPU:{_ordinals().index(place.ordinals[0])}" if place.ordinals else "CPU:0"))
        if exactly:
            allow_tf32 = tf.config.experimental.enable_tensor_float_32_execution
            stack.callback(allow_tf32, tf.config.experimental.tensor_float_32_execution_enabled())
            allow_tf32(False)
        yield


def with_gradients(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def results_and_gradients(arrays: list[Any], *others: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            results = function(arrays, *others)
        return [*function(arrays, *others), *results, *tape.gradient(results, arrays, [one + 1 for one in results])]

    return results_and_gradients


def one_pass(layer: Any, sequences: Any, mask: Any, trains: bool, jit: bool) -> Callable[[], object]:
    def surefit_step(sequences: Any, mask: Any) -> Any:
        if not trains:
            return layer(sequences, mask=mask, training=False)
        with tf.GradientTape() as tape:
            tape.watch(sequences)
            results = keras.tree.flatten(layer(sequences, mask=mask, training=True))
        return tape.gradient(results, [sequences, *(weight.value for weight in layer.trainable_weights)], results)

    traced = tf.function(surefit_step, autograph=False, jit_compile=jit)
    return lambda: (traced(sequences, mask), tf.test.experimental.sync_devices() if "GPU" in sequences.device else None)
