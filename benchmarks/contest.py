"""Measures many sides, each in a process of its own. They are set up together, and then timed one at a time."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from duel import LOSS_TOLERANCE


@dataclass(frozen=True)
class Runner:
    """A side that is warm."""

    time: Callable[[], float]
    """Does the work again, and returns the seconds of one step or pass."""
    value: float
    """What it computed, as one number."""
    peak_bytes: int | None
    """On the GPU if there is one, and otherwise of the process."""
    path: str = ""


@dataclass(frozen=True)
class Side:
    backend: str
    set_up: Callable[[], Runner]


@dataclass(frozen=True)
class Measure:
    seconds: float
    """The median over the turns."""
    value: float
    peak_bytes: int | None
    path: str = ""

    def agrees_with(self, other: "Measure") -> bool:
        return abs(self.value / other.value - 1) <= LOSS_TOLERANCE


_runner: Runner


def contest(sides: Mapping[Hashable, Side], turns: int, seconds_a_side: float = 3) -> dict[Hashable, Measure | str]:
    """A side that fails gives its error, and stops no other. A slow side takes fewer turns."""
    spawn, results = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in sides}
        starts = {name: worker.submit(_set_up, sides[name]) for name, worker in workers.items()}
        errors = {name: error for name, start in starts.items() if (error := start.exception())}
        times = {name: [] for name in sides}
        for _ in range(turns):
            for name, taken in times.items():
                if name not in errors and sum(wall for wall, _ in taken) < seconds_a_side:
                    try:
                        taken.append(workers[name].submit(_take_turn).result())
                    except Exception as error:
                        errors[name] = error
    for name, taken in times.items():
        if name in errors:
            results[name] = repr(errors[name])
        else:
            results[name] = Measure(statistics.median(seconds for _, seconds in taken), *starts[name].result())
    return results


def _set_up(side: Side) -> tuple[float, int | None, str]:
    global _runner
    os.environ.update(KERAS_BACKEND=side.backend, TF_CPP_MIN_LOG_LEVEL="2")
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")  # they share the GPU
    _runner = side.set_up()
    return _runner.value, _runner.peak_bytes, _runner.path


def _take_turn() -> tuple[float, float]:
    started = time.perf_counter()
    seconds = _runner.time()
    return time.perf_counter() - started, seconds


def resident_bytes(is_peak: bool) -> int:
    """This process's memory: now, or the most that it has had."""
    lines = Path("/proc/self/status").read_text(encoding="ascii").splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM" if is_peak else "VmRSS"))


def peak_gpu_bytes(backend: str) -> int | None:
    """The most that this process has had allocated at once."""
    if backend == "jax":
        import jax

        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    if backend == "torch":
        import torch

        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    import tensorflow as tf

    return tf.config.experimental.get_memory_info("GPU:0")["peak"] if tf.config.list_physical_devices("GPU") else None
