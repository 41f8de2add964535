"""A framework's build for NVIDIA GPUs, as a snapshot holds it."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

Target = Annotated[str, Meta(pattern=r"^[0-9]{2,3}[af]?\Z")]
"""What code was compiled for, as nvcc spells it after sm_: 86, 90a or 100f."""

Number = Annotated[str, Meta(pattern=r"^[0-9]{1,4}(\.[0-9]{1,4}){0,3}\Z")]
"""A version of CUDA or cuDNN, such as 12.5. Only the major number where the files tell no more."""


@dataclass(frozen=True)
class Fatbins:
    """All the fatbins of a build that hold the same targets. A fatbin holds the kernels of one source file."""

    count: Annotated[int, Meta(ge=0)]
    sass: tuple[Target, ...] = ()
    """The targets of the machine code."""
    ptx: tuple[Target, ...] = ()
    """The targets of the code that the driver can compile."""
    ptx_isa: tuple[int, int] | None = None
    """The version of the PTX language that the driver must know to do so."""
    ptx_bytes: int = 0
    """How much text it would compile, for all of them together."""
    has_zstd: bool = False
    """Whether any is compressed with zstd, which older drivers can't unpack."""


@dataclass(frozen=True)
class Build:
    """One framework's GPU code, and the CUDA libraries that it needs."""

    framework: str
    """The framework's name: tensorflow, jax or torch."""
    distribution: str
    version: str
    """The version, or the word unknown where it was installed without metadata."""
    cuda: Number | None = None
    """The CUDA that it was built with."""
    cudnn: Number | None = None
    """The oldest cuDNN that it accepts."""
    libraries: tuple[str, ...] = ()
    """The sonames that it must load to use a GPU, apart from the driver's."""
    fatbins: tuple[Fatbins, ...] = ()
