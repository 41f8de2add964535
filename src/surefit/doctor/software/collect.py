"""Collects one interpreter's `Software`."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import Distribution
from pathlib import Path
from typing import TypeVar

import msgspec

from surefit.doctor.builds.read import installed_builds
from surefit.doctor.checks import Checks
from surefit.doctor.software import packages
from surefit.doctor.software.backend import keras_backend
from surefit.doctor.software.facts import Library, Software, Toolchain
from surefit.doctor.software.interpreter import inspect_interpreter
from surefit.doctor.software.libraries import LibraryFinder
from surefit.doctor.software.stamp import RECORDED_VARIABLES
from surefit.doctor.software.surroundings import Surroundings
from surefit.doctor.software.toolchain import USES_XLA, ToolchainFinder

Fact = TypeVar("Fact")


def collect_software(python: str, environment: Mapping[str, str], checks: Checks, root: Path = Path("/")) -> Software:
    """Examines an interpreter. Raises ValueError if `python` can't be run, or isn't Python 3.6 or later."""
    interpreter = inspect_interpreter(python, environment)
    around = Surroundings(interpreter, environment, root)
    around.consulted.update(interpreter.folders, filter(None, [interpreter.user_site]))
    around.consulted.update([interpreter.executable, interpreter.prefix / "pyvenv.cfg"])

    installed = dict(_attempt(checks, "the installed packages", lambda: packages.distributions(around).items()))
    versions = {name: distribution.version for name, distribution in installed.items()}
    versions.update(_attempt(checks, "conda's packages", lambda: packages.conda_versions(around).items()))
    folders = [folder for folder in interpreter.folders if folder.is_dir()]
    builds = checks.attempt("the frameworks' builds", lambda: tuple(installed_builds(folders)), None)
    software = Software(
        python=interpreter.version,
        packages=versions,
        builds=builds or (),
        are_builds_known=builds is not None,
        variables={name: environment[name] for name in RECORDED_VARIABLES if name in environment},
        requirements=_attempt(checks, "the frameworks' requirements", partial(packages.requirements, installed)),
    )
    software = replace(
        software,
        backend=checks.attempt("keras.json", partial(keras_backend, around, software), None),
        libraries=_attempt(checks, "the CUDA libraries", partial(_libraries, around, software, installed, checks)),
        toolchains=_toolchains(around, software, checks),
    )
    return _in_unicode(replace(software, consulted=tuple(sorted(map(str, around.consulted)))))


def _attempt(checks: Checks, name: str, check: Callable[[], Iterable[Fact]]) -> tuple[Fact, ...]:
    return checks.attempt(name, lambda: tuple(check()), ())


def _libraries(
    around: Surroundings, software: Software, installed: Mapping[str, Distribution], checks: Checks
) -> Iterable[Library]:
    finder = LibraryFinder(around, software.packages, packages.wheel_files(installed))
    for build in software.gpu_frameworks.values():
        yield from _attempt(checks, f"{build.framework}'s CUDA libraries", partial(finder.for_build, build))
    yield from _attempt(checks, "WSL's driver library", finder.for_wsl)


def _toolchains(around: Surroundings, software: Software, checks: Checks) -> tuple[Toolchain, ...]:
    finder = ToolchainFinder(around)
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
