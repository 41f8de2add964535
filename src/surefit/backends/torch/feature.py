"""Installs the hooks on Keras's torch trainer, which share out its steps and fuse recurrent layers in them."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

import keras
import torch

from surefit.compat import hooks, keras_common, keras_torch, torch_internals
from surefit.compat.hooks import Function
from surefit.findings import finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.rnn.feature import FusedRnnLayers
from surefit.rnn.scope import StepScope
from surefit.runtime.calls import TurnOn

if TYPE_CHECKING:
    from surefit.distributed.consistency import ConsistencyCheck


class Engine:
    def __init__(
        self, settings: Settings, journal: Journal, fused_layers: FusedRnnLayers, consistency: "ConsistencyCheck | None"
    ) -> None:
        self._fused_layers = fused_layers
        self._settings = settings
        self._journal = journal
        self._consistency = consistency
        self._stock_because: str | None = None
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def attach(self, turn_on: TurnOn) -> None:
        settings = self._settings
        if not turn_on("shared steps and fused layers", self._install):
            return
        if not (self._consistency or settings.is_kept_to_one_process):
            self._report_idle_devices()
        elif self._consistency and not turn_on("sharing out batches", _install_splitting):
            self._consistency = None
        if "kernels" in settings.off or not turn_on("fused layers", self._fused_layers.install):
            self._stock_because = "kernels are off"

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

    def _install(self) -> contextlib.ExitStack:
        replacements = dict.fromkeys(keras_torch.MAKE_FUNCTIONS, self._hook_make_function)
        undo = hooks.install(replacements, needs=[keras_common.FLATTEN_LAYERS, torch_internals.SAVED_TENSOR_HOOKS])
        undo.callback(self._detach)
        return undo

    def _detach(self) -> None:
        for model in list(self._models):
            keras_common.drop_step_functions(model, lambda function: isinstance(function, _Step))

    def _hook_make_function(self, original: Function) -> Function:
        attribute = original.__name__.removeprefix("make_")

        def make_function(model: Any, force: bool = False) -> Any:
            original(model, force)
            function = getattr(model, attribute)
            if not isinstance(function, _Step):
                self._models.add(model)
                if self._consistency:
                    from surefit.backends.torch.step import SharedStep

                    trains = attribute == "train_function"
                    function = SharedStep(model, function, trains, self._consistency, self._journal)
                setattr(
                    model,
                    attribute,
                    _Step(model, attribute.partition("_")[0], function, self._fused_layers, self._stock_because),
                )
            return getattr(model, attribute)

        return make_function


def _install_splitting() -> contextlib.ExitStack:
    from surefit.backends.torch.parallel import splitting  # a lone process needn't load it

    return splitting.install()


class _Step:
    """A model's train, test or predict function under Surefit."""

    def __init__(
        self, model: Any, phase: str, function: Function, fused_layers: FusedRnnLayers, stock_because: str | None
    ) -> None:
        self._model, self._phase = model, phase
        self._function = function
        self._fused_layers = fused_layers
        is_compiled = model.jit_compile and not model.run_eagerly
        self._stock_because = stock_because or ("jit_compile=True gives it to torch.compile" if is_compiled else None)
        self._devices: tuple[Any, ...] = ()
        self._names: dict[Any, str] | None = None

    def __call__(self, data: Any) -> Any:
        if self._names is None:  # looked up once, since the steps are short and bound by Python
            self._devices = (keras.ops.zeros(()).device,)
        scope = StepScope(self._model, self._phase, self._devices, self._stock_because, names=self._names)
        with self._fused_layers.during(scope):
            self._names = scope.names
            return self._function(data)
