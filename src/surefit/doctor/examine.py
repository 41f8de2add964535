"""Takes a snapshot: in full for `surefit doctor`, or quickly for a run, from what is remembered."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from surefit.cache import Cache
from surefit.doctor import cached
from surefit.doctor.checks import Checks
from surefit.doctor.hardware import nvml
from surefit.doctor.hardware.host import collect_host, kernel_events
from surefit.doctor.hardware.visibility import with_visibility
from surefit.doctor.machine import Driver
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import Software

ROOT = Path("/")
Probes = Literal["none", "safe", "all"]


def quick_snapshot(driver: Driver, python: str, environment: Mapping[str, str], cache: Cache) -> Snapshot:
    """A run's snapshot. The hardware is read afresh, since a GPU fills up and fails without a trace in any file."""
    checks = Checks()
    snapshot = _hardware(driver, environment, checks)
    if snapshot.gpus:
        software = cached.software(python, environment, cache, checks)
        snapshot = replace(snapshot, software=software, probes=cached.probes(snapshot, cache))
    return replace(snapshot, unchecked=tuple(checks.unchecked))


def full_snapshot(python: str, probes: Probes, cache: Cache) -> Snapshot:
    """The doctor's snapshot, with live probes. Raises ValueError if `python` is no interpreter."""
    from surefit.doctor.probes.parent import run_probes
    from surefit.doctor.software.collect import collect_software

    checks = Checks()
    software = collect_software(python, os.environ, checks)
    snapshot = _hardware(nvml.collect_driver(), os.environ, checks)
    if snapshot.host.pci_gpus or snapshot.host.kernel_driver:
        events = checks.attempt("the kernel's log", lambda: kernel_events(ROOT), snapshot.kernel_events)
        snapshot = replace(snapshot, kernel_events=events)
    if probes != "none" and snapshot.gpus:
        snapshot = replace(snapshot, probes=tuple(run_probes(snapshot, os.environ, probes == "all", checks)))
    if snapshot.gpus:
        snapshot = replace(snapshot, probes=cached.with_earlier_probes(snapshot, cache))
    return replace(snapshot, software=software, unchecked=tuple(checks.unchecked))


def wheel_snapshot(wheel: Path) -> Snapshot:
    """A snapshot of the hardware with a wheel as its software. Raises ValueError if `wheel` can't be read."""
    from surefit.doctor.builds.read import wheel_build

    software, checks = Software(builds=(wheel_build(wheel),)), Checks()
    snapshot = _hardware(nvml.collect_driver(), os.environ, checks)
    return replace(snapshot, software=software, wheel=wheel.name, unchecked=tuple(checks.unchecked))


def _hardware(driver: Driver, environment: Mapping[str, str], checks: Checks) -> Snapshot:
    return Snapshot(with_visibility(driver, environment), collect_host(ROOT, environment, checks))
