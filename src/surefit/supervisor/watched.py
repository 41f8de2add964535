"""One process of the script, as the launcher follows it."""

import io
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil

from surefit.doctor.hardware import memory, nvml
from surefit.doctor.rules.words import size
from surefit.findings import Finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.supervisor.guardian import Exit
from surefit.supervisor.stderr import StderrRelay
from surefit.supervisor.traces import Traces
from surefit.watchdog.processes import Usage, usage
from surefit.watchdog.pulse import Pulse
from surefit.watchdog.stall import report_stall
from surefit.watchdog.stall_detector import StallDetector, Verdict

_SECONDS_BETWEEN_LOOKS = 1.0
_NEARLY_FULL = 0.9
_ROOT = Path("/")
TO_STOP = ((signal.SIGTERM, 5.0), (signal.SIGKILL, 30.0))  # a signal, and seconds to heed it
FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_PASSES_THROUGH_KERAS = re.compile(r'File ".*/keras/src/')


@dataclass
class Outcome:
    exit: Exit
    was_stopped: bool
    """For a stall."""
    pulse: Pulse
    stacks: str
    exception: str
    output: bytes
    """The end of its stderr."""
    resident_bytes: int | None
    """Of its largest process, at the last look."""
    available_bytes: int | None
    was_out_of_memory: bool

    def causes(self) -> list[Finding]:
        # An exception is normally on stderr already, unless the script redirected that.
        unseen = "" if self.exception[-200:].encode() in self.output else self.exception
        return find_causes(b"\n".join([self.output, self.stacks.encode(), unseen.encode()]))


class Watched:
    def __init__(self, settings: Settings, traces: Traces, stderr: StderrRelay) -> None:
        self.traces, self.stderr = traces, stderr
        self.patience = None if "watchdog" in settings.off else StallDetector(settings.stall_after)
        self.pulse, self.usage = Pulse(), Usage()
        """At the last look."""
        self._has_gpus = bool(settings.expected_gpus)
        self._kills_before, self._limit = _oom_kills(), _memory_limit()
        self._resident: int | None = None
        self._available: int | None = None
        self._was_short_of_memory = False

    @property
    def seconds_between_looks(self) -> float:
        return min(_SECONDS_BETWEEN_LOOKS, self.patience.seconds / 4 if self.patience else float("inf"))

    def look(self, pid: int, elapsed: float) -> Verdict | None:
        self.usage, self.pulse, host = usage(pid), self.traces.pulse.read(), psutil.virtual_memory()
        if self.usage.resident_bytes:
            self._resident, self._available = self.usage.largest_bytes, host.available
        if self.patience is None or not psutil.pid_exists(pid):  # its leftovers are being ended
            return None
        is_short = host.percent > 100 * _NEARLY_FULL or (
            self._limit and self.usage.resident_bytes > _NEARLY_FULL * self._limit
        )
        if is_short:  # the kernel kills without notice
            self._was_short_of_memory = True
            self.traces.ask_for_stacks()
        return self.patience.observe(elapsed, self.pulse, self.usage, self.traces.glance, self.traces.has_exception())

    def report(self, verdict: Verdict, stacks: str, did: str, journal: Journal) -> None:
        seconds = self.patience.without_progress if self.patience else 0.0
        gpus = _gpu_states() if self._has_gpus else []
        report_stall(verdict, seconds, self.pulse, stacks, journal, gpus, did, self.traces.has_exception())
        tell_causes(find_causes(self.stderr.tail + b"\n" + stacks.encode()), journal)

    def outcome(self, ended: Exit, was_stopped: bool) -> Outcome:
        was_out_of_memory = ended.status == -signal.SIGKILL and not was_stopped and _oom_kills() > self._kills_before
        exception = self.traces.exception()
        stacks = self.traces.answered_stacks() if was_out_of_memory and self._was_short_of_memory else ""
        return Outcome(
            ended,
            was_stopped,
            self.traces.pulse.last_mark(has_raised=bool(_PASSES_THROUGH_KERAS.search(exception))),
            self.traces.fatal_stacks() if -ended.status in FAULTS else stacks,
            exception,
            self.stderr.tail,
            self._resident,
            self._available,
            was_out_of_memory,
        )


def find_causes(log: bytes) -> list[Finding]:
    """The faults that `surefit explain` finds in `log`."""
    from surefit.findings.logs.explanation import explain_log  # slow to load, and most runs end well

    return [found for found in explain_log(io.BytesIO(log)).findings if found.severity != "info"]


def tell_causes(causes: list[Finding], journal: Journal) -> None:
    """Those that haven't been told."""
    for found in causes:
        if all(found.code != told.code for told in journal.findings):
            journal.add(found)


def _gpu_states() -> list[str]:
    driver = nvml.collect_driver()
    return [f"the driver doesn't answer: {driver.error}"] * bool(driver.error) + [
        f"GPU {gpu.index}: lost"
        if gpu.is_lost
        else f"GPU {gpu.index}: {'?' if gpu.busy_percent is None else gpu.busy_percent}% busy, "
        f"{'?' if gpu.free_bytes is None else size(gpu.free_bytes)} free"
        for gpu in driver.gpus
    ]


def _oom_kills() -> int:
    try:
        in_group = memory.oom_kills(_ROOT)
        return memory.all_oom_kills(_ROOT) if in_group is None else in_group
    except (OSError, ValueError):
        return 0


def _memory_limit() -> int | None:
    try:
        return memory.memory_limit(_ROOT)
    except (OSError, ValueError):
        return None
