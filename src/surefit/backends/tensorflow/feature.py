"""Installs the hooks on Keras's TensorFlow trainer. The loops of fit, evaluate and predict stay Keras's own."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from surefit.backends.tensorflow import validation
from surefit.backends.tensorflow.parallel import arrays, mirrors, splitting
from surefit.backends.tensorflow.parallel.devices import Placement, Placer
from surefit.backends.tensorflow.step import SplittingStrategy
from surefit.compat import hooks, keras_common, keras_loop, keras_rnn, keras_tensorflow
from surefit.compat import tensorflow_distribute as distribute
from surefit.compat.hooks import Function
from surefit.findings import finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.rnn import cudnn, tensorflow_op
from surefit.rnn.feature import FusedRnnLayers
from surefit.rnn.scope import StepScope, current_scope, setting
from surefit.runtime.calls import TurnOn, timed

_MIRRORED_FAULTS = {
    range(7): ("keras-pre-3.7-mirrored-wrong-results", "gives wrong results"),
    range(7, 10): ("keras-3.7-3.9-mirrored-nan", "can give a NaN loss"),
}
_CALLBACK_EVENTS = [
    hooks.Target("keras.callbacks:CallbackList", name)
    for name in vars(keras.callbacks.CallbackList)
    if name[:3] == "on_"
]


@dataclass
class _Call:
    """One `fit`, `evaluate`, `predict` or `*_on_batch`."""

    model: Any
    placement: Placement | None
    journal: Journal
    dataset: Any = None
    unchecked_validation: tuple[Any, int | None] | None = None


_call: ContextVar[_Call | None] = ContextVar("surefit_call", default=None)


def _handled_call(model: Any = None) -> _Call | None:
    call = _call.get()
    return call if call and call.placement and (model is None or model is call.model) else None


class Engine:
    def __init__(self, settings: Settings, journal: Journal, fused_layers: FusedRnnLayers) -> None:
        self._journal = journal
        self._fused_layers = fused_layers
        self._off = settings.off
        self._is_parallel = False
        self._stock_because: str | None = None
        self._placer = Placer(settings, journal)
        self._traced_for: weakref.WeakKeyDictionary[Any, Placement | None] = weakref.WeakKeyDictionary()
        self._is_attached = False

    def attach(self, turn_on: TurnOn) -> None:
        if {"parallel", "kernels"} <= set(self._off) or not turn_on("data parallelism and fused layers", self._install):
            return
        if "parallel" not in self._off:
            self._is_parallel = turn_on("data parallelism", self._install_parallel)
            turn_on("cutting batches on the host", lambda: hooks.install(arrays.HOOKS))
        if "kernels" in self._off:
            self._stock_because = "kernels are off"
        elif not keras_rnn.is_known_release():  # most models have no layer that this concerns, so there is no finding
            self._stock_because = f"kernels need Keras 3.16, and this is {keras.__version__}"
        elif not turn_on("fused layers", self._fused_layers.install):
            self._stock_because = "kernels are off"

    def _install(self) -> contextlib.ExitStack:
        replacements: dict[hooks.Target, hooks.Hook] = {
            **{hooks.Target("keras:Model", name): self._hook_call for name in keras_common.CALL_NAMES},
            **dict.fromkeys(_CALLBACK_EVENTS, _hook_callbacks),
        }
        undo = hooks.install(replacements, needs=[keras_common.FLATTEN_LAYERS, keras_tensorflow.CUDNN_OK])
        undo.callback(self._detach)
        self._is_attached = True
        return undo

    def _install_parallel(self) -> contextlib.ExitStack:
        inner_loop = cudnn.inner_loop_hook(self._journal, lambda: _call.get() is not None, splitting.is_probing)
        replacements: dict[hooks.Target, hooks.Hook] = {
            keras_tensorflow.STRATEGY: self._hook_strategy,
            keras_tensorflow.AUTO_JIT: self._hook_auto_jit,
            keras_tensorflow.NEW_ITERATOR: self._hook_new_iterator,
            keras_tensorflow.BUILD_IN_SCOPE: _hook_build_in_scope,
            keras_tensorflow.MAKE_TRAIN_FUNCTION: _hook_make_train_function,
            **dict.fromkeys(keras_common.INNER_LOOPS, inner_loop),
            **splitting.HOOKS,
            **mirrors.HOOKS,
        }
        return hooks.install(replacements)

    def _detach(self) -> None:
        self._is_attached = False
        for model in list(self._traced_for):
            keras_common.drop_step_functions(model, keras_common.is_stock_step_function)

    def _hook_call(self, original: Function) -> Function:
        signature, name = inspect.signature(original), original.__name__
        phase = keras_loop.PHASES.get(name) or name.partition("_")[0]

        def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not self._is_attached:  # another library wrapped this function and still holds it
                return original(model, *arguments, **keywords)
            with (
                timed(original.__name__, self._journal),
                self._calling(model, phase, (*arguments, *keywords.values())) as current,
            ):
                if original.__name__ != "fit" or not current.placement:
                    return original(model, *arguments, **keywords)
                bound = signature.bind(model, *arguments, **keywords)
                if (data := bound.arguments.get("validation_data")) is not None:
                    bound.arguments["validation_data"], preview = validation.with_a_preview(data)
                    sizes = map(bound.arguments.get, ("validation_batch_size", "batch_size"))
                    current.unchecked_validation = preview, next(filter(None, sizes), None)
                return original(*bound.args, **bound.kwargs)

        return call

    @contextlib.contextmanager
    def _calling(self, model: Any, phase: str, arguments: tuple[Any, ...]) -> Iterator[_Call]:
        outer = _call.get()
        placement = outer.placement if outer and outer.model is model else None
        if self._is_parallel and not (outer and outer.model is model):
            placement = self._placer.place(model)
        call = _Call(model, placement, self._journal)
        if call.placement and any(map(_replicas_may_differ_in_shape, arguments)):
            self._placer.leave_alone("its own distributed data set may pad each replica's batch to another shape")
            call.placement = None
        scope = self._scope(call, phase)
        if self._traced_for.get(model, False) != call.placement:
            keras_common.drop_step_functions(model, keras_common.is_stock_step_function)
            self._traced_for[model], scope.names = call.placement, None
            cudnn.report_misses(
                model, self._journal, None if scope.stock_because else tensorflow_op.place(scope.devices)
            )
            self._report_keras_faults(model)
        token = _call.set(call)
        try:
            with self._fused_layers.during(scope):
                yield call
        finally:
            _call.reset(token)

    def _scope(self, call: _Call, phase: str) -> StepScope:
        """It lasts for the whole call, as Keras traces a step whenever it meets a new shape."""
        model, stock_because = call.model, self._stock_because
        if call.placement is None and keras_tensorflow.scripts_strategy(model):
            stock_because = stock_because or "Surefit doesn't place this model's data"

        def is_paused() -> bool:
            is_eager_step = model.run_eagerly or tf.config.functions_run_eagerly()
            return _call.get() is not call or splitting.is_probing() or (tf.executing_eagerly() and not is_eager_step)

        devices = call.placement.devices if call.placement else self._placer.first_device
        return StepScope(model, phase, devices, stock_because, names={}, is_paused=is_paused)

    def _report_keras_faults(self, model: Any) -> None:
        strategy, minor = keras_tensorflow.scripts_strategy(model), int(keras.__version__.split(".")[1])
        for releases, (code, fault) in _MIRRORED_FAULTS.items():
            if strategy and minor in releases:
                summary = f"Keras {keras.__version__} {fault} under a strategy"
                self._journal.add(finding(code, summary, seen=f"the script uses a {type(strategy).__name__}"))

    def _hook_strategy(self, original: Function) -> Function:
        def distribute_strategy(model: Any) -> Any:
            call = _handled_call(model)
            return (
                SplittingStrategy(model, call.placement, self._journal) if call and call.placement else original(model)
            )

        return distribute_strategy

    def _hook_auto_jit(self, original: Function) -> Function:
        """As under a strategy, "auto" means no XLA on several devices."""
        return lambda model: original(model) and len(self._placer.own_devices) == 1

    def _hook_new_iterator(self, original: Function) -> Function:
        def new_iterator(iterator: Any, distribute_strategy: Any = None, *arguments: Any, **keywords: Any) -> None:
            call = _handled_call()
            if not call or not isinstance(distribute_strategy, SplittingStrategy):
                original(iterator, distribute_strategy, *arguments, **keywords)
                return
            with distribute.scope_of(None):
                original(iterator, distribute.default_strategy(), *arguments, **keywords)
            call.dataset = keras_tensorflow.dataset_of(iterator)

        return new_iterator


def _replicas_may_differ_in_shape(dataset: Any) -> bool:
    return distribute.batches_each_replica_apart(dataset) and any(
        isinstance(spec, tf.TensorSpec) and not spec.shape[1:].is_fully_defined()
        for spec in keras.tree.flatten(keras_tensorflow.batch_spec(dataset))
    )


def _hook_callbacks(original: Function) -> Function:
    """A callback is the script's own code, and finds the script's real strategy on the model."""

    def on_event(*arguments: Any, **keywords: Any) -> Any:
        token = _call.set(None)
        try:
            return original(*arguments, **keywords)
        finally:
            _call.reset(token)

    return on_event


def _hook_build_in_scope(original: Function) -> Function:
    """Stock Keras takes a batch to build from, and a generator never gives that one again."""

    def build(model: Any, iterator: Any = None, data_batch: Any = None) -> Any:
        if not _handled_call(model):
            return original(model, iterator, data_batch)
        if iterator is not None:
            data_batch = keras_tensorflow.batch_spec(keras_tensorflow.dataset_of(iterator))
        token = _call.set(None)  # it needs the script's real strategy
        try:
            with contextlib.suppress(Exception):  # then the first step builds it, or fails, as on one device
                return original(model, None, data_batch)
        finally:
            _call.reset(token)

    return build


def _hook_make_train_function(original: Function) -> Function:
    """`fit` calls this when it has its training data, and before any callback."""

    def make_train_function(model: Any, force: bool = False) -> Any:
        call = _handled_call(model)
        if call and call.placement and call.unchecked_validation and call.dataset is not None:
            (data, batch_size), call.unchecked_validation = call.unchecked_validation, None
            with setting(current_scope, None):  # its trace never runs
                validation.check(model, call.dataset, data, batch_size, call.placement.strategy, call.journal)
        return original(model, force)

    return make_train_function
