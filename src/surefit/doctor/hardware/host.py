"""Collects facts of the host and its PCI bus from /proc, /sys and /dev, and the GPUs' faults from the kernel's log."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from surefit.doctor.checks import Checks
from surefit.doctor.hardware import cuda_cache, memory, pci
from surefit.doctor.hardware.files import text
from surefit.doctor.machine import Host, PciGpu

_INTERFACE_IS_UP = 0x1


def collect_host(root: Path, environment: Mapping[str, str], checks: Checks) -> Host:
    attempt = checks.attempt
    cpu = attempt("the CPU", lambda: _first_cpu(root), "")
    gpus: tuple[PciGpu, ...] = attempt("the PCI bus", lambda: pci.pci_gpus(root), ())
    has_nvswitch = attempt("for NVSwitch", lambda: any(root.glob("proc/driver/nvidia-nvswitch/devices/*")), False)
    return Host(
        boot=attempt("the boot id", lambda: text(root / "proc/sys/kernel/random/boot_id")[:8] or None, None),
        cpu_vendor=_first_match(r"vendor_id\s*: (\S+)", cpu),
        is_wsl=attempt("for WSL", lambda: "microsoft" in text(root / "proc/sys/kernel/osrelease").lower(), False),
        is_container=attempt("for a container", lambda: _is_container(root, environment), False),
        is_virtual="hypervisor" in cpu.split(),
        iommu_options=attempt("the kernel's command line", lambda: _iommu_options(root), ()),
        pci_gpus=gpus,
        acs_redirects=attempt("ACS", lambda: pci.acs_redirects(root, gpus), {}),
        has_nvswitch=has_nvswitch,
        has_fabric_manager=attempt("Fabric Manager", lambda: has_nvswitch and _runs_fabric_manager(root), None),
        kernel_driver=attempt("the kernel's driver", lambda: _kernel_driver(root), None),
        device_nodes=attempt("/dev", lambda: _device_nodes(root), ()),
        can_write_cuda_cache=attempt("the CUDA cache", lambda: cuda_cache.is_writable(environment), None),
        shm_bytes=attempt("/dev/shm", lambda: memory.shared_memory(root), None),
        memory_bytes=attempt("the memory", lambda: memory.installed_memory(root), None),
        memory_limit_bytes=attempt("the memory limit", lambda: memory.memory_limit(root), None),
        oom_kills=attempt("for out-of-memory kills", lambda: memory.oom_kills(root), None),
        address_space_limit_bytes=memory.address_space_limit(),
        interfaces=attempt("the network interfaces", lambda: _interfaces_up(root), None),
        nccl_interfaces=attempt("nccl.conf", lambda: _nccl_interfaces(root, environment), None),
    )


def _first_match(pattern: str, content: str) -> str | None:
    match = re.search(pattern, content, re.MULTILINE)
    return match[1] if match else None


def _first_cpu(root: Path) -> str:
    """The start of /proc/cpuinfo. The whole file is slow to make on a machine with many cores."""
    with contextlib.suppress(FileNotFoundError), (root / "proc/cpuinfo").open(errors="replace") as file:
        return file.read(4096)
    return ""


def _is_container(root: Path, environment: Mapping[str, str]) -> bool:
    has_marker = any((root / name).exists() for name in (".dockerenv", "run/.containerenv", ".singularity.d"))
    return has_marker or "container" in environment or "KUBERNETES_SERVICE_HOST" in environment


def _iommu_options(root: Path) -> tuple[str, ...]:
    options = text(root / "proc/cmdline").split()
    return tuple(option for option in options if re.match(r"(amd_|intel_)?iommu[.=]", option))


def _runs_fabric_manager(root: Path) -> bool | None:
    if any(_program(process) == "nv-fabricmanage" for process in root.glob("proc/[0-9]*")):
        return True
    return False if _program(root / "proc/1") else None  # hidepid hides the service along with process 1


def _program(process: Path) -> str:
    """A process's name, of which the kernel keeps 15 letters."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        return text(process / "comm")
    return ""


def _kernel_driver(root: Path) -> str | None:
    return _first_match(r"^NVRM version:.*? (\d+\.\d+(?:\.\d+)?) ", text(root / "proc/driver/nvidia/version"))


def _device_nodes(root: Path) -> tuple[str, ...]:
    return tuple(sorted(node.name for pattern in ("dev/nvidia*", "dev/dxg") for node in root.glob(pattern)))


def _interfaces_up(root: Path) -> tuple[str, ...] | None:
    flags = {file.parent.name: int(text(file), 16) for file in sorted(root.glob("sys/class/net/*/flags"))}
    return tuple(name for name in flags if flags[name] & _INTERFACE_IS_UP) if flags else None


def _nccl_interfaces(root: Path, environment: Mapping[str, str]) -> str | None:
    own = environment.get("NCCL_CONF_FILE") or Path(environment.get("HOME", "/"), ".nccl.conf")
    in_files = (_first_match(r"^NCCL_SOCKET_IFNAME=(.*)", text(file)) for file in (Path(own), root / "etc/nccl.conf"))
    return environment.get("NCCL_SOCKET_IFNAME") or next(filter(None, in_files), None)
