"""One of this node's script processes, and the note that the node posts of it."""

import contextlib
import dataclasses
import os
import re
import signal
from pathlib import Path
from typing import Literal

from surefit.findings import Finding, plain
from surefit.protocol.agent import Worker
from surefit.protocol.job import LEFT_THE_JOB, MISJUDGED, Member
from surefit.protocol.settings import SETTINGS_VARIABLE
from surefit.supervisor.blame import last_words
from surefit.supervisor.crash import describe_status
from surefit.supervisor.guardian import Exit
from surefit.supervisor.nodes.status import Fault, RankNote
from surefit.supervisor.plan import LaunchPlan
from surefit.supervisor.restarts import Failure
from surefit.supervisor.stderr import StderrRelay
from surefit.supervisor.traces import Traces
from surefit.supervisor.watched import Outcome, Watched
from surefit.watchdog.processes import usage
from surefit.watchdog.stacks import waiting_for
from surefit.watchdog.stall_detector import Verdict

# What gloo, NCCL, torch's store and XLA say in one process when another has gone.
_LOST_PEER = (
    r"gloo/transport/[^\n]*(Connection (closed|reset|refused)|Broken pipe|Read error|Socket closed|[Tt]imed out)"
    r"|Gloo [\w -]+ failed[^\n]*(Connection|Broken pipe|Read error|closed)"
    r"|ncclRemoteError|remote process exit|Connection closed by remote peer|caught collective operation timeout"
    r"|DistNetworkError|\[c10d\] (send|recv)\w+ failed"
    r"|JAX distributed service detected fatal errors|error from coordination service|/xla\.coordination\."
    f"|{LEFT_THE_JOB}"
)
_MAY_FOLLOW_FROM_A_PEER = re.compile(rf"Traceback \(most recent call last\)|{_LOST_PEER}".encode())
_HOPELESS = {
    **dict.fromkeys(("peers-disagree", "peers-disagree-on-data"), "the processes disagree"),
    MISJUDGED: "the same processes would be started",
}
_SECONDS_TO_HOLD = 3.0
_FRAME = re.compile(r'^ *(File ".*", line [0-9]+.*)$', re.MULTILINE)
_MOST_FRAMES, _MOST_LETTERS = 3, 4000
_TO_THE_WHOLE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGSTOP, signal.SIGCONT)  # as from a terminal


class Rank:
    def __init__(self, plan: LaunchPlan, member: Member, folder: Path) -> None:
        folder.mkdir()
        self.number, self.traces, self.stderr = member.rank, Traces(folder), StderrRelay(_MAY_FOLLOW_FROM_A_PEER)
        settings = dataclasses.replace(
            plan.settings, member=member, events_file=str(self.traces.events), pulse_file=str(self.traces.pulse_file)
        )
        self.watched = Watched(settings, self.traces, self.stderr)
        environment = {
            **plan.environment,
            **_variables(plan, member),
            SETTINGS_VARIABLE: settings.to_json(),
        }
        self.worker = Worker(plan.command, environment, f"/proc/{os.getpid()}/fd/{self.stderr.scripts_end}")
        self.pid: int | None = None
        self.exit: Exit | None = None
        self.stacks: str | None = None
        """Taken once each time that it falls quiet."""
        self.note = RankNote(member.rank)
        self._paused_seconds = self._held_seconds = 0.0
        self._fault: Fault | None = None
        self._fault_is_of: object = None

    @property
    def runs(self) -> bool:
        return self.pid is not None and self.exit is None

    def send_signal(self, number: int) -> None:
        if self.pid is not None and self.exit is None:
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if number in _TO_THE_WHOLE_GROUP else os.kill)(self.pid, number)

    def look(self, elapsed: float) -> Verdict | None:
        assert self.pid is not None
        verdict, patience = self.watched.look(self.pid, elapsed), self.watched.patience
        self._paused_seconds = self._paused_seconds + elapsed if self.watched.usage.is_paused else 0.0
        if not (patience and patience.is_quiet):
            self.stacks = None
        return verdict

    @property
    def needs_stacks(self) -> bool:
        return self.runs and self.stacks is None and bool(self.watched.patience and self.watched.patience.is_quiet)

    def take_stacks(self) -> str:
        assert self.pid is not None
        assert self.watched.patience
        stacks = self.traces.take_stacks(self.pid)
        self.watched.patience.overlook(usage(self.pid))
        self.stacks = stacks if self.watched.patience.is_quiet else None
        return stacks

    def update_note(self, elapsed: float, findings: list[Finding]) -> None:
        note = dataclasses.replace(self._describe_activity(), fault=self._find_fault(findings))
        self._held_seconds = self._held_seconds + elapsed if self.stderr.held and not note.fault else 0.0
        if self._held_seconds > _SECONDS_TO_HOLD:  # it lives on, so the script has only logged an error
            self.stderr.release()
        self.note = note

    def outcome(self) -> Outcome:
        """Of its fault. How it was ended afterwards says nothing."""
        assert self.note.fault
        peak_bytes = self.exit.peak_bytes if self.exit else None
        return self.watched.outcome(Exit(self.note.fault.failure.status, peak_bytes), False)

    def _describe_activity(self) -> RankNote:
        pulse, patience = self.watched.pulse, self.watched.patience
        if self.exit:
            return RankNote(self.number, "ended", self.traces.pulse.last_mark())
        if patience and self._paused_seconds >= patience.seconds:
            return RankNote(self.number, "paused", pulse, self._paused_seconds)
        if not patience or self.stacks is None:
            return RankNote(self.number, "working", pulse)
        waits_for = waiting_for(self.stacks, pulse.caller)
        # One that has finished the script waits at its exit for the others' own code, which may wait for anything.
        is_at_its_exit = waits_for == "a collective" and " in <module>" not in self.stacks
        is_stalled = patience.is_stalled or (waits_for == "a collective" and not is_at_its_exit)
        state: Literal["stalled", "quiet"] = "stalled" if is_stalled else "quiet"
        return RankNote(self.number, state, pulse, patience.without_progress, waits_for, is_at_its_exit)

    def _find_fault(self, findings: list[Finding]) -> Fault | None:
        if causes := [found for found in findings if found.code in _HOPELESS]:  # the script may catch the exit
            return Fault(Failure(2, causes=causes, hopeless_because=_HOPELESS[causes[0].code]), "has stopped the job")
        if not (self.exit.status if self.exit else self.traces.has_exception()):
            return None
        if self._fault_is_of != (basis := (self.exit, len(self.stderr.held))):
            self._fault, self._fault_is_of = self._describe_fault(), basis
        return self._fault

    def _describe_fault(self) -> Fault:
        words = plain(last_words(self.traces.exception()))[:300]
        ended = self.exit or Exit(-signal.SIGINT if words == "KeyboardInterrupt" else 1)
        outcome = self.watched.outcome(ended, False)
        cause = f"raised {words}" if words and (ended.status > 0 or not self.exit) else describe_status(ended.status)
        if outcome.was_out_of_memory:
            cause = "was killed by the kernel for its memory"
        failure = Failure(ended.status, exception=outcome.exception[-_MOST_LETTERS:], epoch=outcome.pulse.epoch)
        last_said = outcome.exception or self.stderr.held.decode(errors="replace")
        if ended.status != -signal.SIGKILL and re.search(_LOST_PEER, last_said):
            return Fault(dataclasses.replace(failure, is_of_the_machine=True), cause, is_a_lost_peer=True)
        innermost = (
            _FRAME.findall(outcome.stacks.partition("Current thread")[2]) or _FRAME.findall(outcome.exception)[::-1]
        )
        failure = dataclasses.replace(failure, causes=outcome.causes())
        return Fault(failure, f"{cause} {outcome.pulse.where()}", "\n".join(innermost[:_MOST_FRAMES]))


def _variables(plan: LaunchPlan, member: Member) -> dict[str, str]:
    """As torchrun sets them, so that a script can keep its own output to one process."""
    variables = {
        "RANK": member.rank,
        "WORLD_SIZE": member.size,
        "LOCAL_RANK": member.local_rank,
        "LOCAL_WORLD_SIZE": member.local_size,
    }
    if plan.environment.get("PYTHONHASHSEED", "") in ("", "random"):  # a set of labels must have one order everywhere
        variables["PYTHONHASHSEED"] = member.seed
    if member.local_size > 1 and not plan.environment.get("OMP_NUM_THREADS"):
        variables["OMP_NUM_THREADS"] = max(1, len(os.sched_getaffinity(0)) // member.local_size)
    return {name: str(value) for name, value in variables.items()}
