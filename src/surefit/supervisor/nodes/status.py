"""The statuses that the nodes exchange. A node has one, which it keeps replacing."""

from dataclasses import dataclass, field
from typing import Literal

from surefit.findings import Finding
from surefit.supervisor.restarts import Failure
from surefit.watchdog.pulse import Pulse


@dataclass(frozen=True)
class Arrival:
    """What a node says of itself at the rendezvous. Every release must be able to read it, to say that they differ."""

    node: int
    host: str
    options: dict[str, str]
    """What all nodes must have alike, by what to call it."""
    processes: int = 1
    devices: int = 1
    gpus: list[str] = field(default_factory=list)
    """The start of each GPU's UUID."""
    restarts: int = 0
    seed: int = 0
    """The job's seed if this node has been in it, or else a new one."""

    def __str__(self) -> str:
        return f"node {self.node} ({self.host})"


@dataclass(frozen=True)
class JobInfo:
    """The job that a rendezvous has formed: its nodes in order, and where their processes connect."""

    names: list[str]
    """The keys of the nodes' statuses. They are new at each rendezvous, so that no old status passes for a new one."""
    arrivals: list[Arrival]
    attempt: str
    port: int
    is_on_loopback: bool

    @property
    def oldest_node(self) -> Arrival:
        """The node with the most restarts. Any other, even node 0, may have replaced a lost one."""
        return max(self.arrivals, key=lambda arrival: arrival.restarts)

    def first_rank(self, node: int) -> int:
        return sum(arrival.processes for arrival in self.arrivals[:node])

    @property
    def size(self) -> int:
        return self.first_rank(len(self.arrivals))

    def describe(self, rank: int) -> str:
        node = max(node for node in range(len(self.arrivals)) if self.first_rank(node) <= rank)
        return f"rank {rank} on {self.arrivals[node]}" if len(self.arrivals) > 1 else f"rank {rank}"

    def describe_ranks(self, node: int) -> str:
        first, last = self.first_rank(node), self.first_rank(node + 1) - 1
        return f"rank {first}" if first == last else f"ranks {first} to {last}"


@dataclass(frozen=True)
class Fault:
    """The failure of a process that has ended badly, or has raised an error and has yet to end."""

    failure: Failure
    cause: str
    """What happened, in a line."""
    frames: str = ""
    """The innermost few frames of its stack."""
    is_a_lost_peer: bool = False
    """Whether the error only follows from another process's."""


@dataclass(frozen=True)
class RankStatus:
    """What one of the script's processes is doing."""

    rank: int
    state: Literal["working", "quiet", "stalled", "paused", "ended"] = "working"
    """Its activity. A quiet process has long shown no work, but is where a script may wait for anything."""
    pulse: Pulse = Pulse()  # noqa: RUF009
    seconds: float = 0.0
    """The time without progress."""
    waits_for: str | None = None
    is_at_its_exit: bool = False
    """Whether it has finished the script. JAX then keeps it until the others have too."""
    fault: Fault | None = None


@dataclass(frozen=True)
class Verdict:
    """Node 0's decision on how the job has ended, or that it has stalled."""

    failure: Failure | None = None
    """The job's failure. None if all went well."""
    culprit: RankStatus | None = None
    finding: Finding | None = None
    """What to report. None where the job ended as one process would have: all failed alike, or were asked to end."""
    is_a_stall: bool = False
    ends_job: bool = True
    """False for a stall that is only reported."""
    give_up_reason: str | None = None
    """Why not to restart."""


@dataclass
class NodeStatus:
    """All that one node tells the others."""

    name: str
    arrival: Arrival
    beat: int = 0
    ranks: list[RankStatus] = field(default_factory=list)
    asked_to_end: int | None = None
    """The signal that asked this node to end. Node 0 repeats any node's."""
    error: str | None = None
    """Why the node can't go on, through no fault of the script's."""
    has_left: bool = False

    # Only node 0 writes these.
    job: JobInfo | None = None
    refusal: Finding | None = None
    verdict: Verdict | None = None
    """The job's verdict. For a stall that is only reported, it goes again once the job moves."""
