"""One start of the script in one process, watched until it ends."""

import signal
import time

from surefit.findings import Finding, describe_error, finding
from surefit.protocol.journal import Journal
from surefit.supervisor.guardian import Exit, Guarded
from surefit.supervisor.plan import LaunchPlan
from surefit.supervisor.signals import SignalRelay
from surefit.supervisor.stderr import StderrRelay
from surefit.supervisor.traces import Traces
from surefit.supervisor.watched import TO_STOP, Outcome, Watched
from surefit.watchdog.stall_detector import Verdict

ONLY_REPORTING = "nothing; `--on-stall stop` would act"


class Attempt:
    def __init__(self, plan: LaunchPlan, traces: Traces, journal: Journal) -> None:
        self._plan, self._traces, self._journal = plan, traces, journal
        self._was_stopped = False

    def run(self, signals: SignalRelay) -> Outcome:
        stderr = StderrRelay()
        self._watched = Watched(self._plan.settings, self._traces, stderr)
        self._script = Guarded(self._plan.command, self._plan.environment, stderr.scripts_end, self._traces.folder)
        stderr.start()
        signals.start(self._script.send_signal)
        ended = self._watch()
        signals.stop()
        stderr.finish()
        self._journal.replay(self._traces.events)
        outcome = self._watched.outcome(ended, self._was_stopped)
        self._script.close()
        return outcome

    def _watch(self) -> Exit:
        interval = self._watched.seconds_between_looks
        looks, last = True, time.monotonic()
        while not (ended := self._script.wait(interval)):
            # Time in which the launcher itself was suspended doesn't count.
            elapsed, last = min(time.monotonic() - last, 2 * interval), time.monotonic()
            try:
                if looks and (verdict := self._watched.look(self._script.pid, elapsed)):
                    self._report(verdict)
            except Exception as error:
                looks = False
                self._journal.add(watchdog_failed(error))
            if self._was_stopped:
                return self._stop()
        return ended

    def _report(self, verdict: Verdict) -> None:
        stacks, did = self._traces.take_stacks(self._script.pid), ONLY_REPORTING
        if self._traces.pulse.read() != self._watched.pulse:
            did = "nothing, as it has just gone on"
        elif verdict == "stalled" and self._plan.settings.on_stall == "stop":
            self._was_stopped, did = True, "stopping the script"
        self._journal.replay(self._traces.events)
        self._watched.report(verdict, stacks, did, self._journal)

    def _stop(self) -> Exit:
        for number, seconds in TO_STOP:
            self._script.send_signal(number)
            if ended := self._script.wait(seconds):
                return ended
        return Exit(-signal.SIGKILL)  # it is stuck in the driver, and its guardian goes on waiting


def watchdog_failed(error: Exception) -> Finding:
    did = "letting the script run on, unwatched"
    return finding("internal-error", "the watchdog failed", seen=describe_error(error), did=did)
