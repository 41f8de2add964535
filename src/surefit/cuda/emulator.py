"""Runs the real kernel source on the CPU, for tests. It needs g++, and is far slower than a stock layer."""

import ctypes
import hashlib
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from surefit.bridges.arguments import KernelError
from surefit.cuda.device import Group, Launcher, Limits, Link

_COMMAND = ("g++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-xc++")


class Emulator:
    """A `Device` that compiles CUDA source with g++, and runs it on the CPU."""

    limits = Limits(capability=86, multiprocessors=28, registers=64 * 1024, shared_bytes=99 * 1024)
    """The limits of a typical GPU. Only plans depend on them: it runs whatever was planned for any GPU."""

    def __init__(self) -> None:
        self._shim = Path(__file__).with_suffix(".h").read_text(encoding="utf-8")
        self.ordinals: tuple[int, ...] = ()
        self.compiler = " ".join([*_COMMAND, platform.platform(), hashlib.sha256(self._shim.encode()).hexdigest()])
        self.identity = "the emulator"

    def compile(self, source: str, kernel_names: Sequence[str]) -> bytes:
        text = "\n".join([self._shim, source, *(f"EMULATE({name})" for name in kernel_names)])
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            compiler = subprocess.run([*_COMMAND, "-", "-o", library], input=text, capture_output=True, text=True)
            if compiler.returncode:
                raise KernelError(f"g++ failed: {compiler.stderr}")
            return library.read_bytes()

    def load(self, image: bytes, name: str, group: Group) -> Launcher:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            library.write_bytes(image)
            emulate = ctypes.CDLL(str(library))[f"emulate_{name}"]
        emulate.restype = ctypes.c_char_p

        def launch(groups: int, words: Sequence[int], stream: int) -> None:
            struct = (ctypes.c_uint64 * len(words))(*words)
            shape = group.blocks, groups, group.threads, group.shared_bytes, group.link, ctypes.sizeof(struct)
            if group.link is Link.COOPERATIVE and groups > group.at_once:
                raise KernelError(f"{name}: {groups} groups, of which {group.at_once} can be resident")
            if fault := emulate((ctypes.c_int * len(shape))(*shape), struct):
                raise KernelError(f"{name}: {fault.decode()}")

        return launch

    def why_no_second_process(self) -> str | None:
        return None
