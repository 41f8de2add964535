"""This node's script processes, from their start to what is said of their end."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from surefit.protocol.job import Member
from surefit.protocol.journal import Journal
from surefit.supervisor.attempt import watchdog_failed
from surefit.supervisor.crash import report_ending
from surefit.supervisor.nodes.layout import NodeLayout
from surefit.supervisor.nodes.link import Link
from surefit.supervisor.nodes.rank import Rank
from surefit.supervisor.nodes.rank_events import RankEventReader
from surefit.supervisor.nodes.status import RankNote, Start, Verdict
from surefit.supervisor.plan import LaunchPlan
from surefit.supervisor.watched import tell_causes
from surefit.watchdog.stall import place


class Node:
    def __init__(self, plan: LaunchPlan, shape: NodeLayout, start: Start, folder: Path, journal: Journal) -> None:
        self._journal = journal
        self.members = [_member(shape, start, position) for position in range(shape.processes)]
        self.ranks = [Rank(plan, one, folder / f"rank-{one.rank}") for one in self.members]
        self._hearsay = RankEventReader([rank.traces.events for rank in self.ranks], journal)
        self._looks = True
        self._looked = self._updated = 0.0

    @property
    def has_started(self) -> bool:
        return self.ranks[0].pid is not None

    @property
    def runs(self) -> bool:
        return any(rank.runs for rank in self.ranks)

    def send_signal(self, number: int) -> None:
        for rank in self.ranks:
            rank.send_signal(number)

    def take_in(self, link: Link, now: float) -> None:
        if link.pids and not self.has_started:
            self._looked = self._updated = now
            for rank, pid in zip(self.ranks, link.pids, strict=True):
                rank.pid = pid
                rank.stderr.start()
        for position, ended in link.exits.items():
            self.ranks[position].exit = ended
        self._hearsay.catch_up()

    def notes(self, now: float) -> list[RankNote]:
        if self._looks and self.runs and now - self._looked >= self.ranks[0].watched.seconds_between_looks:
            elapsed, self._looked = now - self._looked, now
            try:
                self._look(elapsed)
            except Exception as error:
                self._looks = False
                self._journal.add(watchdog_failed(error))
        elapsed, self._updated = now - self._updated, now
        for rank, findings in zip(self.ranks, self._hearsay.findings, strict=True):
            rank.update_note(elapsed, findings)
        return [rank.note for rank in self.ranks]

    def _look(self, elapsed: float) -> None:
        running = [rank for rank in self.ranks if rank.runs]
        first, *_ = [rank.look(elapsed) for rank in running]
        if first == "overdue":  # the others are then overdue too, or at work
            running[0].watched.report(first, running[0].take_stacks(), "", self._journal)
        if quiet := [rank for rank in running if rank.needs_stacks]:
            with ThreadPoolExecutor(len(quiet)) as pool:  # each can take seconds, in which this node is silent
                list(pool.map(Rank.take_stacks, quiet))

    def culprit(self, verdict: Verdict) -> Rank | None:
        """If it is on this node."""
        return next((rank for rank in self.ranks if verdict.culprit and rank.number == verdict.culprit.rank), None)

    def tell_stall(self, verdict: Verdict) -> None:
        note, rank = verdict.culprit, self.culprit(verdict)
        assert note
        assert verdict.finding
        if rank and rank.stacks is not None and rank.runs:
            rank.watched.report("stalled", rank.stacks, "", self._journal)
            self._journal.stalls[-1]["rank"] = note.rank
        else:
            record = {"seconds": note.seconds, "waiting_for": note.waits_for, "stacks": "", "rank": note.rank}
            self._journal.stalls.append({**place(note.pulse), **record})
        self._journal.add_event(verdict.finding)

    def finish(self) -> None:
        """Once the agent has ended, and with it every writer to the processes' stderr."""
        for rank in self.ranks:
            with contextlib.suppress(OSError):
                if rank.pid is None:
                    rank.stderr.start()
                rank.stderr.finish()
        self._hearsay.catch_up()

    def tell_end(self, verdict: Verdict) -> None:
        """Each error is shown once. Those that only follow from the job's end aren't shown."""
        culprit, shown = self.culprit(verdict), set[str]()
        for rank in sorted(self.ranks, key=lambda rank: rank is not culprit):
            fault = rank.note.fault
            if fault and fault.cause not in shown and (rank is culprit or not fault.is_a_lost_peer):
                shown.add(fault.cause)
                rank.stderr.release()
                if not fault.failure.hopeless_because:
                    report_ending(rank.outcome(), self._journal, rank.number)
            elif not fault and (verdict.failure is None or rank.note.state == "ended"):
                rank.stderr.release()
        if verdict.failure:
            tell_causes(verdict.failure.causes, self._journal)
        if verdict.finding and not verdict.is_a_stall:
            self._journal.add_event(verdict.finding)


def _member(shape: NodeLayout, start: Start, local_rank: int) -> Member:
    return Member(
        backend=shape.backend,
        rank=start.first_rank(shape.place.node) + local_rank,
        size=start.size,
        local_rank=local_rank,
        node=shape.place.node,
        nodes=shape.place.nodes,
        host=shape.place.host,
        port=start.port,
        attempt=start.attempt,
        seed=start.eldest.seed,
        is_on_loopback=start.is_on_loopback,
        devices=sum(arrival.devices for arrival in start.arrivals),
        local_size=shape.processes,
    )
