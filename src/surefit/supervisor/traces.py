"""The files in which the script's process leaves its traces, in a folder of their own."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from surefit.watchdog.pulse import SharedPulse

# The bootstrap can't import this module, so it repeats the signals and the names of the files that it uses.
_STACKS_SIGNAL, _OWN_STACK_SIGNAL = signal.SIGRTMIN + 9, signal.SIGRTMIN + 10
_SECONDS_BETWEEN_LOOKS, _MOST_LOOKS = 0.05, 40
_MOST_BYTES = 256 << 10


class Traces:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events, self.pulse_file = folder / "events.jsonl", folder / "pulse"
        self._dumps, self._exception = folder / "stacks.txt", folder / "exception.txt"
        self._asked, self._heard, self._answer = folder / "asked", folder / "heard", folder / "answer.txt"
        self.pulse = SharedPulse(self.pulse_file)

    def has_exception(self) -> bool:
        return self._exception.exists()

    def exception(self) -> str:
        """The traceback of the one that ended the script."""
        return _text(self._exception)

    def fatal_stacks(self) -> str:
        _, heading, rest = _text(self._dumps).rpartition("Fatal Python error")
        return heading and heading + rest.partition("\nExtension modules:")[0].rstrip()

    def ask_for_stacks(self) -> bool:
        """A thread of the script's answers when it gets the GIL, which is safe at any time."""
        with contextlib.suppress(OSError):
            self._asked.touch()
            return True
        return False

    def answered_stacks(self) -> str:
        return _text(self._answer).rstrip()

    def glance(self) -> str:
        """The stacks as of the last glance. It waits for nothing."""
        self.ask_for_stacks()
        return self.answered_stacks()

    def take_stacks(self, pid: int) -> str:
        """As of now, even if C code holds the GIL."""
        if not self.ask_for_stacks():
            return ""
        if _comes_true(lambda: not self._asked.exists()):
            return self.answered_stacks() if _comes_true(lambda: not self._heard.exists()) else ""
        # faulthandler reads the frames without the GIL, and crashes a thread that is running Python code. By now none
        # is. Linux prefers the thread whose id it is given; in another, the signal could cut a sleep short.
        thread = _text(self.folder / "thread")
        is_there = thread.isdigit() and Path(f"/proc/{pid}/task/{thread}").exists()
        stacks = self._dump(pid, int(thread) if is_there else pid, _STACKS_SIGNAL)
        if stacks.endswith("\n..."):  # it stops after 100 threads, and the main one comes last
            stacks += "\n\n" + self._dump(pid, pid, _OWN_STACK_SIGNAL).replace("Stack", "Thread 0x0", 1)
        return stacks

    def _dump(self, pid: int, thread: int, number: int) -> str:
        if not _handles(pid, number):  # it has replaced itself with another program, which the signal would end
            return ""
        with contextlib.suppress(OSError):
            os.truncate(self._dumps, 0)
            os.kill(thread, number)
        seen = [""]

        def is_complete() -> bool:
            seen.append(_text(self._dumps))
            return bool(seen[-1]) and seen[-3:] == [seen[-1]] * 3

        _comes_true(is_complete)
        return seen[-1].rstrip()


def _comes_true(condition: Callable[[], bool]) -> bool:
    """It counts its looks, as the clock runs on while a job is suspended."""
    for _ in range(_MOST_LOOKS):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        if condition():
            return True
    return False


def _handles(pid: int, number: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", _text(Path(f"/proc/{pid}/status")))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _text(path: Path) -> str:
    try:
        return path.read_bytes()[-_MOST_BYTES:].decode(errors="replace")
    except OSError:
        return ""
