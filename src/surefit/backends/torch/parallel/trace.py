"""Runs a call on its first rows, records what each layer in it does, and rolls all of it back.

The script's code runs under a guard, which ends the trace before that code can have an effect.
"""

import contextlib
import gc
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import torch
from torch import Tensor

from surefit.backends.torch.parallel.calls import (
    MASKED,
    CallHandler,
    LayerCall,
    is_known_recurrence,
    replace_tensors,
    run_with,
    tensors_of,
)
from surefit.backends.torch.parallel.effects import SideEffects, reachable
from surefit.backends.torch.parallel.guard import Guard, MustRunWholeError, blaming, refuse_hooks
from surefit.backends.torch.parallel.observer import Observer, name_of, signature_of
from surefit.compat import keras_common, keras_torch, torch_internals
from surefit.compat.hooks import Function
from surefit.rnn.scope import current_scope, setting

MOMENTS = "moments"
IN_FLOAT16 = "it computes gradients in float16"
_CHECKPOINTED = "it runs under activation checkpointing"
_Edge = tuple[Any, int]
"""A tensor's place in autograd's graph, which moves when it is changed in place."""


@dataclass(frozen=True)
class TracedTensor:
    """A tensor in a trace."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: Hashable = None
    """The identity of a tensor that no operation of the trace made."""


@dataclass(frozen=True)
class TracedOp:
    """One operation in a trace."""

    name: str
    arguments: dict[str, Any]
    results: list[Any]
    signature: Hashable
    is_random: bool = False


@dataclass
class TracedCall:
    """One layer call in a trace, with the operations and calls within it."""

    layer: Any
    operands: list[Any]
    events: "list[TracedOp | TracedCall]" = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    fault: str | None = None
    """Why it can't be split, whatever its operations are."""
    shares_memory: str = ""
    """How it depends on its tensors being the caller's own, and not copies."""
    runs_scripts_code: bool = False
    is_opaque: bool = False
    exposed: set[int] = field(default_factory=set)
    """The positions of its tensors that the outermost call both returns and computes on."""


@dataclass
class Trace:
    """The record of one call on some of its rows."""

    root: TracedCall
    written: list[Tensor]
    """The tensors from outside that it changes."""
    stored: dict[Any, list[tuple[tuple[int, ...], bool]]]
    """The shapes of the new tensors that each layer keeps, and whether they have a gradient."""
    leaks: bool
    """Whether a new tensor is kept anywhere else."""
    links: int
    """The number of its results from which another is computed."""


def trace(call: LayerCall, rows: int, opaque_rows: int) -> Trace:
    layers = keras_common.all_layers(call.layer)
    effects = SideEffects(layers)
    guard = Guard()
    recorder = _Recorder(effects, guard, rows, opaque_rows)
    with _collecting_afterwards():
        try:
            links = recorder.record(call)
            stored = {layer: recorder.new_tensors_in(layer) for layer in layers}
        finally:
            guard.roll_back()
            effects.roll_back()
    return Trace(recorder.root(), effects.tensors, stored, recorder.has_leaks(), links)


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """Defers garbage collection, so that all new objects stay in the youngest generation: a full one takes a second."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_collecting:
            gc.enable()


def _pack_nothing(tensor: Tensor) -> None:
    """Saves nothing for the backward pass, since a trace has none."""


def _refuse_to_unpack(nothing: None) -> Tensor:
    raise RuntimeError("it takes a gradient")


class _Recorder(CallHandler):
    """Handles the layer calls and operations of a trace, and records them."""

    def __init__(self, effects: SideEffects, guard: Guard, rows: int, opaque_rows: int) -> None:
        self._effects, self._guard, self._rows, self._opaque_rows = effects, guard, rows, opaque_rows
        self._observer = Observer(self._on_operation, self._on_event)
        self._saving = torch.autograd.graph.saved_tensors_hooks(_pack_nothing, _refuse_to_unpack)
        self._current = TracedCall(None, [])
        self._made: dict[int, Any] = {}
        """A weak reference to each storage, by its identity, which the reference keeps from being reused."""
        self._given: set[int] = set()
        self._links = _ResultLinks()

    def record(self, call: LayerCall) -> int:
        """Runs the call, and returns the number of links among its results."""
        self._given = {id(holder[name]) for holder, name in keras_torch.weight_slots(call.layer)}

        def first_rows(operand: Tensor) -> Tensor:
            return self._new((operand if call.row_axis(operand) is None else operand[: self._rows]).clone())

        with self._saving:
            piece = call.on(first_rows)
            results = run_with(self, self.call, piece)
        return self._links.expose(piece.tensors, tensors_of(results))

    def root(self) -> TracedCall:
        (traced,) = self._current.events
        assert isinstance(traced, TracedCall)
        return traced

    def new_tensors_in(self, layer: Any) -> list[tuple[tuple[int, ...], bool]]:
        tensors = (part for part in reachable(layer) if isinstance(part, Tensor) and part.layout == torch.strided)
        return [(tuple(tensor.shape), tensor.requires_grad) for tensor in tensors if self._is_new(tensor)]

    def has_leaks(self) -> bool:
        return not all(reference.expired() for reference in self._made.values())

    def call(self, call: LayerCall) -> Any:
        if not call.layer.built:  # building can't be rolled back
            raise MustRunWholeError
        self._guard.check()  # what has changed so far is the caller's doing
        with blaming(call.layer):
            refuse_hooks(keras_torch.modules_of([call.layer]))
            results = self._record(call)
            self._guard.check()
            _refuse_float16(self._observer.unobserved(tensors_of, results))
        return results

    def _record(self, call: LayerCall) -> Any:
        functions_run = self._guard.functions_run
        parent, losses = self._current, len(keras_torch.added_losses(call.layer))
        with self._observer.switched(False):
            self._check_saving()
            traced = self._current = TracedCall(call.layer, self._describe(call.leaves))
            parent.events.append(traced)
            versions = torch_internals.versions(call.tensors)
            traced.is_opaque = is_known_recurrence(call.layer) and parent.fault != _CHECKPOINTED
            traced.is_opaque &= all(tensor.shape[:1] == (self._rows,) for tensor in call.tensors)
        try:
            # An RNN that is looked into takes no kernel here, and nothing is said of that.
            is_open_rnn = isinstance(call.layer, keras.layers.RNN) and not traced.is_opaque
            scope = None if is_open_rnn else current_scope.get()
            is_open = not traced.is_opaque
            with self._observer.switched(is_open), setting(current_scope, scope), self._guard.switched(is_open):
                results = call.run() if is_open else self._run_opaque(call)
            traced.runs_scripts_code = self._guard.functions_run > functions_run
            with self._observer.switched(False):
                traced.results = self._describe(list(MASKED.leaves(results)))
                if versions != torch_internals.versions(call.tensors):
                    traced.shares_memory = "changes its argument in place"
                elif _returns_views(call.tensors, keras.tree.flatten(results)):
                    traced.shares_memory = "returns a view of an argument, or of another result"
                if parent.layer is not None:
                    self._links.note(call.tensors, tensors_of(results), traced.exposed)
            if len(keras_torch.added_losses(call.layer)) > losses:
                traced.fault = "it adds a loss"
            return results
        finally:
            self._current = parent

    def _run_opaque(self, call: LayerCall) -> Any:
        """Runs an RNN only on the rows that it will really get, since its kernel is chosen and reported for those."""
        for variable in call.layer.non_trainable_variables:
            if keras_common.is_seed(variable):
                self._effects.keep(variable.value)
        with torch.no_grad(), self._really_saving():
            results = run_with(None, call.on(lambda operand: operand[: self._opaque_rows]).run)
        needs_gradient = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (*call.tensors, *(weight.value for weight in call.layer.weights))
        )

        def repeated(result: Tensor) -> Tensor:
            result = result.detach().requires_grad_(needs_gradient and result.is_floating_point())
            return self._new(result[torch.arange(self._rows) % self._opaque_rows])

        return replace_tensors(results, repeated)

    @contextlib.contextmanager
    def _really_saving(self) -> Iterator[None]:
        self._saving.__exit__()
        try:
            yield
        finally:
            self._saving.__enter__()

    def moments(self, stock: Function, layer: Any, inputs: Tensor, mask: Tensor | None) -> Any:
        with self._observer.switched(False):
            results = [self._new(moment) for moment in stock(inputs, mask)]
            arguments = {"inputs": self._describe(inputs), "mask": self._describe(mask)}
            self._current.events.append(TracedOp(MOMENTS, arguments, self._describe(results), MOMENTS))
        return results

    def note(self, event: str) -> None:
        if self._observer.is_on:
            self._on_event(event, [])

    def _on_event(self, name: str, tensors: list[Tensor]) -> None:
        self._current.events.append(TracedOp(name, {"tensors": self._describe(tensors)}, [], name))

    def _on_operation(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name, given = name_of(operation), torch_internals.by_name(operation, arguments, keywords)
        self._check_saving()
        _refuse_float16(_tensors_in(list(given.values())))
        for tensor in _tensors_in(list(given.values())):
            self._check_gradient_path(tensor)
        seen = {parameter: self._describe(value) for parameter, value in given.items()}
        if name == "lift_fresh":
            seen = {"values": _digest(self._new(arguments[0]))}
        for tensor in _tensors_in([given[written] for written in torch_internals.written_parameters(operation)]):
            if not self._is_new(tensor):
                self._effects.keep(tensor)
        signature = signature_of(operation, arguments, keywords)
        results = operation(*arguments, **keywords)
        known = {torch_internals.storage_of(tensor).cdata for tensor in _tensors_in(list(given.values()))}
        for tensor in _tensors_in(results):
            if torch_internals.storage_of(tensor).cdata not in known:
                self._new(tensor)
        if name:
            flat = self._describe(list(results) if isinstance(results, list | tuple) else [results])
            is_random = torch.Tag.nondeterministic_seeded in operation.tags
            self._current.events.append(TracedOp(name, seen, flat, signature, is_random))
        return results

    def _check_saving(self) -> None:
        """Rules out checkpointed code, which runs again in the backward pass, outside the split call."""
        if torch_internals.saved_tensors_packer() is not _pack_nothing:
            self._current.fault = _CHECKPOINTED

    def _check_gradient_path(self, tensor: Tensor) -> None:
        """Rules out trainable tensors besides operands and weights: only their gradients are summed over processes."""
        if tensor.requires_grad and torch.is_grad_enabled() and id(tensor) not in self._given:
            is_known = self._is_new(tensor) or id(torch_internals.base_of(tensor)) in self._given
            if not is_known:
                self._current.fault = "it uses a trainable tensor that is neither its own nor an argument"

    def _new(self, tensor: Tensor) -> Tensor:
        storage = torch_internals.storage_of(tensor)
        self._made[storage.cdata] = storage
        return tensor

    def _is_new(self, tensor: Tensor) -> bool:
        return torch_internals.storage_of(tensor).cdata in self._made

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.Generator):
            return value.initial_seed()
        if isinstance(value, keras.Variable):
            return TracedTensor(tuple(value.shape), value.value.dtype, id(value))
        if not isinstance(value, Tensor):
            return value if isinstance(value, _PLAIN) else object()  # which equals nothing, and keeps nothing alive
        origin = None if self._is_new(value) else torch_internals.storage_of(value).cdata
        return TracedTensor(tuple(value.shape), value.dtype, origin)


_PLAIN = (type(None), int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise TypeError("it uses a sparse or nested tensor")
        yield value


def _refuse_float16(tensors: Iterable[Tensor]) -> None:
    """Rules out gradients in float16. A window's part of one may overflow where the whole doesn't, or the reverse."""
    if torch.is_grad_enabled() and any(one.dtype == torch.float16 and one.requires_grad for one in tensors):
        raise MustRunWholeError(IN_FLOAT16)


def _returns_views(operands: Sequence[Tensor], leaves: Sequence[Any]) -> bool:
    """Whether a change to a result would show in another tensor of the caller's."""
    new = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor) and id(leaf) not in map(id, operands)}
    pairs = *itertools.product(new.values(), operands), *itertools.combinations(new.values(), 2)
    return any(itertools.starmap(_overlap, pairs))


def _overlap(one: Tensor, other: Tensor) -> bool:
    if torch_internals.storage_of(one).cdata != torch_internals.storage_of(other).cdata:
        return False
    if one.itemsize != other.itemsize:
        return True
    marks = torch.zeros(one.untyped_storage().nbytes() // one.itemsize, dtype=torch.bool, device=one.device)
    first, second = (marks.as_strided(view.shape, view.stride(), view.storage_offset()) for view in (one, other))
    first.fill_(True)
    return bool(second.any())


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.cpu().flatten().clone().view(torch.uint8).numpy().tobytes()).digest()


class _ResultLinks:
    """Finds the results of a call from which its other results are computed, such as a Grad-CAM model's features.

    The caller may take a gradient by one. So the way to the others must lead through the gathered tensor, and the layer
    that makes it exposes it: it is gathered there, and cut again.
    """

    def __init__(self) -> None:
        self._producers: dict[_Edge, tuple[set[int], int] | None] = {}

    def note(self, operands: Sequence[Tensor], results: Sequence[Tensor], exposed: set[int]) -> None:
        """Records an inner call as it ends. It can't expose what it was given, or has itself computed on."""
        used = {*map(_edge, operands), *_feeding(results)}
        for position, edge in enumerate(map(_edge, results)):
            self._producers.setdefault(edge, None if edge in used else (exposed, position))

    def expose(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> int:
        """Counts the links of the outermost call, and adds those that it can to their producers' `exposed`."""
        producers, self._producers = self._producers, {}  # the graph would keep the trace's tensors alive
        links = _feeding(results) - {*map(_edge, operands)}
        for exposed, position in filter(None, map(producers.get, links)):
            exposed.add(position)
        return len(links)


def _edge(tensor: Tensor) -> _Edge:
    return tensor.grad_fn, tensor.output_nr


def _feeding(tensors: Sequence[Tensor]) -> set[_Edge]:
    edges = {_edge(tensor) for tensor in tensors if tensor.grad_fn}
    reached: set[_Edge] = set()
    waiting = [node for node, _ in edges] if len(edges) > 1 else []
    while waiting:
        new = {edge for edge in waiting.pop().next_functions if edge[0]} - reached
        reached |= new
        waiting += [node for node, _ in new]
    return edges & reached
