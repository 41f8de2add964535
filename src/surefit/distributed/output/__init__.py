"""One process prints Keras's progress and writes its files. docs/jobs.md describes it."""

import atexit
import contextlib
import functools
from typing import Any

from surefit.compat import hooks
from surefit.distributed.output import callbacks, printing, saving
from surefit.distributed.output.access_order import FileAccessOrder
from surefit.distributed.output.files import Files, Writer
from surefit.distributed.store import store_of
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal
from surefit.runtime.calls import TurnOn

__all__ = ["align", "attach", "write"]

_installed: list[tuple[Files, FileAccessOrder]] = []


def attach(member: Member, journal: Journal, turn_on: TurnOn) -> None:
    if not member.leads:
        turn_on("progress from one process", printing.silence)
    turn_on("files from one process", lambda: _install(member, journal))


def align(meeting: int) -> None:
    for _, turns in _installed:
        turns.align(meeting)


def write(path: Any, writer: Writer) -> None:
    """Writes a file of Surefit's making as Keras's are written: in a job, once for all processes that ask."""
    if _installed:
        _installed[-1][0].write(path, writer)
    else:
        writer(path)


def _install(member: Member, journal: Journal) -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        turns = FileAccessOrder(functools.partial(store_of, member), member.rank, member.size)
        undo.callback(turns.close)
        atexit.register(turns.close)  # it runs before JAX's own, which waits for the other processes
        undo.callback(atexit.unregister, turns.close)
        files = Files(member, turns, journal)
        undo.callback(files.close)
        undo.enter_context(hooks.install(saving.replacements(files, turns) | callbacks.replacements(files, journal)))
        _installed.append((files, turns))
        undo.callback(_installed.remove, (files, turns))
        return undo.pop_all()
