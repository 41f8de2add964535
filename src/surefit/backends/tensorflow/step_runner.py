"""Steps on TensorFlow. A fused call reads its batches inside the graph, from the iterator that prefetches them."""

import time
from collections.abc import Hashable
from typing import Any

import keras
import tensorflow as tf
from packaging.version import Version

from surefit.backends.tensorflow.step_loop import Loop
from surefit.compat import hooks, keras_loop
from surefit.step_fusion.epoch import Epoch
from surefit.step_fusion.profile import Sample, StepProfile, UnfusableError
from surefit.step_fusion.runner import Runner


class TensorFlowRunner(Runner):
    def __init__(self, function: Any, traced: Any) -> None:
        super().__init__(function)
        self._traced = traced
        self._loops: dict[StepProfile, Loop | None] = {}
        self._reading = self._thread_seconds = 0.0

    def obstacle(self) -> str | None:
        return "TensorFlow runs functions eagerly" if tf.config.functions_run_eagerly() else None

    def read(self, epoch: Epoch) -> Any:
        started = time.monotonic()
        optional = epoch.batches.get_next_as_optional()
        self._reading = time.monotonic() - started
        epoch.call.watch.waiting_for_data += self._reading
        if not optional.has_value():
            raise StopIteration
        return optional.get_value()

    def run(self, epoch: Epoch, source: Any) -> Any:
        if source is epoch:
            batch = next(epoch)
        elif epoch.call.phase == "predict":  # it reads the batch itself
            (batch,) = source
        else:
            return self.function(source)
        form = self._form(epoch, batch)
        profile = self.profiles.get(form)
        loop = self._loops.get(profile) if profile and not profile.is_refused else None
        if profile and loop and (steps := epoch.steps_on_offer(profile.steps_a_call(loop.capacity))) > 1:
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

    def _form(self, epoch: Epoch, batch: Any) -> Hashable:
        """A loop serves one kind of iterator and one shape of batch."""
        epoch.kind = epoch.kind or str(epoch.batches.element_spec)
        return epoch.kind, *(tuple(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(batch))

    def _single(self, epoch: Epoch, batch: Any) -> Any:
        return self.function([batch] if epoch.call.phase == "predict" else iter([batch]))

    def _sample(self, epoch: Epoch, profile: StepProfile) -> None:
        """TensorFlow computes in threads of its own, so this thread's time is Python's, or the input pipeline's."""
        before, self._thread_seconds, whole = self._thread_seconds, time.thread_time(), self.lap()
        if epoch.step > 1:  # before an epoch's first step lie the callbacks
            stepping = whole - self._reading
            profile.add(Sample(min(self._thread_seconds - before, stepping), max(0.0, self._reading - stepping), whole))

    def _first(self, epoch: Epoch, batch: Any) -> tuple[Any, StepProfile]:
        """After a few shapes TensorFlow has a graph that takes them all, but XLA compiles each."""
        traces, on_kernels = self._traced.experimental_get_tracing_count(), epoch.call.journal.seconds_on_kernels
        self.lap()
        try:
            outputs = self._single(epoch, batch)
        finally:
            seconds = self.lap()
            if epoch.call.model.jit_compile or traces != self._traced.experimental_get_tracing_count():
                epoch.call.watch.compiling += seconds
        seconds -= epoch.call.journal.seconds_on_kernels - on_kernels  # a loop costs about what the first graph did
        return outputs, StepProfile(max([seconds, *(profile.compile_seconds for profile in self.profiles.values())]))

    def _fused(self, epoch: Epoch, loop: Loop, profile: StepProfile, first: Any, most: int) -> Any:
        result = loop.run(epoch.batches, first, most)
        epoch.took(result.steps)
        epoch.call.watch.waiting_for_data += float(result.reading_seconds)
        epoch.finite_steps = result.finite_steps
        if result.has_batch:
            epoch.held.append(result.batch)
        elif result.has_read:
            epoch.deferred_error = StopIteration()
        self.judge(epoch, profile, result.steps)
        return result.outputs


def runner_for(function: Any) -> Runner:
    if Version(keras.__version__).release < (3, 16):
        raise UnfusableError(f"it needs Keras 3.16, and this is {keras.__version__}")
    if (traced := keras_loop.traced_step(function)) is None:
        raise UnfusableError("its step runs eagerly, or the script has replaced it")
    return TensorFlowRunner(function, traced)


HOOKS: dict[hooks.Target, hooks.Hook] = {}
