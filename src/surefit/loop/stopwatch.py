"""Where the time of one of Keras's calls goes."""

import time
from dataclasses import dataclass, field

from surefit.protocol.journal import Journal


@dataclass
class Stopwatch:
    """In seconds. What is in none of the fields is stepping."""

    journal: Journal | None
    """None for a call whose time belongs to another: to a callback that makes it, say."""
    compiling: float = 0.0
    waiting_for_data: float = 0.0
    in_callbacks: float = 0.0
    steps: int = 0
    started: float = field(default_factory=time.monotonic)
    booked_at: float = field(default_factory=time.monotonic)
    _booked: dict[str, float] = field(default_factory=dict)

    @property
    def stepping(self) -> float:
        return max(0.0, time.monotonic() - self.started - self.compiling - self.waiting_for_data - self.in_callbacks)

    def book(self) -> None:
        """Adds to the journal what it doesn't have yet."""
        self.booked_at = time.monotonic()
        now = {"compiling": self.compiling, "waiting_for_data": self.waiting_for_data, "stepping": self.stepping}
        if self.journal:
            self.journal.add_time({part: seconds - self._booked.get(part, 0.0) for part, seconds in now.items()})
        self._booked = now
