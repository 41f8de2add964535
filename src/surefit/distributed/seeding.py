"""Gives all processes the same random numbers where the script asks for any. A seed that it sets replaces ours."""

import collections
import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from surefit.compat import hooks, start_up
from surefit.compat.hooks import Function

Seeder = Callable[[ModuleType], contextlib.ExitStack | None]


class Entropy:
    """A seeded stand-in for the system's entropy. Each purpose has its own stream, so a draw for one moves no other."""

    def __init__(self, seed: int) -> None:
        self._origin = str(seed)
        self._draws = collections.Counter[str]()
        self._forks = 0

    def bits(self, count: int, purpose: str) -> int:
        self._draws[purpose] += 1
        stream = hashlib.shake_128(f"{self._origin} {purpose} {self._draws[purpose]}".encode())
        return int.from_bytes(stream.digest(count // 8 + 1)) % (1 << count)

    def count_fork(self) -> None:
        self._forks += 1

    def enter_child(self) -> None:
        """Has a forked child draw as its counterparts in the other processes do, and unlike its parent and siblings."""
        self._origin += f"/{self._forks}"


def seeders(seed: int) -> dict[str, Seeder]:
    """The functions that seed each module after its import, by its name. They stay in force in forked data workers."""
    source = Entropy(seed)
    os.register_at_fork(before=source.count_fork, after_in_child=source.enter_child)

    def seed_python(random: ModuleType) -> None:
        def reseed() -> None:
            random.seed(source.bits(128, "random"))

        reseed()
        os.register_at_fork(after_in_child=reseed)  # after Python has reseeded it from the operating system

    def hook_numpy(original: Function) -> Function:
        def randbits(count: int) -> int:
            caller = sys._getframe(1)  # the line that makes a generator: one process alone may run another such line
            return source.bits(count, f"{caller.f_globals.get('__name__')}:{caller.f_lineno}")

        return randbits

    def seed_numpy(random: ModuleType) -> contextlib.ExitStack:
        # After `seed`, a checkpoint would take this state for one that the script has fixed.
        random.set_state(random.RandomState(source.bits(32, "numpy")).get_state())
        return hooks.install({start_up.NUMPY_ENTROPY: hook_numpy})

    def seed_torch(torch: ModuleType) -> None:
        torch.manual_seed(source.bits(63, "torch"))

    def hook_tensorflow(original: Function) -> Function:
        def get_seed(op_seed: Any) -> Any:
            seeds = original(op_seed)
            return (seed, 1 + source.bits(30, "tensorflow")) if seeds[0] is None else seeds

        return get_seed

    def seed_tensorflow(tf: ModuleType) -> contextlib.ExitStack:
        """Seeds the unseeded operations. A global seed would also change what those with their own seed draw."""
        return hooks.install({start_up.TENSORFLOW_SEEDS: hook_tensorflow})

    return {"random": seed_python, "numpy.random": seed_numpy, "torch": seed_torch, "tensorflow": seed_tensorflow}
