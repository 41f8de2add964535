"""One interpreter's software, as a snapshot holds it. None means that a value isn't available."""

import re
from dataclasses import dataclass, field
from typing import Literal

from surefit.doctor.builds.build import Build

Release = tuple[int, ...]
Source = Literal["RPATH", "preloaded", "LD_LIBRARY_PATH", "RUNPATH", "system", "setting", "PATH", "toolkit", "spare"]
"""How a file is found. "setting" is the CUDA folder that XLA is told of; a "spare" lies where nothing looks."""

_FRAMEWORKS = {
    "tensorflow": r"(intel-|nvidia-)?tensorflow(-(cpu|gpu|aarch64|cpu-aws|rocm))?|tf-nightly(-[cg]pu)?",
    "jax": r"jax(lib|-cuda\d+-(plugin|pjrt))?",
    "torch": r"torch",
    "keras": r"keras(-nightly)?",
}

RECORDED_VARIABLES = (
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_CACHE_PATH",
    "CUDA_DEVICE_ORDER",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_HOME",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_PATH",
    "CUDA_ROOT",
    "CUDA_VISIBLE_DEVICES",
    "JAX_PLATFORMS",
    "KERAS_BACKEND",
    "LD_LIBRARY_PATH",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_SHM_DISABLE",
    "TF_CUDNN_RESET_RND_GEN_STATE",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "TF_USE_LEGACY_KERAS",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
)
"""The variables whose values go into a snapshot, which users publish: nothing that could hold a secret."""

VARIABLES = (
    *RECORDED_VARIABLES,
    "CONDA_PREFIX",
    "HOME",
    "KERAS_HOME",
    "PATH",
    "PYENV_VERSION",
    "PYTHONHOME",
    "PYTHONNOUSERSITE",
    "PYTHONPATH",
    "PYTHONPLATLIBDIR",
    "PYTHONUSERBASE",
    "XLA_FLAGS",
)
"""All the variables that a `Software` depends on. It can be cached until one of them changes."""


def framework_of(package: str) -> str | None:
    return next((name for name, pattern in _FRAMEWORKS.items() if re.fullmatch(pattern, package)), None)


def release(version: str | None) -> Release:
    """The leading numbers: (2, 4, 0) of 2.4.0rc4, and () of None. Importing `packaging` would slow every run."""
    numbers = re.match(r"[0-9]{1,18}(\.[0-9]{1,18})*", version or "")
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def dotted(numbers: Release) -> str:
    return ".".join(map(str, numbers))


@dataclass(frozen=True)
class File:
    """A library or a tool on disk, and how it was found."""

    path: str
    source: Source
    version: str | None = None
    package: str | None = None
    """The wheel that put it there."""

    def __str__(self) -> str:
        return f"{self.path} ({self.version})" if self.version else self.path


@dataclass(frozen=True)
class Library:
    """A CUDA library that is asked for, and the copy that would load."""

    soname: str
    framework: str | None = None
    """The framework that asks for it. None for the driver's own."""
    loaded: File | None = None
    spare: File | None = None
    """A copy that is passed over: a wheel's, or any that is on disk if none would load."""
    other_releases: tuple[str, ...] = ()
    """The sonames that are there instead, where none would load."""
    is_optional: bool = False


@dataclass(frozen=True)
class Requirement:
    """What a framework's metadata asks of one of NVIDIA's wheels."""

    framework: str
    package: str
    specifier: str
    oldest: str | None = None
    is_met: bool | None = None
    """Whether the installed wheel suits it. None if there is none."""


@dataclass(frozen=True)
class Toolchain:
    """What a framework's XLA would compile with. The spares are the best on disk, whether or not XLA finds them."""

    framework: str
    ptxas: File | None = None
    libdevice: File | None = None
    spare_ptxas: File | None = None
    spare_libdevice: File | None = None
    ptxas_order: tuple[Source, ...] = ("setting", "PATH", "toolkit")


@dataclass(frozen=True)
class Software:
    """An interpreter's frameworks, and the CUDA libraries and tools that they would use."""

    python: str | None = None
    """The interpreter's version."""
    backend: str | None = None
    """Keras's backend, unless the script chooses another."""
    packages: dict[str, str] = field(default_factory=dict)
    """The versions of the frameworks and of NVIDIA's packages, by canonical name."""
    builds: tuple[Build, ...] = ()
    """The frameworks' builds for GPUs. CPU builds are left out."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that bear on GPUs."""
    requirements: tuple[Requirement, ...] = ()
    libraries: tuple[Library, ...] = ()
    toolchains: tuple[Toolchain, ...] = ()
    are_builds_known: bool = True
    """Whether the builds could be read. If not, a framework without one needn't be a CPU build."""
    consulted: tuple[str, ...] = ()
    """The files and folders that all this was read from, or found absent: a change to one makes it stale."""

    def version(self, framework: str) -> str | None:
        """The version of tensorflow, jax, torch or keras, under whichever name it is distributed."""
        built = (build.version for build in self.builds if build.framework == framework)
        installed = (version for name, version in sorted(self.packages.items()) if framework_of(name) == framework)
        return next(built, None) or next(installed, None)

    @property
    def gpu_frameworks(self) -> dict[str, Build]:
        """The build that each framework uses: of two JAX plugins, the later."""
        return {build.framework: build for build in self.builds}
