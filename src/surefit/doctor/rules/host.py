"""Rules for the host: whether its driver answers, its memory, and what NCCL needs of it."""

from collections.abc import Iterator

from surefit.doctor.advice import Advice, Remedy
from surefit.doctor.rules.words import size
from surefit.doctor.snapshot import Snapshot
from surefit.findings import finding, plural

_LEAST_SHARED_BYTES = 256 << 20  # Docker's default is 64 MiB
_LEAST_MEMORY_BYTES = 4 << 30  # a framework with CUDA's libraries takes much of that before any data


def small_shared_memory(snapshot: Snapshot) -> Iterator[Advice]:
    """NCCL's buffers between GPUs may not fit in /dev/shm."""
    shared, is_unused = snapshot.host.shm_bytes, snapshot.software.variables.get("NCCL_SHM_DISABLE") == "1"
    if len(snapshot.gpus) > 1 and shared is not None and shared < _LEAST_SHARED_BYTES and not is_unused:
        seen = f"{size(shared)}, for {plural(len(snapshot.gpus), 'GPU')}"
        found = finding("dev-shm-too-small", "/dev/shm may be too small for NCCL", seen=seen, severity="warning")
        yield Advice(found, Remedy("kept NCCL out of shared memory", {"NCCL_SHM_DISABLE": "1"}))


def _selects(setting: str, interface: str) -> bool:
    """Whether NCCL_SOCKET_IFNAME selects `interface`. It lists prefixes, which `=` makes exact and `^` excludes."""
    listed = setting.removeprefix("^")
    names = [name.partition(":")[0] for name in listed.removeprefix("=").split(",") if name]
    is_listed = interface in names if listed.startswith("=") else interface.startswith(tuple(names))
    return is_listed != setting.startswith("^")


def missing_interface(snapshot: Snapshot) -> Iterator[Advice]:
    """NCCL starts over a socket even on one machine, and finds no interface for it."""
    up, setting = snapshot.host.interfaces, snapshot.host.nccl_interfaces
    if len(snapshot.gpus) > 1 and up is not None and not any(not setting or _selects(setting, name) for name in up):
        seen = f"up: {', '.join(up) or 'none'}; NCCL_SOCKET_IFNAME: {setting or 'not set'}"
        remedy = Remedy("pointed NCCL at the loopback interface", {"NCCL_SOCKET_IFNAME": "lo"}) if "lo" in up else None
        yield Advice(finding("nccl-wrong-socket-interface", "NCCL has no network interface", seen=seen), remedy)


def memory_limits(snapshot: Snapshot) -> Iterator[Advice]:
    """The run may be killed for its memory, or be refused it."""
    host, code = snapshot.host, "host-ram-exhausted"
    limit = min(filter(None, (host.memory_limit_bytes, host.memory_bytes)), default=None)
    if snapshot.gpus and limit and limit < _LEAST_MEMORY_BYTES:
        seen = f"{size(limit)}" + ", by the control group's limit" * (limit == host.memory_limit_bytes)
        yield Advice(finding(code, "the host has little memory for a GPU run", seen=seen, severity="warning"))
    if snapshot.gpus and host.address_space_limit_bytes:
        summary = "CUDA reserves far more address space than it uses, and that is limited"
        seen, fix = f"`ulimit -v` is {size(host.address_space_limit_bytes)}", "run `ulimit -v unlimited` first"
        yield Advice(finding(code, summary, seen=seen, fix=fix, severity="warning"))
    if host.oom_kills:
        seen = f"{plural(host.oom_kills, 'kill')} in this control group"
        yield Advice(finding(code, "the kernel has killed processes here for their memory", seen=seen, severity="info"))


RULES = (small_shared_memory, missing_interface, memory_limits)
