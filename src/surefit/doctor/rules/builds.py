"""Rules for whether a framework's build runs on the GPUs and their driver."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from surefit.doctor.advice import Advice, Remedy
from surefit.doctor.builds.build import Build, Fatbins
from surefit.doctor.builds.coverage import Coverage, capability_of, count, cover
from surefit.doctor.builds.releases import Platform, candidates, recommend
from surefit.doctor.builds.toolkits import (
    BLACKWELL,
    driver_need,
    has_libraries_before_ampere,
    has_xla_before_blackwell,
    supported_cuda,
)
from surefit.doctor.hardware import visibility
from surefit.doctor.machine import Capability
from surefit.doctor.rules.words import gpu_names
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import dotted
from surefit.findings import Severity, finding, size

_AGAIN = "makes every start do it again"
_JIT_SWITCHES = {"CUDA_DISABLE_PTX_JIT": "forbids that", "CUDA_CACHE_DISABLE": _AGAIN}
_LARGEST_CUDA_CACHE = 4 << 30
_RAISE_THE_LIMIT = f"`export CUDA_CACHE_MAXSIZE={_LARGEST_CUDA_CACHE}`"
_LARGER_CACHE = Remedy(
    "raised CUDA_CACHE_MAXSIZE to 4 GiB, so that later runs find the compiled kernels",
    variables={"CUDA_CACHE_MAXSIZE": str(_LARGEST_CUDA_CACHE)},
)


@dataclass(frozen=True)
class _Pairing:
    """One build on one kind of GPU."""

    build: Build
    platform: Platform
    coverage: Coverage
    indices: tuple[int, ...]
    """The GPUs of this kind, where there are several kinds."""

    @property
    def gpu(self) -> Capability:
        return self.platform.gpu

    @property
    def build_name(self) -> str:
        return f"{self.build.distribution} {self.build.version}"

    @property
    def gpu_name(self) -> str:
        kind = f"compute capability {dotted(self.gpu)}"
        return f"{gpu_names(self.indices)} ({kind})" if self.indices else kind

    @property
    def can_run(self) -> bool:
        return self.coverage.verdict != "cannot_run" and not has_libraries_before_ampere(self.build, self.gpu)

    @property
    def counts(self) -> str:
        coverage = self.coverage
        return (
            f"of its {coverage.total} groups of kernels, {count(coverage.native)} have machine code for this GPU, "
            f"{count(coverage.ptx_jit)} only PTX and {count(coverage.no_code)} nothing"
        )

    def better_release(self, *, allows_brief_jit: bool = True) -> str:
        return recommend(self.build.framework, candidates(self.platform, allows_brief_jit=allows_brief_jit))

    def advice(
        self,
        code: str,
        summary: str,
        *seen: str,
        fix: str,
        severity: Severity | None = None,
        remedy: Remedy | None = None,
    ) -> Advice:
        evidence = "; ".join([self.counts, *seen] if self.coverage.total else seen)
        return Advice(finding(code, summary, seen=evidence, fix=fix, severity=severity), remedy, self.build.framework)


def describe(build: Build, capability: Capability) -> dict[str, str | int]:
    """The verdict, and how many fatbins run as they are, after compiling, or not at all."""
    coverage = cover(build, capability)
    return {
        "verdict": coverage.verdict,
        "native": count(coverage.native),
        "ptx_jit": count(coverage.ptx_jit),
        "no_code": count(coverage.no_code),
    }


def no_code_for_gpu(snapshot: Snapshot) -> Iterator[Advice]:
    """Most of a build's kernels have neither machine code nor PTX for a GPU."""
    for pairing in _pairings(snapshot):
        if pairing.coverage.verdict != "cannot_run":
            continue
        usual = _commonest(pairing.build)
        oldest = min(map(capability_of, usual.sass + usual.ptx), default=pairing.gpu)
        if pairing.gpu < oldest:
            code = "gpu-too-old-for-wheel"
            holder = f"{gpu_names(pairing.indices) or 'the GPU'} {'have' if len(pairing.indices) > 1 else 'has'}"
            summary = (
                f"{pairing.build_name} needs compute capability {dotted(oldest)}, and {holder} {dotted(pairing.gpu)}"
            )
        else:
            is_blackwell = pairing.build.framework == "tensorflow" and pairing.gpu >= BLACKWELL
            code = "tf-wheel-lacks-blackwell" if is_blackwell else "no-kernel-image-for-gpu"
            summary = f"most kernels of {pairing.build_name} have no code for {pairing.gpu_name}"
        advice = pairing.advice(code, summary, _targets(pairing.build), fix=pairing.better_release())
        yield _preferring_other_gpus(advice, pairing, snapshot)


def needs_jit(snapshot: Snapshot) -> Iterator[Advice]:
    """The driver must compile a build's kernels from PTX before they can run."""
    for pairing in _pairings(snapshot):
        if pairing.coverage.verdict != "ptx_jit":
            continue
        is_brief, obstacles = pairing.coverage.is_jit_brief, dict(_jit_obstacles(snapshot, pairing.coverage))
        steps = dict.fromkeys([*obstacles.values(), _RAISE_THE_LIMIT])
        severity: Severity
        if snapshot.software.variables.get("CUDA_DISABLE_PTX_JIT") == "1":
            severity, outcome = "error", "and that is turned off"
        elif is_brief:
            severity, outcome = "warning" if obstacles else "info", "but only small ones"
        else:
            severity, outcome = "warning", "so it is slow to start"
        instead = pairing.better_release(allows_brief_jit=not is_brief)
        yield pairing.advice(
            "ptx-jit-missing-sass",
            f"{pairing.build_name} must have kernels compiled from PTX on {pairing.gpu_name}, {outcome}",
            _targets(pairing.build),
            f"{size(pairing.coverage.jit_bytes)} of PTX to compile",
            *obstacles,
            fix=f"to wait only once, {' and '.join(steps)}. To avoid the wait: {instead}",
            severity=severity,
            remedy=None if obstacles else _LARGER_CACHE,
        )


def libraries_before_ampere(snapshot: Snapshot) -> Iterator[Advice]:
    """A build that uses CUDA 10's libraries meets a GPU that they don't support."""
    for pairing in _pairings(snapshot):
        build = pairing.build
        if has_libraries_before_ampere(build, pairing.gpu) and pairing.coverage.verdict != "cannot_run":
            is_tensorflow_1 = build.framework == "tensorflow" and build.version.startswith("1.")
            porting = "; TensorFlow 1 code runs under tf.compat.v1, or on NVIDIA's nvidia-tensorflow"
            advice = pairing.advice(
                "cuda10-libs-on-ampere",
                f"{pairing.build_name} uses libraries that may fail or give wrong numbers on {pairing.gpu_name}",
                f"it loads the cuBLAS of CUDA {build.cuda}, whatever newer CUDA is installed",
                fix=pairing.better_release() + (porting if is_tensorflow_1 else ""),
            )
            yield _preferring_other_gpus(advice, pairing, snapshot)


def xla_before_blackwell(snapshot: Snapshot) -> Iterator[Advice]:
    """TensorFlow's stock kernels compile for a Blackwell GPU, but its XLA can't target one."""
    for pairing in _pairings(snapshot):
        build, gpu = pairing.build, pairing.gpu
        if has_xla_before_blackwell(build, gpu) and pairing.can_run:
            yield pairing.advice(
                "tf-wheel-lacks-blackwell",
                f"compiling with XLA is likely to abort {pairing.build_name} on {pairing.gpu_name}",
                f"it was built with CUDA {build.cuda}, and this GPU needs 12.8",
                fix=f"{pairing.better_release()}. To keep this build, pass jit_compile=False to Keras's compile",
                severity="warning",
            )


def driver_too_old(snapshot: Snapshot) -> Iterator[Advice]:
    """The driver predates a build's CUDA, or the PTX that it would have to compile."""
    reported = set()
    for pairing in _pairings(snapshot):
        supported, need = pairing.platform.supported_cuda, driver_need(pairing.build, pairing.coverage)
        if not supported or not need or supported >= need.cuda or (pairing.build, need) in reported:
            continue
        if _better_placed(pairing, snapshot):  # the release to name is one for the GPUs that will be used
            continue
        reported.add((pairing.build, need))
        framework = pairing.build.framework
        fitting = [one for one in candidates(pairing.platform) if one.framework == framework and not one.driver]
        instead = (
            f", or {recommend(framework, fitting)}"
            if fitting
            else f"; no release of {framework} that Surefit knows suits both this driver and this GPU"
        )
        yield pairing.advice(
            "driver-too-old-for-cuda",
            f"{pairing.build_name} needs {need.driver}",
            f"it {need.reason}",
            f"driver {snapshot.driver.version} serves up to CUDA {dotted(supported)}",
            fix=f"upgrade to {need.driver}{instead}",
        )


RULES = (no_code_for_gpu, needs_jit, libraries_before_ampere, xla_before_blackwell, driver_too_old)


def _pairings(snapshot: Snapshot) -> Iterator[_Pairing]:
    version = re.match(r"([0-9])\.([0-9]{1,3})", snapshot.software.python or "")
    python = (int(version[1]), int(version[2])) if version else None
    # An assumed GPU is in another machine, with another driver.
    supported = None if snapshot.assumed_capability else supported_cuda(snapshot.driver)
    is_mixed = len(snapshot.capabilities) > 1
    for build in snapshot.software.builds:
        for gpu in snapshot.capabilities:
            indices = tuple(one.index for one in snapshot.gpus if is_mixed and one.capability == gpu)
            yield _Pairing(build, Platform(gpu, python, supported), cover(build, gpu), indices)


def _better_placed(pairing: _Pairing, snapshot: Snapshot) -> list[_Pairing]:
    """The pairings in which this one's build can run, if it can't in this one."""
    if pairing.can_run:
        return []
    return [other for other in _pairings(snapshot) if other.build == pairing.build and other.can_run]


def _preferring_other_gpus(advice: Advice, pairing: _Pairing, snapshot: Snapshot) -> Advice:
    """Softens `advice` where another GPU suits the build: the one that doesn't only has to be hidden."""
    if not (others := _better_placed(pairing, snapshot)):
        return advice
    suited = sorted(index for other in others for index in other.indices)
    fix = f"use only {gpu_names(suited)}: set {visibility.VARIABLE}={visibility.naming(snapshot.driver, suited)}"
    if all(pairing.gpu > other.gpu for other in others):  # the newest card is worth an upgrade
        fix += f". To use {gpu_names(pairing.indices)}: {advice.finding.fix}"
    # A framework that only loads data must not cost the backend a GPU.
    is_the_backend = snapshot.software.backend in (None, pairing.build.framework)
    remedy = Remedy(f"left out {gpu_names(pairing.indices)}", without_gpus=pairing.indices) if is_the_backend else None
    return replace(advice, finding=replace(advice.finding, severity="warning", fix=fix), remedy=remedy)


def _jit_obstacles(snapshot: Snapshot, coverage: Coverage) -> Iterator[tuple[str, str]]:
    """What keeps the driver from compiling once and for all, and the step that removes it."""
    variables = snapshot.software.variables
    for name, effect in _JIT_SWITCHES.items():
        if variables.get(name) == "1":
            yield f"{name}=1 {effect}", f"unset {name}"
    if snapshot.host.can_write_cuda_cache is False and not snapshot.assumed_capability:
        folder = variables.get("CUDA_CACHE_PATH") or "~/.nv/ComputeCache"
        step = "set CUDA_CACHE_PATH to a folder that you can write"
        yield f"the CUDA cache {folder} can't be written, which {_AGAIN}", step
    # The size of the PTX stands in for that of the machine code, which only compiling would tell.
    limit = variables.get("CUDA_CACHE_MAXSIZE", "")
    if re.fullmatch("[0-9]{1,20}", limit) and int(limit) < min(coverage.jit_bytes, _LARGEST_CUDA_CACHE):
        yield f"CUDA_CACHE_MAXSIZE={limit} is less than the PTX, which {_AGAIN}", _RAISE_THE_LIMIT


def _commonest(build: Build) -> Fatbins:
    """The build's largest group of fatbins. Listing all its targets would suggest cover that few kernels have."""
    return max(build.fatbins, key=lambda fatbins: fatbins.count)


def _targets(build: Build) -> str:
    usual = _commonest(build)
    sass, ptx = (", ".join(f"sm_{target}" for target in targets) or "none" for targets in (usual.sass, usual.ptx))
    return f"its usual targets are {sass} (PTX: {ptx})"
