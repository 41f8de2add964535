"""The hooks on Keras's JAX trainer."""

import contextlib
import weakref
from typing import Any

from surefit.backends.feature import BackendFeature, Sharing
from surefit.backends.jax import interrupts, weights
from surefit.backends.jax.parallel import batches
from surefit.backends.jax.parallel.layout import Placer
from surefit.backends.jax.step import Services, Step, paced
from surefit.backends.jax.step_runner import JaxRunner
from surefit.compat import hooks, keras_common, keras_fit, keras_jax, keras_jax_older
from surefit.compat.hooks import Function, Hook
from surefit.findings import describe_error, finding
from surefit.loop.call import Call
from surefit.loop.feature import Proceed


class JaxFeature(BackendFeature):
    """Makes each step function a `Step`, and keeps a model's weights safe when a call fails."""

    runners = JaxRunner

    def set_up(self) -> None:
        self.sharing = [Sharing("data parallelism", self._install_sharing, self)]
        placer = Placer(self._settings, self._journal)
        self._services = Services(self._journal, placer, weights.Weights(), self._kernels, self._consistency)
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> contextlib.ExitStack:
        trainer = keras_jax_older if keras_jax.IS_OLDER_TRAINER else keras_jax
        replacements = {
            **trainer.step_hooks(self._new_step),
            keras_jax.SET_ATTRIBUTE: keras_jax.hook_untracked_state,
            keras_jax.TAKE_STATE: self._services.weights.hook_taking,
            keras_fit.RETURN_STATE: self._services.weights.hook_returning,
        }
        undo = hooks.install(replacements, needs=[keras_common.FLATTEN_LAYERS, *keras_jax.STATE_NEEDS])
        undo.callback(self._drop_steps)
        return undo

    def _install_sharing(self) -> contextlib.ExitStack:
        replacements = {
            keras_jax.PLACE_DATA: batches.hook_placement,
            **keras_jax.unrolling_hooks(paced),
            **dict.fromkeys(keras_jax.SCATTERS, batches.hook_scatter),
        }
        undo = hooks.install(replacements, needs=keras_jax.PARALLEL_NEEDS)
        self._services.placer.is_on = True
        return undo

    def _new_step(self, model: Any, body: Function, make: keras_jax.Make, reading: Hook) -> Step:
        self._models.add(model)
        return Step(model, body, make, reading, self._services)

    def _drop_steps(self) -> None:
        for model in list(self._models):
            keras_common.drop_step_functions(model, lambda function: isinstance(function, Step))
        self._services.weights.replicas.clear()

    def around(self, proceed: Proceed, call: Call) -> Any:
        keras_common.drop_step_functions(call.model, keras_common.is_stock_step_function)  # made before enable()
        try:
            # An input pipeline may itself call a model while a step is pulling a batch from it.
            with interrupts.guarded(), batches.feeding(None):
                return proceed(call)
        except BaseException as error:
            self._put_weights_back(call.model, error)
            raise

    def _put_weights_back(self, model: Any, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # lost state can't be assigned, and is reported next
            keras_fit.return_state(model)
        if isinstance(error, Exception) and weights.is_lost(keras_jax.variable_values(model)):
            summary = f"{model.name} has lost its weights"
            self._journal.add(finding("weights-lost", summary, seen=describe_error(error)))
