"""What the nodes tell each other. A node has one note, which it keeps replacing."""

from dataclasses import dataclass, field
from typing import Literal

from surefit.findings import Finding
from surefit.supervisor.restarts import Failure
from surefit.watchdog.pulse import Pulse


@dataclass(frozen=True)
class Arrival:
    """Every release must be able to read this much of another's note, to say that they differ."""

    node: int
    host: str
    terms: dict[str, str]
    """What all nodes must have alike, by what to call it."""
    processes: int = 1
    devices: int = 1
    gpus: list[str] = field(default_factory=list)
    """The start of each one's UUID."""
    restarts: int = 0
    seed: int = 0
    """The job's if this node has been in it, or else a new one."""

    def __str__(self) -> str:
        return f"node {self.node} ({self.host})"


@dataclass(frozen=True)
class Start:
    """How the meeting ended, if well."""

    names: list[str]
    """Of the nodes' notes, in order. They are new at each meeting, so that no old note passes for a new one."""
    arrivals: list[Arrival]
    attempt: str
    port: int
    is_on_loopback: bool

    @property
    def eldest(self) -> Arrival:
        """Any other node, even node 0, may have replaced a lost one."""
        return max(self.arrivals, key=lambda arrival: arrival.restarts)

    def first_rank(self, node: int) -> int:
        return sum(arrival.processes for arrival in self.arrivals[:node])

    @property
    def size(self) -> int:
        return self.first_rank(len(self.arrivals))

    def describe(self, rank: int) -> str:
        node = max(node for node in range(len(self.arrivals)) if self.first_rank(node) <= rank)
        return f"rank {rank}" + f" on {self.arrivals[node]}" * (len(self.arrivals) > 1)


@dataclass(frozen=True)
class Fault:
    """A process has ended badly, or has raised an error and has yet to end."""

    failure: Failure
    cause: str
    """In a line."""
    frames: str = ""
    """The innermost few."""
    is_a_lost_peer: bool = False
    """Then the error only follows from another's."""


@dataclass(frozen=True)
class RankNote:
    rank: int
    state: Literal["working", "quiet", "stalled", "paused", "ended"] = "working"
    """A quiet process has long shown no work, but is where a script may wait for anything."""
    pulse: Pulse = Pulse()  # noqa: RUF009
    seconds: float = 0.0
    """Without progress."""
    waits_for: str | None = None
    is_at_its_exit: bool = False
    """It has finished the script. JAX then keeps it until the others have too."""
    fault: Fault | None = None


@dataclass(frozen=True)
class Verdict:
    failure: Failure | None = None
    """None if all went well."""
    culprit: RankNote | None = None
    finding: Finding | None = None
    """None where the job ended as a single process would have: all failed alike, or were asked to end."""
    is_a_stall: bool = False
    objection: str | None = None
    """To a restart."""


@dataclass
class NodeStatus:
    name: str
    arrival: Arrival
    beat: int = 0
    ranks: list[RankNote] = field(default_factory=list)
    asked_to_end: int | None = None
    """By this signal. Node 0 repeats any node's."""
    trouble: str | None = None
    """Why the node can't go on, through no fault of the script's."""
    has_left: bool = False

    # Only node 0 writes these.
    start: Start | None = None
    refusal: Finding | None = None
    verdict: Verdict | None = None
    """For a stall that is only reported, it goes again once the job moves."""
