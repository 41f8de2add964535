"""How much of a build's code a GPU can run."""

from dataclasses import dataclass
from typing import Literal

from surefit.doctor.builds.build import Build, Fatbins
from surefit.doctor.machine import Capability

Verdict = Literal["native", "ptx_jit", "cannot_run", "unknown"]

# TensorFlow's generated kernels come to under 10 MiB of PTX, and a whole TensorFlow to over 100 MiB.
_MOST_BRIEF_JIT_BYTES = 32 << 20


@dataclass(frozen=True)
class Coverage:
    """A build's fatbins, sorted by what the driver does with them on one GPU."""

    native: tuple[Fatbins, ...]
    ptx_jit: tuple[Fatbins, ...]
    no_code: tuple[Fatbins, ...]

    @property
    def total(self) -> int:
        return count(self.native + self.ptx_jit + self.no_code)

    @property
    def verdict(self) -> Verdict:
        if not self.total:
            return "unknown"
        # Builds that work do hold some fatbins for other GPUs alone.
        if 2 * count(self.no_code) > self.total:
            return "cannot_run"
        return "ptx_jit" if count(self.ptx_jit) else "native"

    @property
    def jit_bytes(self) -> int:
        return sum(fatbins.ptx_bytes for fatbins in self.ptx_jit)

    @property
    def is_jit_brief(self) -> bool:
        """Whether the bulk is machine code, and only small kernels are left to the driver."""
        return bool(self.native) and 0 < self.jit_bytes <= _MOST_BRIEF_JIT_BYTES


def cover(build: Build, gpu: Capability) -> Coverage:
    """How much of `build` runs on `gpu`. Each fatbin is judged alone, as TensorFlow's NCCL, for one, has no PTX."""
    native, ptx_jit, no_code = [], [], []
    for fatbins in build.fatbins:
        if any(_runs_on(target, gpu, is_ptx=False) for target in fatbins.sass):
            native.append(fatbins)
        elif any(_runs_on(target, gpu, is_ptx=True) for target in fatbins.ptx):
            ptx_jit.append(fatbins)
        else:
            no_code.append(fatbins)
    return Coverage(tuple(native), tuple(ptx_jit), tuple(no_code))


def count(groups: tuple[Fatbins, ...]) -> int:
    return sum(fatbins.count for fatbins in groups)


def capability_of(target: str) -> Capability:
    return divmod(int(target.rstrip("af")), 10)


def _runs_on(target: str, gpu: Capability, *, is_ptx: bool) -> bool:
    built_for = capability_of(target)
    if target.endswith("a"):
        return gpu == built_for
    crosses_generations = is_ptx and not target.endswith("f")
    return gpu >= built_for and (crosses_generations or gpu[0] == built_for[0])
