"""Brings all processes of a job to the same step after SIGTERM, which reaches each at another time, or only some.

A process that stopped at once would leave those that are ahead waiting for it in a step, where they can't act on a
signal. So a thread in each gives the first step that the process hasn't begun, and all go on to the latest of these.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from surefit.checkpoints.distributed import DistributedCheckpoints
from surefit.checkpoints.termination import Termination

_SECONDS_BETWEEN_LOOKS = 0.25


class LastStep:
    """Finds the step before which all processes stop, in one fit."""

    def __init__(self, job: DistributedCheckpoints, termination: Termination, fit: int) -> None:
        self._job = job
        self._termination = termination
        self._fit = fit
        self._round = 0
        """The script's own handler may return, and the signal may come again."""
        self._next = 0
        self._is_agreeing = False
        self._last: int | None = None
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._has_ended = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="surefit-last-step", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._has_ended = True
            self._wake.set()
            thread.join()

    def is_reached(self) -> bool:
        """To be called before each step."""
        if self._termination.is_asked and self._last is None:
            self._wake.set()
        while True:
            with self._lock:
                if not self._is_agreeing:
                    self._next += 1
                    return self._last == self._next - 1
            time.sleep(0.002)

    def leave_together(self) -> None:
        """At the last step, once rank 0 has written its checkpoint."""
        self._job.gather_and_decide(f"{self._key}/saved")
        self._tidy()
        self._termination.is_asked = False  # before the thread looks again; the caller acts on the signal
        self._round, self._last = self._round + 1, None

    def finish_together(self) -> None:
        """At the end of the fit, which may come before the last step. The signal then takes its course in all."""
        if self._job.gather_and_decide(f"{self._fit}/finished", self._termination.is_asked, any):
            self._termination.ask()

    @property
    def _key(self) -> str:
        return f"{self._fit}/ending/{self._round}"

    def _watch(self) -> None:
        try:
            while not self._has_ended:
                self._wake.wait(_SECONDS_BETWEEN_LOOKS)
                self._wake.clear()
                if self._last is None and not self._has_ended:
                    self._look()
        except RuntimeError:  # the job's store has gone, and the next step hears of that
            pass
        finally:
            self._is_agreeing = False

    def _look(self) -> None:
        key_values, member, key = self._job.key_values(), self._job.member, f"resume/{self._key}"
        if self._termination.is_asked:
            key_values.set(f"{key}/asked", b"1")
        elif key_values.get(f"{key}/asked") is None:
            return
        self._termination.ask()
        with self._lock:
            self._is_agreeing = True
        key_values.set(f"{key}/next/{member.rank}", str(self._next).encode())
        steps = []
        for rank in range(member.size):
            while (step := key_values.get(f"{key}/next/{rank}")) is None:
                if self._has_ended:
                    return
                time.sleep(0.01)
            steps.append(int(step))
        with self._lock:
            self._last, self._is_agreeing = max(steps), False

    def _tidy(self) -> None:
        if self._job.member.leads:
            for name in ("asked", *(f"next/{rank}" for rank in range(self._job.member.size))):
                self._job.key_values().delete(f"resume/{self._key}/{name}")
