"""Follows Keras's calls and steps, on any backend, and keeps the pulse.

JAX returns from a step when it is queued. So the training thread only notes each step, and a thread of ours counts it
once its result is ready. No callback is added, since one with batch hooks can make Keras wait for every step.
"""

import collections
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from surefit.compat import hooks, keras_common, keras_loop
from surefit.compat.hooks import Function, Target
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal
from surefit.watchdog.pulse import Pulse, SharedPulse
from surefit.watchdog.trend import Trend

_SECONDS_BETWEEN_BEATS = 0.2
_SECONDS_TO_END = 2.0
_MOST_NOTED = 1 << 14
_PHASES = {
    "fit": "training",
    "train": "training",
    "evaluate": "evaluating",
    "test": "evaluating",
    "predict": "predicting",
}

_Step = tuple[int, float, Any, int]
"""The number of a training step within its epoch, or 0 for another; when it was queued; its logs; and its epoch."""


@dataclass
class _Past:
    """What a model's calls so far tell about its next."""

    compiled: set[str] = field(default_factory=set)
    steps_by_hand: int = 0
    trend: Trend | None = field(default_factory=Trend)
    """It spans the calls that are alike, as a script may call `fit` for each epoch."""
    kind_of_call: object = None
    previous: _Step | None = None


class FusedLogs(dict[str, Any]):
    """The logs of the last of several steps that were taken in one call."""

    def __init__(self, logs: dict[str, Any], steps_before: int, finite_steps: Any) -> None:
        super().__init__(logs)
        self.steps_before = steps_before
        self.finite_steps = finite_steps


class Heartbeat:
    def __init__(self, shared: SharedPulse, journal: Journal) -> None:
        self._shared = shared
        self._journal = journal
        self._pulse = Pulse()
        self._lock = threading.RLock()
        self._noted = collections.deque[_Step](maxlen=_MOST_NOTED)
        self._caller: int | None = None
        """The thread in the outermost call. Steps that an input pipeline's threads make are no progress."""
        self._pasts: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()
        self._past = _Past()
        """Of the model that trains."""
        self._phase = "script"
        self._epoch = 0
        self._last_trained = 0, 0
        """The epoch and the step that were last queued."""
        self._steps_before_first = 0
        self._error = 0
        """The `id` of the last to leave a call. Holding it would hold its frames, and their arrays."""
        self._is_finite = True
        self._thread: threading.Thread | None = None
        self._has_ended = threading.Event()

    def install(self) -> contextlib.ExitStack:
        undo = hooks.install(
            {
                **{Target("keras:Model", name): self._hook_call for name in keras_common.CALL_NAMES},
                keras_loop.EPOCH_BEGIN: self._hook_epoch,
                **dict.fromkeys(keras_loop.STEP_ENDS, self._hook_step),
            }
        )
        undo.callback(self._end)
        return undo

    def _end(self) -> None:
        self._has_ended.set()
        # A thread that frees JAX's arrays while the interpreter exits aborts the process.
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_SECONDS_TO_END)

    def _hook_call(self, original: Function) -> Function:
        name = original.__name__

        def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._caller not in (None, threading.get_ident()) or self._has_ended.is_set():
                return original(model, *arguments, **keywords)
            batch_size = keywords.get("batch_size", arguments[2] if name == "fit" and len(arguments) > 2 else None)
            with self._calling(model, name, batch_size) as past:
                result = original(model, *arguments, **keywords)
                if name == "train_on_batch":
                    past.steps_by_hand += 1
                    self._last_trained = 0, past.steps_by_hand
                    self._noted.append((past.steps_by_hand, time.monotonic(), result, 0))
                elif name.endswith("_on_batch"):
                    self._noted.append((0, math.nan, None, 0))
                return result

        return call

    @contextlib.contextmanager
    def _calling(self, model: Any, name: str, batch_size: object = None) -> Iterator[_Past]:
        outer, outer_phase, phase = self._caller, self._phase, _PHASES[name.partition("_")[0]]
        if self._thread is None:  # not earlier, since the script may fork
            self._thread = threading.Thread(target=self._beat, name="surefit-heartbeat", daemon=True)
            self._thread.start()
        self._count()
        self._caller = threading.get_ident()
        self._phase = "validating" if (outer_phase, name) == ("training", "evaluate") else phase
        past = self._pasts.get(model) or self._pasts.setdefault(model, _Past())
        with self._lock:
            before, has_stepped = self._pulse, self._steps_queued() > self._steps_before_first
        if outer is None:
            self._error = 0
            self._shared.forget_failure()
            if phase == "training":
                self._begin_training(past, name, batch_size)
        self._await_first_step(self._phase if phase in past.compiled else "compiling")
        past.compiled.add(phase)
        try:
            yield past
        except BaseException as error:
            if id(error) != self._error:  # else it comes from a call within this one
                self._error = id(error)
                self._shared.mark_failure()
            raise
        finally:
            self._count()
            self._caller, self._phase = outer, outer_phase
            if outer and before.awaits_first_step and not has_stepped:
                self._await_first_step(before.phase)
            else:
                self._shared.mark(outer_phase, *self._last_trained)
                self._update(phase=outer_phase, awaits_first_step=False, caller=outer or 0)

    def _begin_training(self, past: _Past, name: str, batch_size: object) -> None:
        with self._lock:
            if past.kind_of_call != (name, batch_size):
                past.kind_of_call, past.trend, past.previous = (name, batch_size), Trend(), None
            self._past, self._epoch = past, 0
            self._last_trained = 0, 0 if name == "fit" else past.steps_by_hand
            self._pulse = self._pulse._replace(epoch=0, batch=self._last_trained[1])

    def _steps_queued(self) -> int:
        return self._pulse.steps + len(self._noted)

    def _await_first_step(self, phase: str) -> None:
        with self._lock:
            self._steps_before_first = self._steps_queued()
            self._shared.mark(phase, *self._last_trained)
            self._update(phase=phase, awaits_first_step=True, caller=self._caller)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Around a compile in the middle of a call. The phase lasts until the step after it has finished."""
        if self._caller == threading.get_ident():
            self._await_first_step("compiling")
        yield

    def _hook_epoch(self, original: Function) -> Function:
        def on_epoch_begin(callbacks: Any, epoch: int, logs: Any = None) -> Any:
            if self._caller == threading.get_ident():
                with self._lock:
                    self._count()
                    self._epoch, self._past.previous = int(epoch) + 1, None
                    self._await_first_step(self._shared.last_mark().phase)  # a shuffle buffer fills anew
            return original(callbacks, epoch, logs)

        return on_epoch_begin

    def _hook_step(self, original: Function) -> Function:
        note, mark, now, this_thread = self._noted.append, self._shared.mark, time.monotonic, threading.get_ident
        trains = "train" in original.__name__

        def on_batch_end(callbacks: Any, batch: int, logs: Any = None) -> Any:
            if self._caller == this_thread():
                if trains:
                    self._last_trained = self._epoch, int(batch) + 1
                epoch, step = self._last_trained
                note((step if trains else 0, now(), logs, epoch))
                mark(self._phase, epoch, step)
            return original(callbacks, batch, logs)

        return on_batch_end

    def _beat(self) -> None:
        while not self._has_ended.wait(_SECONDS_BETWEEN_BEATS):
            self._count()

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._pulse = self._pulse._replace(**changes)
            self._shared.write(self._pulse)

    def _count(self) -> None:
        with self._lock:
            noted = self._noted
            # Steps finish in order, so when the newest is ready there is no need to ask the others.
            count = len(noted) if noted and _is_ready(noted[-1]) else 0
            finished = [noted.popleft() for _ in range(count)]
            while noted and _is_ready(noted[0]):
                finished.append(noted.popleft())
            if not finished:
                return
            trained = [step for step in finished if step[0]]
            steps = self._pulse.steps + len(finished)
            place = {"epoch": trained[-1][3], "batch": trained[-1][0]} if trained else {}
            phase = {"phase": self._phase, "awaits_first_step": False} if steps > self._steps_before_first else {}
            self._update(steps=steps, **phase, **place)
            if trained:
                self._judge(trained)

    def _judge(self, trained: list[_Step]) -> None:
        try:
            self._check_loss(trained)
            self._check_speed(trained)
        except Exception as error:
            self._is_finite, self._past.trend = False, None
            did = "no longer watching the loss and the speed"
            self._journal.add(
                finding("internal-error", "can't read a step's loss", seen=describe_error(error), did=did)
            )

    def _check_loss(self, trained: list[_Step]) -> None:
        """Keras logs an epoch's running mean, which stays non-finite, so the newest tells of them all."""
        if self._is_finite and not math.isfinite(_loss(trained[-1])):
            self._is_finite = False
            first = next(step for step in trained if not math.isfinite(_loss(step)))
            number, _, logs, epoch = first
            if isinstance(logs, FusedLogs):
                number = logs.steps_before + int(logs.finite_steps) + 1
            summary = f"the loss is {_loss(first)} at step {number}" + f" of epoch {epoch}" * bool(epoch)
            self._journal.add(finding("loss-not-finite", summary, seen="it is this run's first such loss"))

    def _check_speed(self, trained: list[_Step]) -> None:
        past = self._past
        for step in trained:
            previous, past.previous = past.previous, step
            if not (past.trend and previous and step[1] > previous[1] and step[0] > previous[0]):
                continue
            if times := past.trend.add(step[1] - previous[1], step[0] - previous[0]):
                past.trend = None
                seen = "a step took {:.3g} ms, then {:.3g}, then {:.3g}, and now {:.3g} ms".format(
                    *(1e3 * t for t in times)
                )
                self._journal.add(finding("steps-keep-slowing", "training keeps getting slower", seen=seen))


def _is_ready(step: _Step) -> bool:
    first = next(iter(keras.tree.flatten(dict(step[2]) if isinstance(step[2], FusedLogs) else step[2])), None)
    try:
        return not hasattr(first, "is_ready") or bool(first.is_ready())  # type: ignore[union-attr]
    except RuntimeError:  # it has failed or been deleted, and the training thread hears of that itself
        return True


def _loss(step: _Step) -> float:
    logs = step[2]
    loss = logs.get("loss") if isinstance(logs, dict) else logs[0] if isinstance(logs, list) and logs else logs
    with contextlib.suppress(RuntimeError):  # as above
        return 0.0 if loss is None else float(keras.ops.convert_to_numpy(loss).sum())
    return 0.0
