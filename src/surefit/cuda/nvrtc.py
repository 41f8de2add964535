"""Compiles CUDA C++ to machine code. It needs no GPU and no driver."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from surefit.bridges.arguments import KernelError
from surefit.cuda.device import checked

OPTIONS = ("--std=c++17",)
INTRINSICS = Path(__file__).with_name("intrinsics.h").read_text(encoding="utf-8")


class Compiled(NamedTuple):
    """NVRTC's output: the machine code and the compiler's messages."""

    cubin: bytes
    log: str


def version() -> str:
    return "NVRTC {}.{}".format(*checked(nvrtc.nvrtcVersion))


def compile_cubin(source: str, architecture: str, more_options: Sequence[str] = ()) -> Compiled:
    """Compiles to machine code, not PTX: the driver then compiles nothing, and may be older than NVRTC."""
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *OPTIONS, *more_options)]
    (program,) = checked(nvrtc.nvrtcCreateProgram, (INTRINSICS + source).encode(), b"surefit.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"{version()} can't compile for {architecture}: {log}")
        return Compiled(_read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(get_size: Any, get: Any, program: Any) -> bytes:
    buffer = bytearray(*checked(get_size, program))
    checked(get, program, buffer)
    return bytes(buffer)
