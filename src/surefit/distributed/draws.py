"""Keeps the global random generators of torch's processes alike, since dropout and a script's own step draw from them.

Whatever one process does alone moves its generators on, even a `predict`. On JAX a step's seeds are among the weights.
"""

import json
import zlib
from typing import Any

import numpy as np

from surefit.distributed.barriers import gather_and_decide
from surefit.distributed.store import KeyValueStore
from surefit.protocol.job import Member
from surefit.state import randomness

_OF_THREADS_TOO = ("python", "numpy")


def states(has_threads: bool) -> str:
    """Without those from which the input's threads may be drawing."""
    saved = {name: state for name, state in randomness.save().items() if not (has_threads and name in _OF_THREADS_TOO)}
    return json.dumps(saved, default=lambda array: {"$hex": array.tobytes().hex(), "dtype": str(array.dtype)})


def checksum(states: str) -> int:
    return zlib.crc32(states.encode())


def take_rank_0s(store: KeyValueStore, member: Member, key: str, states: str) -> None:
    def as_array(fields: dict[str, Any]) -> Any:
        return np.frombuffer(bytearray.fromhex(fields["$hex"]), fields["dtype"]) if "$hex" in fields else fields

    leaders = gather_and_decide(store, member, key, None, lambda _: states)
    if not member.leads:
        randomness.restore(json.loads(leaders, object_hook=as_array))
