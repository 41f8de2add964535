"""Asks an interpreter where its packages are."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from surefit.doctor.software.children import ask
from surefit.doctor.software.facts import dotted
from surefit.findings import plain

_OLDEST = (3, 6)
_LONGEST_QUOTE = 120
_MARK = "interpreter facts: "
# It imports only `sys`, which no file in the working folder can shadow. Python 2 can answer too, to be told apart.
_QUESTION = f"""
import sys
user_site = getattr(sys.modules.get("site"), "USER_SITE", None)
facts = (sys.version_info[:3], sys.executable, sys.prefix, [str(entry) for entry in sys.path], user_site)
sys.stdout.write("\\n{_MARK}" + (ascii if sys.version_info[0] > 2 else repr)(facts) + "\\n")
"""
_Answer = tuple[tuple[int, int, int], str, str, list[str], str | None]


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
        child = ask([python, "-c", _QUESTION], environment)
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
