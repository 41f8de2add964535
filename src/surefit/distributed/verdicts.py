"""Compares what the processes send to a consistency check. It runs in rank 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from surefit.distributed import sketches
from surefit.distributed.sketches import Sketch

ROUNDING = 1e-5
TOPICS = {"versions": "versions", "call": "Keras call", "model": "model", "weights": "weights", "data": "data"}
"""The topics that are compared and their titles, in the order in which one explains the next."""
_DIFFERENCES_SHOWN = 4

Terms = dict[str, dict[str, Sketch]]
"""The sketches to compare, by topic and then by name."""


class RankReport(NamedTuple):
    """What one process sends to a consistency check."""

    terms: Terms
    may_part: bool = False
    """Whether the process could make its call alone, as one that doesn't train."""
    flags: Sequence[bool] = ()
    draws: int = 0
    """The checksum of its random generators."""


class Verdict(NamedTuple):
    """The result of a consistency check, which every process gets."""

    topic: str = ""
    """The topic of the first difference, if there is one."""
    rank: int = 0
    seen: str = ""
    parting: Sequence[int] = ()
    """The ranks that make their call alone."""
    flags: Sequence[bool] = ()
    """The processes' flags. Each is set if any process has set it."""
    draws_differ: bool = False


def judge(sent: list[Any], drift: float) -> Verdict:
    notes = [RankReport(*note) for note in sent]
    verdict = _first_difference([note.terms for note in notes], drift)
    if not verdict:
        flags = list(map(any, zip(*(note.flags for note in notes), strict=True)))
        return Verdict(flags=flags, draws_differ=len({note.draws for note in notes}) > 1)
    parting = [rank for rank, note in enumerate(notes) if note.may_part and verdict.topic != "versions"]
    # A call that only one process makes is nearly always rank 0's, whose next call then is the others'.
    return verdict._replace(parting=[0] if verdict.topic == "call" and 0 in parting else parting)


def _first_difference(notes: list[Terms], drift: float) -> Verdict | None:
    for topic in TOPICS:
        tolerance = drift if topic == "weights" else ROUNDING
        for rank, note in enumerate(notes):
            if topic not in note or topic not in notes[0]:
                continue
            ours, theirs = notes[0][topic], note[topic]
            lines = []
            for name in {**ours, **theirs}:
                if pair := sketches.difference(ours.get(name), theirs.get(name), tolerance):
                    lines.append(f"{name}: {pair[0]} in rank 0, and {pair[1]} in rank {rank}")
            if lines:
                more = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"] if len(lines) > _DIFFERENCES_SHOWN else []
                return Verdict(topic, rank, "\n".join([*lines[:_DIFFERENCES_SHOWN], *more]))
    return None
