"""The ptxas and libdevice that XLA would find, after its `CandidateCudaRoots` and `FindCudaExecutable`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from surefit.doctor.builds.build import Build
from surefit.doctor.software.facts import File, Release, Source, Toolchain, release
from surefit.doctor.software.surroundings import SearchContext, run_program

USES_XLA = ("tensorflow", "jax")
_LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"
_CONDA_LIBDEVICE = "lib/libdevice.10.bc"  # where cudatoolkit puts it, and XLA can't be told to look
_BUNDLED_WITH_JAX = ("jaxlib/cuda", "jax_plugins/xla_cuda*/cuda", "jax_cuda*_plugin/cuda")

# The TensorFlow releases from which XLA's search differs. JAX is taken to have the newest XLA.
_PREFERS_PATH = (2, 5)
_KNOWS_WHEELS = (2, 14)
_PREFERS_SETTING = (2, 17)
_KNOWS_CONDA = (2, 19)
_NEWEST = (99,)
_OLDEST_PTXAS_TAKEN = (11, 8)  # from _PREFERS_SETTING on, an older one is passed over


class ToolchainFinder:
    """Repeats XLA's search for ptxas and libdevice."""

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._versions: dict[Path, str | None] = {}

    def for_build(self, build: Build) -> Toolchain:
        tf_release = release(build.version) if build.framework == "tensorflow" else _NEWEST
        cuda = release(build.cuda)
        wheels = self._context.in_packages(f"nvidia/cu{cuda[0]}" if cuda >= (13,) else "nvidia/cuda_nvcc")
        roots: dict[Source, list[Path]] = {
            "setting": self._setting(build, wheels),
            "toolkit": self._searched_toolkits(build, tf_release, wheels),
            "spare": [*wheels, *self._context.toolkits()],
        }
        folders = {source: [root / "bin" for root in roots[source]] for source in roots}
        folders["PATH"] = self._context.listed_in("PATH")
        order = _ptxas_order(tf_release)

        searched = [one for source in order for one in self._each_ptxas(folders[source], source)]
        takes_any = tf_release < _PREFERS_SETTING
        taken = [one for one in searched if takes_any or release(one.version) >= _OLDEST_PTXAS_TAKEN]
        # The driver may not load what another major release of CUDA makes.
        on_disk = [*self._each_ptxas(folders["spare"], "spare"), *searched]
        spares = [one for one in on_disk if release(one.version)[:1] == cuda[:1]]
        return Toolchain(
            build.framework,
            ptxas=next(iter(taken or searched), None),
            libdevice=self._first(roots, ("setting", "toolkit"), _LIBDEVICE),
            spare_ptxas=max(spares, key=lambda one: release(one.version), default=None),
            spare_libdevice=self._first(roots, ["spare"], _LIBDEVICE)
            or self._first(roots, ["spare"], _CONDA_LIBDEVICE),
            ptxas_order=order,
        )

    def _setting(self, build: Build, wheels: list[Path]) -> list[Path]:
        """The one folder that XLA is told of. JAX overwrites the flag if it knows of a folder itself."""
        flags = re.findall(
            r"--xla_gpu_cuda_data_dir=(\"[^\"]*\"|'[^']*'|\S+)", self._context.environment.get("XLA_FLAGS", "")
        )
        flagged = [Path(flag.strip("\"'")).absolute() for flag in reversed(flags)]
        own = [*self._context.listed_in("CUDA_ROOT"), *wheels] if build.framework == "jax" else []
        return [*own, *flagged][:1]

    def _searched_toolkits(self, build: Build, tf_release: Release, wheels: list[Path]) -> list[Path]:
        root = self._context.root
        built_with = root / "usr/local/cuda-{}".format(".".join((build.cuda or "").split(".")[:2]))
        roots = [built_with, root / "usr/local/cuda"] if tf_release < _PREFERS_SETTING else [root / "usr/local/cuda"]
        roots += [root / "opt/cuda"] if tf_release >= _KNOWS_CONDA else []
        roots += wheels if tf_release >= _KNOWS_WHEELS else []
        if build.framework == "jax":
            roots += [path for pattern in _BUNDLED_WITH_JAX for path in self._context.in_packages(pattern)]
        return [*roots, self._context.interpreter.prefix] if tf_release >= _KNOWS_CONDA else roots

    def _first(self, roots: dict[Source, list[Path]], sources: Iterable[Source], relative: str) -> File | None:
        candidates = ((root / relative, source) for source in sources for root in roots[source])
        return next((File(str(path), source) for path, source in candidates if self._context.has(path)), None)

    def _each_ptxas(self, folders: list[Path], source: Source) -> list[File]:
        paths = [folder / "ptxas" for folder in folders if self._context.has(folder / "ptxas")]
        return [File(str(path), source, version) for path in paths if (version := self._version(path))]

    def _version(self, ptxas: Path) -> str | None:
        """The version of a ptxas, or None if it doesn't run. XLA passes over such a one too."""
        real = ptxas.resolve()
        if real not in self._versions:
            try:
                said = run_program([os.fspath(ptxas), "--version"], self._context.environment).stdout
            except TimeoutError:
                raise
            except OSError:
                said = ""
            match = re.search(r"\bV([0-9]+\.[0-9]+\.[0-9]+)\b", said)
            self._versions[real] = match[1] if match else None
        return self._versions[real]


def _ptxas_order(tf_release: Release) -> tuple[Source, ...]:
    if tf_release >= _PREFERS_SETTING:
        return "setting", "PATH", "toolkit"
    return ("PATH", "setting", "toolkit") if tf_release >= _PREFERS_PATH else ("setting", "toolkit", "PATH")
