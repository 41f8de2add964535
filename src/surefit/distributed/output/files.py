"""Decides who writes a file that several processes ask for, and who waits.

Rank 0 writes. A process that can't see that file at its own path looks for the one that the first process of its host
wrote, and failing that writes its own. All hold the same model, so every copy is right.
"""

import builtins
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from surefit.compat import keras_output
from surefit.distributed.access_order import FileAccessOrder, Note, OverdueError, Turn
from surefit.findings import finding
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal

Writer = Callable[[Any], object]
"""A function that writes to the path that it is given."""

_PATHS_REMEMBERED = 1024


class Files:
    """Does one process's part in each write, read and download that a job's processes make together."""

    def __init__(self, member: Member, order: FileAccessOrder, journal: Journal) -> None:
        self.leads = member.leads
        self._member = member
        self._order = order
        self._journal = journal
        self._writers_before = sorted({0, member.rank - member.local_rank} - {member.rank})
        self._last_use: dict[str, tuple[Turn, bool]] = {}
        """For each path, its last turn and whether that was a read."""
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._process = os.getpid()

    def scratch(self) -> Path:
        """A new folder for what this process writes only to keep its callbacks' state like rank 0's."""
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="surefit-", ignore_cleanup_errors=True)
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def close(self) -> None:
        if self._scratch and os.getpid() == self._process:
            self._scratch.cleanup()

    def write(self, path: Any, write: Writer, write_copy: Writer | None = None) -> None:
        """Makes sure that `path` holds the file for this process too. A copy is made under another name first."""
        if self._order.is_taken:
            write(path)
        elif self.leads:
            self.lead(path, lambda: write(path))
        else:
            with self._turn_for(path) as (turn, where):
                if not any(self._shows(note, where) for note in self._notes_before(turn, where, gives_up=True)):
                    self._write_own(turn, where, write_copy or write)

    def lead(self, path: Any, change: Callable[[], Any], shares_result: bool = False) -> Any:
        """Rank 0 alone makes the `change` to `path`, and the others wait for it and get its error.

        With `shares_result` they get its result, which must be JSON, or None if rank 0 didn't come here.
        """
        if self._order.is_taken:
            return change() if self.leads else None
        with self._turn_for(path) as (turn, where):
            if not self.leads:
                return (self._note_of(0, turn, where) or {}).get("result")
            with self._changing(turn, where) as note:
                result = change()
                note["result"] = result if shares_result else None
            return result

    def read(self, path: Any, read: Callable[[], Any]) -> Any:
        """Calls `read` once the writers have come this far, so that a save that only they make has finished."""
        if self._order.is_taken:
            return read()
        with self._turn_for(path, reads=True) as (turn, where):
            for note in filter(None, (self._order.note_of(rank, turn) for rank in self._writers_before)):
                if note.get("is_overwritten"):
                    summary, seen = f"{Path(where).name} was replaced before this load", "another process is far ahead"
                    did = "stopping, since the load would give other weights"
                    self._journal.add(finding("output-out-of-step", summary, seen=seen, did=did, severity="error"))
                    raise SystemExit(2)
            self._post(turn, {})
            with self._order.busy():
                return read()

    def fetch(self, request: str, download: Callable[[], str]) -> str:
        """Returns the path from `download`. That unpacks an archive at each call, so it runs once for each disk."""
        if self._order.is_taken:
            return download()
        with self._order.take(request) as turn:
            for note in self._notes_before(turn, "a download"):
                if self._shows(note, note["path"]) and _locate(note["result"]) == note["path"]:
                    return str(note["result"])
            with self._changing(turn, "a download") as note:
                path = download()
                note.update(result=path, path=_locate(path))
            return path

    @contextlib.contextmanager
    def _turn_for(self, path: Any, reads: bool = False) -> Iterator[tuple[Turn, str]]:
        where = _locate(path)
        with self._order.take() as turn:
            try:
                yield turn, where
            finally:
                self._last_use.pop(where, None)
                self._last_use[where] = turn, reads
                if len(self._last_use) > _PATHS_REMEMBERED:
                    del self._last_use[next(iter(self._last_use))]

    @contextlib.contextmanager
    def _changing(self, turn: Turn, where: str) -> Iterator[Note]:
        """Waits for those who may still be reading the file's last version, and then tells the others of this one."""
        note: Note = {"node": self._member.node, "path": where}
        try:
            if where in self._last_use:
                self._await_readers(where, *self._last_use[where])
            with self._order.busy():
                yield note
        except BaseException as error:
            self._post(turn, {**note, "error": _describe(error)})
            raise
        self._post(turn, {**note, "stamp": _stamp(note["path"])})

    def _await_readers(self, where: str, turn: Turn, was_read: bool) -> None:
        try:
            self._order.wait_until_past(turn)
        except OverdueError as error:
            self._report_overdue(where, error, "writing it, although another process has yet to come")
            if was_read:
                self._post(turn, {"is_overwritten": True})

    def _post(self, turn: Turn, note: Note) -> None:
        if self._member.local_rank == 0:
            self._order.post(turn, note)

    def _notes_before(self, turn: Turn, where: str, gives_up: bool = False) -> Iterator[Note]:
        return filter(None, (self._note_of(rank, turn, where, gives_up) for rank in self._writers_before))

    def _note_of(self, rank: int, turn: Turn, where: str, gives_up: bool = False) -> Note | None:
        try:
            note = self._order.note_of(rank, turn, gives_up)
        except OverdueError as error:
            self._report_overdue(where, error, "writing its own copy")
            return None
        if note and "error" in note:
            raise _as_error(note["error"], f"It was raised in rank {rank}, which writes {note['path']} for this one.")
        return note

    def _report_overdue(self, where: str, error: OverdueError, did: str) -> None:
        summary = f"the processes don't reach {Path(where).name} together"
        self._journal.add(finding("output-out-of-step", summary, seen=str(error), did=did))

    def _shows(self, note: Note, where: str) -> bool:
        """Whether the file of `note` is the one that this process finds at `where`."""
        if note.get("path") == where and (note["node"] == self._member.node or keras_output.is_remote(where)):
            return True
        return note.get("stamp") is not None and note["stamp"] == _stamp(where)

    def _write_own(self, turn: Turn, where: str, write: Writer) -> None:
        with self._changing(turn, where):
            if keras_output.is_remote(where):
                write(where)
            else:
                _write_aside(Path(where), write)
        if not (self._scratch and Path(where).is_relative_to(self._scratch.name)):
            summary = f"rank {self._member.rank} writes its own copies of Keras's files"
            self._journal.add(finding("output-not-shared", summary, seen="it doesn't find rank 0's at its paths"))


def _write_aside(path: Path, write: Writer) -> None:
    """Writes elsewhere and renames, since others may use the same path meanwhile. A save may make several files."""
    if not path.parent.is_dir():  # Keras makes the folder, or has the words for its absence
        write(str(path))
        return
    with tempfile.TemporaryDirectory(prefix=".surefit-", dir=path.parent) as aside:
        write(str(Path(aside, path.name)))
        for made in sorted(Path(aside).rglob("*")):
            target = path.parent / made.relative_to(aside)
            if made.is_dir():
                target.mkdir(exist_ok=True)
            else:
                made.replace(target)


def _locate(path: Any) -> str:
    text = os.fsdecode(path)
    return text if keras_output.is_remote(text) else os.path.realpath(text)


def _stamp(path: str) -> list[int] | None:
    """A file's size and times. No copy has the same, since nothing can set a file's ctime."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # NFS answers `stat` from its cache, but not `open`
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _describe(error: BaseException) -> Note:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return {"kind": kind.__name__, "text": str(error), "errno": getattr(error, "errno", None)}


def _as_error(described: Note, origin: str) -> BaseException:
    """Rebuilds an error as its nearest built-in class, so the script's `except` takes one branch in all processes."""
    try:
        error: BaseException = getattr(builtins, described["kind"])(described["text"])
    except TypeError:  # it wants more arguments, as the errors of encodings do
        error = RuntimeError(f"{described['kind']}: {described['text']}")
    if isinstance(error, OSError):
        error.errno = described["errno"]
    error.add_note(origin)
    return error
