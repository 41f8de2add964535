"""Connects a script's process to its job's key-value store."""

import datetime
import functools
import ipaddress
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from surefit.compat import jax_distributed
from surefit.compat.stores import JaxStore, KeyValueStore, TorchStore
from surefit.protocol.job import Member, route_to

__all__ = ["KeyValueStore", "keep_nccl_to", "own_address", "store_of", "torch_store", "wait_until"]

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.05

Found = TypeVar("Found")


def wait_until(look: Callable[[], Found | None]) -> Found:
    """Polls until `look` finds something. Signals get through, and the watchdog ends a wait for a lost peer."""
    pause = _SHORTEST_PAUSE
    while not (found := look()):
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
    return found


@functools.cache
def store_of(member: Member) -> KeyValueStore:
    """The job's store. On JAX it exists only once the process has joined the job."""
    return TorchStore(torch_store(member)) if member.backend == "torch" else JaxStore(jax_distributed.client())


def own_address(member: Member) -> str:
    """The address at which the others reach this process. Every process must ask. gloo would take the host's name."""
    own, coordinator = route_to(member.host, member.port)
    if member.is_on_loopback:
        return own
    if member.rank == member.size - 1:
        store_of(member).set("coordinator", coordinator.encode())
    if ipaddress.ip_address(own).is_loopback:  # a host's own name often means loopback to it
        return wait_until(lambda: store_of(member).get("coordinator")).decode()
    return own


def keep_nccl_to(own: str) -> None:
    """Has NCCL listen on the interface with that address, unless the user has named one. It would take any."""
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == own for one in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign, it is a prefix


@functools.cache
def torch_store(member: Member) -> Any:
    import torch

    distributed: Any = torch.distributed
    store = distributed.TCPStore(member.host, member.port, timeout=datetime.timedelta(days=365))
    return distributed.PrefixStore(f"surefit/{member.attempt}", store)
