"""Decides when a run has stalled. docs/watchdog.md gives the rules."""

from collections.abc import Callable

from surefit.watchdog.processes import Usage
from surefit.watchdog.pulse import Pulse
from surefit.watchdog.stall import ON_THE_HOST, StallKind, waiting_for, works_in_a_callback

LEAST_SECONDS = 120.0
NOTICE_SECONDS = 600.0
_GAPS = 5  # of the longest between two steps so far
_FOR_A_BUSY_CPU, _FOR_HEAVY_WORK = 10, 60  # times the timeout
_BUSY_CPU_SHARE, _BUSY_FAULTS, _BUSY_BYTES = 0.1, 200, 1 << 20  # a second


class _IdlePeriod:
    """The time since the last sign of work. Rates are taken over all of it, so that a poller's bursts don't end it."""

    def __init__(self, usage: Usage) -> None:
        self.last, self._most_resident = usage, usage.resident_bytes
        self.end()

    def end(self) -> None:
        self.seconds = self._cpu_seconds = 0.0
        self._faults = self._read = self._written = self._grown = 0

    def add(self, elapsed: float, usage: Usage) -> None:
        last, self.last = self.last, usage
        self.seconds += elapsed
        # The totals fall when a process leaves the tree.
        self._cpu_seconds += max(0.0, usage.cpu_seconds - last.cpu_seconds)
        self._faults += max(0, usage.page_faults - last.page_faults)
        self._read += max(0, usage.bytes_read - last.bytes_read)
        self._written += max(0, usage.bytes_written - last.bytes_written)
        self._grown += max(0, usage.resident_bytes - self._most_resident)
        self._most_resident = max(self._most_resident, usage.resident_bytes)

    @property
    def computes(self) -> bool:
        return self._cpu_seconds > _BUSY_CPU_SHARE * self.seconds

    @property
    def writes(self) -> bool:
        return self._written > 0

    @property
    def works_heavily(self) -> bool:
        allocates = self.computes and self._faults > _BUSY_FAULTS * self.seconds
        return allocates or max(self._read + self._written, self._grown) > _BUSY_BYTES * self.seconds


class StallDetector:
    """Tells a stall from slow work, by a process's heartbeat and its use of resources. `fixed` sets the timeout."""

    def __init__(self, fixed: float | None) -> None:
        self._fixed = fixed
        self._pulse, self._has_failed = Pulse(), False
        self._longest_gap = 0.0
        self._longest_start = 0.0
        """The longest time before the first step of a call or an epoch."""
        self._first_gap = 0.0
        """The time to the first step. It stands in for a step's until a second shows how much of it was compiling."""
        self.without_progress = 0.0
        self._without_work, self._without_output = _IdlePeriod(Usage()), _IdlePeriod(Usage())
        self._told: StallKind | None = None

    @property
    def seconds(self) -> float:
        start = self._longest_start if self._pulse.awaits_first_step else 0.0
        return self._fixed or max(LEAST_SECONDS, _GAPS * max(self._longest_gap, self._first_gap, start))

    def observe(
        self,
        elapsed: float,
        pulse: Pulse,
        usage: Usage,
        stacks: Callable[[], str],
        has_failed: bool = False,
        fresh_stacks: Callable[[], str] | None = None,
    ) -> StallKind | None:
        """Takes in a sample, `elapsed` seconds after the last. Each verdict is given once, until there is progress.

        `stacks` may lag by a sample, if `fresh_stacks` doesn't. That is called only as the process falls quiet.
        """
        earlier, self._pulse = self._pulse, pulse
        had_failed, self._has_failed = self._has_failed, has_failed
        if pulse != earlier:
            self._learn(earlier, self.without_progress + elapsed)
        if pulse != earlier or has_failed != had_failed or usage.is_paused:
            self.without_progress, self._told = 0.0, None
            self._without_work, self._without_output = _IdlePeriod(usage), _IdlePeriod(usage)
            return None

        was_quiet = self.is_quiet
        self.without_progress += elapsed
        self._without_work.add(elapsed, usage)
        self._without_output.add(elapsed, usage)
        if self._works(stacks):
            self._without_work.end()
        if self._without_output.works_heavily or self._without_output.writes:
            self._without_output.end()
        is_excused = self.is_quiet and not was_quiet and self._may_wait(fresh_stacks or stacks)
        if is_excused:
            self._without_work.end()

        verdict = "overdue" if is_excused else self._verdict()
        if verdict is None or self._told in (verdict, "stalled"):
            return None
        self._told = verdict
        return verdict

    @property
    def is_quiet(self) -> bool:
        """Whether it has shown no work for as long as the timeout, even where a script may wait."""
        return self._without_work.seconds >= self.seconds

    @property
    def is_stalled(self) -> bool:
        return self.is_quiet and bool(self._is_due or self._fixed)

    def ignore_usage(self, usage: Usage) -> None:
        """Ignores what the process has done since the last observation, as the watchdog itself asked for it."""
        self._without_work.last = self._without_output.last = usage

    @property
    def _is_due(self) -> bool:
        """Whether a step or the exit must come. In its own code a script may wait for anything."""
        return self._pulse.is_in_keras or self._has_failed

    def _works(self, stacks: Callable[[], str]) -> bool:
        quiet, pulse = self._without_work, self._pulse
        if not self._is_due:
            return quiet.works_heavily or quiet.computes or quiet.writes
        if quiet.works_heavily and self._allows(_FOR_HEAVY_WORK):
            return True
        if not (quiet.computes and self._allows(_FOR_A_BUSY_CPU)):
            return False
        # A thread that waits for a hung GPU spins, so in a step a busy CPU proves nothing.
        return pulse.awaits_first_step or not pulse.is_in_keras or waiting_for(stacks(), pulse.caller) in ON_THE_HOST

    def _may_wait(self, stacks: Callable[[], str]) -> bool:
        """Whether it is in a callback, whose time only the user may limit. That counts as work, so its peers wait."""
        is_limited = self._fixed or self._has_failed
        return not is_limited and self._pulse.is_in_keras and works_in_a_callback(stacks, self._pulse.caller)

    def _allows(self, factor: int) -> bool:
        return self.without_progress < max(LEAST_SECONDS, factor * self.seconds)

    def _verdict(self) -> StallKind | None:
        if self.is_stalled:
            return "stalled"
        silence = self.without_progress if self._is_due else self._without_output.seconds
        return "overdue" if silence >= max(NOTICE_SECONDS, self.seconds) else None

    def _learn(self, earlier: Pulse, gap: float) -> None:
        if earlier.awaits_first_step:
            self._first_gap = gap
            self._longest_start = max(self._longest_start, 0.0 if earlier.phase == "compiling" else gap)
        elif earlier.is_in_keras:
            self._longest_gap = max(self._longest_gap, gap)
            self._first_gap = 0.0
