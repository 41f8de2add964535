"""Provides plans, and kernels that are compiled, tested and loaded, or the reason why there are none."""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

from surefit.cache import Cache
from surefit.cpu.processor import NoCompilerError, Processor
from surefit.cuda.device import Device
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal, say
from surefit.rnn.cpu_plan import cpu_plans
from surefit.rnn.framework import Framework, load_framework, run_in_new_thread
from surefit.rnn.gpu_plan import gpu_plans
from surefit.rnn.place import Place
from surefit.rnn.plan import KERNEL_NAMES, Kernels, Plan
from surefit.rnn.recurrence import Recurrence

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}  # several times what rounding gives
_SELF_TEST_SECONDS = 180
_STOCK = "these layers run as stock Keras, which is slower"
_GET_A_COMPILER = "install g++ (`apt install g++`), or Surefit's `compiler` extra, which brings one"


class SelfTestError(Exception):
    """A kernel disagrees with the reference, or its test didn't finish."""


class KernelSupply:
    """The kernels of one process. Whatever fails here is said once, in a finding."""

    def __init__(self, cache: Cache, journal: Journal) -> None:
        self._cache = cache
        self._journal = journal
        self._devices: dict[Place, Device | Processor | None] = {}
        self._images: dict[tuple[str, str], bytes | str] = {}
        """The tested machine code, or why there is none, by compiler and source."""
        self._kernels: dict[tuple[Plan, Place], Kernels | str] = {}

    @functools.cached_property
    def framework(self) -> Framework:
        return load_framework(keras.backend.backend())

    def device(self, place: Place) -> Device | Processor | None:
        """The opened device, or None where no kernel can be compiled or loaded."""
        if place not in self._devices:
            try:
                self._devices[place] = place.open()
            except Exception as error:
                self._devices[place] = None
                lacks_compiler = isinstance(error, NoCompilerError)
                summary = "there is no C++ compiler for the kernels" if lacks_compiler else "no kernel can be loaded"
                self._report_unavailable(summary, error, place)
        return self._devices[place]

    def plans(self, recurrence: Recurrence, place: Place) -> Sequence[Plan] | str:
        """The layouts to choose among, of which the first is the default."""
        if (device := self.device(place)) is None:
            return "no kernel can be compiled or loaded"
        if isinstance(device, Processor):
            return cpu_plans(recurrence, device.threads)
        return gpu_plans(recurrence, device.limits)

    def get(self, plan: Plan, place: Place) -> Kernels | str:
        """The kernels of one of the `plans` for `place`, or why there are none."""
        if (plan, place) not in self._kernels:
            self._kernels[plan, place] = self._prepare(plan, place)
        return self._kernels[plan, place]

    def key(self, place: Place) -> list[str | bytes]:
        """The cache key for what holds on this device and driver, with this compiler, framework and launch code."""
        device, framework = self.device(place), self.framework
        assert device
        return [device.identity, device.compiler, framework.NAME, framework.VERSION, *_own_code()]

    def _prepare(self, plan: Plan, place: Place) -> Kernels | str:
        device, source = self.device(place), plan.source()
        assert device
        known = self._images.get(key := (device.compiler, source))
        if isinstance(known, str):
            return known
        try:
            image = known or self._cache.get(["image", *key], lambda: device.compile(source, KERNEL_NAMES))
            if isinstance(device, Processor) and not known:  # first, since even loading a bad library can crash
                self._prove(plan, place, image)
            loaded = [plan.load(device, image, name) for name in KERNEL_NAMES]
            if not isinstance(device, Processor):  # only now, so that what can't be resident is never run
                self._prove(plan, place, image, device.why_no_second_process)
            self._images[key] = image
            return Kernels(plan, *map(self.framework.register, loaded))
        except SelfTestError as error:
            reason = "didn't pass its self-test"
            summary = f"the {plan.recurrence} kernel {reason}"
            self._journal.add(finding("kernel-self-test-failed", summary, seen=str(error), did=_STOCK))
        except Exception as error:
            reason = "couldn't be compiled or loaded"
            self._report_unavailable(f"the {plan.recurrence} kernel {reason}", error, place)
        self._images[key] = failure = f"its kernel {reason}"
        return failure

    def _report_unavailable(self, summary: str, error: Exception, place: Place) -> None:
        fix = "" if place.platform == "gpu" else _GET_A_COMPILER
        if fix and not isinstance(error, NoCompilerError):
            fix = "if the compiler failed, name another in CXX; it must know C++17, as g++ 9 and clang++ 10 do"
        self._journal.add(finding("kernel-unavailable", summary, seen=describe_error(error), did=_STOCK, fix=fix))

    def _prove(self, plan: Plan, place: Place, image: bytes, why_here: Callable[[], str | None] = lambda: None) -> None:
        backend, one_device = self.framework.NAME, Place(place.platform, place.ordinals[:1])

        def test() -> bytes:
            if place.platform != "cpu":  # there it takes a moment
                say(f"surefit: testing the {plan.recurrence} kernel before its first use")
            if (reason := why_here()) is None:
                return _test_in_child(backend, one_device, plan, image)
            say(f"surefit: that test runs in the script's own process, since {reason}")
            return _test_here(backend, one_device, plan, image)

        error = float(self._cache.get(["self-test", image, *self.key(place)], test))
        if not error <= TOLERANCES[plan.recurrence.dtype]:
            raise SelfTestError(f"a relative error of {error:.2g} against the reference")


@functools.cache
def _own_code() -> list[bytes]:
    folders = (Path(__file__).parent.parent / name for name in ("rnn", "bridges", "cpu", "cuda"))
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cu")]
    return [path.read_bytes() for path in sorted(files)]


def _test_here(backend: str, place: Place, plan: Plan, image: bytes) -> bytes:
    from surefit.rnn import self_test

    return str(run_in_new_thread(lambda: self_test.largest_error(backend, place, plan, image))).encode()


def _test_in_child(backend: str, place: Place, plan: Plan, image: bytes) -> bytes:
    """The error that the child measured. One that didn't finish raises, so the next run tries again."""
    settings = {"KERAS_BACKEND": backend, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1"}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "surefit.rnn.self_test"],
            input=pickle.dumps((backend, place, plan, image)),
            capture_output=True,
            timeout=_SELF_TEST_SECONDS,
            env={**os.environ, **settings},
        )
    except subprocess.TimeoutExpired:
        raise SelfTestError(f"the test was stopped after {_SELF_TEST_SECONDS} s") from None
    if child.returncode:
        stderr = child.stderr.decode(errors="replace")[-400:]
        raise SelfTestError(f"the test exited with {child.returncode}: {stderr}")
    return child.stdout.splitlines()[-1]
