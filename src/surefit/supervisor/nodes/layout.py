"""Whether the script runs as a job of several processes, and on which backend."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from surefit.findings import Finding, RefusalError, finding
from surefit.protocol.backends import OLDEST_KERAS, expected_backend, require_backend
from surefit.protocol.job import MISJUDGED
from surefit.protocol.journal import Journal
from surefit.protocol.settings import BACKENDS
from surefit.supervisor.nodes.place import Place
from surefit.supervisor.nodes.script import Reading, read_script
from surefit.supervisor.plan import LaunchPlan, is_read_only_once

KEPT_TO_ONE_PROCESS = ("one-process-only", "script-starts-its-own-job", MISJUDGED)
_SPAN_HOSTS = ("jax", "torch")


@dataclass(frozen=True)
class NodeLayout:
    """This node's part of the job."""

    place: Place
    backend: str
    devices: int

    @property
    def processes(self) -> int:
        return self.devices if self.backend == "torch" else 1


def choose_shape(arguments: Sequence[str], plan: LaunchPlan, place: Place, journal: Journal) -> NodeLayout | None:
    """None is one process, as under `python`."""
    settings, is_alone = plan.settings, place.nodes == 1
    if is_alone and (len(settings.expected_devices()) == 1 or settings.backend not in (None, "torch")):
        return None
    is_a_pipe = arguments[0] != "-m" and is_read_only_once(arguments[0])
    reading = Reading() if is_a_pipe else read_script(arguments)
    backend = settings.backend or guess_backend(reading, plan.environment, plan.interpreter.packages)
    as_guessed = dataclasses.replace(settings, backend=backend) if backend in BACKENDS else settings
    shape = NodeLayout(place, backend, len(as_guessed.expected_devices()))
    is_asked_for = bool(settings.backend) or (not is_alone and place.named_by == "--nodes")
    if is_alone and (shape.processes == 1 or not (is_asked_for or reading.imports_keras or is_a_pipe)):
        return None

    if call := reading.starts_peers or (None if is_asked_for else reading.a_module_starts_peers):
        seen = f"it calls `{call}`"
        if not is_alone and place.named_by == "--nodes":
            raise _refusal(place, f"the script starts its own processes: {seen}", "remove that call")
        did = "running it in one process, as `python` would"
        journal.add(finding("script-starts-its-own-job", "the script shares out its work itself", seen=seen, did=did))
        return None
    if is_a_pipe:
        seen, fix = f"only one process can read the script from {arguments[0]!r}", "save the script in a file"
    elif not settings.has_runtime:
        seen, fix = f"{settings.python} has no Surefit", "install Surefit in that environment"
    elif not is_alone and (version := plan.interpreter.unsupported_keras()):
        seen = f"Keras {version} is installed, and Surefit needs {'.'.join(map(str, OLDEST_KERAS))} or later"
        fix = "run `pip install -U keras` on every host"
    elif backend not in _SPAN_HOSTS:
        seen = f"Keras would run on {backend}, and only JAX and PyTorch span hosts"
        fix = "give `--backend jax` or `--backend torch`"
    else:
        if settings.python is None and not is_alone:
            require_backend(backend)
        return shape
    if not is_alone:
        raise _refusal(place, seen, fix)
    journal.add(one_process_only(seen, fix))
    return None


def mend_shape(shape: NodeLayout, journal: Journal) -> NodeLayout | None:
    """What one host's processes have said that the script needs, if that is something else."""
    if shape.place.nodes > 1 or all(found.code != MISJUDGED for found in journal.findings):
        return None
    mended = NodeLayout(shape.place, journal.backend or shape.backend, len(journal.devices))
    return None if mended == shape else mended


def guess_backend(reading: Reading, environment: Mapping[str, str], installed: Sequence[str]) -> str:
    """A script that may set one of several is taken to follow the environment. `import keras` checks the guess."""
    for candidates in (reading.backends, {environment.get("KERAS_BACKEND", "")} - {""}, reading.default_backends):
        if len(candidates) == 1:
            return next(iter(candidates))
    return expected_backend(environment, lambda name: name in installed)


def one_process_only(seen: str, fix: str = "") -> Finding:
    did = "running the script in one process, on one device"
    return finding("one-process-only", "can't start a process for each device", seen=seen, did=did, fix=fix)


def _refusal(place: Place, seen: str, fix: str) -> RefusalError:
    summary = f"{place.named_by} asks for {place.nodes} nodes, and this script can't run on several"
    fix = f"{fix}, or give `--nodes 1` to run on each host alone"
    return RefusalError(finding("several-hosts-unsupported", summary, seen=seen, fix=fix))
