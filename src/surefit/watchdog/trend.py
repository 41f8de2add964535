"""Notices steps that keep getting slower."""

import itertools
import statistics

_WINDOW_SECONDS, _WINDOW_STEPS = 0.5, 3
_LEAST_WINDOWS, _MOST_WINDOWS = 12, 256
_EACH_QUARTER, _IN_ALL = 1.1, 2.0


class Trend:
    """Detects a steady slowdown over the quarters of the run. A sudden change, as from another job, is none."""

    def __init__(self) -> None:
        self._windows: list[float] = []
        self._window_seconds = _WINDOW_SECONDS
        self._seconds, self._steps = 0.0, 0

    def add(self, seconds: float, steps: int = 1) -> list[float] | None:
        """Records steps. Returns a step's typical time in each quarter, if they show a trend."""
        self._seconds, self._steps = self._seconds + seconds, self._steps + steps
        if self._seconds < self._window_seconds or self._steps < _WINDOW_STEPS:
            return None
        windows = self._windows
        windows.append(self._seconds / self._steps)
        self._seconds, self._steps = 0.0, 0
        if len(windows) == _MOST_WINDOWS:
            del windows[::2]
            self._window_seconds *= 2
        if len(windows) < _LEAST_WINDOWS:
            return None
        edges = [len(windows) * part // 4 for part in range(5)]
        quarters = [statistics.median(windows[start:end]) for start, end in itertools.pairwise(edges)]
        keeps_slowing = all(later > _EACH_QUARTER * earlier for earlier, later in itertools.pairwise(quarters))
        return quarters if keeps_slowing and quarters[-1] > _IN_ALL * quarters[0] else None
