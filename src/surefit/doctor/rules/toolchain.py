"""Rules for what XLA compiles with: ptxas and libdevice."""

from collections.abc import Iterator
from pathlib import PurePath

from surefit.doctor.advice import Advice, Remedy
from surefit.doctor.builds.build import Build
from surefit.doctor.rules.libraries import builds_in_use, fatal_for
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import File, Toolchain, dotted, release
from surefit.findings import Severity, finding

_TENSORFLOW_ALWAYS_COMPILES = (2, 11)  # its optimizers use XLA; before that a script had to ask for it
_FIRST_PTXAS_FOR = {
    (7, 5): (10, 0),
    (8, 0): (11, 0),
    (8, 6): (11, 1),
    (8, 9): (11, 8),
    (9, 0): (11, 8),
    (10, 0): (12, 8),
    (10, 3): (12, 9),
    (11, 0): (13, 0),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}
_MISCOMPILES_FROM, _MISCOMPILES_BEFORE, _MISCOMPILED_GPUS = (12, 0), (12, 6, 85), (9, 0)  # as XLA itself warns


def _toolchains(snapshot: Snapshot) -> Iterator[tuple[Build, Toolchain]]:
    for build in builds_in_use(snapshot):
        yield from ((build, one) for one in snapshot.software.toolchains if one.framework == build.framework)


def _always_compiles(build: Build) -> bool:
    return build.framework != "tensorflow" or release(build.version) >= _TENSORFLOW_ALWAYS_COMPILES


def _setting(build: Build, toolkit: PurePath) -> dict[str, str]:
    """The variable that points XLA at `toolkit`. JAX overwrites XLA's flag with a folder of its own choice."""
    if build.framework == "jax":
        return {"CUDA_ROOT": str(toolkit)}
    value = f"'{toolkit}'" if " " in str(toolkit) else toolkit
    return {"XLA_FLAGS": f"--xla_gpu_cuda_data_dir={value}"}


def _as_fix(remedy: Remedy) -> str:
    settings = [f"set {name} to `{value}`" for name, value in remedy.variables.items()]
    return ", ".join([*settings, *(f"add {folder} to `{name}`" for name, folder in remedy.search_paths.items())])


def missing_libdevice(snapshot: Snapshot) -> Iterator[Advice]:
    """XLA wouldn't find libdevice."""
    for build, toolchain in _toolchains(snapshot):
        if toolchain.libdevice:
            continue
        seen, fix, remedy = "no folder that XLA searches has nvvm/libdevice/libdevice.10.bc", "", None
        if spare := toolchain.spare_libdevice:
            folder = PurePath(spare.path).parent
            seen += f"; there is {spare.path}"
            if folder.match("nvvm/libdevice"):
                remedy = Remedy("showed XLA where libdevice is", _setting(build, folder.parent.parent))
                fix = _as_fix(remedy)
            else:
                fix = f"copy it into {folder}/nvvm/libdevice, and {_as_fix(Remedy('', _setting(build, folder)))}"
        severity = fatal_for(build, snapshot.software) if _always_compiles(build) else "info"
        summary = f"{build.framework} can't compile with XLA for the GPU"
        found = finding("libdevice-not-found", summary, seen=seen, fix=fix, severity=severity)
        yield Advice(found, remedy, build.framework)


def _flaw(ptxas: File, build: Build, snapshot: Snapshot) -> str | None:
    version = release(ptxas.version)
    if not version:
        return None
    for gpu in snapshot.capabilities:
        if version < _FIRST_PTXAS_FOR.get(gpu, ()):
            return f"capability {dotted(gpu)} needs {dotted(_FIRST_PTXAS_FOR[gpu])}"
        if gpu >= _MISCOMPILED_GPUS and _MISCOMPILES_FROM <= version < _MISCOMPILES_BEFORE:
            return f"before {dotted(_MISCOMPILES_BEFORE)} it miscompiles some clamping for capability {dotted(gpu)}"
    for one in snapshot.software.requirements:
        is_for_ptxas = one.framework == build.framework and one.package.startswith("nvidia-cuda-nvcc")
        if is_for_ptxas and version[:2] < release(one.oldest)[:2]:
            return f"{build.framework} asks for {one.oldest}"
    return None


def _use_spare(build: Build, toolchain: Toolchain, snapshot: Snapshot) -> Remedy | None:
    """A remedy that puts the spare ptxas in a place that XLA searches before the one where it now finds one."""
    spare, order = toolchain.spare_ptxas, toolchain.ptxas_order
    if spare is None or _flaw(spare, build, snapshot):
        return None
    used = toolchain.ptxas.source if toolchain.ptxas else None
    earlier = order[: order.index(used)] if used in order else order
    did, folder = f"showed XLA ptxas {spare.version}", PurePath(spare.path).parent
    if "PATH" in earlier:
        return Remedy(did, search_paths={"PATH": str(folder)})
    if "setting" in earlier and folder.name == "bin":
        return Remedy(did, _setting(build, folder.parent))
    return None


def unfit_ptxas(snapshot: Snapshot) -> Iterator[Advice]:
    """XLA would find no ptxas, or one that is too old for the GPU or the build."""
    for build, toolchain in _toolchains(snapshot):
        ptxas, remedy = toolchain.ptxas, _use_spare(build, toolchain, snapshot)
        fix = _as_fix(remedy) if remedy else ""
        if ptxas is None:
            severity: Severity = "warning" if _always_compiles(build) else "info"
            seen = "none runs from PATH or from the CUDA folders that XLA searches"
            found = finding("ptxas-missing", f"{build.framework} finds no ptxas", seen=seen, fix=fix, severity=severity)
            yield Advice(found, remedy, build.framework)
        elif flaw := _flaw(ptxas, build, snapshot):
            summary = f"the ptxas that {build.framework} would run is too old"
            yield Advice(finding("ptxas-too-old", summary, seen=f"{ptxas}; {flaw}", fix=fix), remedy, build.framework)


RULES = (missing_libdevice, unfit_ptxas)
