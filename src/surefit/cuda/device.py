"""The interface that real GPUs and the emulator share, and the shape of a launch."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from surefit.bridges.arguments import KernelError

Launcher = Callable[[int, Sequence[int], int], None]
"""Launches a kernel, given the number of groups, the 8-byte words of its one struct parameter, and the stream."""


def checked(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Calls a driver or NVRTC binding, raises if it fails, and returns what follows its status."""
    status, *results = function(*arguments)
    if int(status) != 0:
        raise KernelError(f"{function.__name__} failed with {status.name}")
    return list(results)


@dataclass(frozen=True)
class Limits:
    """A GPU's hardware limits, from which kernels are planned."""

    capability: int
    """The compute capability: 86 for sm_86."""
    multiprocessors: int
    registers: int
    """The most registers for one block. The shared memory is for one block too."""
    shared_bytes: int
    can_cooperate: bool = True
    clusters: tuple[tuple[int, int], ...] = ()
    """How many clusters of each size run at once, with one block on a multiprocessor."""


class Link(enum.IntEnum):
    """What keeps the blocks of a group resident together, so that they may wait for each other."""

    ALONE = 0
    CLUSTER = 1
    COOPERATIVE = 2


@dataclass(frozen=True)
class Group:
    """Blocks that work together. A launch's grid is (blocks, groups)."""

    threads: int
    shared_bytes: int
    blocks: int = 1
    link: Link = Link.ALONE
    at_once: int = 1
    """The most groups in one launch."""


class Device(Protocol):
    """One or several GPUs of the same kind, or the emulator."""

    limits: Limits
    compiler: str
    """Names everything beside the source that decides what `compile` returns."""
    identity: str
    """Names the hardware and its driver."""
    ordinals: tuple[int, ...]
    """The GPUs' CUDA ordinals; none for the emulator."""

    def compile(self, source: str, kernel_names: Sequence[str]) -> bytes: ...

    def load(self, image: bytes, name: str, group: Group) -> Launcher:
        """Loads a compiled kernel. Raises if the blocks that wait for each other can't all be resident."""

    def why_no_second_process(self) -> str | None:
        """Why another process can't use the first GPU now."""
