"""One process prints Keras's progress and writes its files. docs/jobs.md describes it."""

import contextlib
import functools
from typing import Any

from surefit.compat import hooks, keras_output
from surefit.compat.hooks import Function, Hook, Target
from surefit.distributed import trackers
from surefit.distributed.access_order import FileAccessOrder, order_of
from surefit.distributed.output import callbacks, saving
from surefit.distributed.output.files import Files, Writer
from surefit.loop.call import Call
from surefit.loop.feature import Feature, Proceed
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal

__all__ = ["SharedFiles", "align", "write"]

_installed: list[tuple[Files, FileAccessOrder]] = []


def align(barrier: int) -> None:
    for _, order in _installed:
        order.align(barrier)


def write(path: Any, writer: Writer) -> None:
    """Writes a file of Surefit's making as Keras's are written: in a job, once for all processes that ask."""
    if _installed:
        _installed[-1][0].write(path, writer)
    else:
        writer(path)


class SharedFiles(Feature):
    """Lets rank 0 alone print Keras's progress, and write the files that all processes ask for."""

    name = "progress and files from one process"

    def __init__(self, member: Member, journal: Journal) -> None:
        self._member, self._journal = member, journal

    def install(self) -> contextlib.ExitStack:
        member, journal = self._member, self._journal
        with contextlib.ExitStack() as undo:
            order = self._order = order_of(member)
            files = Files(member, order, journal)
            undo.callback(files.close)
            replacements = saving.replacements(files) | callbacks.replacements(files, journal)
            undo.enter_context(hooks.install(replacements | ({} if member.leads else _MUTE), keras_output.NEEDS))
            _installed.append((files, order))
            undo.callback(_installed.remove, (files, order))
            return undo.pop_all()

    def around(self, proceed: Proceed, call: Call) -> Any:
        self._order.tick()
        return proceed(call)

    def on_call_begin(self, proceed: Proceed, call: Call, logs: Any = None) -> None:
        if not self._member.leads:
            trackers.mute_callbacks(call.callbacks.callbacks)
        proceed(call, logs)

    def on_step_begin(self, proceed: Proceed, call: Call, batch: int, logs: Any = None) -> None:
        proceed(call, batch, logs)
        self._order.tick()  # last, so that a process that waits in the step is past whatever its callbacks saved


def _say_nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def _hook_summary(original: Function) -> Function:
    return lambda model, *, print_fn=None, **keywords: original(model, print_fn=print_fn or _say_nothing, **keywords)


_MUTE: dict[Target, Hook] = {
    keras_output.PRINT: lambda _: functools.partial(_say_nothing),
    keras_output.PRINT_SUMMARY: _hook_summary,
}
"""What keeps Keras quiet after rank 0. What the script prints itself is left alone."""
