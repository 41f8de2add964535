"""Passes signals on to the script, so that each reaches it exactly once."""

import signal
import subprocess
from collections.abc import Callable
from types import FrameType

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_RELAYED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_PROBE_SECONDS = 0.2


class _GroupSignalProbe:
    """Tells a signal sent to the whole process group, as Ctrl-C is, from one sent to the launcher alone.

    The script already has the first kind, and a second copy would interrupt its clean-up. The kernel doesn't say
    which kind arrived, so an idle process stands in the group and dies of it. Where the script is in a session
    of its own, so is the witness: then only a signal to every process, as from a scheduler, hits both.
    """

    def __init__(self, is_apart: bool) -> None:
        self._is_apart = is_apart
        self._start()

    def _start(self) -> None:
        command = ["/bin/sh", "-c", "ulimit -c 0; read line"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=self._is_apart)

    def was_hit(self) -> bool:
        try:
            self._process.wait(_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._start()
        return True

    def close(self) -> None:
        self._process.kill()  # a guardian that was forked after it holds its stdin open too
        self._process.communicate()


class SignalRelay:
    """Relays signals to the script. Once it has started, no signal ends the launcher, which has a report to write."""

    def __init__(self) -> None:
        self.asked_to_end: int | None = None
        self._send: Callable[[int], None] | None = None
        self._probe: _GroupSignalProbe | None = None
        self._passed_on: int | None = None

    def start(self, send: Callable[[int], None], is_apart: bool = False) -> None:
        """Starts relaying. `is_apart` says that the script is in another session, beyond the terminal's reach."""
        self._probe, self._send = _GroupSignalProbe(is_apart), send
        if is_apart and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)
        for number in _RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._relay)
        if self.asked_to_end:  # it came just as the script was restarted
            send(self.asked_to_end)

    def stop(self) -> None:
        probe, self._probe, self._send = self._probe, None, None
        if probe:
            probe.close()
        if signal.getsignal(signal.SIGTSTP) == self._suspend:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def relay_from_peer(self, number: int) -> None:
        """Relays a signal to end that came to another node. A scheduler may yet send this node its own copy."""
        if self._send and not self.asked_to_end:
            self.asked_to_end = self._passed_on = number
            self._send(number)

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        if send := self._send:
            send(signal.SIGSTOP)  # the kernel drops SIGTSTP for a process that has no shell to continue it
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, self._suspend)
            send(signal.SIGCONT)

    def _relay(self, number: int, frame: FrameType | None) -> None:
        if number in _ENDING:
            self.asked_to_end = number
        is_a_copy, self._passed_on = number == self._passed_on, None
        if self._send and self._probe and not self._probe.was_hit() and not is_a_copy:
            self._send(number)
