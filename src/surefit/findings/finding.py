from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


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
