"""Holds SIGTERM back until the fit has written a checkpoint."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

PATIENCE_SECONDS = 60.0
"""How long SIGTERM waits for a step boundary. A fit that reaches none is stuck, and ends with its last checkpoint."""


class Termination:
    """A SIGTERM handler that only records the signal, until `proceed` or the deadline."""

    def __init__(self) -> None:
        self.is_asked = False
        self._process = os.getpid()
        self._scripts_handler: Any = None
        self._deadline: threading.Timer | None = None
        self._is_overdue = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[bool]:
        """Holds SIGTERM back within the block, and yields whether that is possible here."""
        handler = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or handler in (None, signal.SIG_IGN):
            yield False
            return
        self._scripts_handler = handler
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield True
        finally:
            if signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.signal(signal.SIGTERM, handler)
            if self.is_asked:
                self.proceed()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A forked data worker inherits the handler, and its pool ends it with this signal.
        if self._is_overdue or os.getpid() != self._process:
            self.proceed(frame)
        else:
            self.ask()

    def ask(self) -> None:
        """Requests a stop as the signal does, which in a job may have reached only another process."""
        if not self.is_asked:  # a signal to the whole group comes twice, since the launcher relays it too
            self.is_asked = True
            self._deadline = threading.Timer(PATIENCE_SECONDS, self._on_deadline)
            self._deadline.daemon = True
            self._deadline.start()

    def _on_deadline(self) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def cancel_deadline(self) -> None:
        """Cancels the deadline. A checkpoint that is under way may take as long as it needs."""
        if self._deadline:
            self._deadline.cancel()

    def proceed(self, frame: FrameType | None = None) -> None:
        """Does what the signal would have done. It returns only if the script's own handler does."""
        self.cancel_deadline()
        self.is_asked = self._is_overdue = False
        if callable(self._scripts_handler):
            self._scripts_handler(signal.SIGTERM, frame)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
