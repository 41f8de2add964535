"""Steps on TensorFlow. A fused call reads its batches inside the graph, from the iterator that prefetches them."""

import contextlib
import time
from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf

from surefit.backends.tensorflow import usage
from surefit.backends.tensorflow.step_loop import Loop
from surefit.compat import keras_loop, keras_tensorflow, start_up
from surefit.step_fusion.epoch import Epoch
from surefit.step_fusion.profile import Sample, StepProfile, UnfusableError
from surefit.step_fusion.runner import Runner


class TensorFlowRunner(Runner):
    """Takes the steps of Keras's own step function singly, until it has built a loop for their shape."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._traced = keras_loop.traced_step(function)
        if self._traced is None:
            raise UnfusableError("its step runs eagerly, or the script has replaced it")
        self._reads_in_its_graph = keras_loop.reads_in_its_graph(function)
        self._loops: dict[StepProfile, Loop | None] = {}
        self._reading = self._thread_seconds = self._tracing_seconds = 0.0

    def obstacle(self) -> str | None:
        if start_up.is_deterministic():
            return "`enable_op_determinism` forbids the clock that bounds a fused call"
        return "TensorFlow runs functions eagerly" if tf.config.functions_run_eagerly() else None

    def read(self, epoch: Epoch) -> Any:
        if not hasattr(epoch.batches, "get_next_as_optional"):  # a single batch, which needs no data set
            return next(epoch.batches)
        started = time.monotonic()
        optional = epoch.batches.get_next_as_optional()
        self._reading = time.monotonic() - started
        epoch.call.stopwatch.waiting_for_data += self._reading
        if not optional.has_value():
            raise StopIteration
        return optional.get_value()

    def run(self, epoch: Epoch, source: Any) -> Any:
        if source is epoch and self._reads_in_its_graph:
            with self._booking_traces(epoch):
                if not (epoch.may_fuse and isinstance(epoch.batches, tf.data.Iterator)):  # reading here costs more
                    return self.function(epoch.batches)
                if not epoch.kind:  # the one trace that Keras would make, which serves every shape
                    self._traced.get_concrete_function(keras_tensorflow.batch_spec(epoch.batches))
        if source is epoch:
            try:
                batch = next(epoch)
            except StopIteration:
                if not self._reads_in_its_graph:
                    raise
                # Such a graph does what needs no data before it finds the end: it counts a step, and advances seeds.
                return self.function(epoch.batches)
        elif epoch.call.phase == "predict":  # it reads the batch itself
            (batch,) = source
        else:
            return self.function(source)
        form = self._form(epoch, batch)
        profile = self.profiles.get(form)
        loop = self._loops.get(profile) if profile and not profile.is_refused else None
        if profile and loop and (steps := epoch.steps_on_offer(loop.capacity)) > 1:  # the loop watches the clock
            if epoch.checked_loop is loop or loop.is_current(self._traced, batch):
                epoch.checked_loop = loop
                return self._fused(epoch, loop, profile, batch, steps)
            del self._loops[profile]
            profile = None

        if profile is None:
            outputs, profile = self._first(epoch, batch)
            self.profiles[form] = profile
        else:
            outputs = self._single(epoch, batch)
            if not profile.typical:
                self._sample(epoch, profile)
        if profile not in self._loops and self.profiles.count(profile, epoch):
            predicts = epoch.call.phase == "predict"
            self._loops[profile] = self.build(
                epoch, profile, lambda: Loop(self._traced, epoch.batches, batch, predicts, profile)
            )
        return outputs

    @contextlib.contextmanager
    def _booking_traces(self, epoch: Epoch) -> Iterator[None]:
        if epoch.step:
            yield
            return
        traces, started = self._traced.experimental_get_tracing_count(), time.monotonic()
        yield
        if traces != self._traced.experimental_get_tracing_count():
            self._tracing_seconds = time.monotonic() - started
            epoch.call.stopwatch.compiling += self._tracing_seconds

    def _form(self, epoch: Epoch, batch: Any) -> Hashable:
        """What one loop serves: a kind of iterator, and a shape of batch."""
        epoch.kind = epoch.kind or str(getattr(epoch.batches, "element_spec", None))
        return epoch.kind, *(tuple(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(batch))

    def _single(self, epoch: Epoch, batch: Any) -> Any:
        if epoch.call.batches is not None:
            epoch.call.batches.append(batch)
        outputs = self.function([batch] if epoch.call.phase == "predict" else iter([batch]))
        usage.count(batch)
        return outputs

    def _sample(self, epoch: Epoch, profile: StepProfile) -> None:
        """Times a step. TensorFlow computes in its own threads, so this one's time is Python's or the input's."""
        before, self._thread_seconds, whole = self._thread_seconds, time.thread_time(), self.lap()
        if epoch.step > 1:  # before an epoch's first step lie the callbacks
            stepping = whole - self._reading
            profile.add(Sample(min(self._thread_seconds - before, stepping), max(0.0, self._reading - stepping), whole))

    def _first(self, epoch: Epoch, batch: Any) -> tuple[Any, StepProfile]:
        """Takes a shape's first step. After a few shapes one graph takes them all, but XLA compiles each."""
        traces, on_kernels = self._traced.experimental_get_tracing_count(), epoch.journal.seconds_on_kernels
        self.lap()
        try:
            outputs = self._single(epoch, batch)
        finally:
            seconds = self.lap()
            if epoch.call.model.jit_compile or traces != self._traced.experimental_get_tracing_count():
                epoch.call.stopwatch.compiling += seconds
        seconds -= epoch.journal.seconds_on_kernels - on_kernels  # a loop costs about what the first graph did
        return outputs, StepProfile(
            max([seconds, self._tracing_seconds, *(profile.compile_seconds for profile in self.profiles.values())])
        )

    def _fused(self, epoch: Epoch, loop: Loop, profile: StepProfile, first: Any, most: int) -> Any:
        result = loop.run(epoch.batches, first, most)
        epoch.took(result.steps)
        usage.count(first, result.steps)
        if epoch.call.batches is not None:  # the others never leave the graph
            last = None if result.has_batch else result.batch
            epoch.call.batches += [first, *[None] * (result.steps - 2), last][: result.steps]
        epoch.call.stopwatch.waiting_for_data += float(result.reading_seconds)
        epoch.finite_steps = result.finite_steps
        if result.has_batch:
            epoch.held.append(result.batch)
        elif result.has_read:
            epoch.deferred_error = StopIteration()
        self.judge(epoch, profile, result.steps)
        return result.outputs
