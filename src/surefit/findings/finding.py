"""The `Finding`, and its text for a terminal."""

import re
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Finding:
    """One thing that Surefit noticed about a run."""

    code: str
    """The cause's name in the catalogue. It never changes."""
    severity: Severity
    summary: str
    evidence: str
    """What was seen."""
    fix: str
    """What the user can do."""
    action: str = ""
    """What Surefit did about it, if anything."""


class RefusalError(ValueError):
    """Raised when Surefit is asked for something that it can't start."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.summary} ({finding.evidence}); {finding.fix}")
        self.finding = finding


def plain(text: str) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    line = " ".join(_COLOUR.sub("", text).split())
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count >> 20} MiB"


def describe_error(error: BaseException) -> str:
    text = plain(f"{type(error).__name__}: {error}")
    return text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "..."


def block(heading: str, **details: str) -> str:
    """A heading, and under it each line of the details that aren't empty, with the detail's name beside its first."""
    lines = [
        f"  {'' if number else label:<6}{plain(line)}"
        for label, text in details.items()
        for number, line in enumerate(filter(str.strip, text.split("\n")))
    ]
    return "\n".join([plain(heading), *lines])


def render(finding: Finding) -> str:
    heading = f"{finding.severity}[{finding.code}]: {finding.summary}"
    more = f"surefit explain {finding.code}"
    return block(heading, seen=finding.evidence, did=finding.action, fix=finding.fix, more=more)
