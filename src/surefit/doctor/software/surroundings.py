"""Where the software's collectors look: an interpreter, its environment, and the programs that they run."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from surefit.doctor.software.interpreter import Interpreter


@dataclass(frozen=True)
class Surroundings:
    """An interpreter, its environment and the system round it. It notes what is looked at, for the cache's sake."""

    interpreter: Interpreter
    environment: Mapping[str, str]
    root: Path
    consulted: set[Path] = field(default_factory=set)

    def has(self, path: Path) -> bool:
        """Whether `path` can be read. What this user may not see is as absent to the framework as it is here."""
        self.consulted.add(path)
        return os.access(path, os.R_OK)

    def matching(self, folders: Iterable[Path], pattern: str) -> list[Path]:
        found = []
        for folder in folders:
            if self.has(folder):
                found += sorted(folder.glob(pattern), reverse=True)  # of cuda-11.8 and cuda-12.4, the newer first
        return found

    def in_packages(self, pattern: str) -> list[Path]:
        return self.matching(self.interpreter.folders, pattern)

    def listed_in(self, variable: str) -> list[Path]:
        """The folders in a variable such as PATH, less the working folder, which keeps changing and is rarely meant."""
        return [Path(entry).absolute() for entry in self.environment.get(variable, "").split(os.pathsep) if entry]

    def toolkits(self) -> list[Path]:
        """Every folder that may hold an installed CUDA toolkit, the most likely to be meant first."""
        named = [path for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH") for path in self.listed_in(name)]
        system = [
            *self.matching([self.root / "usr/local"], "cuda*"),
            self.root / "opt/cuda",
            self.root / "usr/lib/cuda",
        ]
        return list(dict.fromkeys([self.interpreter.prefix, *named, *system]))
