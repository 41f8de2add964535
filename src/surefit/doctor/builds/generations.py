"""Pairings that fail although the build's own kernels compile for the GPU."""

from surefit.doctor.builds.build import Build
from surefit.doctor.builds.toolkits import cuda_of
from surefit.doctor.machine import Capability

AMPERE = (8, 0)
BLACKWELL = (10, 0)


def has_libraries_before_ampere(build: Build, gpu: Capability) -> bool:
    """Whether the GPU is Ampere or later, and the build older than CUDA 11, whose cuBLAS and cuDNN first support it."""
    cuda = cuda_of(build)
    return gpu >= AMPERE and cuda is not None and cuda < (11, 0)


def has_xla_before_blackwell(build: Build, gpu: Capability) -> bool:
    """Whether TensorFlow's XLA can't target the GPU. It writes its own CUDA's PTX, which names Blackwell from 12.8."""
    cuda = cuda_of(build)
    return build.framework == "tensorflow" and gpu >= BLACKWELL and cuda is not None and cuda < (12, 8)
