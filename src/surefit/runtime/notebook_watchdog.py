"""Runs the watchdog in a thread, for `enable()`, which has no launcher. It only reports, and only on Keras's calls."""

import contextlib
import faulthandler
import os
import sys
import threading

from surefit.protocol.journal import Journal
from surefit.watchdog.processes import usage
from surefit.watchdog.pulse import SharedPulse
from surefit.watchdog.stall import report_stall
from surefit.watchdog.stall_detector import StallDetector
from surefit.watchdog.threads import other_threads_stacks

_POLL_SECONDS = 1.0


def start(pulse: SharedPulse, stall_after: float | None, journal: Journal) -> contextlib.ExitStack:
    has_ended, undo = threading.Event(), contextlib.ExitStack()
    arguments = pulse, StallDetector(stall_after), journal, has_ended
    threading.Thread(target=_watch, args=arguments, name="surefit-watchdog", daemon=True).start()
    undo.callback(has_ended.set)
    return undo


def _watch(shared: SharedPulse, detector: StallDetector, journal: Journal, has_ended: threading.Event) -> None:
    while not has_ended.wait(interval := min(_POLL_SECONDS, detector.seconds / 4)):
        pulse = shared.read()
        if pulse.is_in_keras and sys.__stderr__:
            # This fires only if this thread can't come back to cancel it, because another holds the GIL.
            faulthandler.dump_traceback_later(detector.seconds + _POLL_SECONDS, file=sys.__stderr__)
        else:
            faulthandler.cancel_dump_traceback_later()
        if pulse.is_in_keras and (
            verdict := detector.observe(interval, pulse, usage(os.getpid()), other_threads_stacks)
        ):
            report_stall(verdict, detector.without_progress, pulse, other_threads_stacks(), journal)
    faulthandler.cancel_dump_traceback_later()
