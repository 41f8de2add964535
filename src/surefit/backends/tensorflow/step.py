"""Stands in for a strategy. Keras passes each train, test and predict step through its `run`."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from surefit.backends.splitting_findings import report_whole_layers, warn_of_overflows
from surefit.backends.tensorflow import usage
from surefit.backends.tensorflow.parallel import mirrors
from surefit.backends.tensorflow.parallel.devices import Placement
from surefit.backends.tensorflow.parallel.splitting import RetraceHints, Splitter
from surefit.compat import tensorflow_distribute as distribute
from surefit.compat.hooks import Function
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal

_STEP_METHODS = ("train_step", "test_step", "compute_loss")


class SplittingStrategy:
    """Runs a step once on the whole batch, with each layer's call split among the devices where that is exact."""

    def __init__(self, model: Any, placement: Placement, journal: Journal) -> None:
        self._model = model
        self._placement = placement
        self._journal = journal

    def __getattr__(self, name: str) -> Any:
        return getattr(distribute.default_strategy(), name)

    def run(self, step: Function, args: tuple[Any, ...]) -> Any:
        (data,), placement = args, self._placement
        self._warn_of_scaling()
        home = tf.device(placement.devices[0]) if placement.strategy else contextlib.nullcontext()
        with mirrors.as_one_device(placement.strategy), home:
            data = tf.nest.map_structure(_gather, data)
            usage.begin_step(data)
            if len(placement.devices) == 1:
                return step(data)
            if self._model.run_eagerly or self._model.jit_compile or tf.executing_eagerly():
                self._report_not_traced()
                return step(data)
            return self._split(getattr(step, "python_function", step), data)

    def _split(self, step: Function, data: Any) -> Any:
        # Traced whole first, the step builds the model and raises the script's own errors, as it does in stock Keras.
        whole = _traced(step, data)
        try:
            program = self._trace_split(step, data)
        except Exception as error:
            summary, did = (
                f"a step of {self._model.name} can't be split",
                "running it on one device, with the same numbers",
            )
            self._journal.add(finding("step-on-one-device", summary, seen=describe_error(error), did=did))
            program = whole
        return program(data)

    def _trace_split(self, step: Function, data: Any) -> Function:
        hints, splitters = RetraceHints(), list[Splitter]()

        def split_step(data: Any) -> Any:
            splitters.append(splitter := Splitter(self._placement.devices, hints))
            with splitter.active():
                outputs = step(data)
            for output in keras.tree.flatten(outputs):
                splitter.op_placer.check(output)
            return outputs

        while True:
            learnt = len(hints)
            try:
                program = _traced(split_step, data)
            except Exception:
                if len(hints) == learnt:
                    raise
            if len(hints) == learnt:
                self._report_split(splitters[-1])
                return program

    def _report_split(self, splitter: Splitter) -> None:
        usage.note_devices(len(self._placement.devices))
        if splitter.draws_random_numbers:
            summary = f"{self._model.name} draws other random numbers than it would on one device"
            seen = "dropout or noise, which each device draws for its own rows"
            self._journal.add(finding("random-draws-differ", summary, seen=seen))
        if splitter.takes_gradients:
            warn_of_overflows(self._model, self._journal)
        report_whole_layers(self._model, splitter.whole_layers, "the first device", self._journal)

    def _report_not_traced(self) -> None:
        seen, fix = (
            ("it is compiled with XLA, which works on one device", "compile it without `jit_compile=True`")
            if self._model.jit_compile and not self._model.run_eagerly
            else ("it runs eagerly", "compile it without `run_eagerly=True`")
        )
        summary, did = f"{self._model.name} can't be split", "running it on one device, with the same numbers"
        self._journal.add(finding("step-on-one-device", summary, seen=seen, did=did, fix=fix))

    def _warn_of_scaling(self) -> None:
        strategy, kind = self._placement.strategy, type(self._model)
        own = [name for name in _STEP_METHODS if not getattr(kind, name).__module__.startswith("keras.")]
        if own and strategy and strategy.num_replicas_in_sync > 1:
            summary = f"{self._model.name} runs its {' and '.join(own)} once, on the whole batch"
            seen = "code of the script's own in a step, under its own MirroredStrategy"
            self._journal.add(finding("custom-step-sees-whole-batch", summary, seen=seen))


def _traced(step: Function, data: Any) -> Function:
    def surefit_step(data: Any) -> Any:
        return step(data)

    traced: Function = tf.function(surefit_step, autograph=False).get_concrete_function(data)
    return traced


def _gather(value: Any) -> Any:
    """A batch of the script's own distributed data set, in one piece."""
    if not isinstance(value, tf.distribute.DistributedValues):
        return value
    first, *others = value.values
    if isinstance(first, tf.SparseTensor):
        return tf.sparse.concat(0, [first, *others], expand_nonconcat_dims=True)
    if isinstance(first, tf.Tensor):  # an empty replica has zeros for the sizes that aren't fixed
        others = [tf.reshape(other, tf.concat([tf.shape(other)[:1], tf.shape(first)[1:]], 0)) for other in others]
    return tf.concat([first, *others], 0)
