"""Has the driver compile a framework's kernels on one GPU of each kind, before the script starts that framework.

The bootstrap runs this module at the script's import, since only that shows which framework the script uses.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from surefit.cache import DRIVER, cache_folder
from surefit.cache.entries import name_of
from surefit.doctor.hardware import nvml, visibility
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal, say

_SECONDS_BETWEEN_LINES = 30.0
_MOST_SECONDS = 3 * 3600.0
_EXERCISE = Path(__file__).parent / "exercise" / "exercise.py"


@dataclass(frozen=True)
class Job:
    """The kernels to compile ahead: one framework's, for some kinds of GPU."""

    framework: str
    build: str
    python: str
    capabilities: list[list[int]]
    """The kinds of GPU for which the build has only PTX."""
    driver: str
    backend: str | None
    """The backend that Keras would choose."""
    events_file: str | None

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", __spec__.name, json.dumps(dataclasses.asdict(self))]

    def stamp(self, capability: list[int], cache: str) -> Path:
        """The path of a file that exists once that kind is warm, and goes when the cache is cleared."""
        return cache_folder(DRIVER) / f"warm-{name_of([self.build, self.driver, str(capability), cache])[:16]}"


def warm(job: Job, journal: Journal) -> None:
    if (os.environ.get("KERAS_BACKEND") or job.backend) not in (None, job.framework):
        return  # Keras imports every framework that is installed
    driver = visibility.with_visibility(nvml.collect_driver(), os.environ)
    for capability in job.capabilities:
        gpu = next((gpu for gpu in driver.gpus if gpu.is_visible and gpu.capability == tuple(capability)), None)
        if gpu is None:
            continue
        stamp, what = job.stamp(capability, os.environ.get("CUDA_CACHE_PATH", "")), f"{job.build} for GPU {gpu.index}"
        try:
            stamp.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with stamp.with_suffix(".lock").open("a") as lock:
                say(f"surefit: the driver is compiling the kernels of {what}; later runs won't wait for this")
                fcntl.flock(lock, fcntl.LOCK_EX)  # another run may be doing just that
                if not stamp.exists():
                    _exercise(job, visibility.naming(driver, [gpu.index]), what)
                    stamp.touch()
        except (OSError, subprocess.SubprocessError) as error:
            seen = getattr(error, "stderr", None) or describe_error(error)
            did = "starting the script; each GPU may compile them for itself"
            journal.add(finding("jit-warm-up-failed", f"couldn't compile {what} ahead", seen=seen, did=did))


def _exercise(job: Job, gpu: str, what: str) -> None:
    command, started = [job.python, str(_EXERCISE), job.framework, "gpu"], time.monotonic()
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, env={**os.environ, visibility.VARIABLE: gpu}, stdout=output, stderr=output)
        try:
            while not _ends_within(child, _SECONDS_BETWEEN_LINES):
                say(f"surefit: still compiling {what}, after {_elapsed(started)}")
                if time.monotonic() - started > _MOST_SECONDS:
                    raise subprocess.TimeoutExpired(job.python, _MOST_SECONDS)
        finally:
            child.kill()
        if child.returncode:
            output.seek(0)
            lines = output.read().decode(errors="replace").strip().splitlines()
            raise subprocess.CalledProcessError(child.returncode, job.python, stderr=lines[-1] if lines else None)
    say(f"surefit: compiled {what} in {_elapsed(started)}")


def _ends_within(child: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _elapsed(started: float) -> str:
    minutes, seconds = divmod(int(time.monotonic() - started), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):  # the script gets it too, and speaks for both
        _job = Job(**json.loads(sys.argv[1]))
        warm(_job, Journal(None, [], _job.events_file))
