"""What the launcher's doctor leaves to the script's process, which alone learns the backend."""

from dataclasses import dataclass, field
from typing import Any

from surefit.findings import Finding


@dataclass(frozen=True)
class Diagnosis:
    """The doctor's findings and limits that depend on the backend."""

    by_backend: dict[str, list[Finding]] = field(default_factory=dict)
    """The findings to report once Keras runs on that backend."""
    peer_fault: Finding | None = None
    """Why nothing should be copied straight from one GPU to another."""
    one_gpu_on: tuple[str, ...] = ()
    """The backends that can't avoid such copies on several GPUs."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Diagnosis":
        by_backend = {name: [Finding(**one) for one in found] for name, found in fields["by_backend"].items()}
        return cls(by_backend, fields["peer_fault"] and Finding(**fields["peer_fault"]), tuple(fields["one_gpu_on"]))
