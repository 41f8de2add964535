"""Where each framework keeps its libraries, and what its text files declare about CUDA. Nothing is imported."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from surefit.doctor.builds.files import Files

_NUMBER = r"([0-9]{1,3}(?:\.[0-9]{1,3})?)"
_TENSORFLOW_CONFIG = "include/external/local_config_cuda/cuda/cuda/cuda_config.h"
# A suffix is the library's own major version, not CUDA's. JAX won't start without any of these, CUPTI included.
_JAX_SUFFIXES = {
    12: {"cudart": 12, "cublas": 12, "cublasLt": 12, "cufft": 11, "cusolver": 11, "cusparse": 12, "cupti": 12},
    13: {"cudart": 13, "cublas": 13, "cublasLt": 13, "cufft": 12, "cusolver": 12, "cusparse": 12, "cupti": 13},
}


@dataclass(frozen=True)
class Declaration:
    """What a package built for CUDA says of itself."""

    cuda: str | None = None
    cudnn: str | None = None
    opened: tuple[str, ...] = ()
    """The sonames that it opens by name at run time. Its libraries' headers don't list those."""


@dataclass(frozen=True)
class Package:
    """One Python package of a framework, and how to recognise it."""

    folder: str
    marker: str
    """A file below `folder` that shows it to be installed, not left behind."""
    distributions: str
    """A pattern for the names under which it is published."""
    declaration: Callable[[Files, str], Declaration | None]
    """Reads what it declares, given `folder`. None for a build without CUDA."""

    def is_in(self, files: Files) -> bool:
        return files.has(f"{self.folder}/{self.marker}")


@dataclass(frozen=True)
class Layout:
    """The packages that together make one build."""

    framework: str
    packages: tuple[Package, ...]


def _found(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _tensorflow(files: Files, folder: str) -> Declaration | None:
    # build_info.py has been assignments, a dict and an OrderedDict, and newer releases leave the versions out of it.
    info = files.text(f"{folder}/python/platform/build_info.py")
    if not re.search(r"is_cuda_build\W{1,9}True", info):
        return None
    config = files.text(f"{folder}/{_TENSORFLOW_CONFIG}")
    macros = dict(re.findall(rf'#define TF_(\w{{1,20}})_VERSION "{_NUMBER}', config))
    cuda = macros.get("CUDA") or _found(rf"cuda_version\w{{0,9}}\W{{1,9}}{_NUMBER}", info)
    cudnn = macros.get("CUDNN") or _found(rf"cudnn_version\w{{0,9}}\W{{1,9}}{_NUMBER}", info)
    # Until CUDA 11 one macro served all the maths libraries.
    suffixes = {
        name: macros.get(name.upper(), macros.get("CUDA_LIB")) for name in ("cublas", "cufft", "cusolver", "cusparse")
    }
    suffixes["cudart"] = macros.get("CUDART", macros.get("CUDA"))
    suffixes["cublasLt"] = macros.get("CUBLAS")
    if cuda and int(cuda.partition(".")[0]) < 12:  # later builds declare cuRAND and never open it
        suffixes["curand"] = macros.get("CURAND", macros.get("CUDA_LIB"))
    return Declaration(cuda, cudnn, tuple(f"lib{name}.so.{suffix}" for name, suffix in suffixes.items() if suffix))


def _torch(files: Files, folder: str) -> Declaration | None:
    cuda = _found(rf"(?m)^cuda\b[^=\n]{{0,40}}= ['\"]{_NUMBER}", files.text(f"{folder}/version.py"))
    return Declaration(cuda) if cuda else None


def _jax_plugin(cuda: int, files: Files, folder: str) -> Declaration:
    return Declaration(
        str(cuda), opened=tuple(f"lib{name}.so.{suffix}" for name, suffix in _JAX_SUFFIXES[cuda].items())
    )


def _jaxlib(files: Files, folder: str) -> Declaration | None:
    """The declaration of a jaxlib from before the plugins, which had CUDA support built in."""
    return Declaration() if files.libraries(f"{folder}/cuda") else None


def _jax_plugin_layout(cuda: int) -> Layout:
    declaration = partial(_jax_plugin, cuda)
    runtime = Package(f"jax_plugins/xla_cuda{cuda}", "__init__.py", f"jax-cuda{cuda}-pjrt", declaration)
    kernels = Package(f"jax_cuda{cuda}_plugin", "version.py", f"jax-cuda{cuda}-plugin", declaration)
    return Layout("jax", (runtime, kernels))


_TENSORFLOWS = "(nvidia-)?(tensorflow|tf-nightly)(-gpu)?"
LAYOUTS = (
    # From 1.15 to 2.1 the package tensorflow is only a front for tensorflow_core.
    Layout(
        "tensorflow",
        tuple(Package(name, "__init__.py", _TENSORFLOWS, _tensorflow) for name in ("tensorflow", "tensorflow_core")),
    ),
    *map(_jax_plugin_layout, _JAX_SUFFIXES),
    Layout("jax", (Package("jaxlib", "version.py", "jaxlib", _jaxlib),)),
    Layout("torch", (Package("torch", "__init__.py", "torch", _torch),)),
)
