"""Decides which probes are safe to run, and runs them."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from surefit.doctor.checks import Checks
from surefit.doctor.hardware import visibility
from surefit.doctor.rules.peers import why_suspect
from surefit.doctor.rules.words import gpu_names
from surefit.doctor.snapshot import Probe, Snapshot

SECONDS = 30.0
_SECONDS_TO_DIE = 2.0  # a process that is stuck inside the driver can't be killed, and is left behind
_CHILD = Path(__file__).with_name("child.py")


def run_probes(snapshot: Snapshot, environment: Mapping[str, str], suspects: bool, checks: Checks) -> Iterator[Probe]:
    """Probes each GPU, then each pair. `suspects` also tries the pairs that are predicted to freeze the host."""

    def run(kind: str, gpus: tuple[int, ...]) -> Probe:
        is_a_slice = any(map(visibility.is_a_slice, snapshot.gpus))
        chosen = {} if is_a_slice else {visibility.VARIABLE: visibility.naming(snapshot.driver, gpus)}
        own = {**environment, **chosen, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_DISABLE_PTX_JIT": "0"}
        crashed = Probe(gpus, "skipped", "the probe itself failed")
        return checks.attempt(f"{gpu_names(gpus)} live", lambda: _run_child(kind, gpus, own), crashed)

    working = set()
    for gpu in snapshot.gpus:
        probe = Probe((gpu.index,), "skipped", "it is lost") if gpu.is_lost else run("compute", (gpu.index,))
        working |= {gpu.index} if probe.outcome == "passed" else set()
        yield probe

    has_hung = False
    for link in (link for link in snapshot.driver.links if working.issuperset(link.gpus)):
        if has_hung:
            yield Probe(link.gpus, "skipped", "another pair has hung")
        elif why_suspect(snapshot, link) and not suspects:
            yield Probe(link.gpus, "skipped", "it could freeze the host; `--probes all` tries it")
        else:
            yield (direct := run("direct", link.gpus))
            has_hung = direct.outcome == "hung"
            if direct.is_bad:
                yield run("staged", link.gpus)


def _run_child(kind: str, gpus: tuple[int, ...], environment: Mapping[str, str]) -> Probe:
    through_host = kind == "staged"
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", _CHILD, kind],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, errors = child.communicate(timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return Probe(gpus, "hung", f"no result in {SECONDS:g} s", through_host)
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_SECONDS_TO_DIE)
    if child.returncode < 0:
        return Probe(gpus, "failed", f"ended by signal {-child.returncode}", through_host)
    if child.returncode:
        raise RuntimeError(errors.strip().rpartition("\n")[2])
    outcome, detail = json.loads(output.splitlines()[-1])
    return Probe(gpus, outcome, detail, through_host)
