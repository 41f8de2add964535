"""Describes a framework's devices, and opens the thing that runs kernels on them."""

import os
from dataclasses import dataclass

from surefit.cpu.processor import Processor
from surefit.cuda.device import Device
from surefit.cuda.emulator import Emulator

EMULATE_VARIABLE = "SUREFIT_EMULATE_KERNELS"


@dataclass(frozen=True)
class Place:
    """Where a step runs, in no framework's terms."""

    platform: str
    """The kind of device: `gpu` for NVIDIA's, `cpu`, `emulator`, or the framework's name for anything else."""
    ordinals: tuple[int, ...] = ()
    """This process's GPUs."""
    threads: int = 1
    """The threads that one CPU device may use."""

    @classmethod
    def on_cpu(cls, threads: int) -> "Place":
        return cls("emulator") if os.environ.get(EMULATE_VARIABLE) == "1" else cls("cpu", threads=max(1, threads))

    @property
    def runs_kernels(self) -> bool:
        return self.platform in ("gpu", "cpu", "emulator")

    def open(self) -> Device | Processor:
        if self.platform == "cpu":
            return Processor(self.threads)
        if self.platform == "emulator":
            return Emulator()
        from surefit.cuda.gpu import Gpus  # needs one of the CUDA extras

        return Gpus(self.ordinals)
