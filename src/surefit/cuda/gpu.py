"""Real GPUs, through the CUDA driver."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from surefit.bridges.arguments import KernelError
from surefit.cuda import nvrtc
from surefit.cuda.device import Group, Launcher, Limits, Link, checked

_LONGEST_NAME = 256
_FIRST_WITH_CLUSTERS = 90
_CLUSTER_SIZES = (2, 4, 8, 16)
_LARGEST_PORTABLE_CLUSTER = 8
_BYTES_FOR_A_PROCESS = 1 << 30  # its context, and a framework's libraries
_EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'


class Gpus:
    """A `Device` of one or several real GPUs of the same compute capability."""

    def __init__(self, ordinals: Sequence[int]) -> None:
        checked(driver.cuInit, 0)
        self._devices = [checked(driver.cuDeviceGet, ordinal)[0] for ordinal in ordinals]
        capabilities = sorted({_capability(device) for device in self._devices})
        if len(capabilities) > 1:
            kinds = ", ".join(f"sm_{capability}" for capability in capabilities)
            raise KernelError(f"the GPUs are of different kinds ({kinds}); choose with --devices")
        self._architecture = f"sm_{capabilities[0]}"
        # They are the framework's own contexts, kept for the process's life.
        self._contexts = [checked(driver.cuDevicePrimaryCtxRetain, device)[0] for device in self._devices]
        name = checked(driver.cuDeviceGetName, _LONGEST_NAME, self._devices[0])[0].partition(b"\0")[0].decode()

        self.ordinals = tuple(ordinals)
        self.compiler = " ".join([nvrtc.version(), self._architecture, *nvrtc.OPTIONS, nvrtc.INTRINSICS])
        self.identity = f"{name} with CUDA driver {checked(driver.cuDriverGetVersion)[0]}"
        shared_bytes = max(self._least(f"MAX_SHARED_MEMORY_PER_BLOCK{kind}") for kind in ("", "_OPTIN"))
        self.limits = Limits(
            capabilities[0],
            multiprocessors=self._least("MULTIPROCESSOR_COUNT"),
            registers=self._least("MAX_REGISTERS_PER_BLOCK"),
            shared_bytes=shared_bytes,
            can_cooperate=bool(self._least("COOPERATIVE_LAUNCH")),
            clusters=self._count_clusters(shared_bytes) if capabilities[0] >= _FIRST_WITH_CLUSTERS else (),
        )

    def compile(self, source: str, kernel_names: Sequence[str]) -> bytes:
        return nvrtc.compile_cubin(source, self._architecture).cubin

    def load(self, image: bytes, name: str, group: Group) -> Launcher:
        kernel = _kernel(image, name)
        # Other groups than those of a cooperative launch may wait their turn.
        needed, resident = group.at_once if group.link is Link.COOPERATIVE else 1, self._resident(kernel, group)
        if resident < needed:
            blocks = f"{needed * group.blocks} x {group.threads} threads with {group.shared_bytes} bytes a block"
            raise KernelError(f"{blocks} must be resident together, and don't fit the GPU")
        function = driver.CUfunction(int(kernel))

        def launch(groups: int, words: Sequence[int], stream: int) -> None:
            struct = (ctypes.c_uint64 * len(words))(*words)
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(struct))
            configuration = _configuration(group, groups, stream)
            # The default stream is that of the current context, and torch's autograd thread may have none yet.
            with contextlib.nullcontext() if stream else _current(self._contexts[0]):
                checked(driver.cuLaunchKernelEx, configuration, function, ctypes.addressof(parameters), 0)

        return launch

    def why_no_second_process(self) -> str | None:
        if _attribute(self._devices[0], "COMPUTE_MODE") != int(driver.CUcomputemode.CU_COMPUTEMODE_DEFAULT):
            return "the GPU admits only one process"
        with _current(self._contexts[0]):
            free, _ = checked(driver.cuMemGetInfo)
        return f"only {free >> 20} MiB of the GPU's memory is free" if free < _BYTES_FOR_A_PROCESS else None

    def _least(self, attribute: str) -> int:
        return min(_attribute(device, attribute) for device in self._devices)

    def _count_clusters(self, shared_bytes: int) -> tuple[tuple[int, int], ...]:
        """How many clusters of each size run at once. Only occupancy tells: it varies with a chip's multiprocessors."""
        kernel, counts = _kernel(self.compile(_EMPTY_KERNEL, ["empty"]), "empty"), {}
        for size in _CLUSTER_SIZES:
            with contextlib.suppress(KernelError):  # the driver refuses a size that the GPU doesn't have
                counts[size] = self._resident(kernel, Group(32, shared_bytes, size, Link.CLUSTER))
        return tuple((size, count) for size, count in counts.items() if count)

    def _resident(self, kernel: Any, group: Group) -> int:
        """How many groups run at once. It loads `kernel` now: a first launch could wait on a collective that waits."""
        settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": group.shared_bytes}
        if group.link is Link.CLUSTER and group.blocks > _LARGEST_PORTABLE_CLUSTER:
            settings["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        counts = []
        for device, context in zip(self._devices, self._contexts, strict=True):
            with _current(context):
                for name, value in settings.items():
                    attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                    checked(driver.cuKernelSetAttribute, attribute, value, kernel, device)
                counts.append(_occupancy(checked(driver.cuKernelGetFunction, kernel)[0], device, group))
        return min(counts)


def _kernel(image: bytes, name: str) -> Any:
    """Loads a kernel as a library's, which belongs to no context: each launch takes the context of its stream."""
    (library,) = checked(driver.cuLibraryLoadData, image, [], [], 0, [], [], 0)
    return checked(driver.cuLibraryGetKernel, library, name.encode())[0]


def _occupancy(function: Any, device: Any, group: Group) -> int:
    if group.link is Link.CLUSTER:
        return int(checked(driver.cuOccupancyMaxActiveClusters, function, _configuration(group, 1, 0))[0])
    (blocks,) = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, group.threads, group.shared_bytes)
    return int(blocks) * _attribute(device, "MULTIPROCESSOR_COUNT") // group.blocks


def _configuration(group: Group, groups: int, stream: int) -> Any:
    configuration = driver.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = group.blocks, groups, 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = group.threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = group.shared_bytes, driver.CUstream(stream)
    if group.link is not Link.ALONE:
        attribute = driver.CUlaunchAttribute()
        if group.link is Link.CLUSTER:
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = group.blocks, 1, 1
        else:
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attribute.value.cooperative = 1
        configuration.attrs, configuration.numAttrs = [attribute], 1
    return configuration


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent)


def _attribute(device: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute, attribute, device)[0])


def _capability(device: Any) -> int:
    return 10 * _attribute(device, "COMPUTE_CAPABILITY_MAJOR") + _attribute(device, "COMPUTE_CAPABILITY_MINOR")
