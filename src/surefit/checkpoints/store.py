"""The checkpoints in the folder: which to read, writing them in the background, and which to keep."""

import collections
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefit.checkpoints import archive
from surefit.findings import describe_error, finding
from surefit.protocol import checkpoints
from surefit.protocol.checkpoints import Entry
from surefit.protocol.journal import Journal
from surefit.state.values import Tree

SUPERSEDED_BYTES = 4 << 30
"""The room for results of fits whose model a later fit has trained further."""
_PARTIAL = "surefit.partial"


class CheckpointStore:
    """A folder of checkpoints, numbered by fit."""

    def __init__(self, folder: Path, journal: Journal) -> None:
        self.folder = folder
        self._journal = journal
        self._entries: dict[int, list[Entry]] = collections.defaultdict(list)
        self._serial = 0
        for entry in checkpoints.entries(folder):
            self._entries[entry.fit].append(entry)
            self._serial = max(self._serial, entry.serial)
        self._last_good: Entry | None = None
        """The last checkpoint that was read or written: the one to fall back to if the next turns out corrupt."""
        self._writer: threading.Thread | None = None
        self._results: weakref.WeakKeyDictionary[Any, Entry] = weakref.WeakKeyDictionary()
        self._superseded: dict[Entry, int] = {}

    def newest(self, fit: int) -> tuple[str, Tree] | None:
        """The name and the content of the fit's newest checkpoint that is whole."""
        for entry in reversed(self._entries[fit]):
            try:
                content = archive.read(self.folder / entry.name)
            except (archive.OtherFormatError, MemoryError):
                raise
            except Exception as error:  # damage can make zipfile, json and NumPy raise nearly anything
                did = "starting that fit over" if entry == self._entries[fit][0] else "trying the one before it"
                summary = f"can't use {self.folder / entry.name}"
                self._journal.add(finding("checkpoint-corrupt", summary, seen=describe_error(error), did=did))
            else:
                self._last_good = entry
                return entry.name, content
        return None

    @property
    def is_busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def write(self, fit: int, content: Tree) -> None:
        self.wait()
        writer = threading.Thread(target=self._write, args=(fit, content), name="surefit-checkpoint")
        writer.start()
        self._writer = writer

    def report_failure(self, error: Exception) -> None:
        # Without the file's name, a disk that stays full is reported once.
        seen = error.strerror if isinstance(error, OSError) and error.strerror else describe_error(error)
        summary, did = f"can't write a checkpoint to {self.folder}", "training on; a rerun would go back further"
        self._journal.add(finding("checkpoint-not-written", summary, seen=seen, did=did))

    def _write(self, fit: int, content: Tree) -> None:
        self._serial += 1
        entry = Entry(fit, self._serial)
        try:
            archive.write(self.folder / entry.name, self.folder / _PARTIAL, content)
            self._entries[fit].append(entry)
            before, self._last_good = self._last_good, entry
            self._keep_only(fit, {entry, before})
            if before and before.fit != fit:
                self._keep_only(before.fit, {before})
        except Exception as error:
            self.report_failure(error)

    def _keep_only(self, fit: int, kept: set[Entry | None]) -> None:
        for entry in set(self._entries[fit]) - kept:
            (self.folder / entry.name).unlink(missing_ok=True)
            self._entries[fit].remove(entry)

    def note_result(self, fit: int, model: Any, without_weights: Callable[[Tree], Tree]) -> None:
        """Bounds the disk that a loop of fits on one model takes. The last checkpoint of `fit` is its result."""
        self.wait()
        if not self._last_good or self._last_good.fit != fit:
            return
        earlier, self._results[model] = self._results.get(model), self._last_good
        if earlier:
            self._superseded[earlier] = (self.folder / earlier.name).stat().st_size
        while sum(self._superseded.values()) > SUPERSEDED_BYTES:
            del self._superseded[oldest := next(iter(self._superseded))]
            path = self.folder / oldest.name
            archive.write(path, self.folder / _PARTIAL, without_weights(archive.read(path)))
            summary = "dropping the weights of the oldest fits"
            seen = f"results that later fits have superseded take over {SUPERSEDED_BYTES / 2**30:g} GiB"
            self._journal.add(finding("checkpoint-weights-dropped", summary, seen=seen))
