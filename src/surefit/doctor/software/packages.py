"""The installed frameworks and NVIDIA's packages, from their metadata."""

import re
from collections.abc import Iterator, Mapping
from importlib.metadata import Distribution, PathDistribution
from pathlib import Path

import packaging.requirements
from packaging.utils import canonicalize_name

from surefit.doctor.software.facts import Requirement, framework_of, release
from surefit.doctor.software.surroundings import Surroundings

_ALSO_LISTED = re.compile(r"nvidia-.*|tf-keras")
_CONDA_RECORD = re.compile(r"(cudatoolkit|cuda-version|cuda-nvcc|cudnn|nccl)-([0-9][^-]*)-[^-]+\.json")


def distributions(around: Surroundings) -> dict[str, Distribution]:
    """The frameworks and NVIDIA's packages, chosen by their folders' names: reading all metadata takes too long."""
    found: dict[str, Distribution] = {}
    for path in around.in_packages("*.*-info"):
        name = canonicalize_name(re.split(r"-(?=[0-9])", path.stem)[0])
        if name not in found and (framework_of(name) or _ALSO_LISTED.fullmatch(name)):
            distribution = PathDistribution(path)
            # An interrupted install leaves a folder with no metadata.
            if any(map(distribution.read_text, ("METADATA", "PKG-INFO", ""))) and "Version" in distribution.metadata:
                found[name] = distribution
    return dict(sorted(found.items()))


def conda_versions(around: Surroundings) -> dict[str, str]:
    records = around.matching([around.interpreter.prefix / "conda-meta"], "*.json")
    return {match[1]: match[2] for record in records if (match := _CONDA_RECORD.fullmatch(record.name))}


def requirements(installed: Mapping[str, Distribution]) -> Iterator[Requirement]:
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


def wheel_files(installed: Mapping[str, Distribution]) -> dict[Path, str]:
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
