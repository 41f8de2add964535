"""The hooks on Keras's torch trainer."""

import contextlib
import weakref
from typing import Any

import keras
import torch

from surefit.backends.feature import BackendFeature, Sharing
from surefit.compat import hooks, keras_common, keras_torch, torch_internals
from surefit.compat.hooks import Function
from surefit.findings import finding
from surefit.loop.rows import count_rows, rows_in
from surefit.rnn.feature import FusedRnnLayers
from surefit.rnn.scope import StepScope


class TorchFeature(BackendFeature):
    """Wraps each step function, so that its layers take kernels and a job's processes share its work."""

    def set_up(self) -> None:
        self.sharing = [Sharing("data parallelism", _install_sharing, self)] if self._consistency else []
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> contextlib.ExitStack:
        replacements = dict.fromkeys(keras_torch.MAKE_FUNCTIONS, self._hook_make_function)
        undo = hooks.install(replacements, needs=[keras_common.FLATTEN_LAYERS, torch_internals.SAVED_TENSOR_HOOKS])
        undo.callback(self._drop_steps)
        if not (self._consistency or self._settings.is_kept_to_one_process):
            self._report_idle_devices()
        return undo

    def _report_idle_devices(self) -> None:
        settings, devices = self._settings, len(self._settings.expected_devices())
        if not (settings.events_file or settings.gpus or settings.cpu_devices or "parallel" in settings.off):
            devices = max(devices, torch.cuda.device_count())  # no launcher has counted them
        if devices > 1:
            seen = f"Keras runs on torch, which needs a process for each of the {devices} devices"
            did, fix = "running on one device", "start the code as a script, with `surefit run --backend torch`"
            self._journal.add(
                finding("backend-not-accelerated", "batches aren't shared out", seen=seen, did=did, fix=fix)
            )

    def _drop_steps(self) -> None:
        for model in list(self._models):
            keras_common.drop_step_functions(model, lambda function: isinstance(function, _Step))

    def _hook_make_function(self, original: Function) -> Function:
        attribute = original.__name__.removeprefix("make_")
        phase = attribute.partition("_")[0]

        def make_function(model: Any, force: bool = False) -> Any:
            original(model, force)
            function = getattr(model, attribute)
            if not isinstance(function, _Step):
                self._models.add(model)
                if self._consistency and any(feature.is_on for feature in self.sharing):
                    from surefit.backends.torch.step import SharedStep

                    function = SharedStep(model, function, phase == "train", self._consistency, self._journal)
                setattr(model, attribute, _Step(model, phase, function, self._kernels))
            return getattr(model, attribute)

        return make_function


def _install_sharing() -> contextlib.ExitStack:
    from surefit.backends.torch.parallel import splitting  # a lone process needn't load it

    hooks.check(keras_torch.PARALLEL_NEEDS)
    return splitting.install()


class _Step:
    """A model's train, test or predict function under Surefit."""

    def __init__(self, model: Any, phase: str, function: Function, kernels: FusedRnnLayers) -> None:
        self._model, self._phase, self._function, self._kernels = model, phase, function, kernels
        is_compiled = model.jit_compile and not model.run_eagerly
        self._stock_because = "jit_compile=True gives it to torch.compile" if is_compiled else None
        self._devices: tuple[Any, ...] = ()
        self._names: dict[Any, str] | None = None

    def __call__(self, data: Any) -> Any:
        if self._names is None:  # looked up once, since the steps are short and bound by Python
            self._devices = (keras.ops.zeros(()).device,)
        scope = StepScope(self._model, self._phase, self._devices, self._stock_because, names=self._names)
        count_rows([sum(map(rows_in, data))])
        with self._kernels.during(scope):
            self._names = scope.names
            return self._function(data)
