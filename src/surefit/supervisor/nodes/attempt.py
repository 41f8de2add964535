"""One start of the job on this node, followed until the whole job has ended."""

import dataclasses
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

from surefit.findings import RefusalError, finding
from surefit.protocol.journal import Journal, say
from surefit.protocol.report import Ending
from surefit.supervisor.crash import ending_of, report_leftovers
from surefit.supervisor.nodes.judge import Judge, lost
from surefit.supervisor.nodes.layout import NodeLayout, one_process_only
from surefit.supervisor.nodes.link import Link
from surefit.supervisor.nodes.node import Node
from surefit.supervisor.nodes.peers import DOUBTFUL_SECONDS, LOST_SECONDS, Peers
from surefit.supervisor.nodes.rendezvous import AgentError, Rendezvous
from surefit.supervisor.nodes.status import NodeStatus, Start, Verdict
from surefit.supervisor.nodes.terms import describe_arrival
from surefit.supervisor.plan import LaunchPlan
from surefit.supervisor.restarts import Restarts, Result
from surefit.supervisor.signals import SignalRelay
from surefit.supervisor.watched import TO_STOP


class JobAttempt:
    _seed = secrets.randbits(31)
    """One for all attempts, so that an unseeded script splits its data as before a restart."""

    def __init__(
        self,
        plan: LaunchPlan,
        shape: NodeLayout,
        folder: Path,
        journal: Journal,
        signals: SignalRelay,
        restarts: Restarts,
    ) -> None:
        self._plan, self._shape, self._place, self._folder = plan, shape, shape.place, folder
        self._journal, self._signals, self._restarts = journal, signals, restarts
        self._stops_stalls = plan.settings.on_stall != "report"
        self._arrival = describe_arrival(plan, shape, journal.restarts, self._seed)
        self._peers: Peers | None = None
        self._node: Node | None = None
        self._early_signals: list[int] = []

    def run(self, announce: Callable[[str, list[str]], None]) -> Result | None:
        """None if one host's processes can't be started, so that the script is left to run in one."""
        self._signals.start(self._send_signal, is_apart=True)
        try:
            start = Rendezvous(self._shape, self._connect, self._signals, self._plan.settings.stall_after).hold()
            if start is None:
                return Result(ending_of(-(self._signals.asked_to_end or 0)))
            node = self._begin(start, announce)
            verdict = self._follow(start, node)
            self._stop(start, node)
        except AgentError as error:
            if self._place.nodes == 1:
                self._journal.add(one_process_only(str(error)))
                return None
            summary = f"node {self._place.node} can't use {self._shape.backend} to reach the others"
            raise RefusalError(finding("coordinator-unusable", summary, seen=str(error))) from None
        finally:
            self._disconnect()
            self._signals.stop()
            if self._node:
                self._node.finish()
        node.tell_end(verdict)
        return Result(self._ending(verdict, node), verdict.failure is not None, verdict.objection)

    def _connect(self) -> Peers:
        self._disconnect()
        name = secrets.token_hex(8)
        link = Link(self._plan.command[0], self._plan.environment_without_bootstrap(), self._shape, name, self._folder)
        self._peers = Peers(link, NodeStatus(name, self._arrival), self._place.nodes > 1)
        return self._peers

    def _disconnect(self) -> None:
        peers, self._peers = self._peers, None
        if peers:
            peers.own.has_left = True
            peers.post()
            report_leftovers(peers.link.close())

    def _send_signal(self, number: int) -> None:
        if self._node and self._node.has_started:
            self._node.send_signal(number)
        else:
            self._early_signals.append(number)

    def _begin(self, start: Start, announce: Callable[[str, list[str]], None]) -> Node:
        assert self._peers
        self._journal.restarts, JobAttempt._seed = start.eldest.restarts, start.eldest.seed
        self._early_signals[:] = filter(None, [self._signals.asked_to_end])
        node = self._node = Node(self._plan, self._shape, start, self._folder, self._journal)
        announce(
            self._shape.backend, dataclasses.replace(self._plan.settings, member=node.members[0]).expected_devices()
        )
        first, last = node.members[0].rank, node.members[-1].rank
        ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
        where = f"node {self._place.node} of {self._place.nodes}" if self._place.nodes > 1 else "this host"
        say(f"surefit: the script runs in {start.size} processes; {where} has {ranks}")
        self._peers.link.start([rank.worker for rank in node.ranks])
        return node

    def _follow(self, start: Start, node: Node) -> Verdict:
        peers, judge, is_told = self._peers, Judge(start, self._stops_stalls), False
        assert peers
        while True:
            peers.tick()
            node.take_in(peers.link, peers.now)
            if self._place.nodes == 1 and "failed" in peers.link.troubles and not node.has_started:
                raise AgentError(peers.link.describe_end())
            while node.has_started and self._early_signals:
                node.send_signal(self._early_signals.pop(0))
            others = [peers.notes[name] for name in start.names if name in peers.notes]
            for number in filter(None, (note.asked_to_end for note in others)):
                self._signals.pass_on_ask(number)
            peers.own.asked_to_end, peers.own.ranks = self._signals.asked_to_end, node.notes(peers.now)
            verdict = self._hear(start, others[0]) if self._place.node else self._decide(start, judge, others)
            if verdict and verdict.is_a_stall and not is_told:
                node.tell_stall(verdict)
            is_told = verdict is not None
            if verdict and (self._stops_stalls or not verdict.is_a_stall):
                return verdict

    def _decide(self, start: Start, judge: Judge, others: list[NodeStatus]) -> Verdict | None:
        peers = self._peers
        assert peers
        peers.own.trouble = peers.link.describe_end() or None
        verdict = judge.decide([peers.own, *others], [0.0, *(peers.silence(note.name) for note in others)], peers.now)
        if verdict and verdict.failure and (self._stops_stalls or not verdict.is_a_stall):
            verdict = dataclasses.replace(verdict, objection=self._restarts.objection(verdict.failure))
        peers.own.verdict = verdict
        return verdict

    def _hear(self, start: Start, first: NodeStatus) -> Verdict | None:
        """Node 0's verdict, or this node's own if that can no longer come."""
        peers = self._peers
        assert peers
        link, verdict = peers.link, first.verdict
        peers.own.trouble = link.troubles.get("failed")
        if verdict and (self._stops_stalls or not verdict.is_a_stall):
            if verdict.failure:
                self._restarts.learn(verdict.failure)
            return verdict
        if "cut" in link.troubles or (link.ended and link.ended.status == -signal.SIGABRT):  # as JAX's client does
            verdict = lost(start, 0, f"its store at {self._place.coordinator} has closed")
        elif link.ended:
            verdict = lost(start, self._place.node, link.describe_end())
        elif (silence := peers.silence(first.name)) >= LOST_SECONDS:
            verdict = lost(start, 0, f"nothing has come from it for {silence:.0f} s")
        else:
            return verdict
        assert verdict.failure
        return dataclasses.replace(verdict, objection=self._restarts.objection(verdict.failure))

    def _stop(self, start: Start, node: Node) -> None:
        """Node 0 then stays until the others have heard the verdict and left, since the store goes with it."""
        peers = self._peers
        assert peers
        peers.post()
        for number, seconds in TO_STOP:
            for rank in node.ranks:
                if number == signal.SIGKILL or not rank.note.fault:  # one that has failed is on its way out
                    rank.send_signal(number)
                    rank.send_signal(signal.SIGCONT)
            deadline = peers.now + seconds
            while node.runs and not peers.link.ended and peers.now < deadline:
                peers.tick()
                node.take_in(peers.link, peers.now)
        while not (self._place.node or peers.is_cut_off) and any(
            not peers.notes[name].has_left and peers.silence(name) < DOUBTFUL_SECONDS for name in start.names[1:]
        ):
            peers.tick()

    def _ending(self, verdict: Verdict, node: Node) -> Ending:
        """Every node exits with the same status."""
        ending = ending_of(verdict.failure.status if verdict.failure else 0, verdict.is_a_stall)
        if verdict.finding and not verdict.is_a_stall and not ((rank := node.culprit(verdict)) and rank.note.fault):
            return Ending("peer", ending.exit_code)
        return ending
