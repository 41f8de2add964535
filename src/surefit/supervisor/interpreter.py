"""The script's interpreter, and what is installed in it. None of its packages is imported."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from surefit.doctor.software.facts import release
from surefit.findings import Finding, RefusalError, describe_error, finding
from surefit.protocol.backends import OLDEST_KERAS, is_installed
from surefit.protocol.settings import BACKENDS

_SECONDS = 20
_PROBE = """
import importlib.util, json, sys
assert sys.version_info >= (3, 6)
specs = filter(None, map(importlib.util.find_spec, sys.argv[1:]))
found = [spec.name for spec in specs if (spec.origin or "").endswith("__init__.py")]
print(json.dumps([sys.path, found, sys.version_info >= (3, 11) and "surefit" in found]))
"""


@dataclass(frozen=True)
class Interpreter:
    """The Python that runs the script: the launcher's own, or the one that `--python` names."""

    executable: str
    path: list[str]
    """Its `sys.path`."""
    packages: list[str]
    """The names of the backends, and of Surefit, that it has."""
    has_runtime: bool = True
    """Whether Surefit can load in it."""

    def unsupported_keras(self) -> str | None:
        """The version of its Keras, if the metadata says that it is too old for Surefit."""
        from importlib.metadata import distributions  # slow to load, and a run on one device doesn't ask

        for folder in self.path:
            for name in ("keras", "keras-nightly"):
                for distribution in distributions(name=name, path=[folder]):
                    # An interrupted install leaves a folder with no metadata.
                    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
                    if version := re.search(r"^Version: *([0-9]\S*)", text, re.MULTILINE):
                        return version[1] if release(version[1]) < OLDEST_KERAS else None
            if os.access(Path(folder, "keras/__init__.py"), os.R_OK):  # a checkout, which hides any later one
                break
        return None

    def findings(self) -> list[Finding]:
        if self.has_runtime:
            return []
        summary, seen = "nothing is shared out, fused or checkpointed", f"{self.executable} has no Surefit"
        did = "running the script as it is, with the doctor's fixes, stacks and crash reports"
        return [finding("interpreter-without-surefit", summary, seen=seen, did=did)]


def examine_interpreter(python: str | None, environment: Mapping[str, str]) -> Interpreter:
    if python is None:
        return Interpreter(sys.executable, sys.path, list(filter(is_installed, BACKENDS)))
    executable = shutil.which(python) or python
    try:
        command = [executable, "-c", _PROBE, "surefit", *BACKENDS]
        answer = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=True
        )
        return Interpreter(executable, *json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, IndexError, ValueError, TypeError) as error:
        seen = describe_error(error) if isinstance(error, OSError) else "it doesn't answer as Python 3.6 or later does"
        raise RefusalError(finding("interpreter-unusable", f"can't run {python!r}", seen=seen)) from None
