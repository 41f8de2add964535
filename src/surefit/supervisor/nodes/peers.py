"""This node's view of the others: their newest notes, and how long each has been silent."""

import contextlib
import time
from dataclasses import dataclass

import msgspec

from surefit.supervisor.nodes.link import Link
from surefit.supervisor.nodes.status import Arrival, NodeStatus

LOST_SECONDS = 30.0
"""A node that is silent for this long is lost."""
DOUBTFUL_SECONDS = 5.0
"""Or for this long, if something else points to it."""
_SECONDS_BETWEEN_NOTES = 0.25
_SECONDS_BETWEEN_LOOKS = 0.1
_LONGEST_TICK = 2.0


@dataclass(frozen=True)
class _OfAnyRelease:
    name: str
    arrival: Arrival
    beat: int = 0
    has_left: bool = False


class Peers:
    def __init__(self, link: Link, own: NodeStatus, has_others: bool) -> None:
        self.link, self.own = link, own
        self.notes: dict[str, NodeStatus] = {}
        """By name. Node 0 has all others', and they only its."""
        self.now = 0.0
        """In seconds. It all but stands still while the launcher is suspended or busy, and so hears nothing."""
        self._has_others = has_others
        self._heard: dict[str, float] = {}
        self._posted, self._ticked = -_SECONDS_BETWEEN_NOTES, time.monotonic()

    def silence(self, name: str) -> float:
        return self.now - self._heard[name]

    def tick(self) -> None:
        """Waits a moment, and exchanges notes."""
        if self.now - self._posted >= _SECONDS_BETWEEN_NOTES:
            self.post()
        self.link.listen(_SECONDS_BETWEEN_LOOKS)
        earlier, self._ticked = self._ticked, time.monotonic()
        self.now += min(self._ticked - earlier, _LONGEST_TICK)
        texts, self.link.notes = self.link.notes, []
        for note in filter(None, map(_decode, texts)):
            if note.name not in self.notes or note.beat != self.notes[note.name].beat:
                self.notes[note.name], self._heard[note.name] = note, self.now

    def post(self) -> None:
        if self._has_others and self.link.port:
            self.own.beat += 1
            self._posted = self.now
            self.link.post(msgspec.json.encode(self.own).decode())

    @property
    def is_cut_off(self) -> bool:
        return bool(self.link.ended or self.link.troubles)


def _decode(text: str) -> NodeStatus | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=NodeStatus)
    with contextlib.suppress(msgspec.DecodeError):
        known = msgspec.json.decode(text, type=_OfAnyRelease)
        return NodeStatus(known.name, known.arrival, known.beat, has_left=known.has_left)
    return None
