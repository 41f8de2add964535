"""Private names in torch.distributed, for a process group that isn't the default one."""

import datetime
from typing import Any

import torch

_distributed: Any = torch.distributed
PrefixStore = _distributed.PrefixStore


def gloo(store: Any, rank: int, size: int, timeout: datetime.timedelta, address: str | None) -> Any:
    """Makes a gloo group that isn't the default one. Without an `address` to listen at, gloo chooses."""
    engine = _distributed.ProcessGroupGloo
    if address is None:
        return engine(store, rank, size, timeout)
    options = engine._Options()
    options._timeout, options._devices = timeout, [engine.create_device(hostname=address)]
    return engine(store, rank, size, options)


def nccl(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    options = _distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _distributed.ProcessGroupNCCL(store, rank, size, options)


def gather_into(engine: Any, joined: torch.Tensor, own: torch.Tensor) -> Any:
    return engine._allgather_base(joined, own)
