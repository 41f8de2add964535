"""The nodes wait for each other before the script starts, anew for each attempt."""

import secrets
import time
from collections.abc import Callable

from surefit.findings import Finding, RefusalError, finding
from surefit.protocol.job import listen
from surefit.protocol.journal import say
from surefit.supervisor.nodes.layout import NodeLayout
from surefit.supervisor.nodes.peers import DOUBTFUL_SECONDS, LOST_SECONDS, Peers
from surefit.supervisor.nodes.status import NodeStatus, Start
from surefit.supervisor.nodes.terms import find_difference, find_duplicate, rank_taken
from surefit.supervisor.signals import SignalRelay

ARRIVAL_SECONDS, LEAST_ARRIVAL_SECONDS = 300.0, 30.0
_SECONDS_BEFORE_SAYING_SO = 15.0
_SECONDS_TO_HEAR_A_REFUSAL = 10.0
_SECONDS_BETWEEN_TRIES = 0.5


class AgentError(Exception):
    """The agent can't do its work on this host."""


class Rendezvous:
    """`connect` ends the agent that it last started, if any, and starts another."""

    def __init__(
        self, shape: NodeLayout, connect: Callable[[], Peers], signals: SignalRelay, stall_after: float | None
    ) -> None:
        self._shape, self._place, self._connect, self._signals = shape, shape.place, connect, signals
        self._limit = max(stall_after, LEAST_ARRIVAL_SECONDS) if stall_after else ARRIVAL_SECONDS
        self._has_said_so = False

    def hold(self) -> Start | None:
        """None if the job was asked to end first."""
        return self._attend() if self._place.node else self._host(self._connect())

    def _host(self, peers: Peers) -> Start | None:
        place, own, opened, unambiguous = self._place, peers.own, 0.0, 0.0
        while True:
            peers.tick()
            self._check_agent(peers)
            notes = [note for name, note in peers.notes.items() if peers.silence(name) < DOUBTFUL_SECONDS]
            if self._is_asked_to_end(peers, notes):
                self._let_all_hear(peers, len(notes))
                return None
            if peers.link.port is None:
                opened = unambiguous = peers.now
                continue
            notes = [own, *sorted((note for note in notes if not note.has_left), key=lambda note: note.arrival.node)]
            arrivals = [note.arrival for note in notes]
            missing = sorted(set(range(place.nodes)) - {arrival.node for arrival in arrivals})
            # A node that was killed and started again is there twice, until its old note has gone silent.
            if not (duplicate := find_duplicate(arrivals)):
                unambiguous = peers.now
            own.refusal = find_difference(arrivals) or (
                duplicate if peers.now - unambiguous > DOUBTFUL_SECONDS + 1 else None
            )
            if own.refusal:
                self._let_all_hear(peers, max(len(notes), place.nodes) - 1)
            elif missing and self._has_waited_enough(peers.now - opened, missing):
                own.refusal = self._never_arrived(missing, f"node 0 listens at {place.coordinator}")
                self._let_all_hear(peers, len(notes) - 1)
            elif not missing and not duplicate:
                names, port = [note.name for note in notes], self._scripts_port(peers.link.port)
                own.start = Start(names, arrivals, secrets.token_hex(8), port, place.is_on_loopback)
                peers.post()
                return own.start
            if own.refusal:
                raise RefusalError(own.refusal)

    def _attend(self) -> Start | None:
        """The store that answers may still be the last attempt's. It goes, and then node 0 starts another."""
        peers, waited, left_out = self._connect(), 0.0, 0.0
        seen = f"nothing answers at {self._place.coordinator}"
        while True:
            before = peers.now
            peers.tick()
            waited += peers.now - before
            first = next(iter(peers.notes.values()), None)
            is_heard = first is not None and peers.silence(first.name) < LOST_SECONDS
            if first and first.start and peers.own.name in first.start.names:
                return first.start
            if self._is_asked_to_end(peers, [first] if first and not first.start else []):
                return None
            if first and first.refusal:
                raise RefusalError(first.refusal)
            if "failed" in peers.link.troubles or (peers.link.ended and peers.link.ended.status > 0):
                raise AgentError(peers.link.describe_end())
            if peers.is_cut_off or (first and not is_heard):
                seen = f"what listens at {self._place.coordinator} is no node 0 on {self._shape.backend}, or has ended"
                time.sleep(_SECONDS_BETWEEN_TRIES)
                peers, waited, left_out = self._connect(), waited + _SECONDS_BETWEEN_TRIES, 0.0
            elif first and not first.start:
                continue  # node 0 keeps the time, and knows who is missing
            elif first and not first.verdict:
                left_out += peers.now - before
                if left_out > LOST_SECONDS + DOUBTFUL_SECONDS:  # else this node may be a lost one, started again
                    seen = f"the job at {self._place.coordinator} is running without this one"
                    raise RefusalError(rank_taken(self._place.node, seen))
            elif not first and self._has_waited_enough(waited, [0]):
                raise RefusalError(self._never_arrived([0], seen))

    def _check_agent(self, peers: Peers) -> None:
        if reason := peers.link.troubles.get("cannot-listen") if self._place.nodes > 1 else None:
            summary = f"node 0 can't listen at {self._place.coordinator}"
            raise RefusalError(finding("coordinator-unusable", summary, seen=reason))
        if peers.is_cut_off and not self._signals.asked_to_end:
            raise AgentError(peers.link.describe_end())

    def _is_asked_to_end(self, peers: Peers, notes: list[NodeStatus]) -> bool:
        for number in filter(None, (note.asked_to_end for note in notes)):
            self._signals.pass_on_ask(number)
        peers.own.asked_to_end = self._signals.asked_to_end
        return bool(self._signals.asked_to_end)

    def _let_all_hear(self, peers: Peers, count: int) -> None:
        deadline = peers.now + _SECONDS_TO_HEAR_A_REFUSAL
        while sum(note.has_left for note in peers.notes.values()) < count and peers.now < deadline:
            if peers.is_cut_off:
                return
            peers.tick()

    def _has_waited_enough(self, seconds: float, missing: list[int]) -> bool:
        if seconds > _SECONDS_BEFORE_SAYING_SO and not self._has_said_so:
            self._has_said_so = True
            say(f"surefit: waiting up to {self._limit:.0f} s for {_name(missing)} at {self._place.coordinator}")
        return seconds > self._limit

    def _never_arrived(self, missing: list[int], seen: str) -> Finding:
        return finding("peer-never-arrived", f"{_name(missing)} didn't arrive within {self._limit:.0f} s", seen=seen)

    def _scripts_port(self, stores_port: int) -> int:
        """On torch the script's processes share the launcher's store. JAX's rank 0 starts a service of its own."""
        if self._shape.backend == "torch":
            return stores_port
        with listen(self._place.host, 0, self._place.is_on_loopback) as probe:
            return int(probe.getsockname()[1])


def _name(nodes: list[int]) -> str:
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes))}"
