"""Describes a job, which is a run of several processes on one host or on many, and finds its addresses."""

import contextlib
import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
    folder: str = ""
    """A private folder that this host's processes share."""
    is_held: bool = False
    """Whether it waits at the `Gate` before the script's first line, and not only once it has imported Keras."""
    has_share_of_cores: bool = False
    """Whether the launcher has set OMP_NUM_THREADS."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def gate(self) -> "Gate | None":
        return Gate(Path(self.folder, "gate")) if self.folder and self.nodes == 1 else None


@dataclass(frozen=True)
class Gate:
    """Where the other processes of a job on one host wait until rank 0 has imported Keras.

    Only then is it certain that the script can run as a job. If it can't, rank 0 goes on alone, and the launcher ends
    the others before they have done anything twice. It opens earlier if the script asks how large its job is.
    """

    path: Path

    def decide(self, decision: Literal["open", "closed"]) -> None:
        """Records the decision, unless there is one."""
        with contextlib.suppress(FileExistsError, FileNotFoundError):  # a detached child may outlive the folder
            self.path.symlink_to(decision)  # a link appears whole or not at all

    def decision(self) -> str | None:
        return str(self.path.readlink()) if self.path.is_symlink() else None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def route_to(host: str, port: int) -> tuple[str, str]:
    """The addresses at the two ends of the route to `host`: this machine's and that host's."""
    family, kind, _, _, found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(found)  # which sends nothing
        return str(probe.getsockname()[0]), str(found[0])


def listening_address(host: str) -> str | None:
    """This machine's address at which other hosts reach it as `host`, or None if that can't be told.

    It can't behind NAT, nor where a name means loopback, as a host's own does on Debian and for that host alone.
    """
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError:
        return None
    for family, kind, _, _, where in sorted(found, key=lambda one: one[0] != socket.AF_INET):
        own = str(where[0])
        if _is_an_address(host) or not (ipaddress.ip_address(own).is_loopback or own.startswith("fe80:")):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(where)
                return own
    return None


def _is_an_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def listen(host: str, port: int) -> socket.socket:
    """Opens a server socket at the `listening_address` of `host`. Without one, it is on every interface."""
    if own := listening_address(host):
        return socket.create_server((own, port), family=socket.AF_INET6 if ":" in own else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
