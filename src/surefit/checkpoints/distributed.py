"""The processes that make a fit together. Rank 0 keeps the checkpoints, and all go on from the one that it chooses."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from surefit.checkpoints import archive
from surefit.checkpoints.lookup import Choice
from surefit.checkpoints.store import CheckpointStore
from surefit.distributed.barriers import gather_and_decide
from surefit.distributed.store import KeyValueStore
from surefit.findings import describe_error, finding
from surefit.protocol.checkpoints import Entry
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal
from surefit.state.values import Tree

SECONDS_TO_APPEAR = 10.0
"""A network file system may be slow to show one host what another has written."""
_PROBE = "surefit.probe-"


class DistributedCheckpoints:
    """Has all of a job's processes read the checkpoint that rank 0 chooses."""

    def __init__(
        self, member: Member, key_values: Callable[[], KeyValueStore], store: CheckpointStore, journal: Journal
    ) -> None:
        self.member = member
        self.key_values = key_values
        self._store = store
        self._journal = journal
        self._has_probed = member.nodes == 1

    def gather_and_decide(self, key: str, note: Any = None, decide: Callable[[list[Any]], Any] = list) -> Any:
        return gather_and_decide(self.key_values(), self.member, f"resume/{key}", note, decide)

    def agree_on(self, fit: int, choose: Callable[[], Choice], migrate: Callable[[Tree], Tree]) -> Choice:
        """What `choose` gives in rank 0, in all processes."""
        if not self._has_probed:
            self._has_probed = True
            self._probe()
        found, note = Choice(), {}
        if self.member.leads:
            try:
                found = choose()
                note = {"name": found.entry and found.entry.name}
            except archive.OtherFormatError as error:
                note = {"other_format": str(error)}
            except Exception as error:
                note = {"failure": describe_error(error)}
        note = self.gather_and_decide(f"{fit}/choice", note, lambda notes: notes[0])
        if "other_format" in note:
            raise archive.OtherFormatError(note["other_format"])
        if "failure" in note:
            self.stop(fit, str(note["failure"]))
        if (name := note["name"]) is None:
            return found
        content = self._read_in_all(f"{fit}/read", name, archive.read)
        if self.member.leads:
            return found
        return Choice(Entry.parse(name), migrate(content) if content["format"] == 1 else content)

    def stop(self, fit: int, seen: str) -> NoReturn:
        """Alone, a process would train on. Here that would leave the processes with different states."""
        summary, did = f"rank {self.member.rank} can't resume fit {fit}", "stopping, so that the processes don't differ"
        self._journal.add(finding("resume-failed", summary, seen=seen, did=did, severity="error"))
        raise SystemExit(2)

    def _probe(self) -> None:
        """Before there is a checkpoint, so that a folder that isn't shared costs no training."""
        name = _PROBE + self.member.attempt.encode().hex()
        probe, is_written = self._store.folder / name, False
        if self.member.leads:
            try:
                for stale in self._store.folder.glob(f"{_PROBE}*"):
                    stale.unlink()
                probe.touch(0o600)
                is_written = True
            except OSError as error:
                self._store.report_failure(error)
        try:
            if self.gather_and_decide("probe/written", is_written, any):
                self._read_in_all("probe/read", name, Path.stat)
        finally:
            if is_written:
                probe.unlink(missing_ok=True)

    def _read_in_all(self, key: str, name: str, read: Callable[[Path], Any]) -> Any:
        """Returns what the others have read. Rank 0 waits for them, since it may remove the file next."""
        path, content, failure = self._store.folder / name, None, None
        if not self.member.leads:
            try:
                _await_file(path)
                content = read(path)
            except Exception as error:
                failure = f"rank {self.member.rank}, on node {self.member.node}: {describe_error(error)}"
        if failure := self.gather_and_decide(key, failure, lambda failures: next(filter(None, failures), None)):
            summary = "not every process can read what rank 0 writes to the checkpoint folder"
            did = "stopping, and leaving the checkpoints as they are"
            self._journal.add(finding("checkpoint-dir-not-shared", summary, seen=failure, did=did))
            raise SystemExit(2)
        return content


def _await_file(path: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
