"""Sends Keras's recurrent layers to the kernels while one of Keras's steps runs."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras

from surefit.cache import KERNELS, Cache, cache_folder
from surefit.compat import hooks, keras_common, keras_fit, keras_rnn
from surefit.compat.hooks import Function
from surefit.loop.call import Call
from surefit.loop.feature import Feature, Proceed
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.rnn import coverage, layers
from surefit.rnn.choice import Choice, Chooser
from surefit.rnn.plan import KernelCall
from surefit.rnn.recurrence import Inputs, Results
from surefit.rnn.scope import StepScope, current_scope, setting
from surefit.rnn.supply import KernelSupply
from surefit.rnn.verdicts import Peers, Verdicts
from surefit.rnn.workload import Workloads


@dataclass
class _Pair:
    """A Bidirectional call. Its first layer launches both directions and leaves the second's results here."""

    first: Any
    second: Any
    second_initial: Any
    choice: Choice | None
    """The kernels for both, or None to keep both stock."""
    inputs: tuple[Any, ...] = ()
    second_results: Any = None

    def has_results_for(self, layer: Any, inputs: tuple[Any, ...]) -> bool:
        return layer is self.second and list(map(id, inputs)) == list(map(id, self.inputs))


_pair: ContextVar[_Pair | None] = ContextVar("surefit_pair", default=None)


class FusedRnnLayers(Feature):
    """Hooks the recurrent layers, and counts their steps. A backend says where its steps are, with `during`."""

    name = "fused layers"

    def __init__(self, settings: Settings, journal: Journal, peers: Peers | None = None) -> None:
        cache = Cache(None if "cache" in settings.off else cache_folder(KERNELS), journal)
        supply = KernelSupply(cache, journal)
        self._framework = supply.framework
        self._verdicts, self._workloads = Verdicts(supply, cache, journal, peers), Workloads()
        self._chooser = Chooser(self._framework, self._verdicts, self._workloads, journal)

    def install(self) -> contextlib.ExitStack:
        self._is_inferring_shapes = keras_common.IN_SYMBOLIC_SCOPE.find()
        replacements: dict[hooks.Target, hooks.Hook] = {
            **dict.fromkeys(keras_rnn.INNER_LOOPS, self._inner_loop),
            **dict.fromkeys(keras_rnn.BIDIRECTIONAL_SHORTCUTS, self._no_shortcut_for_fused_pairs),
            keras_rnn.BIDIRECTIONAL_CALL: self._bidirectional_call,
        }
        return hooks.install(replacements, needs=[*keras_rnn.DROPOUT_MASKS, *keras_fit.COMPILATION])

    @property
    def stock_because(self) -> str | None:
        return None if self.is_on else "kernels are off"

    def around(self, proceed: Proceed, call: Call) -> Any:
        if call.has_loop:
            return proceed(call)
        self._workloads.begin_call(call)
        result = proceed(call)
        self._workloads.end_step(call, 1)
        return result

    def on_call_begin(self, proceed: Proceed, call: Call, logs: Any = None) -> None:
        self._workloads.begin_call(call)
        proceed(call, logs)

    def on_epoch_begin(self, proceed: Proceed, call: Call, epoch: int, logs: Any = None) -> None:
        self._workloads.begin_epoch(call)
        proceed(call, epoch, logs)

    def on_step_end(self, proceed: Proceed, call: Call, batch: int, logs: Any = None) -> None:
        self._workloads.end_step(call, batch + 1)
        proceed(call, batch, logs)

    def save(self, model: Any, is_finished: bool) -> dict[str, Any]:
        """The choices so far and what decides when the open ones are made, for a checkpoint of a fit of `model`."""
        return {**self._verdicts.save(), **self._workloads.save(model, is_finished)}

    def restore(self, model: Any, saved: dict[str, Any]) -> None:
        self._verdicts.restore(saved)
        self._workloads.restore(model, saved)

    @contextlib.contextmanager
    def during(self, scope: StepScope) -> Iterator[None]:
        """Has the layers within take kernels: around a step, or its trace."""
        place, scope.stock_because = self._framework.place(scope.devices), self.stock_because or scope.stock_because
        if not place.runs_kernels:
            scope.stock_because = f"no kernels on the {place.platform.upper()}"
        if scope.names is None:
            self._survey(scope)
        with setting(current_scope, scope):
            yield

    def _survey(self, scope: StepScope) -> None:
        scope.names = coverage.recurrent_layers(scope.model)
        for layer in scope.names:  # a layer that stays stock may never pass through a hook
            self._chooser.recurrence(layer, scope)

    def _scope_of(self, layer: Any) -> StepScope | None:
        """The step that calls `layer`, if one does."""
        scope = None if self._framework.is_compiling() or self._is_inferring_shapes() else current_scope.get()
        if scope is None or scope.is_paused():
            return None
        if layer not in (scope.names or ()) and not scope.on_trial:  # the model may have made it since
            self._survey(scope)
            scope.names = {layer: layer.name, **(scope.names or {})}
        return scope

    def _inner_loop(self, original: Function) -> Function:
        def inner_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
            scope, failure = self._scope_of(layer), None
            try:
                if scope and (fused := self._fused(layer, scope, initial_state, (sequences, _own(mask), training))):
                    return fused
            except Exception as error:
                assert scope
                if scope.on_trial:
                    raise
                failure = error.with_traceback(None)  # its frames hold memory that the stock layer may need
            if self._chooser.keeps_from_cudnn(layer, scope, has_mask=_own(mask) is not None):
                results = keras.layers.RNN.inner_loop(layer, sequences, initial_state, _own(mask), training)
            else:
                results = original(layer, sequences, initial_state, mask, training)
            if scope and failure:  # only now is it known not to be the script's own
                self._chooser.note_failure(layer, scope, failure)
            return results

        return inner_loop

    def _fused(self, layer: Any, scope: StepScope, initial_state: Any, inputs: tuple[Any, Any, Any]) -> Any:
        """What `inner_loop` returns, or None if the layer runs as stock."""
        sequences, mask, _ = inputs
        pair, choice = _pair.get(), None
        if pair and layer in (pair.first, pair.second):
            choice = pair.choice
        elif recurrence := self._chooser.recurrence(layer, scope):
            choice = self._chooser.choose((layer,), recurrence, scope, (sequences, mask), is_one_call=False)
        if choice is None:
            return None
        states, recurrence = keras.tree.flatten(initial_state), choice.kernels.plan.recurrence
        if reason := layers.unfit_sizes(sequences, mask) or layers.unfit_values(recurrence, sequences, states):
            self._chooser.decline(layer, scope, reason)
            return None

        counts = None if mask is None else keras.ops.cast(mask, "bool")
        if pair and pair.has_results_for(layer, inputs):
            results = pair.second_results
        else:
            results = self._launch(layer, scope, choice, states, inputs, counts)
        scope.used_kernels = True
        self._chooser.note_fused(layer, scope, choice)
        return layers.as_inner_loop(layer, results, counts)

    def _launch(
        self, layer: Any, scope: StepScope, choice: Choice, states: list[Any], inputs: Any, counts: Any
    ) -> Results:
        (sequences, _, training), pair, together = inputs, _pair.get(), {layer: states}
        if pair and layer is pair.first:
            second_states = layers.starting_states(pair.second, pair.second_initial, sequences)
            if layers.unfit_values(choice.kernels.plan.recurrence, sequences, second_states) is None:
                together[pair.second] = second_states
        launched = tuple(together)

        def on_fallback(error: Exception) -> None:
            for one in launched:
                self._chooser.note_failure(one, scope, error)

        go_backwards, trains = tuple(bool(one.go_backwards) for one in launched), scope.phase == "train"
        call = KernelCall(
            choice.kernels, go_backwards, bool(layer.return_sequences), scope.rows, may_be_differentiated=trains
        )
        directions = tuple(layers.operands(one, sequences, start, training) for one, start in together.items())
        results, *others = self._framework.recur(call, Inputs(sequences, counts, directions), on_fallback)
        if pair and others:
            pair.inputs, pair.second_results = inputs, others[0]
        return results

    def _bidirectional_call(self, original: Function) -> Function:
        def call(layer: Any, sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = None) -> Any:
            scope = self._scope_of(layer.forward_layer)
            if scope is None:
                return original(layer, sequences, initial_state, mask, training)
            try:
                pair = self._pair_for(layer, scope, sequences, initial_state, mask)
            except Exception:  # each layer now meets the fault by itself, where it is reported
                pair = None
            with setting(_pair, pair):
                return original(layer, sequences, initial_state, mask, training)

        return call

    def _pair_for(self, layer: Any, scope: StepScope, sequences: Any, initial_state: Any, mask: Any) -> _Pair | None:
        """The two layers as a pair, or None if they can't share a kernel and so are judged one by one."""
        halves = layer.forward_layer, layer.backward_layer
        if not all(isinstance(half, keras.layers.RNN) and half.built for half in halves):
            return None
        first, second = (self._chooser.recurrence(half, scope) for half in halves)
        if first is None or first != second:
            return None
        is_one_call = keras_rnn.tries_one_cudnn_call(layer, mask, initial_state)
        choice = self._chooser.choose(halves, first, scope, (sequences, _own(mask)), is_one_call)
        return _Pair(*halves, None if initial_state is None else initial_state[len(initial_state) // 2 :], choice)

    def _no_shortcut_for_fused_pairs(self, original: Function) -> Function:
        def can_attempt(layer: Any, mask: Any, initial_state: Any = None) -> Any:
            scope, pair = self._scope_of(layer.forward_layer), _pair.get()
            if (scope and pair and pair.choice) or not original(layer, mask, initial_state):
                return False
            return not self._chooser.keeps_from_cudnn(layer.forward_layer, scope, has_mask=False, is_one_call=True)

        return can_attempt


def _own(mask: Any) -> Any:
    """The sequences' mask. With an initial state, Keras passes a list of masks."""
    return mask[0] if isinstance(mask, list | tuple) else mask
