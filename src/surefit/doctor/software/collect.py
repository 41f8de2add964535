"""Collects one interpreter's `Software`: its packages from their metadata, and then what they would load."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import Distribution, PathDistribution
from pathlib import Path
from typing import TypeVar

import msgspec
import packaging.requirements
from packaging.utils import canonicalize_name

from surefit.doctor.builds.read import installed_builds
from surefit.doctor.checks import Checks
from surefit.doctor.software.facts import (
    RECORDED_VARIABLES,
    Library,
    Requirement,
    Software,
    Toolchain,
    framework_of,
    release,
)
from surefit.doctor.software.libraries import LibraryFinder
from surefit.doctor.software.surroundings import SearchContext, inspect_interpreter
from surefit.doctor.software.toolchain import USES_XLA, ToolchainFinder
from surefit.protocol.backends import expected_backend

Fact = TypeVar("Fact")

_ALSO_LISTED = re.compile(r"nvidia-.*|tf-keras")
_CONDA_RECORD = re.compile(r"(cudatoolkit|cuda-version|cuda-nvcc|cudnn|nccl)-([0-9][^-]*)-[^-]+\.json")


def collect_software(python: str, environment: Mapping[str, str], checks: Checks, root: Path = Path("/")) -> Software:
    """Examines an interpreter. Raises ValueError if `python` can't be run, or isn't Python 3.6 or later."""
    interpreter = inspect_interpreter(python, environment)
    context = SearchContext(interpreter, environment, root)
    context.consulted.update(interpreter.folders, filter(None, [interpreter.user_site]))
    context.consulted.update([interpreter.executable, interpreter.prefix / "pyvenv.cfg"])

    installed = dict(_attempt(checks, "the installed packages", lambda: _distributions(context).items()))
    versions = {name: distribution.version for name, distribution in installed.items()}
    versions.update(_attempt(checks, "conda's packages", lambda: _conda_versions(context).items()))
    folders = [folder for folder in interpreter.folders if folder.is_dir()]
    builds = checks.attempt("the frameworks' builds", lambda: tuple(installed_builds(folders)), None)
    software = Software(
        python=interpreter.version,
        packages=versions,
        builds=builds or (),
        are_builds_known=builds is not None,
        variables={name: environment[name] for name in RECORDED_VARIABLES if name in environment},
        requirements=_attempt(checks, "the frameworks' requirements", partial(_requirements, installed)),
    )
    software = replace(
        software,
        backend=checks.attempt("keras.json", partial(keras_backend, context, software), None),
        libraries=_attempt(checks, "the CUDA libraries", partial(_libraries, context, software, installed, checks)),
        toolchains=_toolchains(context, software, checks),
    )
    return _in_unicode(replace(software, consulted=tuple(sorted(map(str, context.consulted)))))


def _attempt(checks: Checks, name: str, check: Callable[[], Iterable[Fact]]) -> tuple[Fact, ...]:
    return checks.attempt(name, lambda: tuple(check()), ())


def _libraries(
    context: SearchContext, software: Software, installed: Mapping[str, Distribution], checks: Checks
) -> Iterable[Library]:
    finder = LibraryFinder(context, software.packages, _wheel_files(installed))
    for build in software.gpu_frameworks.values():
        yield from _attempt(checks, f"{build.framework}'s CUDA libraries", partial(finder.for_build, build))
    yield from _attempt(checks, "WSL's driver library", finder.for_wsl)


def _toolchains(context: SearchContext, software: Software, checks: Checks) -> tuple[Toolchain, ...]:
    finder = ToolchainFinder(context)
    found = [
        checks.attempt(f"{build.framework}'s ptxas and libdevice", partial(finder.for_build, build), None)
        for build in software.gpu_frameworks.values()
        if build.framework in USES_XLA
    ]
    return tuple(filter(None, found))


def _in_unicode(software: Software) -> Software:
    """Replaces the bytes in paths and variables that aren't UTF-8, with which no snapshot could be written."""
    text = json.dumps(msgspec.to_builtins(software), ensure_ascii=False)
    return msgspec.json.decode(text.encode(errors="replace"), type=Software)


def _distributions(context: SearchContext) -> dict[str, Distribution]:
    """The frameworks and NVIDIA's packages, chosen by their folders' names: reading all metadata takes too long."""
    found: dict[str, Distribution] = {}
    for path in context.in_packages("*.*-info"):
        name = canonicalize_name(re.split(r"-(?=[0-9])", path.stem)[0])
        if name not in found and (framework_of(name) or _ALSO_LISTED.fullmatch(name)):
            distribution = PathDistribution(path)
            # An interrupted install leaves a folder with no metadata.
            if any(map(distribution.read_text, ("METADATA", "PKG-INFO", ""))) and "Version" in distribution.metadata:
                found[name] = distribution
    return dict(sorted(found.items()))


def _conda_versions(context: SearchContext) -> dict[str, str]:
    records = context.matching([context.interpreter.prefix / "conda-meta"], "*.json")
    return {match[1]: match[2] for record in records if (match := _CONDA_RECORD.fullmatch(record.name))}


def _requirements(installed: Mapping[str, Distribution]) -> Iterator[Requirement]:
    """What the frameworks ask of NVIDIA's wheels. Every extra counts: a framework loads the wheels that it finds."""
    for name, distribution in installed.items():
        if not (framework := framework_of(name)):
            continue
        lines = [line for line in distribution.requires or [] if line.lower().startswith("nvidia")]
        for wanted in map(packaging.requirements.Requirement, lines):
            package, specifier = canonicalize_name(wanted.name), wanted.specifier
            floors = [one.version.removesuffix(".*") for one in specifier if one.operator in ("==", ">=", "~=")]
            is_met = specifier.contains(installed[package].version, prereleases=True) if package in installed else None
            yield Requirement(framework, package, str(specifier), max(floors, key=release, default=None), is_met)


def _wheel_files(installed: Mapping[str, Distribution]) -> dict[Path, str]:
    """The NVIDIA wheel that each shared library came from.

    The wheels for CUDA 12 and 13 overwrite some of each other's files, so the size decides whose is there now.
    """
    owners = {}
    for name, distribution in installed.items():
        record = distribution.read_text("RECORD") if name.startswith("nvidia-") else None
        for relative, size in re.findall(r"^([^,\n]+\.so[.0-9]*),[^,\n]*,([0-9]+)$", record or "", re.MULTILINE):
            path = Path(str(distribution.locate_file(relative))).resolve()
            if path.is_file() and path.stat().st_size == int(size):
                owners[path] = name
    return owners


def keras_backend(around: SearchContext, software: Software) -> str | None:
    if release(software.version("keras")) < (3,):  # then it is `tf.keras`, which has no choice
        return "tensorflow" if software.version("tensorflow") else around.environment.get("KERAS_BACKEND") or None
    return expected_backend(around.environment, software.version, around.has)
