"""Caches the software's facts and the probes' results, for as long as the machine stays the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from surefit.cache import Cache
from surefit.doctor.checks import Checks
from surefit.doctor.snapshot import Probe, Snapshot, Unchecked
from surefit.doctor.software.facts import VARIABLES, Software

Entry = TypeVar("Entry")
Stamp = tuple[int, int, int] | None


@dataclass(frozen=True)
class _StampedSoftware:
    """A cached `Software`, with the times and sizes of the files that it was read from."""

    software: Software
    unchecked: list[Unchecked]
    stamps: dict[str, Stamp]


def software(python: str, environment: Mapping[str, str], cache: Cache, checks: Checks) -> Software:
    key = ["software", python, repr([environment.get(name) for name in VARIABLES]), repr(_stamp(__file__))]
    entry = _read_entry(cache, key, _StampedSoftware)
    if entry is None or any(_stamp(path) != earlier for path, earlier in entry.stamps.items()):
        from surefit.doctor.software.collect import collect_software

        own = Checks()
        found = collect_software(python, environment, own)
        entry = _StampedSoftware(found, own.unchecked, {path: _stamp(path) for path in found.consulted})
        if all(unchecked.status == "denied" for unchecked in own.unchecked):  # a crash may be a passing one
            cache.write(key, msgspec.json.encode(entry))
    checks.unchecked += entry.unchecked
    return entry.software


def probes(snapshot: Snapshot, cache: Cache) -> tuple[Probe, ...]:
    earlier = _read_entry(cache, _machine_key(snapshot), tuple[Probe, ...]) or ()
    return tuple(replace(probe, is_remembered=True) for probe in earlier)


def with_earlier_probes(snapshot: Snapshot, cache: Cache) -> tuple[Probe, ...]:
    """The snapshot's probes, and earlier ones where it has none. They are remembered in turn."""
    tried = {probe.gpus for probe in snapshot.probes if probe.outcome != "skipped"}
    earlier = [probe for probe in probes(snapshot, cache) if probe.gpus not in tried]
    known = {probe.gpus for probe in earlier}
    merged = (*(probe for probe in snapshot.probes if probe.gpus not in known), *earlier)
    cache.write(_machine_key(snapshot), msgspec.json.encode([probe for probe in merged if _holds_until_reboot(probe)]))
    return merged


def _holds_until_reboot(probe: Probe) -> bool:
    """Whether a result holds until a reboot. An error may not, as when memory is freed or a service is started."""
    return probe.outcome not in ("skipped", "failed") or (len(probe.gpus) > 1 and probe.is_bad and not probe.was_busy)


def _machine_key(snapshot: Snapshot) -> list[str]:
    """The probes' cache key, which holds the boot id: the IOMMU and the firmware's settings change only then."""
    driver, host = snapshot.driver, snapshot.host
    return ["probes", repr((host.boot, host.pci_gpus, driver.version, [gpu.uuid for gpu in driver.gpus]))]


def _read_entry(cache: Cache, key: list[str], kind: type[Entry]) -> Entry | None:
    try:
        return msgspec.json.decode(cache.read(key) or b"", type=kind)
    except msgspec.DecodeError:  # none yet, or another release's
        return None


def _stamp(path: str) -> Stamp:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size
