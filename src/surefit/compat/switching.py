"""Turns a part of Surefit on, or says why it stays off. The script runs on either way."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from surefit.compat.hooks import MovedError
from surefit.compat.signal_handlers import forwarding
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal


def turn_on(name: str, install: Callable[[], ExitStack | None], journal: Journal) -> ExitStack:
    """Installs a part that has no place in the chain around Keras's calls. Closing the result undoes it."""

    def install_or_report() -> ExitStack | None:
        try:
            return install()
        except Exception as error:
            report_off({name: error}, journal)
            return None

    return forwarding(install_or_report) or ExitStack()


def report_off(failures: Mapping[str, Exception], journal: Journal) -> None:
    """Gives one finding for all parts whose hooks have moved, and one for all that failed otherwise."""
    moved = {name: error for name, error in failures.items() if isinstance(error, MovedError)}
    others = {name: error for name, error in failures.items() if name not in moved}
    version = getattr(sys.modules.get("keras"), "__version__", "absent")
    for code, names, seen in (
        ("keras-hook-moved", moved, f"with Keras {version}, {'; '.join(dict.fromkeys(map(str, moved.values())))}"),
        ("internal-error", others, "; ".join(dict.fromkeys(map(describe_error, others.values())))),
    ):
        if names:
            summary = f"can't turn on {', '.join(names)}"
            journal.add(finding(code, summary, seen=seen, did="leaving that to stock Keras"))
