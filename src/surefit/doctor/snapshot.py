"""All that the doctor knows of a machine, as plain data. Rules are pure functions of it."""

from dataclasses import dataclass, field
from typing import Literal

from surefit.doctor.machine import FELL_OFF_THE_BUS, Capability, Driver, Gpu, Host, KernelEvent
from surefit.doctor.software.facts import Software


@dataclass(frozen=True)
class Probe:
    """A live test of one GPU, or of the copies between two."""

    gpus: tuple[int, ...]
    outcome: Literal["passed", "wrong", "failed", "hung", "unsupported", "skipped"]
    detail: str = ""
    through_host: bool = False
    """Whether the driver staged the copies in the host's memory. That is tried only where direct ones fail."""
    is_remembered: bool = False
    """Whether it comes from an earlier `surefit doctor`, since the last reboot."""

    @property
    def is_bad(self) -> bool:
        return self.outcome in ("wrong", "failed", "hung")

    @property
    def was_busy(self) -> bool:
        """Whether the GPU was full or taken, so that a failure says nothing of the hardware."""
        return self.detail.endswith(("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE"))


@dataclass(frozen=True)
class Unchecked:
    """A check that crashed or lacked permission."""

    check: str
    status: Literal["crashed", "denied"]
    detail: str


@dataclass(frozen=True)
class Snapshot:
    """The hardware, software and probe results of one machine at one moment."""

    driver: Driver = field(default_factory=Driver)
    host: Host = field(default_factory=Host)
    software: Software = field(default_factory=Software)
    kernel_events: tuple[KernelEvent, ...] = ()
    probes: tuple[Probe, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    assumed_capability: Capability | None = None
    """The capability given with `--gpu`. Builds are judged for it, in place of the GPUs present."""
    wheel: str | None = None
    """The file given with `--wheel`, which `software` then describes in place of an interpreter."""

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs that the script would see."""
        return [gpu for gpu in self.driver.gpus if gpu.is_visible]

    @property
    def fallen_devices(self) -> list[str]:
        """The GPUs that fell off the bus by the kernel's log, and that the driver no longer names."""
        listed = {gpu.bus_id[:-2] for gpu in self.driver.gpus if gpu.bus_id}
        return sorted({event.device for event in self.kernel_events if event.xid == FELL_OFF_THE_BUS} - listed)

    @property
    def capabilities(self) -> list[Capability]:
        """The compute capabilities to judge builds for."""
        present = sorted({gpu.capability for gpu in self.gpus if gpu.capability})
        return [self.assumed_capability] if self.assumed_capability else present
