"""What `surefit doctor` prints: the facts of a snapshot and its findings, as text or as JSON."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from surefit.doctor.machine import Capability, Gpu
from surefit.doctor.rules.builds import describe
from surefit.doctor.rules.words import gpu_names
from surefit.doctor.snapshot import Snapshot
from surefit.findings import Finding, plain, plural, render, size

SCHEMA = 1
_UNKNOWN = "not available"


def as_json(snapshot: Snapshot, findings: list[Finding]) -> str:
    probes = [dataclasses.asdict(probe) for probe in snapshot.probes]
    found = [dataclasses.asdict(one) for one in findings]
    return json.dumps({"schema": SCHEMA, "findings": found, "builds": _verdicts(snapshot), "probes": probes}, indent=2)


def as_text(snapshot: Snapshot, findings: list[Finding], verbose: bool) -> str:
    facts = "\n".join(f"{label:<8}{plain(line)}" for label, line in overview(snapshot, verbose))
    errors, warnings = (sum(found.severity == severity for found in findings) for severity in ("error", "warning"))
    total = f"{plural(errors, 'error')}, {plural(warnings, 'warning')}"
    return "\n\n".join(filter(None, [facts, *map(render, findings), total]))


def _verdicts(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [
        {"distribution": build.distribution, "version": build.version, "gpu": _dotted(gpu), **describe(build, gpu)}
        for build in snapshot.software.builds
        for gpu in snapshot.capabilities
    ]


def overview(snapshot: Snapshot, verbose: bool) -> Iterator[tuple[str, str]]:
    """The snapshot's facts, as pairs of a label and a line."""
    driver, software = snapshot.driver, snapshot.software
    if driver.version:
        yield "driver", f"{driver.version}, for CUDA up to {_dotted(driver.cuda)}"
    yield from ((f"GPU {gpu.index}", _describe_gpu(gpu)) for gpu in driver.gpus)
    if software.python:
        packages = (item for item in software.packages.items() if verbose or not item[0].startswith("nvidia-"))
        yield "Python", "; ".join([software.python, *map(" ".join, packages)])
    for verdict in _verdicts(snapshot):
        counts = "{native} native, {ptx_jit} compiled at first use, {no_code} without code".format(**verdict)
        yield "build", "{distribution} {version} on {gpu}: groups of kernels: ".format(**verdict) + counts
    if snapshot.probes:
        passed = sum(probe.outcome == "passed" for probe in snapshot.probes)
        earlier = sum(probe.is_remembered for probe in snapshot.probes)
        note = f"; {earlier} remembered from an earlier `surefit doctor`, and not tried now" if earlier else ""
        yield "probes", f"{passed} of {len(snapshot.probes)} passed{note}"
    for probe in snapshot.probes:
        if verbose or probe.outcome != "passed":
            route = ", through the host" if probe.through_host else ""
            notes = (f" ({probe.detail})" if probe.detail else "") + (", remembered" if probe.is_remembered else "")
            yield "probe", f"{gpu_names(probe.gpus)}{route}: {probe.outcome}{notes}"
    if verbose:
        yield from _describe_host(snapshot)


def _describe_host(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    host = snapshot.host
    kinds = {"WSL": host.is_wsl, "a container": host.is_container, "a virtual machine": host.is_virtual}
    yield "host", ", ".join([host.cpu_vendor or "CPU " + _UNKNOWN, *(kind for kind in kinds if kinds[kind])])
    limit = f", limited to {size(host.memory_limit_bytes)}" if host.memory_limit_bytes else ""
    yield "memory", f"{_size(host.memory_bytes)}{limit}; /dev/shm {_size(host.shm_bytes)}"
    yield from (("PCI", f"{gpu.bus_id}: IOMMU {gpu.iommu or 'off'}") for gpu in host.pci_gpus)
    for link in snapshot.driver.links:
        copies = {True: "peer copies", False: "no peer copies", None: f"peer copies {_UNKNOWN}"}[link.can_copy]
        yield "link", f"{gpu_names(link.gpus)}: {'NVLink' if link.is_nvlink else 'PCIe'}, {copies}"


def _describe_gpu(gpu: Gpu) -> str:
    if not gpu.is_permitted:
        return "this process has no permission to use it"
    memory = (
        f"memory {_UNKNOWN}" if gpu.free_bytes is None else f"{size(gpu.free_bytes)} free of {_size(gpu.total_bytes)}"
    )
    hidden = "" if gpu.is_visible else "; hidden by CUDA_VISIBLE_DEVICES"
    return f"{gpu.name or 'name ' + _UNKNOWN}; capability {_dotted(gpu.capability)}; {memory}{hidden}"


def _size(count: int | None) -> str:
    return _UNKNOWN if count is None else size(count)


def _dotted(version: Capability | None) -> str:
    return _UNKNOWN if version is None else "{}.{}".format(*version)
