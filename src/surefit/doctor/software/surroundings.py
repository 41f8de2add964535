"""Where the software's collectors look: an interpreter, its environment, and the programs that they run."""

import ast
import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from surefit.doctor.software.facts import dotted
from surefit.findings import plain

SECONDS = 20  # a first start from a network file system can take several

_OLDEST = (3, 6)
_LONGEST_QUOTE = 120
_MARK = "interpreter facts: "
# It imports only `sys`, which no file in the working folder can shadow. Python 2 can answer too, to be told apart.
_QUERY = f"""
import sys
user_site = getattr(sys.modules.get("site"), "USER_SITE", None)
facts = (sys.version_info[:3], sys.executable, sys.prefix, [str(entry) for entry in sys.path], user_site)
sys.stdout.write("\\n{_MARK}" + (ascii if sys.version_info[0] > 2 else repr)(facts) + "\\n")
"""
_Answer = tuple[tuple[int, int, int], str, str, list[str], str | None]


def run_program(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Runs a program with a time limit. Raises OSError if it can't start, and TimeoutError if it doesn't end."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="surrogateescape",
        start_new_session=True,  # a wrapper script's own children must end with it
    ) as child:
        try:
            output, errors = child.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{command[0]} gave no answer in {SECONDS} s") from None
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


@dataclass(frozen=True)
class Interpreter:
    """A Python installation, and where it finds packages."""

    version: str
    executable: Path
    prefix: Path
    folders: tuple[Path, ...]
    """The folders of `sys.path`, in its order."""
    user_site: Path | None
    """The user's site-packages, which joins `sys.path` only once it exists."""


def inspect_interpreter(python: str, environment: Mapping[str, str]) -> Interpreter:
    fix = "give the path of a Python from 3.6 on, such as .venv/bin/python"
    try:
        child = run_program([python, "-c", _QUERY], environment)
    except OSError as error:
        raise ValueError(f"can't run {python} ({error.strerror or error}); {fix}") from None
    try:
        line = child.stdout.rpartition("\n" + _MARK)[2].partition("\n")[0]
        version, executable, prefix, path, user_site = msgspec.convert(ast.literal_eval(line), _Answer)
    except (ValueError, SyntaxError, msgspec.ValidationError):
        said = plain(child.stderr.strip().partition("\n")[0])[:_LONGEST_QUOTE] or f"exit status {child.returncode}"
        raise ValueError(f"{python} didn't answer as Python does ({said}); {fix}") from None
    if version < _OLDEST:
        raise ValueError(f"{python} is Python {dotted(version)}; {fix}")
    # The empty entry is the working folder, which a script's own folder replaces.
    folders = tuple(dict.fromkeys(Path(entry).absolute() for entry in path if entry))
    return Interpreter(
        dotted(version), Path(executable or python), Path(prefix), folders, Path(user_site) if user_site else None
    )


@dataclass(frozen=True)
class SearchContext:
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
        system = self.matching([self.root / "usr/local"], "cuda*")
        system += [self.root / "opt/cuda", self.root / "usr/lib/cuda"]
        return list(dict.fromkeys([self.interpreter.prefix, *named, *system]))
