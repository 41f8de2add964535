"""Collects facts of the host and its PCI bus from /proc, /sys and /dev, and the GPUs' faults from the kernel's log."""

import contextlib
import os
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from surefit.doctor.checks import Checks
from surefit.doctor.hardware import memory, read_text
from surefit.doctor.machine import Host, KernelEvent, PciGpu

_INTERFACE_IS_UP = 0x1

_PCI_DEVICES = "sys/bus/pci/devices"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_BUS_ID = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_STANDARD_CONFIG_BYTES = 256
_ACS_CAPABILITY, _ACS_REDIRECTS = 0x000D, 0b1100  # of peer requests, and of their completions

_XID = re.compile(r"Xid \((?:PCI:)?(\w{4}:\w\w:\w\w)[^)]*\): (\d+)")
_IOMMU_FAULT = re.compile(r"IO_PAGE_FAULT|DMAR: \[DMA ")
_FAULTING_DEVICE = re.compile(r"(?:\b(\w{4}):)?\b([0-9a-f]{2}:[0-9a-f]{2})\.[0-7]\b")
_LONGEST_RECORD = 1 << 16


def collect_host(root: Path, environment: Mapping[str, str], checks: Checks) -> Host:
    attempt = checks.attempt
    cpu = attempt("the CPU", lambda: _first_cpu(root), "")
    gpus: tuple[PciGpu, ...] = attempt("the PCI bus", lambda: _pci_gpus(root), ())
    has_nvswitch = attempt("for NVSwitch", lambda: any(root.glob("proc/driver/nvidia-nvswitch/devices/*")), False)
    return Host(
        boot=attempt("the boot id", lambda: read_text(root / "proc/sys/kernel/random/boot_id")[:8] or None, None),
        cpu_vendor=_first_match(r"vendor_id\s*: (\S+)", cpu),
        is_wsl=attempt("for WSL", lambda: "microsoft" in read_text(root / "proc/sys/kernel/osrelease").lower(), False),
        is_container=attempt("for a container", lambda: _is_container(root, environment), False),
        is_virtual="hypervisor" in cpu.split(),
        iommu_options=attempt("the kernel's command line", lambda: _iommu_options(root), ()),
        pci_gpus=gpus,
        acs_redirects=attempt("ACS", lambda: _acs_redirects(root, gpus), {}),
        has_nvswitch=has_nvswitch,
        has_fabric_manager=attempt("Fabric Manager", lambda: has_nvswitch and _runs_fabric_manager(root), None),
        kernel_driver=attempt("the kernel's driver", lambda: _kernel_driver(root), None),
        device_nodes=attempt("/dev", lambda: _device_nodes(root), ()),
        can_write_cuda_cache=attempt("the CUDA cache", lambda: _can_write_cuda_cache(environment), None),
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
    options = read_text(root / "proc/cmdline").split()
    return tuple(option for option in options if re.match(r"(amd_|intel_)?iommu[.=]", option))


def _runs_fabric_manager(root: Path) -> bool | None:
    if any(_program(process) == "nv-fabricmanage" for process in root.glob("proc/[0-9]*")):
        return True
    return False if _program(root / "proc/1") else None  # hidepid hides the service along with process 1


def _program(process: Path) -> str:
    """A process's name, of which the kernel keeps 15 letters."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        return read_text(process / "comm")
    return ""


def _kernel_driver(root: Path) -> str | None:
    return _first_match(r"^NVRM version:.*? (\d+\.\d+(?:\.\d+)?) ", read_text(root / "proc/driver/nvidia/version"))


def _device_nodes(root: Path) -> tuple[str, ...]:
    return tuple(sorted(node.name for pattern in ("dev/nvidia*", "dev/dxg") for node in root.glob(pattern)))


def _interfaces_up(root: Path) -> tuple[str, ...] | None:
    flags = {file.parent.name: int(read_text(file), 16) for file in sorted(root.glob("sys/class/net/*/flags"))}
    return tuple(name for name in flags if flags[name] & _INTERFACE_IS_UP) if flags else None


def _nccl_interfaces(root: Path, environment: Mapping[str, str]) -> str | None:
    own = environment.get("NCCL_CONF_FILE") or Path(environment.get("HOME", "/"), ".nccl.conf")
    in_files = (
        _first_match(r"^NCCL_SOCKET_IFNAME=(.*)", read_text(file)) for file in (Path(own), root / "etc/nccl.conf")
    )
    return environment.get("NCCL_SOCKET_IFNAME") or next(filter(None, in_files), None)


def _can_write_cuda_cache(environment: Mapping[str, str]) -> bool | None:
    """Whether the driver can cache kernels. It makes the folder itself, so the nearest one that exists decides."""
    home = environment.get("HOME")
    named = environment.get("CUDA_CACHE_PATH") or (home and f"{home}/.nv/ComputeCache")
    if not named:
        return None
    folder = Path(named).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) and os.statvfs(nearest).f_bavail > 0


def _pci_gpus(root: Path) -> tuple[PciGpu, ...]:
    devices = sorted((root / _PCI_DEVICES).glob("*"))
    nvidias = [device for device in devices if read_text(device / "vendor") == _NVIDIA]
    return tuple(_pci_gpu(device) for device in nvidias if read_text(device / "class").startswith(_DISPLAY_CLASS))


def _pci_gpu(device: Path) -> PciGpu:
    group = device / "iommu_group"
    bridges = tuple(part for part in device.resolve().parent.parts if _BUS_ID.fullmatch(part))
    return PciGpu(device.name, (read_text(group / "type") or "unknown") if group.exists() else None, bridges)


def _acs_redirects(root: Path, gpus: tuple[PciGpu, ...]) -> dict[str, bool | None]:
    bridges = sorted({bridge for gpu in gpus for bridge in gpu.bridges})
    return {bridge: _redirects((root / _PCI_DEVICES / bridge / "config").read_bytes()) for bridge in bridges}


def _redirects(config: bytes) -> bool | None:
    if len(config) < _STANDARD_CONFIG_BYTES:  # without privileges the kernel gives only the header
        return None
    offset, visited = _STANDARD_CONFIG_BYTES, set()
    while _STANDARD_CONFIG_BYTES <= offset <= len(config) - 8 and offset not in visited:
        visited.add(offset)
        capability, version_and_next, _, control = struct.unpack_from("<4H", config, offset)
        if capability == _ACS_CAPABILITY:
            return bool(control & _ACS_REDIRECTS)
        offset = version_and_next >> 4
    return False


def kernel_events(root: Path) -> tuple[KernelEvent, ...]:
    events = []
    for line in b"".join(_log_records(root / "dev/kmsg")).decode(errors="replace").splitlines():
        if xid := _XID.search(line):
            events.append(KernelEvent(xid[1].lower(), int(xid[2])))
        elif _IOMMU_FAULT.search(line) and (device := _FAULTING_DEVICE.search(line)):
            events.append(KernelEvent(f"{device[1] or '0000'}:{device[2]}", None))
    return tuple(dict.fromkeys(events))


def _log_records(log: Path) -> Iterator[bytes]:
    # A container has no such device. Elsewhere a read past the last record would wait for the next one.
    with contextlib.suppress(FileNotFoundError, BlockingIOError), contextlib.ExitStack() as stack:
        descriptor = os.open(log, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, descriptor)
        while record := os.read(descriptor, _LONGEST_RECORD):
            yield record
