"""Checks that the processes compute the same thing, since each takes the others' rows on trust.

A backend asks `shares` before each step, and shows `note_batch` each batch. docs/jobs.md lists what is compared.
"""

import atexit
import contextlib
import functools
import json
import multiprocessing
import platform
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from surefit.compat import hooks, keras_common, keras_output
from surefit.compat.hooks import Function
from surefit.distributed import output, rank_variables, sketches
from surefit.distributed.barriers import PeerLeftError, gather_and_decide, have_all_failed, leave
from surefit.distributed.sketches import Sample, Sketch
from surefit.distributed.store import KeyValueStore, store_of
from surefit.distributed.verdicts import ROUNDING, TOPICS, RankReport, Terms, Verdict, judge
from surefit.findings import describe_error, finding
from surefit.loop.batch_callbacks import batch_callbacks
from surefit.loop.call import Call, current_call
from surefit.loop.feature import Feature, Proceed
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal
from surefit.state import configuration, randomness

_OF_THREADS_TOO = ("python", "numpy")
STEPS_BETWEEN_CHECKS = 50
_FIRST_CALLS, _CALLS_BETWEEN_CHECKS = 8, 32  # a model's weights, which take longer to read than a small call takes
_DRIFT = 1e-3
_ONLY_SHOWN = {"self", "verbose", "callbacks", "return_dict", "kwargs"}
_Readers = dict[str, Callable[[], dict[str, Sketch]]]


@dataclass
class _CheckedCall:
    """What the check keeps of one call."""

    model: Any
    name: str
    arguments: dict[str, Any]
    """The arguments to compare: none for a validation, whose fit has named them."""
    is_fed_by_threads: bool
    is_shared: bool | None = None
    """Whether all processes make it together, or None until its first step."""
    batches: int = 0
    may_stop: bool = True
    """Whether a callback in some process may end the training at the next step."""
    unchecked: dict[str, Sample] = field(default_factory=dict)


class ConsistencyCheck(Feature):
    """Compares the processes' calls, models, weights and batches, and stops the job where they differ."""

    name = "the comparison of the job's processes"
    shares_batches = True

    def __init__(self, member: Member, journal: Journal) -> None:
        self.member, self._journal = member, journal
        self.store = functools.partial(store_of, member)
        self._calls: dict[Call | None, _CheckedCall] = {}
        """The main thread's running calls. The order of other threads' calls differs from process to process."""
        self._barriers = self._agreements = 0
        self._chances = weakref.WeakKeyDictionary[Any, int]()
        """How often each model's weights could have been compared."""
        self._has_stopped = False

    def install(self) -> contextlib.ExitStack:
        setters = keras_output.under_all_names(keras_common.SET_DISTRIBUTION)
        say_goodbye = functools.partial(leave, self.store(), self.member)
        undo = hooks.install(dict.fromkeys(setters, self._hook_set_distribution))
        atexit.register(say_goodbye)  # it runs before JAX's own, which waits for the other processes
        undo.callback(atexit.unregister, say_goodbye)
        return undo

    def _hook_set_distribution(self, original: Function) -> Function:
        """Leaves out Keras's DataParallel, which would give each process other rows, or refuse the data."""

        def set_distribution(value: Any) -> None:
            if type(value) is keras.distribution.DataParallel:
                did, value = "sharing out each batch among all of the job's devices", None
                summary, seen = "leaving out the script's distribution", "it sets a DataParallel"
                self._journal.add(finding("distribution-replaced", summary, seen=seen, did=did))
            original(value)

        return set_distribution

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
        self._agreements += 1
        return gather_and_decide(self.store(), self.member, f"common/{self._agreements}", note, decide)

    def have_all_failed(self, where: object) -> bool:
        return have_all_failed(self.store(), self.member, f"{self._barriers}/{where}")

    def _current(self) -> _CheckedCall | None:
        return self._calls.get(current_call())

    def around(self, proceed: Proceed, call: Call) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return proceed(call)
        compared, in_threads = {} if call.is_validation else call.arguments, _runs_in_threads(call.arguments.get("x"))
        own = self._calls[call] = _CheckedCall(call.model, call.method, compared, in_threads)
        try:
            if call.method == "fit":
                self._draw_alike_before_reading(own)
            result = proceed(call)
            if own.is_shared and own.name == "fit":
                self._check(own, self._weights_after(own))
                self._chances[call.model] = 0  # what follows may load other weights
            elif own.is_shared and own.unchecked:
                self._check(own, {})
            return result
        finally:
            del self._calls[call]

    def _draw_alike_before_reading(self, fit: _CheckedCall) -> None:
        """Gives all rank 0's random state. A DataLoader, and arrays before Keras 3.16, are shuffled with torch's."""
        if self.member.backend == "torch" and not sys.modules["torch"].distributed.is_initialized():
            self._stop_on(self._compare_and_draw_alike(RankReport(self._terms(fit, {}))), _place_of(fit))

    def on_epoch_end(self, proceed: Proceed, call: Call, epoch: int, logs: Any = None) -> None:
        if own := self._current() if self.is_sharing() else None:  # before a callback saves
            self._check(own, self._weights_after(own) if self._is_due(call.model) else {})
        proceed(call, epoch, logs)
        if own:
            self._stop_together(own, True)  # what the next epoch's start decides shows after its first step

    def on_step_end(self, proceed: Proceed, call: Call, batch: int, logs: Any = None) -> None:
        proceed(call, batch, logs)
        if call.phase == "train" and (own := self._current()) and own.is_shared and own.may_stop:
            self._stop_together(own, bool(batch_callbacks(call.callbacks, "train")))

    def _stop_together(self, call: _CheckedCall, may_stop: bool) -> None:
        """Stops all if a callback has stopped one. It may go by its own clock, or run in one process only."""
        terms: Terms = {"call": {"the place": f"the callbacks after batch {call.batches} of {call.name}"}}
        verdict = self._compare_and_draw_alike(RankReport(terms, flags=[bool(call.model.stop_training), may_stop]))
        self._stop_on(verdict, f"batch {call.batches} of {call.name}")
        stops, call.may_stop = verdict.flags
        if stops:
            call.model.stop_training = True

    def _begin(self, call: _CheckedCall, weights: Callable[[], Iterable[Any]]) -> bool:
        is_new, is_on_a_batch = call.model not in self._chances, call.name.endswith("_on_batch")
        parts: _Readers = {}
        if not self._chances:  # no model has been compared yet
            parts["versions"] = _versions
        if not is_on_a_batch:
            parts["data"] = lambda: _of_arguments(call.arguments)
        if self._is_due(call.model) or (call.arguments and not is_on_a_batch):
            parts["model"] = lambda: dict(configuration.of_model(call.model))
            parts["weights"] = lambda: _of_weights(weights())
        trains = call.name in ("fit", "train_on_batch")
        note = RankReport(self._terms(call, parts), may_part=not trains and bool(call.arguments))
        try:
            verdict = self._compare_and_draw_alike(note, ROUNDING if is_new else _DRIFT)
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

    def _weights_after(self, call: _CheckedCall) -> _Readers:
        return {"weights": lambda: _of_weights(_values_in(call.model))}

    def _check(self, call: _CheckedCall, parts: _Readers) -> None:
        self._stop_on(self._compare(RankReport(self._terms(call, parts))), _place_of(call))

    def _terms(self, call: _CheckedCall, parts: _Readers) -> Terms:
        samples, call.unchecked = call.unchecked, {}
        parts = {
            "data": lambda: {name: sample.sketch() for name, sample in samples.items()},
            **parts,
            "call": lambda: {"the place": _place_of(call)},
        }
        return {topic: found for topic, part in parts.items() if (found := self._read(topic, part)) is not None}

    def _compare_and_draw_alike(self, note: RankReport, drift: float = _DRIFT) -> Verdict:
        """Compares, and gives all rank 0's random state. It is for the comparisons that follow the script's code."""
        states = (
            _random_states(any(one.is_fed_by_threads for one in self._calls.values()))
            if self.member.backend == "torch"
            else ""
        )
        verdict = self._compare(note._replace(draws=zlib.crc32(states.encode())), drift)
        if verdict.draws_differ:
            _take_rank_0s_states(self.store(), self.member, f"draws/{self._barriers}", states)
        return verdict

    def _compare(self, note: RankReport, drift: float = _DRIFT) -> Verdict:
        """Compares `note` with the others'. While they make a call alone, it waits for them to come again."""
        if self._has_stopped:  # the script has caught the exit
            raise SystemExit(2)
        decide = functools.partial(judge, drift=drift)
        while True:
            self._barriers += 1
            output.align(self._barriers)
            verdict = Verdict(
                *gather_and_decide(self.store(), self.member, f"agreement/{self._barriers}", note, decide)
            )
            if verdict.parting:
                self._chances.update(dict.fromkeys(self._chances, 0))  # else they would be due at different calls
            if not verdict.parting or self.member.rank in verdict.parting:
                return verdict

    def _stop_on(self, verdict: Verdict, place: str) -> None:
        if verdict.topic:
            summary = f"rank {verdict.rank} differs from rank 0 in its {TOPICS[verdict.topic]}, at {place}"
            code = "peers-disagree-on-data" if verdict.topic == "data" else "peers-disagree"
            seen, did = verdict.seen, "stopping, since the numbers would be wrong"
            if verdict.topic == "data" and (names := rank_variables.read()):
                seen += f"\nthe script reads {' and '.join(names)}, and may shard its data by rank"
            self._journal.add(finding(code, summary, seen=seen, did=did))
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


def _place_of(call: _CheckedCall) -> str:
    return f"batch {call.batches} of {call.name}" if call.batches else f"the start of {call.name}"


def _runs_in_threads(source: Any) -> bool:
    if isinstance(source, keras.utils.PyDataset):
        # Only forked workers show whether they have read their rank.
        start = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return bool(start == "fork" if source.use_multiprocessing else source.workers > 1)
    return any(kind.__module__.startswith(keras_common.TF_DATA_CODE) for kind in type(source).__mro__)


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
                sample = Sample(leaf, sketches.MANY, reads_all=False)  # it may lie on disk, and its batches are read
                found[f"{name}[{position}]" if position else name] = sample.sketch()
    return found


def _values_in(model: Any) -> list[Any]:
    optimizer = getattr(model, "optimizer", None)
    return [variable.value for variable in (*model.variables, *(optimizer.variables if optimizer else ()))]


def _of_weights(arrays: Iterable[Any]) -> dict[str, Sketch]:
    samples = [Sample(array) for array in arrays]
    return {f"variable {position}": sample.sketch() for position, sample in enumerate(samples, 1)}


def _random_states(has_threads: bool) -> str:
    """The global generators' states, without those from which the input's threads may be drawing.

    On torch, dropout and a script's own step draw from them, and whatever one process does alone moves them on, even a
    `predict`. On JAX a step's seeds are among the weights.
    """
    saved = {name: state for name, state in randomness.save().items() if not (has_threads and name in _OF_THREADS_TOO)}
    return json.dumps(saved, default=lambda array: {"$hex": array.tobytes().hex(), "dtype": str(array.dtype)})


def _take_rank_0s_states(store: KeyValueStore, member: Member, key: str, states: str) -> None:
    def as_array(fields: dict[str, Any]) -> Any:
        return np.frombuffer(bytearray.fromhex(fields["$hex"]), fields["dtype"]) if "$hex" in fields else fields

    leaders = gather_and_decide(store, member, key, None, lambda _: states)
    if not member.leads:
        randomness.restore(json.loads(leaders, object_hook=as_array))
