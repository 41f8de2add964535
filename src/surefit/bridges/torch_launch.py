"""Launches a kernel on torch's tensors: in torch's current stream on a GPU, and on torch's threads on the CPU."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

from surefit.bridges.arguments import Counters, Kernel, Launch, Pool, Result, is_array
from surefit.compat import torch_internals

_ALIGNMENT = 16
_PAUSE_SOFTLY = 1  # omp_pause_soft


def register(kernel: Kernel) -> Launch:
    device = torch.device("cuda", kernel.ordinals[0]) if kernel.ordinals else torch.device("cpu")
    return functools.partial(launch, kernel, device)


def launch(kernel: Kernel, device: torch.device, fields: Sequence[Any]) -> dict[Result, torch.Tensor]:
    """Queues `kernel`. A tensor made here may then be dropped: torch reuses its memory only later in the stream."""
    is_emulated = not (kernel.ordinals or kernel.xla_handler)
    dense = {id(field): _dense(field, device) for field in fields if is_array(field)}
    made, words = {}, []
    for field in fields:
        if isinstance(field, Counters):
            dense[id(field)] = torch.zeros(field.count, dtype=torch.int32, device=device)
        elif isinstance(field, Result):
            reused = None if field.overwrites is None else dense[id(field.overwrites)]
            made[field] = dense[id(field)] = _allocate(field, device, is_emulated) if reused is None else reused
        words.append(dense[id(field)].data_ptr() if id(field) in dense else field or 0)
    if kernel.ordinals:
        kernel.run(words, torch.cuda.current_stream(device).cuda_stream)
    else:
        pool = Pool(torch.get_num_threads(), parallel) if (parallel := _openmp_parallel()) else Pool(1)
        kernel.run(words, ctypes.addressof(pool))
    return made


@functools.cache
def _openmp_parallel() -> int | None:
    """The entry to torch's own threads, which spin between its operations and would compete with any others."""
    library = torch_internals.native_library()
    if not (hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all")):
        return None
    # A forked child would wait for ever for threads that it doesn't have. Stock torch may never have started them.
    os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _PAUSE_SOFTLY))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value


def _dense(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device != device:
        raise TypeError(f"this kernel takes plain tensors on {device}; got {type(tensor).__name__} on {tensor.device}")
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _allocate(result: Result, device: torch.device, is_emulated: bool) -> torch.Tensor:
    tensor = torch.empty(result.shape, dtype=getattr(torch, result.dtype), device=device)
    # In the emulator the kernels are under test, and an element that one never wrote must show.
    return tensor.fill_(torch.nan) if is_emulated else tensor
