"""Describes a job, which is a run of several processes on one host or on many, and finds its addresses."""

import socket
from dataclasses import dataclass

LEFT_THE_JOB = "has ended its script, and this process still needs it"
MISJUDGED = "processes-misjudged"
"""The code of the finding with which a process says that the launcher has guessed wrong."""


@dataclass(frozen=True)
class Member:
    """One process's rank in the job, and how it reaches the others. The launcher fills it in."""

    backend: str
    rank: int
    size: int
    """How many processes the job has, on all hosts."""
    local_rank: int
    """The process's position on its host. On torch, that is its device's too."""
    node: int
    nodes: int
    host: str
    port: int
    """The port on `host` of torch's store, which the launcher has started, or of rank 0's JAX coordinator."""
    attempt: str
    """A token that is new at each start of the script and the same in all processes. It prefixes the store's keys."""
    seed: int
    """A random seed below 2**31, the same in all processes."""
    is_on_loopback: bool
    """Whether the whole job is on this machine, so that nothing may listen beyond it."""
    devices: int = 0
    """How many devices the job has, on all hosts."""
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def route_to(host: str, port: int) -> tuple[str, str]:
    """The addresses at the two ends of the route to `host`: this machine's and that host's."""
    family, kind, _, _, found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(found)  # which sends nothing
        return str(probe.getsockname()[0]), str(found[0])


def listen(host: str, port: int, is_on_loopback: bool) -> socket.socket:
    """Opens a server socket. Beyond loopback it is on every interface, as a host's own name may resolve otherwise."""
    if is_on_loopback:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
