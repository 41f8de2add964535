"""Tells each process how far the others have got with the script's saves, loads and calls to a tracker.

A script may make a save in some processes only, so counting saves would put the processes out of step. A turn is known
by its moment, which counts the Keras calls and steps that all processes make alike, and by the lines that led to it.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from surefit.distributed.store import KeyValueStore, store_of, wait_until
from surefit.loop.tracebacks import is_own_frame
from surefit.protocol.job import Member

PATIENCE_SECONDS = 60.0
"""How long to wait, where going on is safe, for a process in the script's own code. It may wait for this one."""
_SECONDS_BETWEEN_MARKS = 0.25
_NOTES_BEFORE_TIDYING = 16
_MOMENTS_BETWEEN_BARRIERS = 1 << 40

Note = dict[str, Any]


class Turn(NamedTuple):
    """One save or load, as all processes that make it know it."""

    moment: int
    site: str
    number: int
    """How many turns came from this site before it, in this moment."""


class _Mark(NamedTuple):
    """Where a process is."""

    moment: float = 0
    done: Mapping[str, int] = {}
    """The turns of this moment that it has finished, counted by site."""
    within: Turn | None = None
    is_busy: bool = False

    def is_past(self, turn: Turn) -> bool:
        return (self.moment, self.done.get(turn.site, 0)) > (turn.moment, turn.number)


class OverdueError(Exception):
    """Another process has neither come to a turn nor gone past it."""


class FileAccessOrder:
    """Publishes how far this process has got with its saves and loads, and waits for the others."""

    def __init__(self, store: Callable[[], KeyValueStore], rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._others = [other for other in range(size) if other != rank]
        self._moment = 0
        self._mark = self._posted = _Mark()
        self._posting = threading.RLock()
        self._one_at_a_time = threading.Lock()
        self._holder: int | None = None
        self._notes: list[Turn] = []
        self._process = os.getpid()
        self._has_closed = threading.Event()
        # A process that is blocked in a step can't say that it has gone past a turn.
        self._thread = threading.Thread(target=self._keep_marking, name="surefit-turns", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Tells the others not to wait for this process any more."""
        if os.getpid() != self._process or self._has_closed.is_set():
            return
        self._has_closed.set()
        self._thread.join()
        with contextlib.suppress(RuntimeError):  # the job's store has gone before it
            self._post_mark()

    @property
    def is_closed(self) -> bool:
        return self._has_closed.is_set()

    def tick(self) -> None:
        """Begins a new moment, before something that all processes do together."""
        if not self.is_taken:
            self._moment += 1

    def align(self, barrier: int) -> None:
        """Begins a new moment before a barrier. It undoes the lead of a process that has made a call alone."""
        if not self.is_taken:
            self._moment = barrier * _MOMENTS_BETWEEN_BARRIERS

    @property
    def is_taken(self) -> bool:
        """Whether this thread is within a turn."""
        return self._holder == threading.get_ident()

    @contextlib.contextmanager
    def take(self, topic: str = "") -> Iterator[Turn]:
        """Holds this process's next turn. Turns on different topics never match."""
        with self._one_at_a_time:
            moment, site = self._moment, _site(sys._getframe(), topic)
            done = self._mark.done if self._mark.moment == moment else {}
            turn = Turn(moment, site, done.get(site, 0))
            self._mark, self._holder = _Mark(moment, done, turn), threading.get_ident()
            try:
                yield turn
            finally:
                self._mark, self._holder = _Mark(moment, {**done, site: turn.number + 1}), None
                self._post_mark()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Marks reading or writing, for which the others wait as long as it takes."""
        self._mark = self._mark._replace(is_busy=True)
        try:
            yield
        finally:
            self._mark = self._mark._replace(is_busy=False)

    def post(self, turn: Turn, note: Note) -> None:
        self._store().set(_note_key(self._rank, turn), json.dumps(note).encode())
        self._notes.append(turn)
        if len(self._notes) % _NOTES_BEFORE_TIDYING == 0:
            marks = [self._mark_of(rank) for rank in self._others]
            for old in [old for old in self._notes if all(mark.is_past(old) for mark in marks)]:
                self._store().delete(_note_key(self._rank, old))
                self._notes.remove(old)

    def note_of(self, rank: int, turn: Turn, gives_up: bool = False) -> Note | None:
        """What that process posted at `turn`. None if it went past without.

        Raises:
            OverdueError: It did neither, and this one `gives_up`.
        """
        key = _note_key(rank, turn)
        self._wait(rank, turn, lambda _: self._store().get(key) is not None, gives_up)
        note = self._store().get(key)
        return None if note is None else dict(json.loads(note))

    def wait_until_past(self, turn: Turn) -> None:
        """Raises `OverdueError` if one of the others stays behind `turn`."""

        def has_skipped_it(mark: _Mark) -> bool:
            """Whether the other waits for this process at a later turn."""
            return mark.within is not None and not self._mark.is_past(Turn(*mark.within))

        for rank in self._others:
            self._wait(rank, turn, has_skipped_it, gives_up=True)

    def _wait(self, rank: int, turn: Turn, or_until: Callable[[_Mark], bool], gives_up: bool) -> None:
        idle_since = time.monotonic()

        def has_come() -> bool:
            nonlocal idle_since
            if (mark := self._mark_of(rank)).is_past(turn) or or_until(mark):
                return True
            idle_since = time.monotonic() if mark.is_busy else idle_since
            if gives_up and time.monotonic() - idle_since > PATIENCE_SECONDS:
                raise OverdueError(f"rank {rank} didn't get that far in {PATIENCE_SECONDS:g} s")
            return False

        wait_until(has_come)

    def _mark_of(self, rank: int) -> _Mark:
        posted = self._store().get(f"output/mark/{rank}")
        return _Mark(*json.loads(posted)) if posted else _Mark()

    def _keep_marking(self) -> None:
        with contextlib.suppress(RuntimeError):  # the job's store has gone, and the script's thread hears of that
            while not self._has_closed.wait(_SECONDS_BETWEEN_MARKS):
                self._post_mark()

    def _post_mark(self) -> None:
        with self._posting:
            moment, mark = self._moment, self._mark
            if self._has_closed.is_set():
                mark = _Mark(math.inf)
            elif self._holder is None and moment > mark.moment:
                mark = _Mark(moment)
            if mark != self._posted:
                self._store().set(f"output/mark/{self._rank}", json.dumps(mark).encode())
                self._posted = mark


@functools.cache
def order_of(member: Member) -> FileAccessOrder:
    store = store_of(member)
    order = FileAccessOrder(lambda: store, member.rank, member.size)
    atexit.register(order.close)  # it runs before JAX's own, which waits for the other processes
    return order


def _note_key(rank: int, turn: Turn) -> str:
    return f"output/note/{rank}/{turn.moment}/{turn.site}/{turn.number}"


def _site(frame: FrameType | None, topic: str) -> str:
    """A digest of the lines that led here, without folders and Python's own lines, which differ between hosts."""
    lines = [topic]
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not (is_own_frame(frame) or package in sys.stdlib_module_names):
            lines.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        frame = frame.f_back
    return hashlib.sha256(" ".join(lines).encode(errors="replace")).hexdigest()[:12]
