"""Rules for the host: whether its driver answers, its memory, and what NCCL needs of it."""

from collections.abc import Iterator

from surefit.doctor.advice import Advice, Remedy
from surefit.doctor.snapshot import Snapshot
from surefit.findings import finding, plural, size

_LEAST_SHARED_BYTES = 256 << 20  # Docker's default is 64 MiB
_LEAST_MEMORY_BYTES = 4 << 30  # a framework with CUDA's libraries takes much of that before any data


def missing_driver(snapshot: Snapshot) -> Iterator[Advice]:
    """No GPU can be used, and why."""
    driver, host = snapshot.driver, snapshot.host
    on_the_bus = f"{plural(len(host.pci_gpus), 'NVIDIA GPU')} on the PCI bus"
    seen = f"{on_the_bus}; {driver.error or 'the driver lists none'}"
    if driver.error == "NVML_ERROR_LIB_RM_VERSION_MISMATCH":
        seen = f"{driver.error}; the loaded module is {host.kernel_driver or 'of another version'}"
        yield Advice(finding("driver-library-mismatch", "the driver's libraries don't match its module", seen=seen))
    elif snapshot.gpus:
        return
    elif permitted := sum(gpu.is_permitted for gpu in driver.gpus):
        seen = f"CUDA_VISIBLE_DEVICES hides the driver's {plural(permitted, 'GPU')}"
        yield Advice(finding("no-gpu", "no GPU is visible", seen=seen, fix="unset CUDA_VISIBLE_DEVICES to use them"))
    elif driver.gpus:
        seen = f"this process has no permission to use the driver's {plural(len(driver.gpus), 'GPU')}"
        fix = "ask the scheduler for a GPU, or the administrator for access to /dev/nvidia*"
        yield Advice(finding("no-gpu", "no GPU is visible", seen=seen, fix=fix))
    elif snapshot.fallen_devices:  # the driver isn't at fault, and the rules for GPUs tell what is
        return
    elif host.is_container and (host.pci_gpus or host.kernel_driver):
        seen += f"; {plural(len(host.device_nodes), 'device')} of the driver in /dev"
        yield Advice(finding("container-without-gpu", "this container can't reach the host's GPUs", seen=seen))
    elif host.pci_gpus or driver.error == "NVML_ERROR_TIMEOUT":
        yield Advice(finding("driver-not-answering", "no NVIDIA driver answers", seen=seen))
    else:
        yield Advice(finding("no-gpu", "there is no NVIDIA GPU or driver", seen=seen))


def missing_fabric_manager(snapshot: Snapshot) -> Iterator[Advice]:
    """NVSwitch needs a service, which a container can't see."""
    host = snapshot.host
    has_been_tried = any(probe.outcome != "skipped" and not probe.is_remembered for probe in snapshot.probes)
    if host.has_nvswitch and host.has_fabric_manager is False and not host.is_container and not has_been_tried:
        seen = "the machine has NVSwitch, and no nv-fabricmanager process"
        yield Advice(finding("fabric-manager-not-running", "CUDA is unlikely to start", seen=seen))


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
        seen = f"{size(limit)}, by the control group's limit" if limit == host.memory_limit_bytes else size(limit)
        yield Advice(finding(code, "the host has little memory for a GPU run", seen=seen, severity="warning"))
    if snapshot.gpus and host.address_space_limit_bytes:
        summary = "CUDA reserves far more address space than it uses, and that is limited"
        seen, fix = f"`ulimit -v` is {size(host.address_space_limit_bytes)}", "run `ulimit -v unlimited` first"
        yield Advice(finding(code, summary, seen=seen, fix=fix, severity="warning"))
    if host.oom_kills:
        seen = f"{plural(host.oom_kills, 'kill')} in this control group"
        yield Advice(finding(code, "the kernel has killed processes here for their memory", seen=seen, severity="info"))


DRIVER_RULES = (missing_driver, missing_fabric_manager)
"""Apart from the others, since these apply to a wheel too."""
RULES = (small_shared_memory, missing_interface, memory_limits)
