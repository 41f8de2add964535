"""A model's train, test or predict function under Surefit.

The first step with each batch shape is a trial: the state is backed up and the step is awaited. If it fails, it is
tried without kernels and then on one device, so that only the script's own errors reach the script. The move to one
device keeps the trace, so the script's Python doesn't run again. Only a kernel that fails costs a second trace.
"""

import collections
import contextlib
import itertools
import random
import re
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from surefit.backends.jax import interrupts, traces, usage, weights
from surefit.backends.jax.parallel import batches
from surefit.backends.jax.parallel.layout import Placement, Placer, one_device_for
from surefit.backends.jax.unplaced import Unplaced
from surefit.compat import keras_jax
from surefit.compat.hooks import Function, Hook
from surefit.compat.jax_arrays import uncommitted_view
from surefit.compat.keras_jax import Make, State
from surefit.compat.script_code import find_script_code
from surefit.distributed.consistency import ConsistencyCheck
from surefit.findings import Finding, describe_error, finding
from surefit.protocol.journal import Journal
from surefit.rnn import jax_op
from surefit.rnn.feature import FusedRnnLayers
from surefit.rnn.scope import StepScope

_STEPS_IN_FLIGHT = 8
_ABOUT_KERNELS = re.compile(r"FFI|custom_vjp|shard_map|[Mm]esh")
_FROM_A_HOST_CALLBACK = "Callback error"

_in_flight: collections.deque[Any] = collections.deque()
_queueing = threading.RLock()


@dataclass
class Services:
    """What all steps of a process share."""

    journal: Journal
    placer: Placer
    weights: weights.Weights
    fused_layers: FusedRnnLayers
    consistency: ConsistencyCheck | None


@dataclass(frozen=True)
class _Route:
    """A way to run the step: on which devices, and whether without kernels."""

    placement: Placement
    stock_layers_because: str | None


@dataclass(eq=False)
class _Program:
    """The step as compiled for one route."""

    route: _Route
    feed: batches.Feed | None
    trace: Function | None
    """Gives the step's traces for any devices. None where the step won't have to change its devices."""
    made: Function = field(init=False)
    """The step function as Keras made it."""
    run: Function = field(init=False)
    used_kernels: bool = False
    is_on_trial: bool = False
    has_failed_as_stock: bool = False
    """Whether this trial's trace has failed just as it would under `python`."""
    proven_shapes: set[Any] = field(default_factory=set)


class Step:
    """A step function of `(state, iterator)`, which compiles Keras's step for the devices that it finds."""

    def __init__(self, model: Any, body: Function, make: Make, reading: Hook, services: Services) -> None:
        self._model = model
        self._body = body
        self._make = make
        self._take_from = reading(lambda state, batch: self.take(state, batch, shapes_of(batch)))
        self._services = services
        self.is_jitted = bool(model.jit_compile and not model.run_eagerly)
        self._handover = interrupts.held if self.is_jitted else contextlib.nullcontext()
        self._programs: dict[Placement | None, _Program] = {}
        """For each placement that was asked for, the program that works there."""
        self._asked_for: Placement | None = None

    def __call__(self, state: State, iterator: Iterator[Any]) -> tuple[Any, State]:
        results: tuple[Any, State] = self._take_from(self.settle(state), map(self._read, itertools.repeat(iterator)))
        return results

    def _read(self, iterator: Iterator[Any]) -> Any:
        with self.feeding():
            batch = self.placed(next(iterator))
            return self.place(batch) if self.program.feed and keras_jax.is_unplaced(batch) else batch

    def settle(self, state: State) -> State:
        """Chooses `program`, and moves the state to its devices."""
        self._state_placement = placed = self._services.weights.placement_of(self._model)
        if placed.placement is None or self._asked_for is None:
            placer = self._services.placer
            self._asked_for = placer.place(state, lambda: self._spans_hosts(state), self._must_stay_on_one)
            if self._asked_for not in self._programs:
                self._programs[self._asked_for] = self._compile(self._first_route(self._asked_for))
            self.program = self._programs[self._asked_for]
            state = self._move(state, self.program.route.placement, placed)
        return state

    def _spans_hosts(self, state: State) -> bool:
        consistency = self._services.consistency
        if consistency and not self.is_jitted:
            summary, seen = f"{self._model.name} can't share its batches among the hosts", "the step isn't jitted"
            did = "computing them whole on every host: the right numbers, at the speed of one host"
            self._services.journal.add(finding("batch-not-shared", summary, seen=seen, did=did))
        return bool(consistency and self.is_jitted and consistency.shares(self._model, lambda: jax.tree.leaves(state)))

    def _must_stay_on_one(self) -> bool:
        """Whether the step runs the script's code eagerly. If that failed on several devices, it would run twice."""
        if name := None if self.is_jitted else find_script_code(self._model):
            summary, did = f"{self._model.name} can't be split", "running it on one device, with the same numbers"
            seen, fix = f"its step isn't jitted, and runs {name}", "compile it with `jit_compile=True`"
            self._services.journal.add(finding("step-on-one-device", summary, seen=seen, did=did, fix=fix))
        return bool(name)

    def feeding(self) -> contextlib.AbstractContextManager[None]:
        return batches.feeding(self.program.feed)

    def place(self, data: Any, is_stack: bool = False) -> Any:
        with self.feeding():
            return keras_jax.place(data, is_stack)

    def placed(self, batch: Any) -> Any:
        """What Keras's iterator gave, on the devices of `program`."""
        if isinstance(batch, Unplaced):
            return self.place(batch.batch)
        # Keras may have fetched it ahead, for the devices that we left.
        return batches.gather(batch) if self._asked_for and self._asked_for.layout and not self.program.feed else batch

    def take(self, state: State, batch: Any, shapes: Any) -> tuple[Any, State]:
        if shapes not in self.program.proven_shapes:
            outputs, state, self.program = self._trial(self.program, state, batch, self._state_placement)
            self.program.proven_shapes.add(shapes)
            self._programs[self._asked_for] = self.program
        else:
            with self._handover:
                outputs, state = self.program.run(state, iter((batch,)))
                keras_jax.update_state(self._model, state)
        usage.count(batch, self.program.route.placement.devices)
        return outputs, state

    def _first_route(self, placement: Placement) -> _Route:
        if len(placement.devices) > 1 and not placement.layout:
            return _Route(placement, "Surefit doesn't place this model's data")
        return _Route(placement, None)

    def _compile(self, route: _Route, trace: Function | None = None) -> _Program:
        model, layout, services = self._model, route.placement.layout, self._services
        peers = services.consistency if layout and layout.spans_hosts else None
        on_batch = peers.note_batch if peers else None
        feed = batches.Feed(layout, self.is_jitted, model.name, services.journal, on_batch) if layout else None
        if trace is None and self.is_jitted and one_device_for(route.placement):
            trace = traces.portable_jit(self._body)
        program, rows = _Program(route, feed, trace), layout.by_rows() if layout else None

        def body(state: State, batch: Any) -> Any:
            scope = StepScope(
                model, keras_jax.phase_of(state), route.placement.devices, route.stock_layers_because, rows
            )
            try:
                with services.fused_layers.during(scope):
                    results = self._run_body(program, scope, state, batches.unpad(batch, layout) if layout else batch)
                if peers and scope.names and not peers.is_common(_paths_in(scope, services.journal)):
                    scope.used_kernels = True
                    raise RuntimeError("the hosts choose kernels for different layers")
                return results
            finally:
                program.used_kernels |= scope.used_kernels

        body.__name__ = getattr(self._body, "__name__", "step")  # JAX's errors and profiles show it
        program.made = self._make(body, layout.of_results) if layout else self._make(body)
        program.run = paced(program.made) if layout else program.made
        if peers:
            program.run = _with_local_outputs(program.run)
        return program

    def _run_body(self, program: _Program, scope: StepScope, state: State, batch: Any) -> Any:
        is_traced = all(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, batch)))
        try:
            if program.trace is None or not is_traced:  # as under `jax.disable_jit`
                return self._body(state, batch)
            traced = program.trace(state, batch)
        except Exception as error:
            is_as_on_one_device = is_traced or not program.feed
            program.has_failed_as_stock = is_as_on_one_device and not (scope.used_kernels and _is_of_a_kernel(error))
            raise
        # A kernel ties its trace to the devices.
        can_move = program.feed and program.is_on_trial and not (program.used_kernels or scope.used_kernels)
        if can_move and traces.calls_python(traced):
            raise RuntimeError("it has a host callback, and if that raised, the other devices would wait for ever")
        if program.feed and program.is_on_trial and traces.scatters_by_other_than_int32(traced):
            raise RuntimeError("it scatters by indices on which XLA would abort")
        return traces.replay(traced, state, batch)

    def _move(self, state: State, placement: Placement, placed: weights.StatePlacement) -> State:
        replicas = self._services.weights.replicas
        if placement.layout:
            state = replicas.replicate(state, placement.layout)
        elif placed.placement and placed.placement.layout:
            state = replicas.bring_home(state)
        placed.placement = placement
        keras_jax.update_state(self._model, state)
        return state

    def _trial(
        self, program: _Program, state: State, batch: Any, placed: weights.StatePlacement
    ) -> tuple[Any, State, _Program]:
        backup = weights.back_up(state) if self.is_jitted else None
        cost: Finding | None = None
        python_random, numpy_random = random.getstate(), np.random.get_state(legacy=False)
        while True:
            program.is_on_trial, program.has_failed_as_stock = True, False
            try:
                outputs, advanced = jax.block_until_ready(program.run(state, iter((batch,))))
                keras_jax.update_state(self._model, advanced)
                break
            except BaseException as error:
                if backup is not None:
                    state = self._move(weights.restore(backup), program.route.placement, placed)
                retreat = self._retreat(program, error) if isinstance(error, Exception) else None
                if retreat is None or weights.is_lost(state) or not self._can_all_retreat(program):
                    raise
            finally:
                program.is_on_trial = False
            route, cost = retreat
            if program.used_kernels:  # only a new trace can be without them, and it is to draw what the first did
                random.setstate(python_random)
                np.random.set_state(numpy_random)
            if program.feed and not route.placement.layout:
                batch = batches.gather(batch)
            program = self._compile(route, None if program.used_kernels else program.trace)
            state = self._move(state, route.placement, placed)
        if cost:
            self._services.journal.add(cost)
        return outputs, advanced, program

    def _can_all_retreat(self, failed: _Program) -> bool:
        consistency, layout = self._services.consistency, failed.route.placement.layout
        return not (consistency and layout and layout.spans_hosts) or consistency.have_all_failed(failed.used_kernels)

    def _retreat(self, failed: _Program, error: Exception) -> tuple[_Route, Finding] | None:
        """The next thing to try, and what to say if that works."""
        name, seen, placement = self._model.name, describe_error(error), failed.route.placement
        if failed.has_failed_as_stock or _FROM_A_HOST_CALLBACK in str(error):
            return None
        if failed.used_kernels:
            summary = f"a step of {name} can't use the fused kernels"
            did = "running its layers as stock, which is slower"
            if code := find_script_code(self._model):
                did += f"; for that the step is traced again, with the script's own code, such as {code}"
            route = replace(failed.route, stock_layers_because="the step failed with kernels")
            return route, finding("kernel-step-failed", summary, seen=seen, did=did)
        if one := one_device_for(placement):
            summary, did = f"a step of {name} can't run on several devices", "running it on one, with the same numbers"
            return self._first_route(one), finding("step-on-one-device", summary, seen=seen, did=did)
        return None


def _is_of_a_kernel(error: Exception) -> bool:
    """Whether a kernel may have caused an error in a trace: as its gradient was traced, or by JAX's own words."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals is vars(jax_op) for frame in frames) or bool(_ABOUT_KERNELS.search(str(error)))


def _paths_in(scope: StepScope, journal: Journal) -> str:
    """The layers' paths, on which all hosts must agree: a fused layer has other collectives than a stock one."""
    layers = (journal.layers.get((scope.model.name, name)) for name in (scope.names or {}).values())
    return " ".join(layer.path if layer else "uncalled" for layer in layers)


def _with_local_outputs(run: Function) -> Function:
    """Makes the outputs local, so that one process may compute with them alone, as a callback does."""

    def step(state: State, iterator: Any) -> tuple[Any, State]:
        outputs, state = run(state, iterator)
        return jax.tree.map(uncommitted_view, outputs), state

    return step


def shapes_of(batch: Any) -> Any:
    leaves, structure = jax.tree.flatten(list(batch) if isinstance(batch, list) else batch)
    return structure, tuple(getattr(leaf, "shape", None) for leaf in leaves)


def paced(step_function: Function) -> Function:
    """Queues steps that span devices one at a time, and bounds how many are in flight, across all threads.

    XLA's CPU collectives deadlock when about 32 programs are queued, and any collective does if two threads queue their
    programs in a different order on each device.
    """

    def step(state: Any, batch: Any) -> Any:
        with _queueing:
            while len(_in_flight) >= _STEPS_IN_FLIGHT:
                with contextlib.suppress(RuntimeError):  # whoever queued that step gets its error, or has freed it
                    _in_flight.popleft().block_until_ready()
            outputs, state = step_function(state, batch)
            if arrays := [leaf for leaf in jax.tree.leaves(outputs) if isinstance(leaf, jax.Array)]:
                _in_flight.append(min(arrays, key=lambda array: array.size))
            else:  # the next step takes over the state's memory, so it can't be waited on later
                jax.block_until_ready(state)
            return outputs, state

    return step
