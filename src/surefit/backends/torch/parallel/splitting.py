"""Splits the layer calls of a model's steps.

The outermost call that can be split is, with all that is inside it. One that can't runs whole, and the calls that it
makes are tried in turn.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import torch

from surefit.backends.splitting_findings import report_whole_layers
from surefit.backends.torch.parallel.calls import CallHandler, LayerCall, handler, is_stock, run_with
from surefit.backends.torch.parallel.effects import SideEffects
from surefit.backends.torch.parallel.group import Group
from surefit.backends.torch.parallel.guard import Guard, MustRunWholeError
from surefit.backends.torch.parallel.proof import CUSTOM_GRADIENT, IN_ANOTHER_PROCESS, Plan, PlanNode, plan_call
from surefit.backends.torch.parallel.run import DeviationError, Run
from surefit.backends.torch.parallel.trace import IN_FLOAT16
from surefit.backends.torch.parallel.weights import Weights
from surefit.compat import hooks, keras_common, keras_torch, torch_internals
from surefit.compat.hooks import Function
from surefit.compat.script_code import find_script_code
from surefit.findings import describe_error, finding
from surefit.loop.call import current_call
from surefit.loop.rows import keep_share
from surefit.protocol.journal import Journal

_MOST_DEVIATIONS = 3
_MOST_PLANS = 1024


class Splitter(CallHandler):
    """Plans and runs the layer calls of one of a model's step functions."""

    def __init__(self, model: Any, group: Group, journal: Journal, have_all_failed: Callable[[int], bool]) -> None:
        self._model, self._group, self._journal = model, group, journal
        self._have_all_failed = have_all_failed
        self._guard: Guard | None = None
        """The guard of the outermost split call that is running."""
        self._calls_put_off = collections.Counter[Any]()
        """How often each layer has run whole under a provisional plan."""
        self._call: Callable[[], Any] = lambda: None
        self._checked: set[Plan] = set()
        """The plans that all processes have run within `_call`."""
        self._has_scripts_code: bool | None = None
        self._plans: dict[Hashable, Plan] = {}
        self._weights: dict[Any, Weights] = {}
        self._deviations = collections.Counter[Any]()
        self._is_stock = functools.cache(is_stock)
        self._reported: set[Any] = set()
        self.ran_whole: dict[Any, None] = {}
        """The layers that every process has computed for itself, in order."""

    def call(self, call: LayerCall) -> Any:
        layer = call.layer
        if keras_torch.is_inferring_shapes():
            return run_with(None, call.run)
        if self._is_stock(layer) and not keras_torch.holds_anything(layer):  # cheaper than gathering its results
            return run_with(None, call.run)
        if keras_torch.is_stateless() or torch_internals.saved_tensors_packer():
            self._report({layer: "it is called statelessly or under activation checkpointing"})
            return self._whole(call, splits_within=False)
        if torch_internals.is_transformed():
            self._report({layer: "it is called under torch.func, or differentiated in forward mode"})
            return self._whole(call, splits_within=False)
        splittable = call.with_arrays_as_tensors()
        if splittable.rows == 1:
            return self._whole(call, splits_within=False)
        while True:
            key, plan = self._plan(splittable)
            if plan.root.how == "whole":
                self._expire_if_due(key, plan)
                results = self._whole(call)
                break
            effects = SideEffects(plan.changeable, plan.written)
            try:
                results = self._split(plan, splittable)
                break
            except MustRunWholeError as error:
                effects.roll_back()
                if self._guard:  # the call around this one must run whole too
                    raise
                self._plans[key] = Plan.provisional(layer, plan.window, error)
            except DeviationError as deviation:
                effects.roll_back()
                self._deviations[deviation.layer] += 1
                del self._plans[key]
            except Exception as error:
                effects.roll_back()
                results = self._whole(call, splits_within=False)  # which raises it again, if it is the script's own
                if not self._have_all_failed(self._group.collectives):
                    raise
                reason = f"it fails when it is split: {describe_error(error)}"
                plan = self._plans[key] = Plan(PlanNode(layer, "whole", reason=reason), plan.window)
                break
        if plan.root.how != "whole":
            keep_share(plan.window.size - plan.window.repeats, plan.window.rows)
        self._report(plan.whole_layers)  # only now is a trace's failure known not to be the script's own
        return results

    def _split(self, plan: Plan, call: LayerCall) -> Any:
        guard = self._guard or Guard()
        run = Run(plan.window, self._weights[call.layer], guard, self._whole)
        if self._is_settled(plan):
            return run.gather(plan.root, run.compute(plan.root, call))
        with contextlib.nullcontext() if self._guard else self._guarded(guard, plan):
            plan.check_layers()
            pieces = run.compute(plan.root, call)
        self._checked.add(plan)
        return run.gather(plan.root, pieces)

    def _is_settled(self, plan: Plan) -> bool:
        """Whether `plan` has run in this call of Keras's, and no callback or data set could have changed it since.

        That saves a vote, which is much of a small step.
        """
        call = current_call()
        if call is None or self._call() is not call:
            self._call, self._checked, self._has_scripts_code = weakref.ref(call) if call else lambda: None, set(), None
        if call is None or self._guard or plan not in self._checked:
            return False
        if self._has_scripts_code is None:
            parts = call.model, call.arguments, call.callbacks
            self._has_scripts_code = self._group.any(bool(find_script_code(*parts)))
        return not (self._has_scripts_code or plan.root.runs_scripts_code)

    @contextlib.contextmanager
    def _guarded(self, guard: Guard, plan: Plan) -> Iterator[None]:
        """Has all processes give up a split call if one must, as when only rank 0 prints or has a hook.

        They vote before each collective, or once where only Keras's code runs.
        """
        group = self._group

        def vote() -> None:
            is_given_up = group.any(False)
            if is_given_up or not plan.root.runs_scripts_code:
                group.before_collective = None
            if is_given_up:
                raise MustRunWholeError(IN_ANOTHER_PROCESS)

        self._guard, group.before_collective = guard, vote
        try:
            deviation = None
            try:
                yield
                guard.check()
            except DeviationError as error:
                deviation = error
            if group.before_collective is not None:
                vote()
            if deviation:
                raise deviation
        except BaseException as error:
            guard.roll_back()
            if isinstance(error, MustRunWholeError) and group.before_collective is not None:
                group.any(True)
            raise
        finally:
            self._guard = group.before_collective = None

    def _expire_if_due(self, key: Hashable, plan: Plan) -> None:
        """Drops a provisional plan after the layer's 1st, 2nd, 4th, 8th and so on such call."""
        if plan.is_provisional:
            layer = plan.root.layer
            self._calls_put_off[layer] += 1
            if self._calls_put_off[layer].bit_count() == 1:
                del self._plans[key], self._weights[layer]  # the call may build weights

    def _plan(self, call: LayerCall) -> tuple[Hashable, Plan]:
        if call.layer not in self._weights:
            self._weights[call.layer] = Weights(call.layer)
        trainable = self._weights[call.layer].trainable()
        modes = torch.is_grad_enabled(), _autocast_dtype(self._group.device), keras_torch.inherited_training()
        key = call.signature(), modes, trainable
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            unstable = [layer for layer, count in self._deviations.items() if count >= _MOST_DEVIATIONS]
            self._weights[call.layer] = Weights(call.layer)
            self._plans[key] = plan_call(call, self._group, unstable)
        return key, self._plans[key]

    def _whole(self, call: LayerCall, splits_within: bool = True) -> Any:
        """Runs a call on the whole batch.

        The calls within Keras's own layers aren't split: they come in loops, or on parts of the work, where gathering
        would cost most.
        """
        layer = call.layer
        self.ran_whole[layer] = None
        is_a_block = isinstance(layer, keras.Model) or not (
            self._is_stock(layer) or isinstance(layer, keras.layers.RNN)
        )
        return run_with(self if splits_within and is_a_block else None, call.run)

    def _report(self, reasons: dict[Any, str]) -> None:
        if new := {layer: reason for layer, reason in reasons.items() if layer not in self._reported}:
            self._reported.update(new)
            if IN_FLOAT16 in new.values():
                summary = f"the float16 layers of {self._model.name} aren't split while they train"
                did = "computing them whole on every device, so that the loss scale skips one device's steps"
                self._journal.add(finding("float16-not-split", summary, seen=IN_FLOAT16, did=did))
            others = {layer: reason for layer, reason in new.items() if reason != IN_FLOAT16}
            report_whole_layers(self._model, others, "every device", self._journal)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _current() -> Any:
    return None if torch.compiler.is_compiling() else handler.get()


def _hook_layer_call(original: Function) -> Function:
    def call(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if current := _current():
            return current.call(LayerCall(layer, original, arguments, keywords))
        return original(layer, *arguments, **keywords)

    return call


def _hook_moments(original: Function) -> Function:
    def moments(layer: Any, inputs: Any, mask: Any) -> Any:
        if current := _current():
            return current.moments(functools.partial(original, layer), layer, inputs, mask)
        return original(layer, inputs, mask)

    return moments


def _hook_dropout_mask(original: Function) -> Function:
    def create(cell: Any, step_input: Any, dropout_rate: float) -> Any:
        if current := _current():
            return current.dropout_mask(lambda like: original(cell, like, dropout_rate), step_input)
        return original(cell, step_input, dropout_rate)

    return create


def install() -> contextlib.ExitStack:
    replacements = {
        keras_common.LAYER_CALL: _hook_layer_call,
        keras_common.MOMENTS: _hook_moments,
        keras_torch.DROPOUT_MASK: _hook_dropout_mask,
    }
    undo = hooks.install(replacements, needs=[*torch_internals.NAMES, keras_torch.DEFAULT_DEVICE])
    undo.enter_context(torch_internals.on_custom_function(lambda: _current() and _current().note(CUSTOM_GRADIENT)))
    return undo
