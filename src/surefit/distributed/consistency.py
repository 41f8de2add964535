"""Checks that the processes compute the same thing, since each takes the others' rows on trust.

An engine asks `shares` before each step, and shows `note_batch` each batch. docs/jobs.md lists what is compared.
"""

import contextlib
import functools
import inspect
import platform
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from surefit.compat import hooks, keras_common, keras_loop
from surefit.compat.hooks import Function
from surefit.distributed import draws, output, sketches
from surefit.distributed.barriers import PeerLeftError, gather_and_decide, have_all_failed
from surefit.distributed.sketches import Sample, Sketch
from surefit.distributed.store import KeyValueStore
from surefit.distributed.verdicts import ROUNDING, TOPICS, Note, Terms, Verdict, judge
from surefit.findings import describe_error, finding
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal
from surefit.state import identity

STEPS_BETWEEN_CHECKS = 50
_FIRST_CALLS, _CALLS_BETWEEN_CHECKS = 8, 32  # a model's weights, which take longer to read than a small call takes
_DRIFT = 1e-3
_ONLY_SHOWN = {"self", "verbose", "callbacks", "return_dict", "kwargs"}
_Readers = dict[str, Callable[[], dict[str, Sketch]]]


@dataclass
class _Call:
    model: Any
    name: str
    arguments: dict[str, Any]
    """Empty for a validation, whose fit has named them."""
    is_fed_by_threads: bool
    is_shared: bool | None = None
    """None until its first step."""
    batches: int = 0
    may_stop: bool = True
    """Whether a callback in some process may end the training at the next step."""
    unchecked: dict[str, Sample] = field(default_factory=dict)


class ConsistencyCheck:
    def __init__(self, member: Member, board: Callable[[], KeyValueStore], journal: Journal) -> None:
        self.member, self.board, self._journal = member, board, journal
        self._calls: list[_Call] = []
        self._meetings = self._comparisons = 0
        self._chances = weakref.WeakKeyDictionary[Any, int]()
        """How often each model's weights could have been compared."""
        self._has_stopped = False

    def install(self) -> contextlib.ExitStack:
        calls = {hooks.Target("keras:Model", name): self._hook_call for name in keras_common.CALL_NAMES}
        ends = {keras_loop.EPOCH_END: self._hook_epoch_end, keras_loop.TRAIN_STEP_END: self._hook_step_end}
        return hooks.install(calls | ends)

    def shares(self, model: Any, weights: Callable[[], Iterable[Any]] | None = None) -> bool:
        """Whether all processes take this step together. If not, this one must compute it alone.

        `weights` are for a backend that has taken the values out of the model's variables.
        """
        call = self._current()
        if call is None or call.model is not model:
            seen = "a thread other than the main one calls it, or the script calls its step function itself"
            self._report_alone(model, seen, "call `fit`, `evaluate` and `predict` from the main thread")
            return False
        if call.is_shared is None:
            call.is_shared = self._begin(call, weights or (lambda: _values_in(model)))
        return call.is_shared

    def expects_races(self) -> bool:
        """Whether threads would explain different batches. On several hosts, different files would do so too."""
        call = self._current()
        return bool(call and call.is_fed_by_threads and self.member.nodes == 1)

    def note_batch(self, batch: Any) -> None:
        if not (call := self._current()) or not call.is_shared:
            return
        call.batches += 1
        most = sketches.MANY if call.batches == 1 else sketches.FEW
        for position, leaf in enumerate(keras.tree.flatten(batch), 1):
            call.unchecked[f"array {position} of batch {call.batches}"] = Sample(leaf, most)
        if call.batches == 1 or call.batches % max(STEPS_BETWEEN_CHECKS, self.member.size) == 0:
            self._check(call, {})

    def is_common(self, text: str) -> bool:
        """Whether every process has come with this one."""
        return bool(self.agree(text, lambda texts: len({*texts}) == 1))

    @property
    def leads(self) -> bool:
        return self.member.leads

    def is_sharing(self) -> bool:
        """Whether all processes are taking the present step together."""
        return bool((call := self._current()) and call.is_shared)

    def agree(self, note: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """What rank 0 decides from every process's note."""
        self._comparisons += 1
        return gather_and_decide(self.board(), self.member, f"common/{self._comparisons}", note, decide)

    def have_all_failed(self, where: object) -> bool:
        return have_all_failed(self.board(), self.member, f"{self._meetings}/{where}")

    def _current(self) -> _Call | None:
        """The order of other threads' calls differs from process to process."""
        return self._calls[-1] if self._calls and threading.current_thread() is threading.main_thread() else None

    def _hook_call(self, original: Function) -> Function:
        names = list(inspect.signature(original).parameters)[1:]

        def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return original(model, *arguments, **keywords)
            given = dict(zip(names, arguments, strict=False), **keywords)
            compared = {} if keras_loop.is_validation(keywords) else given
            self._calls.append(own := _Call(model, original.__name__, compared, _runs_in_threads(given.get("x"))))
            try:
                result = original(model, *arguments, **keywords)
                if own.is_shared and own.name == "fit":
                    self._check(own, self._weights_after(own))
                    self._chances[model] = 0  # what follows may load other weights
                elif own.is_shared and own.unchecked:
                    self._check(own, {})
                return result
            finally:
                self._calls.pop()

        return call

    def _hook_epoch_end(self, original: Function) -> Function:
        def on_epoch_end(callbacks: Any, epoch: int, logs: Any = None) -> Any:
            if not ((call := self._current()) and call.is_shared):
                return original(callbacks, epoch, logs)
            self._check(call, self._weights_after(call) if self._is_due(call.model) else {})  # before a callback saves
            result = original(callbacks, epoch, logs)
            self._stop_together(call, True)  # what the next epoch's start decides shows after its first step
            return result

        return on_epoch_end

    def _hook_step_end(self, original: Function) -> Function:
        def on_train_batch_end(callbacks: Any, batch: int, logs: Any = None) -> Any:
            result = original(callbacks, batch, logs)
            if (call := self._current()) and call.is_shared and call.may_stop:
                self._stop_together(call, any(map(_acts_at_steps, callbacks.callbacks)))
            return result

        return on_train_batch_end

    def _stop_together(self, call: _Call, may_stop: bool) -> None:
        """A callback may go by its own clock, or run in one process only."""
        terms: Terms = {"call": {"the place": f"the callbacks after batch {call.batches} of {call.name}"}}
        verdict = self._meet_and_draw_alike(Note(terms, flags=[bool(call.model.stop_training), may_stop]))
        self._stop_on(verdict, f"batch {call.batches} of {call.name}")
        stops, call.may_stop = verdict.flags
        if stops:
            call.model.stop_training = True

    def _begin(self, call: _Call, weights: Callable[[], Iterable[Any]]) -> bool:
        is_new, is_on_a_batch = call.model not in self._chances, call.name.endswith("_on_batch")
        parts: _Readers = {}
        if not self._meetings:
            parts["versions"] = _versions
        if not is_on_a_batch:
            parts["data"] = lambda: _of_arguments(call.arguments)
        if self._is_due(call.model) or (call.arguments and not is_on_a_batch):
            parts["model"] = lambda: dict(identity.of_model(call.model))
            parts["weights"] = lambda: _of_weights(weights())
        trains = call.name in ("fit", "train_on_batch")
        note = Note(self._terms(call, parts), may_part=not trains and bool(call.arguments))
        try:
            verdict = self._meet_and_draw_alike(note, ROUNDING if is_new else _DRIFT)
        except PeerLeftError as error:
            if trains:
                raise
            self._report_alone(call.model, f"rank {error.rank} ended without this `{call.name}`", "")
            return False
        if verdict.parting:
            self._report_alone(call.model, verdict.seen, "")
            return False
        self._stop_on(verdict, _place_of(call))
        return True

    def _is_due(self, model: Any) -> bool:
        count = self._chances[model] = self._chances.get(model, 0) + 1
        return count <= _FIRST_CALLS or count % _CALLS_BETWEEN_CHECKS == 0

    def _weights_after(self, call: _Call) -> _Readers:
        return {"weights": lambda: _of_weights(_values_in(call.model))}

    def _check(self, call: _Call, parts: _Readers) -> None:
        self._stop_on(self._meet(Note(self._terms(call, parts))), _place_of(call))

    def _terms(self, call: _Call, parts: _Readers) -> Terms:
        samples, call.unchecked = call.unchecked, {}
        parts = {
            "data": lambda: {name: sample.sketch() for name, sample in samples.items()},
            **parts,
            "call": lambda: {"the place": _place_of(call)},
        }
        return {topic: found for topic, part in parts.items() if (found := self._read(topic, part)) is not None}

    def _meet_and_draw_alike(self, note: Note, drift: float = _DRIFT) -> Verdict:
        """For the meetings that follow the script's own code."""
        states = (
            draws.states(any(one.is_fed_by_threads for one in self._calls)) if self.member.backend == "torch" else ""
        )
        verdict = self._meet(note._replace(draws=draws.checksum(states)), drift)
        if verdict.draws_differ:
            draws.take_rank_0s(self.board(), self.member, f"draws/{self._meetings}", states)
        return verdict

    def _meet(self, note: Note, drift: float = _DRIFT) -> Verdict:
        """While others make a call alone, this process waits for them to come again."""
        if self._has_stopped:  # the script has caught the exit
            raise SystemExit(2)
        decide = functools.partial(judge, drift=drift)
        while True:
            self._meetings += 1
            output.align(self._meetings)
            verdict = Verdict(
                *gather_and_decide(self.board(), self.member, f"agreement/{self._meetings}", note, decide)
            )
            if verdict.parting:
                self._chances.update(dict.fromkeys(self._chances, 0))  # else they would be due at different calls
            if not verdict.parting or self.member.rank in verdict.parting:
                return verdict

    def _stop_on(self, verdict: Verdict, place: str) -> None:
        if verdict.topic:
            summary = f"rank {verdict.rank} differs from rank 0 in its {TOPICS[verdict.topic]}, at {place}"
            code = "peers-disagree-on-data" if verdict.topic == "data" else "peers-disagree"
            did = "stopping, since the numbers would be wrong"
            self._journal.add(finding(code, summary, seen=verdict.seen, did=did))
            self._has_stopped = True
            raise SystemExit(2)

    def _read(self, topic: str, part: Callable[[], dict[str, Sketch]]) -> dict[str, Sketch] | None:
        try:
            return part()
        except Exception as error:
            summary, did = f"can't compare the processes' {TOPICS[topic]}", "taking it that they agree"
            self._journal.add(finding("internal-error", summary, seen=describe_error(error), did=did))
            return None

    def _report_alone(self, model: Any, seen: str, fix: str) -> None:
        did = "computing it alone in each process that makes the call: the right numbers, at the speed of one"
        summary = f"a call of {model.name} isn't shared among the processes"
        self._journal.add(finding("call-not-shared", summary, seen=seen, did=did, fix=fix))


def _place_of(call: _Call) -> str:
    return f"batch {call.batches} of {call.name}" if call.batches else f"the start of {call.name}"


def _acts_at_steps(callback: Any) -> bool:
    methods = (getattr(callback, f"on_{phase}batch_{edge}") for phase in ("", "train_") for edge in ("begin", "end"))
    return not all(str(getattr(method, "__module__", None)).startswith("keras.") for method in methods)


def _runs_in_threads(source: Any) -> bool:
    if isinstance(source, keras.utils.PyDataset):
        return bool(source.workers > 1 or source.use_multiprocessing)
    return any(kind.__module__.startswith("tensorflow.python.data.") for kind in type(source).__mro__)


def _versions() -> dict[str, Sketch]:
    backend = keras.backend.backend()
    packages = {"Keras": keras, backend: sys.modules[backend], "NumPy": np}
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, **{name: str(package.__version__) for name, package in packages.items()}}


def _of_arguments(arguments: dict[str, Any]) -> dict[str, Sketch]:
    found: dict[str, Sketch] = {}
    for name in sorted(arguments.keys() - _ONLY_SHOWN):
        for position, leaf in enumerate(keras.tree.flatten(arguments[name])):
            if position < sketches.FEW:  # a list of numbers has a leaf for each
                found[f"{name}[{position}]" if position else name] = Sample(leaf, sketches.MANY).sketch()
    return found


def _values_in(model: Any) -> list[Any]:
    optimizer = getattr(model, "optimizer", None)
    return [variable.value for variable in (*model.variables, *(optimizer.variables if optimizer else ()))]


def _of_weights(arrays: Iterable[Any]) -> dict[str, Sketch]:
    samples = [Sample(array) for array in arrays]
    return {f"variable {position}": sample.sketch() for position, sample in enumerate(samples, 1)}
