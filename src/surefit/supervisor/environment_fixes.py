"""Acts on the doctor's advice: changes the script's environment where that is safe, and says what it did."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from surefit.cache import DOCTOR, Cache, cache_folder
from surefit.doctor.advice import Advice, Remedy
from surefit.doctor.builds.coverage import cover
from surefit.doctor.examine import quick_snapshot
from surefit.doctor.hardware import visibility
from surefit.doctor.judge import judge
from surefit.doctor.machine import Driver
from surefit.doctor.rules import peers
from surefit.doctor.snapshot import Snapshot
from surefit.findings import Finding
from surefit.protocol.diagnosis import Diagnosis
from surefit.protocol.journal import Journal
from surefit.protocol.settings import BACKENDS, Settings
from surefit.supervisor.warm_up import Job

# The script's process reports these itself, and only if they really strike.
_SEEN_IN_THE_SCRIPT = {
    "backend-not-installed",
    "cpu-only-wheel",
    "keras-2-unsupported",
    "keras-3.7-3.9-mirrored-nan",
    "keras-pre-3.7-mirrored-wrong-results",
    "rnn-backend-without-cudnn",
    "two-frameworks-preallocate",
}
_JIT = "ptx-jit-missing-sass"
_NEEDS_PEER_COPIES = ("tensorflow",)  # it has no switch for them


@dataclass
class EnvironmentFixes:
    """The script's environment with the doctor's fixes applied, and the findings that say so."""

    environment: dict[str, str]
    findings: list[Finding] = field(default_factory=list)
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    warm_ups: dict[str, list[str]] = field(default_factory=dict)


def find_fixes(
    driver: Driver, settings: Settings, environment: Mapping[str, str], journal: Journal, learnt: Sequence[Advice]
) -> EnvironmentFixes:
    """Examines the machine, and applies the fixes. `learnt` is advice from failures of this same run."""
    cache = Cache(None if "cache" in settings.off else cache_folder(DOCTOR), journal)
    snapshot = quick_snapshot(driver, settings.python or sys.executable, environment, cache)
    return treat(snapshot, settings, environment, learnt)


def treat(
    snapshot: Snapshot, settings: Settings, environment: Mapping[str, str], learnt: Sequence[Advice] = ()
) -> EnvironmentFixes:
    fixes, advice = EnvironmentFixes(dict(environment)), judge(snapshot)
    unfit = [one for one in advice if one.remedy and one.remedy.without_gpus]
    if unfit:
        fixes.findings += _leave_out(unfit, snapshot, fixes.environment)
        advice = [one for one in advice if one not in unfit]  # a suspect pair stays one: the script may choose it

    if settings.has_runtime:
        advice = [one for one in advice if one.finding.code not in _SEEN_IN_THE_SCRIPT]
    has_a_choice = len({build.framework for build in snapshot.software.builds}) > 1
    awaits_the_backend = has_a_choice and settings.has_runtime and not settings.backend
    for one in (*advice, *learnt):
        if settings.backend and one.backend not in (None, settings.backend):
            continue
        found = replace(one.finding, action=_apply(one.remedy, fixes.environment)) if one.remedy else one.finding
        if found.code in peers.CODES:
            are_off = one.remedy is not None and one.remedy.variables.items() <= fixes.environment.items()
            found = _avoid_peer_copies(found, are_off, snapshot, settings, fixes)
        if found.code == _JIT and found.severity == "warning" and one.remedy and "cache" not in settings.off:
            found = replace(found, action=_plan_warm_up(str(one.backend), snapshot, settings, fixes))
        if found.severity == "info" and not found.action:
            continue
        if one.backend and awaits_the_backend:
            fixes.diagnosis.by_backend.setdefault(one.backend, []).append(found)
        else:
            fixes.findings.append(found)
    return fixes


def _apply(remedy: Remedy, environment: dict[str, str]) -> str:
    """Applies `remedy` to `environment`, and says what was done."""
    for name, value in remedy.variables.items():
        if environment.get(name, value) != value:
            return f"nothing, since you set {name}"
    environment.update(remedy.variables)
    for name, folder in remedy.search_paths.items():
        environment[name] = os.pathsep.join(filter(None, [environment.get(name), folder]))
    changed = ", ".join([*map("=".join, remedy.variables.items()), *remedy.search_paths])
    return f"{remedy.did} ({changed})" if changed else remedy.did


def _plan_warm_up(framework: str, snapshot: Snapshot, settings: Settings, fixes: EnvironmentFixes) -> str:
    """Adds the command that warms the driver's cache, and says what will be done."""
    build = next(build for build in snapshot.software.builds if build.framework == framework)
    job = Job(
        framework,
        f"{build.distribution} {build.version}",
        settings.python or sys.executable,
        [list(gpu) for gpu in snapshot.capabilities if cover(build, gpu).verdict == "ptx_jit"],
        str(snapshot.driver.version),
        snapshot.software.backend,
        settings.events_file,
    )
    if all(job.stamp(gpu, fixes.environment.get("CUDA_CACHE_PATH", "")).exists() for gpu in job.capabilities):
        return "using the kernels that an earlier run compiled"
    fixes.warm_ups[framework] = job.command()
    return "compiling them on one GPU of each kind when the script imports it, and keeping them for later runs"


def _leave_out(unfit: list[Advice], snapshot: Snapshot, environment: dict[str, str]) -> list[Finding]:
    remedies = [one.remedy for one in unfit if one.remedy]
    kept = [gpu.index for gpu in snapshot.gpus if not any(gpu.index in remedy.without_gpus for remedy in remedies)]
    if visibility.VARIABLE in environment:
        actions = ["going on, since you chose the GPUs"] * len(unfit)
    elif not kept:
        actions = ["going on, since there is no better GPU"] * len(unfit)
    else:
        environment[visibility.VARIABLE] = visibility.naming(snapshot.driver, kept)
        actions = [remedy.did for remedy in remedies]
    return [replace(one.finding, action=action) for one, action in zip(unfit, actions, strict=True)]


def _avoid_peer_copies(
    found: Finding, are_off: bool, snapshot: Snapshot, settings: Settings, fixes: EnvironmentFixes
) -> Finding:
    one_gpu_on: tuple[str, ...]
    if not are_off or peers.staged_copies_fail(snapshot):
        one_gpu_on, reason = BACKENDS, "that isn't enough" if are_off else "peer copies stay on"
    else:
        one_gpu_on, reason = _NEEDS_PEER_COPIES, "TensorFlow can't do without them"
    if settings.visible_gpus:
        one_gpu_on, more = (), "; using every GPU of `--devices`"
    elif not settings.has_runtime:
        more = "; TensorFlow makes them regardless, so give it one GPU with `--devices`"
    elif settings.backend not in (None, *one_gpu_on):
        more = ""
    else:
        only_on = "" if settings.backend or one_gpu_on == BACKENDS else "on that backend, "
        more = f"; {reason}, so {only_on}running on the first GPU only, unless the script names more"
    found = replace(found, action=found.action + more)
    fixes.diagnosis = replace(fixes.diagnosis, peer_fault=found, one_gpu_on=one_gpu_on)
    return found
