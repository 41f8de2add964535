"""The checkpoint folder, as far as both processes know it. docs/resume.md describes it."""

import contextlib
import fcntl
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from surefit.findings import RefusalError, finding

_LOCK = "surefit.lock"
_NAME = re.compile(r"fit-([0-9]{4}|[1-9][0-9]{4,})-([0-9]{8}|[1-9][0-9]{8,})\.surefit")


@dataclass(frozen=True, order=True)
class Entry:
    """Identifies one checkpoint file in the folder."""

    fit: int
    """The number of the script's `fit` call, from 1."""
    serial: int
    """A number that grows with each checkpoint in the folder."""

    @property
    def name(self) -> str:
        return f"fit-{self.fit:04}-{self.serial:08}.surefit"


def entries(folder: Path) -> list[Entry]:
    """The completed checkpoints, oldest first within each fit."""
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("fit-*.surefit"))
    return sorted(Entry(int(match[1]), int(match[2])) for match in matches if match)


def progress(folder: Path) -> object:
    """A token that changes when a newer checkpoint has been completed."""
    return max((entry.serial for entry in entries(folder)), default=0)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other runs out of it. The kernel drops the lock when this process ends, in any way."""
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The file is never removed: a run that had just opened it would lock a file that the next can't see.
            fcntl.flock(held.enter_context((folder / _LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            tempfile.TemporaryFile(dir=folder).close()
        except BlockingIOError:
            summary, seen = f"another run is using {folder}", f"it holds the lock on {_LOCK}"
            raise RefusalError(finding("checkpoint-dir-in-use", summary, seen=seen)) from None
        except OSError as error:
            summary = f"can't keep checkpoints in {folder}"
            raise RefusalError(finding("checkpoint-dir-not-writable", summary, seen=str(error))) from None
        yield
