"""The CUDA libraries that each framework would load, and the copies that it would pass over."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from surefit.doctor.builds.build import Build
from surefit.doctor.software.facts import File, Library, Source
from surefit.doctor.software.loader import Loader, Location, is_loadable
from surefit.doctor.software.surroundings import SearchContext, run_program

# The library that asks for CUDA's. Its search path is the one that counts.
_DEPENDENTS = {
    "tensorflow": ("tensorflow*/libtensorflow_framework.so*",),
    "jax": ("jax_plugins/xla_cuda*/xla_cuda_plugin.so", "jaxlib/xla_extension.so"),
    "torch": ("torch/lib/libtorch_cuda.so",),
}
# The module that first loads the wheels' copies by their paths. It names each library that it does this for.
_PRELOADERS = {"jax": "jax_plugins/xla_cuda*/__init__.py", "torch": "torch/__init__.py"}
_LOADED_ON_DEMAND = {"tensorflow": ("libnccl.so.2",), "jax": ("libnccl.so.2",)}
_DRIVER = ("libcuda.so.1", "libcuda.so")
_TOOLKIT_LIBRARY = re.compile(r"lib(cu(blas|dart|dnn|fft|file|pti|rand|solver|sparse)|nvJitLink|nvrtc|nccl)")
_TOOLKIT_FOLDERS = ("lib64", "lib", "extras/CUPTI/lib64")

# Neither call starts CUDA. They run in a child because a broken cuDNN aborts the process that asks.
_VERSION_QUERIES = {
    "libcudnn": "print(library.cudnnGetVersion())",
    "libnccl": "code = ctypes.c_int(); library.ncclGetVersion(ctypes.byref(code)); print(code.value)",
}


class LibraryFinder:
    """Resolves the CUDA libraries of a build as the dynamic loader would."""

    def __init__(self, context: SearchContext, versions: Mapping[str, str], wheel_files: Mapping[Path, str]) -> None:
        self._context, self._versions, self._wheel_files = context, versions, wheel_files
        self._loader = Loader(context)
        self._wheel_folders = [*context.in_packages("nvidia/*/lib"), *context.in_packages("cusparselt/lib")]
        self._known_versions: dict[Path, str | None] = {}

    def for_build(self, build: Build) -> Iterator[Library]:
        """The libraries that `build` names, and what those need in turn."""
        framework = build.framework
        own = [path for pattern in _DEPENDENTS.get(framework, ()) for path in self._context.in_packages(pattern)]
        preloaders = self._context.in_packages(_PRELOADERS[framework]) if framework in _PRELOADERS else []
        preloading = "".join(path.read_text(errors="replace") for path in preloaders)
        spare_folders = [
            *self._wheel_folders,
            *(toolkit / folder for toolkit in self._context.toolkits() for folder in _TOOLKIT_FOLDERS),
        ]
        seen = set(_DRIVER)

        def visit(soname: str, dependents: list[Path], is_optional: bool) -> Iterator[Library]:
            if soname in seen:  # the first copy to be loaded serves every later dependent
                return
            seen.add(soname)
            preloaded = self._wheel_folders if f'"{_stem(soname)}.so' in preloading.replace("'", '"') else []
            places = list(self._loader.places(soname, dependents, preloaded))
            library = self._library(soname, framework, places, spare_folders, is_optional)
            yield library
            if copy := library.loaded or library.spare:
                for needed in filter(_TOOLKIT_LIBRARY.match, self._loader.linkage(Path(copy.path)).needed):
                    yield from visit(needed, [Path(copy.path), *dependents], is_optional)

        for soname in (*build.libraries, *_LOADED_ON_DEMAND.get(framework, ())):
            yield from visit(soname, own[:1], soname not in build.libraries)

    def for_wsl(self) -> Iterator[Library]:
        """The driver's library under WSL, which mounts it in a folder that the loader may not know."""
        folder = self._context.root / "usr/lib/wsl/lib"
        for soname in _DRIVER if self._context.has(folder) else ():
            yield self._library(soname, None, list(self._loader.places(soname, [])), [folder], is_optional=False)

    def _library(
        self, soname: str, framework: str | None, places: list[Location], spare_folders: list[Path], is_optional: bool
    ) -> Library:
        if loaded := self._first(soname, places):
            wheels = self._first(soname, _as_spares(self._wheel_folders))
            is_passed_over = wheels is not None and not Path(wheels.path).samefile(loaded.path)
            return Library(soname, framework, loaded, wheels if is_passed_over else None, is_optional=is_optional)
        folders = [*(folder for _, folder in places), *spare_folders]
        nearby = [*self._context.matching(folders, f"{_stem(soname)}.so.*"), *self._loader.cached_releases(soname)]
        others = {path.name for path in nearby if re.search(r"\.so(\.[0-9]+){1,2}$", path.name)} - {soname}
        spare = self._first(soname, _as_spares(spare_folders))
        return Library(soname, framework, None, spare, tuple(sorted(others)), is_optional)

    def _first(self, soname: str, places: Iterable[Location]) -> File | None:
        for source, folder in places:
            if self._context.has(folder) and is_loadable(folder / soname):
                return self._describe(folder / soname, source)
        return None

    def _describe(self, path: Path, source: Source) -> File:
        real = path.resolve()
        package = self._wheel_files.get(real)
        if real not in self._known_versions:
            self._context.consulted.add(path)
            own = _named_version(path) or _reported_version(path, self._context.environment)
            self._known_versions[real] = own or self._versions.get(package or "")
        return File(str(path), source, self._known_versions[real], package)


def _stem(soname: str) -> str:
    return soname.partition(".so")[0]


def _as_spares(folders: Iterable[Path]) -> list[Location]:
    return [("spare", folder) for folder in folders]


def _named_version(path: Path) -> str | None:
    """The version in a library's file name. Toolkits and conda link the soname to such a file; wheels don't."""
    match = re.search(r"\.so\.([0-9]+(\.[0-9]+){2,})$", path.resolve().name)
    return match[1] if match else None


def _reported_version(path: Path, environment: Mapping[str, str]) -> str | None:
    """The version that cuDNN or NCCL reports. A wheel's metadata may be wrong: another may have replaced the file."""
    query = _VERSION_QUERIES.get(path.name.partition(".")[0])
    if query is None:
        return None
    program = f"import ctypes, sys; library = ctypes.CDLL(sys.argv[1]); {query}"
    # cuDNN opens its other parts by name, and some releases have no path to their own folder.
    search_path = ":".join(filter(None, [str(path.parent), environment.get("LD_LIBRARY_PATH")]))
    child = run_program(
        [sys.executable, "-I", "-S", "-c", program, str(path)],
        {"LD_LIBRARY_PATH": search_path, "CUDA_VISIBLE_DEVICES": ""},
    )
    code = child.stdout.strip()
    if not code.isdecimal() or not int(code):
        return None
    # cuDNN before 9 and NCCL before 2.9 have one digit for the minor release; later ones have two.
    major, rest = divmod(int(code), 10_000 if int(code) >= 10_000 else 1000)
    return "{}.{}.{}".format(major, *divmod(rest, 100))
