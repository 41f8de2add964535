"""Surefit's life in one process: waits for the frameworks, turns on what they allow, and undoes it all."""

import atexit
import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from surefit.backends.tensorflow import stray_ops, visible_devices
from surefit.compat import hooks, keras_common
from surefit.compat.imports import ImportWatcher
from surefit.findings import Finding, describe_error, finding
from surefit.protocol.backends import is_installed, missing_backend
from surefit.protocol.journal import Journal
from surefit.protocol.report import Ending, summarise, write_report
from surefit.protocol.settings import BACKENDS, Settings
from surefit.runtime import calls
from surefit.watchdog.pulse import SharedPulse

if TYPE_CHECKING:
    from surefit.distributed.membership import Membership
    from surefit.rnn.feature import FusedRnnLayers

current: "Session | None" = None


class Session:
    def __init__(self, settings: Settings, journal: Journal, report: Path | None = None) -> None:
        self.settings = settings
        self.journal = journal
        self.is_launched = settings.events_file is not None
        self._report = report
        self._backend: str | None = None
        self._job: Membership | None = None
        self._hooks = contextlib.ExitStack()
        self._lasting = contextlib.ExitStack()
        """The hooks that stay when Keras is loaded anew."""
        self._imports = ImportWatcher(
            {
                "jax": self._on_jax,
                "tensorflow": self._on_tensorflow,
                "keras": self._on_keras,
                "tf_keras": self._on_tf_keras,
            }
        )

    def start(self) -> None:
        global current
        current = self
        atexit.register(self.stop)
        if member := self.settings.member:
            from surefit.distributed.membership import Membership

            self._job = Membership(member, self.settings, self.journal, self.turn_on)
            self._job.start()
        self._imports.start()

    def stop(self) -> None:
        self.detach()
        self.journal.send_timings()
        if not self.is_launched:
            if self._report:
                write_report(self.journal, Ending("disabled"), self._report)
            summarise(self.journal, Ending("disabled"))

    def detach(self) -> None:
        global current
        current = None
        atexit.unregister(self.stop)
        self._imports.stop()
        self._lasting.close()
        self._hooks.close()

    def explain(self, error: BaseException) -> Finding | None:
        """The cause of an error that the script didn't handle, where Surefit knows it."""
        if isinstance(error, ModuleNotFoundError):
            package = (error.name or "").partition(".")[0]
            if package in BACKENDS and not is_installed(package):
                return missing_backend(package)
        if self._backend in (None, "tensorflow") or "tensorflow" not in sys.modules:
            return None
        return stray_ops.explain(error, str(self._backend))

    def _on_failed_call(self, error: BaseException) -> None:
        # Under the launcher the cause follows the traceback. A notebook has no such moment.
        if not self.is_launched and (cause := self.explain(error)):
            self.journal.add(cause)

    def turn_on(
        self,
        feature: str,
        install: Callable[[], contextlib.ExitStack | None],
        kept_in: contextlib.ExitStack | None = None,
    ) -> bool:
        """Whether `install` worked. If it didn't, the script runs on without the feature."""
        try:
            if undo := install():
                (kept_in or self._hooks).enter_context(undo)
        except hooks.MovedError as error:
            code, seen = (
                "keras-hook-moved",
                f"with Keras {getattr(sys.modules.get('keras'), '__version__', 'absent')}, {error}",
            )
        except Exception as error:
            code, seen = "internal-error", describe_error(error)
        else:
            return True
        self.journal.add(finding(code, f"can't turn on {feature}", seen=seen, did="leaving that to stock Keras"))
        return False

    def _turn_on_cache(self, install: Callable[[ModuleType], contextlib.ExitStack | None]) -> None:
        def load_and_install() -> contextlib.ExitStack | None:
            from surefit.runtime import compile_caches

            return install(compile_caches)

        if "cache" not in self.settings.off:
            self.turn_on("the compilation cache", load_and_install, self._lasting)

    @contextlib.contextmanager
    def _on_jax(self, jax: ModuleType) -> Iterator[None]:
        yield
        member = self.settings.member
        if not (member and member.backend == "jax" and self.settings.expected_gpus):
            self._turn_on_cache(lambda caches: caches.for_jax(jax, self.journal))
        elif "cache" not in self.settings.off:
            seen = "the job has GPUs on several hosts"
            self.journal.add(finding("hosts-compile-anew", "JAX's programs aren't cached", seen=seen))
        if self.settings.cpu_devices:
            # Too late once JAX has started. The first step reports it if that leaves too few devices.
            with contextlib.suppress(RuntimeError, AttributeError):
                jax.config.update("jax_num_cpu_devices", self.settings.cpu_devices)
                jax.config.update("jax_platforms", "cpu")

    @contextlib.contextmanager
    def _on_tensorflow(self, tf: ModuleType) -> Iterator[None]:
        yield
        # Its cache came with 2.10, and crashed at first.
        if (kind := self.settings.gpu_kind) and _release(tf) >= (2, 18):
            self._turn_on_cache(lambda caches: caches.for_tensorflow(tf, kind, self.journal))
        if "tensorflow" in self.settings.diagnosis.one_gpu_on:  # with any Keras, or none
            self.turn_on("keeping a strategy to one GPU", visible_devices.keep_strategies_to_one_gpu, self._lasting)
        if self.settings.cpu_devices:
            with contextlib.suppress(RuntimeError, AttributeError):  # too late, as for JAX
                tf.config.set_visible_devices([], "GPU")
                virtual = [tf.config.LogicalDeviceConfiguration()] * self.settings.cpu_devices
                tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], virtual)

    @contextlib.contextmanager
    def _on_tf_keras(self, module: ModuleType) -> Iterator[None]:
        yield
        self._report_keras_2("tf_keras was imported")

    @contextlib.contextmanager
    def _on_keras(self, keras: ModuleType) -> Iterator[None]:
        self._hooks.close()
        if not hasattr(keras, "__version__"):  # its body has yet to run
            self._impose_backend()
        yield
        version = str(getattr(keras, "__version__", "unknown"))
        if version.startswith(("1.", "2.")):
            self._report_keras_2(f"Keras {version} was imported")
        else:
            self.turn_on("Surefit", lambda: self._attach(keras))

    def _impose_backend(self) -> None:
        wanted, scripts = self.settings.backend, os.environ.get("KERAS_BACKEND")
        if wanted is None:
            return
        os.environ["KERAS_BACKEND"] = wanted
        if scripts and scripts != wanted:
            summary = f"running on {wanted}, although KERAS_BACKEND was set to {scripts}"
            self.journal.add(finding("backend-overridden", summary, seen=f"Surefit was given the backend {wanted}"))

    def _attach(self, keras: ModuleType) -> None:
        backend = self._backend = keras.backend.backend()
        if self.settings.backend not in (None, backend):
            summary = f"can't switch to {self.settings.backend}"
            self.journal.add(finding("backend-already-loaded", summary, seen=f"Keras is already running on {backend}"))
        if self._job:
            self._job.take_place(backend)
        consistency = self._job.consistency if self._job else None
        self._tell_diagnosis(backend)
        uses_nnx = getattr(keras.config, "is_nnx_enabled", bool)()
        fused_layers = None
        if backend in BACKENDS and not (backend == "jax" and uses_nnx):
            from surefit.rnn.feature import FusedRnnLayers

            fused_layers = FusedRnnLayers(self.settings, self.journal, consistency)
        # The devices are confirmed at the first step, as asking the framework now would start it.
        if backend == "jax" and fused_layers:
            from surefit.backends.jax.feature import Engine

            self.journal.running_on(backend, self.journal.devices)
            Engine(self.settings, self.journal, fused_layers, self._on_failed_call, consistency).attach(self.turn_on)
        elif backend == "tensorflow" and fused_layers:
            from surefit.backends.tensorflow.feature import Engine as TensorFlowEngine

            self.journal.running_on(backend, self.journal.devices)
            TensorFlowEngine(self.settings, self.journal, fused_layers).attach(self.turn_on)
        elif backend == "torch" and fused_layers:
            from surefit.backends.torch.feature import Engine as TorchEngine

            devices = self.journal.devices if self.settings.member else self.settings.expected_devices()[:1]
            self.journal.running_on(backend, devices)
            TorchEngine(self.settings, self.journal, fused_layers, consistency).attach(self.turn_on)
        else:
            self.journal.running_on(backend, self.settings.expected_devices()[:1])
            if not {"parallel", "kernels"} <= set(self.settings.off):
                seen = f"Keras runs on {backend}" + " with NNX" * (backend == "jax")
                did = "running stock Keras: on one device unless the script uses more, and with stock recurrent layers"
                self.journal.add(
                    finding("backend-not-accelerated", "nothing is shared out or fused", seen=seen, did=did)
                )
        self._watch_and_checkpoint(backend, fused_layers)
        if self._job:
            self._job.attach()
        self.turn_on("tracebacks without Surefit's frames", calls.hide_frames_from_callers)
        if backend != "tensorflow":
            hook = {keras_common.FILTER_TRACEBACK: stray_ops.hook_traceback_filter}
            self.turn_on("the check for TensorFlow operations", lambda: hooks.install(hook))
            if "doctor" not in self.settings.off:
                hide = functools.partial(visible_devices.keep_off_the_gpus, backend, self.journal)
                self.turn_on("keeping TensorFlow off the GPUs", hide)

    def _watch_and_checkpoint(self, backend: str, fused_layers: "FusedRnnLayers | None") -> None:
        if self.settings.checkpoint_dir and fused_layers:
            from surefit import checkpoints

            self.turn_on("checkpoints", lambda: checkpoints.install(self.settings, self.journal, fused_layers))
        elif self.settings.checkpoint_dir:
            seen, did = f"Keras runs on {backend}", "training without checkpoints"
            self.journal.add(finding("backend-not-accelerated", "nothing is checkpointed", seen=seen, did=did))
        self._show_compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if "watchdog" not in self.settings.off:
            self.turn_on("the watchdog", self._start_heartbeat)
        if fused_layers and backend != "torch":
            self.turn_on("step fusion and timings", self._follow_steps)

    def _follow_steps(self) -> contextlib.ExitStack:
        from surefit.step_fusion import StepFusion

        return StepFusion(self.journal, "fusion" not in self.settings.off, self._show_compiling).install()

    def _start_heartbeat(self) -> contextlib.ExitStack:
        from surefit.runtime.heartbeat import Heartbeat

        pulse = SharedPulse(Path(self.settings.pulse_file) if self.settings.pulse_file else None)
        heartbeat = Heartbeat(pulse, self.journal)
        undo, self._show_compiling = heartbeat.install(), heartbeat.compiling
        if not self.is_launched:
            from surefit.runtime import notebook_watchdog

            undo.enter_context(notebook_watchdog.start(pulse, self.settings.stall_after, self.journal))
        return undo

    def _tell_diagnosis(self, backend: str) -> None:
        for found in self.settings.diagnosis.by_backend.get(backend, ()):
            self.journal.add(found)

    def _report_keras_2(self, seen: str) -> None:
        self._tell_diagnosis("tensorflow")
        did = "leaving its models as they are"
        self.journal.add(finding("keras-2-unsupported", "Surefit needs Keras 3", seen=seen, did=did))


def _release(package: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", str(getattr(package, "__version__", "")))[:2]))


def _leave_forked_child() -> None:
    if current:
        current.detach()


os.register_at_fork(after_in_child=_leave_forked_child)
