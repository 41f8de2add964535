"""Short notes between the processes of a job, kept in the key-value store of its engine."""

import datetime
import functools
import ipaddress
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from surefit.protocol.job import Member, route_to

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.05

Found = TypeVar("Found")


class KeyValueStore(Protocol):
    def post(self, key: str, note: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None: ...

    def remove(self, key: str) -> None: ...


def wait_until(look: Callable[[], Found | None]) -> Found:
    """It waits in Python, so that signals get through. The watchdog ends a wait for a peer that is gone."""
    pause = _SHORTEST_PAUSE
    while not (found := look()):
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
    return found


@functools.cache
def store_of(member: Member) -> KeyValueStore:
    """On JAX, only once the process has joined the job."""
    return _TorchBoard(torch_store(member)) if member.backend == "torch" else _JaxBoard()


def own_address(member: Member) -> str:
    """At which the others reach this process. Every process must ask. gloo would take the host's name for it."""
    own, coordinator = route_to(member.host, member.port)
    if member.is_on_loopback:
        return own
    if member.rank == member.size - 1:
        store_of(member).post("coordinator", coordinator.encode())
    if ipaddress.ip_address(own).is_loopback:  # a host's own name often means loopback to it
        return wait_until(lambda: store_of(member).peek("coordinator")).decode()
    return own


@functools.cache
def torch_store(member: Member) -> Any:
    import torch

    distributed: Any = torch.distributed
    store = distributed.TCPStore(member.host, member.port, timeout=datetime.timedelta(days=365))
    return distributed.PrefixStore(f"surefit/{member.attempt}", store)


class _TorchBoard:
    def __init__(self, store: Any) -> None:
        self._store = store

    def post(self, key: str, note: bytes) -> None:
        self._store.set(key, note)

    def peek(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


class _JaxBoard:
    def __init__(self) -> None:
        from surefit.compat import jax_distributed

        self._client = jax_distributed.client()

    def post(self, key: str, note: bytes) -> None:
        self._client.key_value_set_bytes(f"surefit/{key}", note, allow_overwrite=True)

    def peek(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(f"surefit/{key}"))
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def remove(self, key: str) -> None:
        self._client.key_value_delete(f"surefit/{key}")
