"""A library's own version. A wheel's metadata can't be trusted for it: another package may have replaced the file."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from surefit.doctor.software.children import ask

# Neither call starts CUDA. They run in a child because a broken cuDNN aborts the process that asks.
_QUESTIONS = {
    "libcudnn": "print(library.cudnnGetVersion())",
    "libnccl": "code = ctypes.c_int(); library.ncclGetVersion(ctypes.byref(code)); print(code.value)",
}


def named_version(path: Path) -> str | None:
    """The version in a library's file name. Toolkits and conda link the soname to such a file; wheels don't."""
    match = re.search(r"\.so\.([0-9]+(\.[0-9]+){2,})$", path.resolve().name)
    return match[1] if match else None


def reported_version(path: Path, environment: Mapping[str, str]) -> str | None:
    """The version that cuDNN or NCCL reports. A wheel's metadata may be wrong: another may have replaced the file."""
    question = _QUESTIONS.get(path.name.partition(".")[0])
    if question is None:
        return None
    program = f"import ctypes, sys; library = ctypes.CDLL(sys.argv[1]); {question}"
    # cuDNN opens its other parts by name, and some releases have no path to their own folder.
    search_path = ":".join(filter(None, [str(path.parent), environment.get("LD_LIBRARY_PATH")]))
    child = ask(
        [sys.executable, "-I", "-S", "-c", program, str(path)],
        {"LD_LIBRARY_PATH": search_path, "CUDA_VISIBLE_DEVICES": ""},
    )
    code = child.stdout.strip()
    if not code.isdecimal() or not int(code):
        return None
    # cuDNN before 9 and NCCL before 2.9 have one digit for the minor release; later ones have two.
    major, rest = divmod(int(code), 10_000 if int(code) >= 10_000 else 1000)
    return "{}.{}.{}".format(major, *divmod(rest, 100))
