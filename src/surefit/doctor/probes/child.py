"""Runs one probe, on the GPUs that CUDA_VISIBLE_DEVICES leaves, and prints the outcome and a detail as JSON.

It calls the driver through ctypes, since the doctor must work where no CUDA package is installed.
"""

import ctypes
import json
import random
import sys
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_BLOCKS, _THREADS = 256, 256  # enough to reach every multiprocessor
_FACTOR = 1664525
_COPIED_BYTES = 32 << 20  # a link that crawls runs out of time on this much

# In a version of PTX that every driver since CUDA 9 compiles. `_expected` says what it computes.
_KERNEL = b"""
.version 6.0
.target sm_30
.address_size 64
.visible .entry mix(.param .u64 words) {
  .reg .u32 block, width, thread, index, word, low;
  .reg .u64 base, offset, address;
  .reg .f32 real;
  mov.u32 block, %%ctaid.x;
  mov.u32 width, %%ntid.x;
  mov.u32 thread, %%tid.x;
  mad.lo.u32 index, block, width, thread;
  ld.param.u64 base, [words];
  cvta.to.global.u64 base, base;
  mul.wide.u32 offset, index, 4;
  add.u64 address, base, offset;
  ld.global.u32 word, [address];
  and.b32 low, word, 4095;
  cvt.rn.f32.u32 real, low;
  fma.rn.f32 real, real, real, real;
  cvt.rzi.u32.f32 low, real;
  mad.lo.u32 word, word, %d, index;
  xor.b32 word, word, low;
  st.global.u32 [address], word;
  ret;
}
""" % (_FACTOR,)


def _expected(word: int, index: int) -> int:
    low = word & 4095  # so that float32 holds the result exactly
    return (word * _FACTOR + index) % (1 << 32) ^ (low * low + low)


class ProbeError(Exception):
    """A probe that didn't pass. Its arguments are the outcome and the detail."""


class Cuda:
    """The CUDA driver's library, with every call's status checked."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise ProbeError("failed", str(error)) from None
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise ProbeError("failed", f"{function}: {name.value.decode() if name.value else status}")


class Buffer:
    """Memory on one GPU."""

    def __init__(self, cuda: Cuda, ordinal: int, size: int) -> None:
        self.device, self.context, self.address, self.size = c_int(), c_void_p(), c_uint64(), c_size_t(size)
        self._cuda = cuda
        cuda.call("cuDeviceGet", byref(self.device), ordinal)
        cuda.call("cuDevicePrimaryCtxRetain", byref(self.context), self.device)
        self.call("cuMemAlloc_v2", byref(self.address), self.size)

    def call(self, function: str, *arguments: Any) -> None:
        """Calls the driver on this GPU, and waits for the work to end."""
        self._cuda.call("cuCtxSetCurrent", self.context)
        self._cuda.call(function, *arguments)
        self._cuda.call("cuCtxSynchronize")

    def fill(self, seed: int) -> bytes:
        content = random.Random(seed).randbytes(self.size.value)
        self.call("cuMemcpyHtoD_v2", self.address, content, self.size)
        return content

    def check(self, expected: bytes, what: str) -> None:
        actual = ctypes.create_string_buffer(self.size.value)
        self.call("cuMemcpyDtoH_v2", actual, self.address, self.size)
        if actual.raw != expected:
            raise ProbeError("wrong", f"{what} differs from what was expected")


def compute(cuda: Cuda) -> None:
    buffer, module, kernel = Buffer(cuda, 0, _BLOCKS * _THREADS * 4), c_void_p(), c_void_p()
    words = array("I", buffer.fill(seed=0))
    buffer.call("cuModuleLoadData", byref(module), _KERNEL)
    buffer.call("cuModuleGetFunction", byref(kernel), module, b"mix")
    parameters = (c_void_p * 1)(ctypes.addressof(buffer.address))
    buffer.call("cuLaunchKernel", kernel, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, None, parameters, None)
    buffer.check(array("I", map(_expected, words, range(len(words)))).tobytes(), "the result of a computation")


def copy(cuda: Cuda, directly: bool) -> None:
    """Checks copies both ways between two GPUs. Until peer access is enabled, the driver stages them in the host."""
    first, second = (Buffer(cuda, ordinal, _COPIED_BYTES) for ordinal in (0, 1))
    if directly:
        _enable_peer_access(first, second)
    for seed, (source, target) in enumerate([(first, second), (second, first)]):
        content = source.fill(seed)
        source.call("cuMemcpyPeer", target.address, target.context, source.address, source.context, source.size)
        target.check(content, "a copy, read back from its destination,")


def _enable_peer_access(first: Buffer, second: Buffer) -> None:
    for own, peer in (first, second), (second, first):
        can_access = c_int()
        own.call("cuDeviceCanAccessPeer", byref(can_access), own.device, peer.device)
        if not can_access.value:
            raise ProbeError("unsupported", "the driver offers no peer copies")
        own.call("cuCtxEnablePeerAccess", peer.context, 0)


def main(kind: str) -> None:
    try:
        compute(Cuda()) if kind == "compute" else copy(Cuda(), directly=kind == "direct")
    except ProbeError as error:
        print(json.dumps(error.args))
    else:
        print(json.dumps(["passed", ""]))


if __name__ == "__main__":
    main(sys.argv[1])
