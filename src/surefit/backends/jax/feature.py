"""Installs the hooks on Keras's JAX trainer. The loops of fit, evaluate and predict stay Keras's own."""

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from surefit.backends.jax import interrupts, weights
from surefit.backends.jax.parallel import batches, pacing, scatters
from surefit.backends.jax.parallel.layout import Layout, Placer
from surefit.backends.jax.step import Services, Step
from surefit.compat import hooks, keras_common, keras_jax
from surefit.compat.hooks import Function, Hook
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.rnn.feature import FusedRnnLayers
from surefit.runtime.calls import TurnOn, timed

if TYPE_CHECKING:
    from surefit.distributed.consistency import ConsistencyCheck


class Engine:
    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        fused_layers: FusedRnnLayers,
        on_error: Callable[[BaseException], None],
        consistency: "ConsistencyCheck | None",
    ) -> None:
        self._services = Services(journal, Placer(settings, journal), weights.Weights(), fused_layers, consistency)
        self._off = settings.off
        self._on_error = on_error
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_attached = False

    def attach(self, turn_on: TurnOn) -> None:
        if not turn_on("data parallelism and fused layers", self._install_core):
            return
        if "parallel" not in self._off:
            self._services.placer.is_on = turn_on("data parallelism", _install_parallel)
        if "kernels" in self._off or not turn_on("fused layers", self._services.fused_layers.install):
            self._services.stock_layers_because = "kernels are off"

    def _install_core(self) -> contextlib.ExitStack:
        replacements: dict[hooks.Target, Hook] = {
            **dict.fromkeys(keras_jax.CALLS, self._hook_call),
            keras_jax.MAKE_FUNCTION: self._hook_make_function,
            keras_jax.SET_ATTRIBUTE: keras_jax.hook_untracked_state,
            keras_jax.TAKE_STATE: self._services.weights.hook_taking,
            keras_jax.RETURN_STATE: self._services.weights.hook_returning,
        }
        undo = hooks.install(replacements, needs=[keras_common.FLATTEN_LAYERS])
        undo.callback(self._detach)
        self._is_attached = True
        return undo

    def _detach(self) -> None:
        self._is_attached = False
        for model in list(self._models):
            keras_common.drop_step_functions(model, lambda function: isinstance(function, Step))
        self._services.weights.replicas.clear()

    def _hook_make_function(self, original: Function) -> Function:
        def make_function(model: Any, step_function: Function, out_shardings: Any = None, **options: Any) -> Step:
            def make(body: Function, layout: Layout | None) -> Any:
                return original(model, body, layout.of_results if layout else out_shardings, **options)

            self._models.add(model)
            return Step(model, step_function, make, self._services)

        return make_function

    def _hook_call(self, original: Function) -> Function:
        def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not self._is_attached:  # another library wrapped this function and still holds it
                return original(model, *arguments, **keywords)
            keras_common.drop_step_functions(model, keras_common.is_stock_step_function)  # made before enable()
            with timed(original.__name__, self._services.journal):
                try:
                    # An input pipeline may itself call a model while a step is pulling a batch from it.
                    with interrupts.guarded(), batches.feeding(None):
                        return original(model, *arguments, **keywords)
                except BaseException as error:
                    self._put_weights_back(model, error)
                    self._on_error(error)
                    raise

        return call

    def _put_weights_back(self, model: Any, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # lost state can't be assigned, and is reported next
            model.state_sync()
        if isinstance(error, Exception) and weights.is_lost(keras_jax.variable_values(model)):
            summary = f"{model.name} has lost its weights"
            self._services.journal.add(finding("weights-lost", summary, seen=describe_error(error)))


def _install_parallel() -> contextlib.ExitStack:
    replacements = {
        keras_jax.PLACE_DATA: batches.hook_placement,
        keras_jax.UNROLL_STEPS: pacing.hook_unrolling,
        **scatters.HOOKS,
    }
    return hooks.install(replacements, needs=[keras_jax.KEEP_64_BITS, keras_jax.SEVERAL_BATCHES])
