"""Follows each call's data and steps, and hands them to the checks."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from surefit.backends.mistakes import endless, stateful
from surefit.backends.mistakes.batches import given_arrays, on_host
from surefit.backends.mistakes.labels import Labels
from surefit.backends.mistakes.loss import LossCheck, Steps, steps_to_hold
from surefit.compat import hooks, keras_common, keras_fit, keras_loop, keras_losses
from surefit.compat.hooks import Function
from surefit.findings import Finding, describe_error, finding
from surefit.loop.call import Call, current_call
from surefit.loop.feature import Feature, Proceed
from surefit.loop.rows import rows_in
from surefit.protocol.journal import Journal


@dataclass
class _Watch:
    """What is known of one call."""

    sizes: list[int] = field(default_factory=list)
    """The rows of its batches, if it cuts them from arrays."""
    steps: int = 0
    """Its steps in this epoch."""
    has_stepped: bool = False
    has_checked_labels: bool = False
    held: collections.deque[Steps] = field(default_factory=collections.deque)
    """The steps whose loss hasn't been read."""
    most_held: int = 0
    open_pass: endless.OpenPass | None = None
    settled: set[str] = field(default_factory=set)
    """The phases whose data is known to end, or has been reported."""


class ScriptMistakes(Feature):
    """Looks at batches that Keras has read anyway, and reads none itself."""

    name = "naming mistakes in the script"

    def __init__(self, journal: Journal) -> None:
        self._journal, self._labels = journal, Labels(journal)
        self._losses = LossCheck(self._labels, journal)
        self._watches: dict[Call | None, _Watch] = {}
        self._has_failed = False

    def install(self) -> contextlib.ExitStack:
        replacements = {
            keras_loop.NEW_EPOCH_ITERATOR: self._hook_new_iterator,
            keras_loop.ENUMERATE_STEPS: self._hook_steps,
            keras_losses.BUILD: self._labels.hook_build,
        }
        needs = [*keras_losses.NEEDS, *keras_common.CALLING_NEEDS, *keras_fit.LOOKING_NEEDS]
        return hooks.install(replacements, needs)

    def _look(self, check: Callable[..., None], call: Call | None, *arguments: Any) -> None:
        """Runs a check, whose own fault must not end the script's call."""
        if self._has_failed or not (watch := self._watches.get(call)):
            return
        try:
            check(call, watch, *arguments)
        except Exception as error:
            self._has_failed, did = True, "no longer looking at the script's data and loss"
            self._journal.add(finding("internal-error", "can't look at a step", seen=describe_error(error), did=did))

    def _report(self, found: Finding | None) -> None:
        if found:
            self._journal.add(found)

    def around(self, proceed: Proceed, call: Call) -> Any:
        if call.is_validation:
            self._look(self._end_epoch, call.parent)
        self._watches[call] = _Watch()
        try:
            if call.has_loop:
                result = proceed(call)
                self._look(self._end_epoch, call)  # an evaluation has no epochs
                return result
            self._look(self._begin_lone_step, call)
            result = proceed(call)
            self._look(self._end_lone_step, call, result)
            return result
        except BaseException as error:
            self._look(self._after_error, call, error)
            raise
        finally:
            call.batches = None
            del self._watches[call]

    def on_step_end(self, proceed: Proceed, call: Call, batch: int, logs: Any = None) -> None:
        self._look(self._end_step, call, batch + 1, logs)
        proceed(call, batch, logs)

    def on_epoch_end(self, proceed: Proceed, call: Call, epoch: int, logs: Any = None) -> None:
        self._look(self._end_epoch, call)
        self._look(lambda call, _: self._losses.check_weights(call), call)
        self._losses.history_of(call.model).steps += self._watches[call].steps
        proceed(call, epoch, logs)

    def _hook_new_iterator(self, original: Function) -> Function:
        def new_iterator(iterator: Any, *arguments: Any, **keywords: Any) -> None:
            original(iterator, *arguments, **keywords)
            self._look(self._plan, current_call(), iterator, keywords.get("x"))

        return new_iterator

    def _plan(self, call: Call, watch: _Watch, iterator: Any, source: Any) -> None:
        sizes = stateful.planned_sizes(iterator)
        self._report(stateful.mismatch(call, sizes))
        if call.callbacks is None:  # else it is a fit's validation data
            watch.sizes = sizes
        for phase, found in endless.known_endless(call, iterator, source):
            watch.settled.add(phase)
            self._report(found)

    def _hook_steps(self, original: Function) -> Function:
        def steps(iterator: Any) -> Any:
            call = current_call()
            if call is None or call.callbacks is None:  # Keras is building the model
                return original(iterator)
            self._look(self._begin_pass, call, iterator)
            return self._followed(call, original(iterator))

        return steps

    def _begin_pass(self, call: Call, watch: _Watch, iterator: Any) -> None:
        owner = self._watches[call.parent] if call.is_validation else watch
        is_open = endless.has_no_limit(iterator.num_batches) and call.phase not in owner.settled
        watch.open_pass = endless.OpenPass(call, owner.steps if call.is_validation else None) if is_open else None
        watch.steps = 0
        owner.settled.add(call.phase)
        if iterator.steps_per_execution == 1 and not (call.phase == "predict" and watch.sizes):
            call.batches = []
        if keras_losses.is_built(call.model):
            self._check_labels(call, watch, None)

    def _followed(self, call: Call, steps: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        def note(batch: Any) -> Any:
            if call.batches is not None:
                call.batches.append(batch)
            if not watch.has_checked_labels:  # before the step, which on a GPU could leave nothing readable
                self._look(self._check_labels, call, batch)
            return batch

        watch = self._watches[call]
        # TensorFlow's steps need their own kind of iterator, so there the runner notes the batches.
        notes = call.batches is not None and keras.backend.backend() != "tensorflow"
        for count, (*numbers, source) in enumerate(steps):
            if not count and call.phase == "train":  # only now has a resume restored the weights
                self._look(self._copy_weights, call, numbers[0])
            yield *numbers, map(note, source) if notes else source

    def _copy_weights(self, call: Call, watch: _Watch, steps: int) -> None:
        self._losses.copy_weights(call.model, steps)

    def _check_labels(self, call: Call, watch: _Watch, batch: Any) -> None:
        """Checks all labels if they are given as arrays, and otherwise those of `batch`, once in a call."""
        _, y, weights = given_arrays(call)
        is_whole = y is not None and not call.arguments.get("class_weight")
        if watch.has_checked_labels or (batch is None and not is_whole):
            return
        watch.has_checked_labels = True
        if call.phase != "predict" and self._labels.is_due(call):
            data = "the validation data" if call.is_validation else f"the data of `{call.method}`"
            self._labels.check(call, *(((None, y, weights), data) if is_whole else (batch, f"a first batch of {data}")))

    def _end_step(self, call: Call, watch: _Watch, steps: int, logs: Any) -> None:
        batches, watch.steps = call.batches or [], steps
        if batches:
            call.batches = []
        if watch.open_pass and (found := watch.open_pass.after_step(steps, batches[0] if batches else None)):
            watch.open_pass = None
            self._report(found)
        if call.phase == "predict":
            return
        if not watch.has_stepped:  # on TensorFlow, only this step has built the loss, and perhaps the model
            watch.has_stepped, watch.most_held = True, steps_to_hold(batches[0] if batches else None)
            self._check_labels(call, watch, batches[0] if batches else None)
            if call.phase == "train" and not self._losses.history_of(call.model).weights:
                self._losses.copy_weights(call.model, steps)
        if self._losses.watches(call.phase):
            watch.held.append(Steps(steps, logs, batches))
            if len(watch.held) >= watch.most_held or len(batches) > 1:
                self._losses.check(call, watch.held, waits=False)

    def _end_epoch(self, call: Call, watch: _Watch) -> None:
        self._losses.check(call, watch.held, waits=True)

    def _begin_lone_step(self, call: Call, watch: _Watch) -> None:
        watch.sizes = [rows_in(call.arguments.get("x"))]
        self._report(stateful.mismatch(call, watch.sizes))
        if call.phase == "train":
            self._losses.copy_weights(call.model)

    def _end_lone_step(self, call: Call, watch: _Watch, logs: Any) -> None:
        self._check_labels(call, watch, None)
        if self._losses.watches(call.phase):
            history = self._losses.history_of(call.model)
            if call.phase == "train":
                history.steps += 1
            watch.held.append(Steps(history.steps, logs, [given_arrays(call)]))
            self._end_epoch(call, watch)

    def _after_error(self, call: Call, watch: _Watch, error: BaseException) -> None:
        if not isinstance(error, Exception):  # Ctrl-C waits for nothing
            return
        self._losses.check(call, watch.held, waits=False)
        batch = on_host(call.batches[-1]) if call.batches else None
        if not any(found.code == "stateful-batch-size" for found in self._journal.findings):
            self._report(stateful.mismatch(call, watch.sizes or ([] if batch is None else [rows_in(batch)]), error))
        if call.phase != "predict" and (batch is not None or not call.has_loop):
            has_failed = keras.backend.backend() != "jax"
            self._labels.check(call, given_arrays(call) if batch is None else batch, "the last batch", has_failed)
        elif call.phase != "predict":
            self._check_labels(call, watch, None)
