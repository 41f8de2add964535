"""The checkpoint folder, as far as both processes know it. docs/resume.md describes it."""

import contextlib
import fcntl
import os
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


def make_folder(folder: Path) -> None:
    """Makes `folder` the owner's alone, as a callback's state may hold a token. One with other files keeps its mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if all(_NAME.fullmatch(path.name) or path.name.startswith("surefit.") for path in folder.iterdir()):
        with contextlib.suppress(OSError):  # it is another user's, or its file system has no modes
            folder.chmod(folder.stat().st_mode & 0o7700)
    for entry in entries(folder):  # release 0.1.0 left them readable
        with contextlib.suppress(OSError):
            (folder / entry.name).chmod(0o600)


def private(path: str, flags: int) -> int:
    """An `opener` for `open`, which makes a file that only its owner can read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other runs out of it. The kernel drops the lock when this process ends, in any way."""
    with contextlib.ExitStack() as held:
        try:
            make_folder(folder)
            # The file is never removed: a run that had just opened it would lock a file that the next can't see.
            fcntl.flock(held.enter_context(open(folder / _LOCK, "a", opener=private)), fcntl.LOCK_EX | fcntl.LOCK_NB)
            tempfile.TemporaryFile(dir=folder).close()
        except BlockingIOError:
            summary, seen = f"another run is using {folder}", f"it holds the lock on {_LOCK}"
            raise RefusalError(finding("checkpoint-dir-in-use", summary, seen=seen)) from None
        except OSError as error:
            summary = f"can't keep checkpoints in {folder}"
            raise RefusalError(finding("checkpoint-dir-not-writable", summary, seen=str(error))) from None
        yield
