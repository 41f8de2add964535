"""Hooks Keras's calls and their loop. While one runs, the model's step function is called through a `Runner`."""

import contextlib
import importlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from surefit.compat import hooks, keras_common, keras_loop
from surefit.compat.hooks import Function
from surefit.loop.batch_callbacks import watchers
from surefit.loop.stopwatch import Stopwatch
from surefit.protocol.journal import Journal
from surefit.runtime import timings
from surefit.runtime.heartbeat import FusedLogs
from surefit.step_fusion.epoch import Call, Epoch, current
from surefit.step_fusion.profile import MOST_SAMPLES, UnfusableError, forced_steps
from surefit.step_fusion.runner import Runner

_STEPS_WORTH_A_WORD = 1000
_SECONDS_BETWEEN_BOOKINGS = 1.0


class StepFusion:
    def __init__(
        self, journal: Journal, fuses: bool, show_compiling: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._journal = journal
        self._fuses = fuses
        self._show_compiling = show_compiling
        self._backend = importlib.import_module(f"surefit.backends.{keras.backend.backend()}.step_runner")
        self._on_the_clock = threading.Lock()
        """Calls within a call, or in another thread, would count its time twice."""
        self._is_installed = False

    def install(self) -> contextlib.ExitStack:
        """After the heartbeat and the checkpoints, which then see the steps as they are taken."""
        forced_steps()
        undo = hooks.install(
            {
                **{hooks.Target("keras:Model", name): self._hook_call for name in keras_common.CALL_NAMES},
                **dict.fromkeys((*keras_loop.CALL_EDGES, keras_loop.EPOCH_BEGIN, keras_loop.EPOCH_END), _hook_event),
                **dict.fromkeys(keras_loop.STEP_ENDS, _hook_step_end),
                keras_loop.ENUMERATE_STEPS: self._hook_steps,
                keras_loop.SYMBOLIC_BUILD: _hook_build,
                **self._backend.HOOKS,
            }
        )
        self._is_installed = True
        undo.callback(setattr, self, "_is_installed", False)
        return undo

    def _hook_call(self, original: Function) -> Function:
        name = original.__name__
        phase = keras_loop.PHASES.get(name)
        function_name = f"{phase or name.partition('_')[0]}_function"

        def follow(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not self._is_installed:  # another library wrapped this function and still holds it
                return original(model, *arguments, **keywords)
            only_compiles = phase is None and getattr(model, function_name, None) is None
            with self._stopwatch(keywords, only_compiles) as watch:
                call = Call(model, phase, self._journal, self._show_compiling, watch)
                token = current.set(call)
                try:
                    result = original(model, *arguments, **keywords)
                finally:
                    current.reset(token)
                    call.end_epoch()
                    routed = getattr(model, function_name, None)
                    if isinstance(routed, _Routed) and routed.call is call:
                        vars(model)[function_name] = routed.runner.function
                if watch.journal and phase and not keras_loop.is_validation(keywords):
                    self._name_bottlenecks(call)
                return result

        return follow

    @contextlib.contextmanager
    def _stopwatch(self, keywords: dict[str, Any], only_compiles: bool) -> Iterator[Stopwatch]:
        if (outer := current.get()) and keras_loop.is_validation(keywords):
            yield outer.watch
        elif self._on_the_clock.acquire(blocking=False):
            self._journal.end_start_up()
            watch = Stopwatch(self._journal)
            try:
                yield watch
            finally:
                self._on_the_clock.release()
                watch.compiling += watch.stepping * only_compiles
                watch.book()
        else:
            yield Stopwatch(None)

    def _name_bottlenecks(self, call: Call) -> None:
        told = {found.code for found in self._journal.findings}
        devices = len(self._journal.devices) if call.phase == "train" and "step-on-one-device" not in told else 1
        found = timings.input_pipeline(call.model, call.watch) or timings.several_devices(
            call.model, call.watch, devices
        )
        if found and found.code not in told:
            self._journal.add(found)

    def _hook_steps(self, original: Function) -> Function:
        def steps(iterator: Any) -> Iterator[tuple[Any, ...]]:
            call = current.get()
            epoch = self._begin_epoch(call, iterator) if call and call.phase and call.callbacks is not None else None
            return _handing_out(epoch, original(iterator)) if epoch else original(iterator)

        return steps

    def _begin_epoch(self, call: Call, iterator: Any) -> Epoch | None:
        """None leaves the epoch wholly to Keras."""
        call.end_epoch()
        model, name = call.model, f"{call.phase}_function"
        if model.steps_per_execution != 1:
            return None
        try:
            runner = self._runner_of(getattr(model, name))
            obstacle = runner.obstacle()
        except UnfusableError as error:
            runner, obstacle = None, str(error)
        planned = (iterator.num_batches or math.inf) * (call.epochs_after_this() + 1)
        if obstacle and self._fuses and _STEPS_WORTH_A_WORD <= planned < math.inf:
            call.report_unfused(obstacle)
        if runner is None:
            return None
        vars(model)[name] = _Routed(runner, call)
        names = watchers(call.callbacks, str(call.phase)) if self._fuses else []
        if names and planned >= MOST_SAMPLES:  # a shorter call is over before fusion could begin
            fix = "if speed matters more, have the callback act once an epoch"
            call.report_unfused(f"a callback watches each batch: {', '.join(dict.fromkeys(names))}", fix=fix)
        call.epoch = Epoch(call, iterator, self._fuses and not (names or obstacle), runner)
        return call.epoch

    def _runner_of(self, function: Any) -> Runner:
        function = function.runner.function if isinstance(function, _Routed) else function
        runner: Runner | None = getattr(function, "surefit_runner", None)
        if runner is None or runner.function is not function:  # `functools.wraps` copies attributes
            runner = function.surefit_runner = self._backend.runner_for(function)
        return runner


class _Routed:
    """The model's step function, for the length of one call."""

    def __init__(self, runner: Runner, call: Call) -> None:
        self.runner = runner
        self.call = call

    def __call__(self, *arguments: Any) -> Any:
        epoch = self.call.epoch
        if epoch is None or current.get() is not self.call:
            return self.runner.function(*arguments)
        return self.runner.run(epoch, *arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runner.function, name)


def _handing_out(epoch: Epoch, keras_steps: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    held, name = vars(epoch.call.model), f"{epoch.call.phase}_function"
    for epoch.step, last_step, epoch.batches in keras_steps:
        # A callback may have compiled the model anew, or a call in another thread may have put the function back.
        is_needed = isinstance(held[name], _Routed) or epoch.held or epoch.deferred_error
        yield epoch.step, last_step, epoch if is_needed else epoch.batches
    epoch.call.end_epoch()


def _hook_event(original: Function) -> Function:
    begins_an_epoch = original.__name__ == "on_epoch_begin"

    def on_event(callbacks: Any, *arguments: Any, **keywords: Any) -> Any:
        call, started = current.get(), time.monotonic()
        if call is None:
            return original(callbacks, *arguments, **keywords)
        if call.callbacks is None:
            call.callbacks = callbacks
        if begins_an_epoch and arguments:
            call.epoch_number = arguments[0]
        try:
            return original(callbacks, *arguments, **keywords)
        finally:
            call.watch.in_callbacks += time.monotonic() - started

    return on_event


def _hook_step_end(original: Function) -> Function:
    def on_batch_end(callbacks: Any, batch: int, logs: Any = None) -> Any:
        call = current.get()
        if call and call.callbacks is callbacks:
            epoch, watch = call.epoch, call.watch
            watch.steps += 1
            if epoch and epoch.extra_steps:
                if type(logs) is dict and epoch.finite_steps is not None:
                    logs = FusedLogs(logs, batch, epoch.finite_steps)
                batch += epoch.extra_steps
                watch.steps += epoch.extra_steps
                epoch.extra_steps = 0
            if time.monotonic() - watch.booked_at > _SECONDS_BETWEEN_BOOKINGS:  # the run may end in a crash
                watch.book()
        return original(callbacks, batch, logs)

    return on_batch_end


def _hook_build(original: Function) -> Function:
    def build(*arguments: Any, **keywords: Any) -> Any:
        call, started = current.get(), time.monotonic()
        try:
            return original(*arguments, **keywords)
        finally:
            if call and call.phase:
                call.watch.compiling += time.monotonic() - started

    return build
