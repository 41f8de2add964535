"""Turns features on, and wraps each of Keras's calls and callback events once for all of them."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from surefit.compat import hooks, keras_loop, signal_handlers
from surefit.compat.hooks import Function, Hook, Target
from surefit.compat.switching import report_off
from surefit.loop.call import PHASES, Call, running
from surefit.loop.feature import Feature, Proceed
from surefit.loop.tracebacks import hide_own_frames
from surefit.protocol.journal import Journal

_TARGETS = {"around": [Target("keras:Model", method) for method in PHASES], **keras_loop.EVENTS}
"""For each method of a feature, the methods of Keras that it wraps."""


def chain(features: Sequence[Feature], journal: Journal) -> ExitStack:
    """Turns on those of `features` that can run, the first outermost. Closing the result makes Keras stock again."""
    failures: dict[Feature, Exception] = {}
    with ExitStack() as undo:
        for feature in reversed(features):
            if missing := [one for one in feature.requires if not one.is_on]:
                failures[feature] = failures[missing[0]]
                continue
            try:
                hooks.check(target for method in _methods_of(feature) for target in _TARGETS[method])
                undo.enter_context(feature.install())
            except Exception as error:
                failures[feature] = error
            else:
                feature.is_on = True
                undo.callback(setattr, feature, "is_on", False)
        undo.enter_context(_Wrappers([feature for feature in features if feature.is_on]).install())
        report_off({feature.name: error for feature, error in failures.items()}, journal)
        return undo.pop_all()


def _methods_of(feature: Feature) -> list[str]:
    """The methods that it overrides. Events come only within a call, so any of them brings `around` too."""
    own = [method for method in _TARGETS if getattr(type(feature), method) is not getattr(Feature, method)]
    return ["around", *own] if own else []


class _Wrappers:
    """Makes the functions that stand in Keras's place."""

    def __init__(self, features: list[Feature]) -> None:
        self._features = features
        self._is_installed = True

    def install(self) -> ExitStack:
        wanted = {method for feature in self._features for method in _methods_of(feature)}
        replacements: dict[Target, Hook] = {
            target: functools.partial(self._call, target.name)
            if method == "around"
            else functools.partial(self._event, method, target.name)
            for method in wanted
            for target in _TARGETS[method]
        }
        undo = hooks.install(replacements)
        undo.callback(setattr, self, "_is_installed", False)
        return undo

    def _composed(self, method: str, innermost: Proceed) -> Proceed:
        proceed = innermost
        for feature in reversed(self._features):
            if getattr(type(feature), method) is not getattr(Feature, method):
                proceed = functools.partial(getattr(feature, method), proceed)
        return proceed

    def _call(self, method: str, original: Function) -> Function:
        parameters = list(inspect.signature(original).parameters.values())[1:]
        names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        proceed = self._composed("around", lambda call: call.stock())

        def wrapper(model: Any, *given: Any, **keywords: Any) -> Any:
            if not self._is_installed:  # another library wrapped this function and still holds it
                return original(model, *given, **keywords)
            by_position = dict(zip(names, given, strict=False))
            arguments = defaults | by_position | keywords

            def stock() -> Any:
                """Passes the arguments as the script did, so that Keras words any fault in them."""
                positional = *(arguments[name] for name in by_position), *given[len(names) :]
                return original(model, *positional, **{name: arguments[name] for name in keywords})

            call = running.call = Call(model, method, arguments, running.call, stock=stock)
            try:
                return signal_handlers.forwarding(proceed, call)
            except BaseException as error:  # not in a context manager, which would put the traceback back
                hide_own_frames(error)
                raise
            finally:
                running.call = call.parent

        return wrapper

    def _event(self, method: str, name: str, original: Function) -> Function:
        proceed = self._composed(method, lambda call, *given, **keywords: original(call.callbacks, *given, **keywords))
        begins_an_epoch, phase = method == "on_epoch_begin", name.split("_")[1].replace("epoch", "train")

        def wrapper(callbacks: Any, *given: Any, **keywords: Any) -> Any:
            call = running.call
            if call and call.callbacks is None and call.has_loop:
                call.callbacks = callbacks
            # Any other event comes from a loop of the script's own, such as that of an overridden `evaluate`.
            if not (call and call.callbacks is callbacks and call.phase == phase and self._is_installed):
                return original(callbacks, *given, **keywords)
            signal_handlers.raise_if_pending()
            if begins_an_epoch:
                call.epoch = int(given[0] if given else keywords["epoch"])
            return proceed(call, *given, **keywords)

        return wrapper
