"""Chooses, among the devices that a framework offers, those that the user asked for."""

import dataclasses
import os
from typing import TypeVar

from surefit.findings import finding, plural
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings

Device = TypeVar("Device")

_CUDA_BUILDS = {"TensorFlow": "run `pip install 'tensorflow[and-cuda]'`"}


def choose_devices(
    framework: str, platform: str, present: list[Device], settings: Settings, journal: Journal, cpu_chosen: bool = False
) -> list[Device]:
    """Returns the devices to run on. `cpu_chosen` says that the script told the framework to keep off the GPUs."""
    on_cpu, visible = platform == "cpu", os.environ.get("CUDA_VISIBLE_DEVICES")
    if settings.visible_gpus not in (None, visible):
        ours = settings.visible_gpus
        seen = f"`--devices` set CUDA_VISIBLE_DEVICES to {ours!r}, and the script set it to {visible!r}"
        fix = "remove that line from the script, or leave out `--devices`"
        journal.add(finding("devices-unavailable", "the script chooses other GPUs", seen=seen, fix=fix))
    default = present[:1] if on_cpu or framework.lower() in settings.diagnosis.one_gpu_on else present
    seen = f"{framework} has {plural(len(present), platform.upper() + ' device')}"
    if settings.cpu_devices:
        if on_cpu and len(present) >= settings.cpu_devices:
            return present[: settings.cpu_devices]
        wanted = plural(settings.cpu_devices, "CPU device")
    elif settings.gpus:
        if not on_cpu and max(settings.gpus) < len(present):
            return [present[index] for index in settings.gpus]
        wanted = f"GPU {max(settings.gpus)}"
    else:
        cpu_chosen |= visible in ("", "-1")
        if on_cpu and settings.expected_gpus and not cpu_chosen:
            seen += f", and the driver has {plural(settings.expected_gpus, 'GPU')}"
            summary, fix = f"{framework} doesn't use the GPUs", _CUDA_BUILDS.get(framework, "")
            journal.add(finding("cpu-only-wheel", summary, seen=seen, fix=fix))
        return default
    did = f"running on {plural(len(default), 'device')}"
    journal.add(finding("devices-unavailable", f"{framework} can't give {wanted}", seen=seen, did=did))
    return default


def warn_if_suspect(backend: str, count: int, settings: Settings, journal: Journal) -> None:
    """Warns if the script itself chose `count` devices despite a predicted fault. A prediction never blocks a run."""
    fault = settings.diagnosis.peer_fault
    if fault and count > 1 and backend in settings.diagnosis.one_gpu_on:
        summary, did = f"the script chooses {count} GPUs, although {fault.summary}", "going on with them"
        journal.add(dataclasses.replace(fault, severity="warning", summary=summary, action=did))
