"""What programs print, and what it means. The data is in signatures/ and clues.toml.

Patterns are RE2, ignore case, and any one must match. A space stands for any white space, so write `\\x20` inside
brackets, and `\\W*` for a quotation mark, which JSON escapes. Avoid anchors, and `.*`, which doubles the automaton.
Match the words that stay the same across releases, and enough of them that no other message has them. Name one cause
only if the words prove it; a line that several causes end in names them all.

Each `[[signature.case]]` is a `Reading`, whose `severity` and `summary` replace the catalogue's. `then` counts from the
line's third occurrence if it repeats. `if_training_goes_on` is short for a last case, in which the line is only
information; its value is the summary. With `per_device`, patterns and clues must end with the PCI address, and the
first 200 matches count. Each pattern and case needs a sample that gives exactly its `causes`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import rtoml

from surefit.findings.finding import Severity

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Reading:
    """What a line means in a log that has all the clues of `when`, none of `unless`, and those of `then` later on."""

    causes: Sequence[str] = ()
    """The causes to name, most likely first. With none, the line is too vague and is only pointed out."""
    also: Sequence[str] = ()
    """Causes that can lead to this line too. If another line names one first, this is its consequence."""
    when: Sequence[str] = ()
    unless: Sequence[str] = ()
    then: Sequence[str] = ()
    severity: Severity | None = None
    summary: str = ""
    note: str = ""
    """What to make of a line that names no cause. With no note either, the line is passed over."""
    samples: Sequence[str] = ()


@dataclass(frozen=True)
class Signature:
    """The patterns of one message that a program prints, and what it can mean."""

    patterns: Sequence[str]
    readings: Sequence[Reading]
    """The meanings, of which the first that suits the log holds. The last suits any."""
    role: Literal["failure", "symptom", "warning"] = "failure"
    """A symptom is a failure that nearly any other can lead to. After a warning the program goes on, unless raised."""
    per_device: bool = False
    """Whether each PCI address is read on its own, with only the clues that name it."""

    @property
    def can_name_a_cause(self) -> bool:
        return any(reading.causes for reading in self.readings)


@functools.cache
def clues() -> dict[str, str]:
    return _read(_FOLDER / "clues.toml")


@functools.cache
def signatures() -> list[Signature]:
    paths = sorted((_FOLDER / "signatures").glob("*.toml"))
    return [_signature(**entry) for path in paths for entry in _read(path)["signature"]]


def patterns() -> list[str]:
    return [*clues().values(), *(pattern for signature in signatures() for pattern in signature.patterns)]


def device_patterns() -> set[str]:
    """The patterns that name a PCI address, of which a kernel's log has many."""
    found = set[str]()
    for signature in signatures():
        if signature.per_device:
            found.update(signature.patterns)
            found.update(clues()[name] for reading in signature.readings for name in (*reading.when, *reading.unless))
    return found


def later_patterns() -> set[str]:
    """The patterns of the clues whose last occurrence matters."""
    return {clues()[name] for signature in signatures() for reading in signature.readings for name in reading.then}


def _read(path: Path) -> dict[str, Any]:
    return rtoml.loads(path.read_text(encoding="utf-8"))


def _signature(
    patterns: Sequence[str],
    case: Sequence[dict[str, Any]] = (),
    role: Any = "failure",
    per_device: bool = False,
    if_training_goes_on: str = "",
    **otherwise: Any,
) -> Signature:
    readings, usual = [Reading(**reading) for reading in case], Reading(**otherwise)
    if summary := if_training_goes_on:
        went_on = Reading(
            usual.causes[:1], unless=["crashed"], then=["training-goes-on"], severity="info", summary=summary
        )
        readings.append(went_on)
    return Signature(patterns, [*readings, usual], role, per_device)
