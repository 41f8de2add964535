"""How findings spell GPUs, and what is only remembered."""

from collections.abc import Iterable
from dataclasses import replace

from surefit.findings import Finding


def gpu_names(indices: Iterable[int]) -> str:
    return " and ".join(f"GPU {index}" for index in indices)


def as_remembered(found: Finding, options: str = "") -> Finding:
    """Marks a finding as from an earlier probe. `options` are those with which the doctor repeats the probe."""
    return replace(
        found,
        evidence=f"{found.evidence}; remembered from an earlier `surefit doctor`",
        fix=f"`surefit doctor{options}` tries again, and a pass clears this. If it fails again: {found.fix}",
    )
