"""What a rule returns: a finding, and what `surefit run` may do about it."""

from dataclasses import dataclass, field

from surefit.findings import Finding


@dataclass(frozen=True)
class Remedy:
    """A change to the script's environment that is safe to make unasked."""

    did: str
    """The finding's action, once the remedy is applied."""
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables to set. If the user has given one of them another value, the remedy is not applied."""
    search_paths: dict[str, str] = field(default_factory=dict)
    """A folder to put at the end of a variable such as PATH, so that the user's own entries still come first."""
    without_gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Advice:
    """A finding, and the remedy that `surefit run` may apply for it."""

    finding: Finding
    remedy: Remedy | None = None
    backend: str | None = None
    """The only Keras backend that it concerns, if there is one. A run on another isn't told of it."""
