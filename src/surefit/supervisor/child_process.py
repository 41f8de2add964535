"""Starts a process so that nothing of it outlives a launcher that is killed.

Its parent is a subreaper, named `script-guardian`, which adopts its orphans and stands outside the process group that a
terminal or `kill` would hit. Should the guardian be killed itself, the launcher adopts them.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from surefit.protocol.journal import say
from surefit.watchdog.processes import living_descendants, tree

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_NAME = b"script-guardian"
_SECONDS_TO_DIE = 3.0


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    status: int
    """The exit status, negative for a signal."""
    peak_bytes: int | None = None


class ChildProcess:
    """A process that runs under a guardian. It gets the descriptors `handed`. If the launcher dies, `folder` goes."""

    def __init__(
        self, command: list[str], environment: dict[str, str], stderr: int, folder: Path, handed: Sequence[int] = ()
    ) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        # A shell that replaced itself with the launcher may have left it children, such as a `tee`.
        self._inherited = {process.pid for process in tree(os.getpid())[1:]}
        self._has_ended = False
        self._socket, theirs = socket.socketpair()
        self._guardian = os.fork()
        if not self._guardian:
            try:
                self._socket.close()
                _take_own_name()
                if _guard(command, environment, stderr, handed, theirs):
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os._exit(0)
        theirs.close()
        self._messages = self._socket.makefile("rb", buffering=0)
        first = json.loads(self._messages.readline() or b'"its guardian died"')
        if isinstance(first, str):
            raise OSError(first)
        self.pid: int = first

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def wait(self, seconds: float) -> Exit | None:
        if not select.select([self._socket], [], [], seconds)[0]:
            return None
        self._has_ended = True
        if message := self._messages.readline():
            return Exit(*json.loads(message))
        say("surefit: the script's guardian was killed, and the script with it")
        os.waitid(os.P_PID, self._guardian, os.WEXITED | os.WNOWAIT)  # only then are its children the launcher's
        self._kill_adopted()
        return Exit(-signal.SIGKILL)

    def close(self) -> None:
        """Dismisses the guardian. If the process has ended, the launcher adopts what it left; else all is killed."""
        with contextlib.suppress(OSError):
            self._socket.sendall(b".")
        self._messages.close()
        self._socket.close()
        if self._has_ended:
            os.waitpid(self._guardian, 0)

    def _kill_adopted(self) -> None:
        """Kills the orphans that the launcher has adopted, a generation at a time, as each is adopted in turn."""
        spared, deadline = {*self._inherited, self._guardian}, time.monotonic() + _SECONDS_TO_DIE
        while time.monotonic() < deadline and (adopted := {one.pid for one in psutil.Process().children()} - spared):
            for pid in adopted:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, os.WNOHANG)
            time.sleep(0.02)


def _prctl(option: int, value: int | bytes) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _take_own_name() -> None:
    """Renames this process, so that killing the launcher by its name or its command line spares the guardian."""
    _prctl(_PR_SET_NAME, _NAME)
    with contextlib.suppress(OSError, ValueError):  # not every sandbox says where the command line lies
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
        if start and end - start > len(_NAME):
            ctypes.memmove(start, _NAME.ljust(end - start, b"\0"), end - start)


def _guard(
    command: list[str], environment: dict[str, str], stderr: int, handed: Sequence[int], channel: socket.socket
) -> bool:
    """Runs the command, and stays until the launcher has left. Returns whether the launcher has died."""
    goodbye, has_ended = bytearray(), threading.Event()

    def tell(message: object) -> None:
        with contextlib.suppress(OSError):
            channel.sendall(json.dumps(message).encode() + b"\n")

    def kill_all_once_the_launcher_is_gone() -> None:
        with contextlib.suppress(OSError):
            goodbye.extend(channel.recv(1))
        if not (goodbye and has_ended.is_set()):
            _kill_descendants()

    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for descriptor in handed:
        os.set_inheritable(descriptor, True)
    try:
        script = subprocess.Popen(
            command,
            env=environment,
            stderr=stderr,
            close_fds=False,  # the shell may have opened files for the script, as in `<(command)`
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        tell(str(error))
        return False
    for descriptor in (stderr, *handed):
        os.close(descriptor)
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    tell(script.pid)
    listener = threading.Thread(target=kill_all_once_the_launcher_is_gone, daemon=True)
    listener.start()
    while (ended := os.wait4(-1, 0))[0] != script.pid:
        pass
    has_ended.set()
    tell([os.waitstatus_to_exitcode(ended[1]), ended[2].ru_maxrss * 1024])
    listener.join()  # the launcher has yet to read the folder
    return not goodbye


def _kill_descendants() -> None:
    """Kills until none is left, since one may fork just before it dies."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while time.monotonic() < deadline and (alive := living_descendants()):
        for process in alive:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
