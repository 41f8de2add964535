"""Finds which node of how many this is: from the command line, or else from torchrun or SLURM."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from surefit.protocol.job import address

_LOOPBACK = "127.0.0.1"
_SLURM_PORTS = range(20000, 30000)  # below those that Linux hands out
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):([0-9]{1,5})", re.ASCII)
_FIRST_OF_A_RANGE = re.compile(r"\[([^,\-\]]*)[^\]]*\]")


@dataclass(frozen=True)
class ClusterSpec:
    """How many nodes the job has, which of them this is, and where their coordinator listens."""

    nodes: int = 1
    node: int = 0
    host: str = _LOOPBACK
    port: int = 0
    """The coordinator's port on `host`. 0 takes any."""
    named_by: str = "--nodes"

    @property
    def coordinator(self) -> str:
        return address(self.host, self.port)

    @property
    def is_on_loopback(self) -> bool:
        """Whether `host` is a loopback address. A name isn't looked up: on Debian a host's own means 127.0.1.1."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def find_place(
    nodes: int | None, node: int | None, coordinator: str | None, environment: Mapping[str, str]
) -> ClusterSpec:
    """This node's `ClusterSpec`. Each flag replaces what the environment says of it. Raises ValueError."""
    named_by, given = "--nodes", (nodes, node, coordinator)
    if nodes == 1 and not node:
        return ClusterSpec()
    if None in given and (found := _from_torchrun(environment) or _from_slurm(environment)):
        named_by = found[0] if nodes is None else named_by
        nodes, node = found[1] if nodes is None else nodes, found[2] if node is None else node
        coordinator = found[3] if coordinator is None else coordinator
    elif given == (None, None, None):
        return ClusterSpec()
    if nodes is not None and node is not None and node >= nodes:
        raise ValueError(f"the node rank must be below the number of nodes, {nodes}; got {node}")
    if nodes is None or node is None or coordinator is None:
        raise ValueError("several hosts need all of `--nodes N`, `--node-rank R` and `--coordinator HOST:PORT`")
    match = _ADDRESS.fullmatch(coordinator)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise ValueError(f"the coordinator must be node 0's HOST:PORT, such as gpu01:29400; got {coordinator!r}")
    host = match[1] or match[2]
    return ClusterSpec(nodes, node, _LOOPBACK if host.lower() == "localhost" else host, int(match[3]), named_by)


def _from_torchrun(environment: Mapping[str, str]) -> tuple[str, int, int, str] | None:
    if "TORCHELASTIC_RUN_ID" not in environment or (tasks := _number(environment, "WORLD_SIZE")) < 2:
        return None
    port = _number(environment, "MASTER_PORT") + (environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    is_one_host = environment.get("LOCAL_WORLD_SIZE") == str(tasks)
    host = _LOOPBACK if is_one_host else environment.get("MASTER_ADDR", "")
    return "torchrun", tasks, _number(environment, "RANK"), address(host, port)


def _from_slurm(environment: Mapping[str, str]) -> tuple[str, int, int, str] | None:
    """The tasks of an `srun` step. A batch script's own command has no step, and runs alone, as does one in a shell."""
    if not {"SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS"} <= environment.keys() or "SLURM_PTY_PORT" in environment:
        return None
    if (tasks := _number(environment, "SLURM_STEP_NUM_TASKS")) < 2:
        return None
    first = _FIRST_OF_A_RANGE.sub(r"\1", environment["SLURM_STEP_NODELIST"]).partition(",")[0]
    host = _LOOPBACK if environment.get("SLURM_STEP_NUM_NODES") == "1" else first
    # The stride keeps the steps of neighbouring jobs apart.
    serial = 101 * _number(environment, "SLURM_JOB_ID") + _number(environment, "SLURM_STEP_ID")
    port = _SLURM_PORTS[serial % len(_SLURM_PORTS)]
    return "SLURM", tasks, _number(environment, "SLURM_PROCID"), address(host, port)


def _number(environment: Mapping[str, str], name: str) -> int:
    if not (text := environment.get(name, "")).isdecimal():
        raise ValueError(f"expected a number in {name}; got {text!r}. `--nodes 1` runs this host alone")
    return int(text)
