"""What the nodes must agree on before the script starts."""

import importlib.metadata
import itertools
import socket
from collections.abc import Sequence

from surefit.doctor.hardware import nvml, visibility
from surefit.findings import Finding, finding
from surefit.supervisor.nodes.layout import NodeLayout
from surefit.supervisor.nodes.status import Arrival
from surefit.supervisor.plan import LaunchPlan


def describe_arrival(plan: LaunchPlan, shape: NodeLayout, restarts: int, seed: int) -> Arrival:
    settings, place = plan.settings, shape.place
    if place.nodes == 1:
        return Arrival(0, socket.gethostname(), {}, shape.processes, shape.devices, restarts=restarts, seed=seed)
    terms = {
        "Surefit's version": importlib.metadata.version("surefit"),
        "`--nodes`": place.nodes,
        "the backend": shape.backend,
        "the kind of device": "GPU" if settings.expected_gpus else "CPU",
        "the number of devices": shape.devices if shape.backend == "jax" else "any",
        "`--off`": ",".join(sorted(set(settings.off) - {"cache", "doctor"})) or "not given",
        "`--restarts`": settings.restarts,
        "`--on-stall`": settings.on_stall or "stop",
        "`--checkpoint-dir`": "given" if settings.checkpoint_dir else "not given",
        "PYTHONHASHSEED": plan.environment.get("PYTHONHASHSEED") or "not set",
    }
    gpus = visibility.with_visibility(nvml.collect_driver(), plan.environment).gpus if settings.expected_gpus else ()
    return Arrival(
        place.node,
        socket.gethostname(),
        {name: str(value) for name, value in terms.items()},
        shape.processes,
        shape.devices,
        [gpu.uuid for gpu in gpus if gpu.is_visible and gpu.uuid],
        restarts,
        seed,
    )


def find_difference(arrivals: Sequence[Arrival]) -> Finding | None:
    """Node 0's comes first."""
    first = arrivals[0]
    for other in arrivals[1:]:
        if names := [name for name, value in first.terms.items() if other.terms.get(name) != value]:
            lines = (f"{name}: {first.terms[name]} on {first}, {other.terms.get(name)} on {other}" for name in names)
            return finding("nodes-disagree", f"{other} differs from node 0 in {names[0]}", seen="\n".join(lines))
    for one, other in itertools.combinations(arrivals, 2):
        if one.node != other.node and one.host == other.host and (shared := set(one.gpus) & set(other.gpus)):
            fix = "start one `surefit run` a host (`srun --ntasks-per-node 1`, `torchrun --nproc-per-node 1`), "
            fix += "or give each its own `--devices`"
            seen = f"{one} and {other} both have {', '.join(sorted(shared))}"
            return finding("nodes-disagree", "two nodes would use the same GPU", seen=seen, fix=fix)
    return None


def find_duplicate(arrivals: Sequence[Arrival]) -> Finding | None:
    for one, other in itertools.combinations(arrivals, 2):
        if one.node == other.node:
            return rank_taken(one.node, f"one is on {one.host}, and one on {other.host}")
    return None


def rank_taken(node: int, seen: str) -> Finding:
    fix = "give each host its own `--node-rank`, and each job its own port"
    return finding("nodes-disagree", f"there is more than one node {node}", seen=seen, fix=fix)
