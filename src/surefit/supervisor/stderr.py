"""Relays the script's stderr, and keeps its end for the reports."""

import contextlib
import os
import re
import select
import termios
import threading
import tty

_STDERR = 2
_KEPT_BYTES = 256 << 10
_CHUNK_BYTES = 64 << 10
_POLL_SECONDS = 0.2


class StderrRelay:
    """Copies a process's stderr to the launcher's, through a terminal if that is one, so that colours and bars stay.

    From a line that matches `holds_from` on, all is held back until `release`.
    """

    def __init__(self, holds_from: re.Pattern[bytes] | None = None) -> None:
        self._holds_from, self._held, self._lock = holds_from, bytearray(), threading.Lock()
        self._is_terminal = os.isatty(_STDERR)
        self._source, self.scripts_end = os.openpty() if self._is_terminal else os.pipe()
        if self._is_terminal:
            tty.setraw(self.scripts_end)  # the real terminal translates line ends
            self._copy_size()
        self._tail = bytearray()
        self._is_finishing = False
        self._thread = threading.Thread(target=self._relay, daemon=True)

    @property
    def tail(self) -> bytes:
        return bytes(self._tail)

    @property
    def held(self) -> bytes:
        return bytes(self._held)

    def release(self) -> None:
        with self._lock:
            _write(self.held)
            self._held.clear()

    def start(self) -> None:
        os.close(self.scripts_end)
        self._thread.start()

    def finish(self) -> None:
        self._is_finishing = True
        self._thread.join()
        os.close(self._source)

    def _relay(self) -> None:
        while True:
            was_finishing = self._is_finishing
            if select.select([self._source], [], [], _POLL_SECONDS)[0]:
                try:
                    chunk = os.read(self._source, _CHUNK_BYTES)
                except OSError:  # that is how a terminal says that its other end is closed
                    return
                if not chunk:
                    return
                self._tail += chunk
                del self._tail[:-_KEPT_BYTES]
                self._pass_on(chunk)
            elif was_finishing:  # a process that can't be killed still holds the other end
                return
            elif self._is_terminal:
                self._copy_size()

    def _pass_on(self, chunk: bytes) -> None:
        with self._lock:
            free = 0 if self._held else len(chunk)
            if free and self._holds_from and (match := self._holds_from.search(chunk)):
                free = chunk.rfind(b"\n", 0, match.start()) + 1
            _write(chunk[:free])
            self._held += chunk[free:]

    def _copy_size(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self._source, termios.tcgetwinsize(_STDERR))


def _write(chunk: bytes) -> None:
    with contextlib.suppress(OSError):  # a reader that has gone must not end the run
        while chunk:
            select.select([], [_STDERR], [])  # another program may have made it non-blocking
            chunk = chunk[os.write(_STDERR, chunk) :]
