"""What a process does to become a member of its job: it takes its device, or connects to the other hosts."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NoReturn

from surefit.compat import hooks
from surefit.compat.hooks import Function
from surefit.compat.imports import ImportWatcher
from surefit.compat.switching import turn_on
from surefit.distributed import seeding
from surefit.distributed.store import own_address
from surefit.findings import finding
from surefit.protocol.job import MISJUDGED, Member, address
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings

_FOR_EVER = 10**6  # seconds: the launcher ends a wait, and can say whom it was for


def watch_imports(member: Member, journal: Journal) -> None:
    """Seeds each library and joins JAX's job as the script imports them.

    Nothing here is undone: a forked data worker must draw as its counterparts do.
    """

    def seed(seeder: seeding.Seeder, module: ModuleType) -> None:
        turn_on(f"one seed for {module.__name__}", lambda: seeder(module) and None, journal)

    @contextlib.contextmanager
    def afterwards(action: Callable[[ModuleType], object], module: ModuleType) -> Iterator[None]:
        yield
        action(module)

    after: dict[str, Callable[[ModuleType], object]] = {
        name: functools.partial(seed, seeder) for name, seeder in seeding.seeders(member.seed).items()
    }
    if member.backend == "jax":
        after["jax"] = functools.partial(_join_jax, member=member)
    ImportWatcher({name: functools.partial(afterwards, action) for name, action in after.items()}).start()


def _join_jax(jax: ModuleType, member: Member) -> contextlib.ExitStack:
    """Connects to the other hosts, before JAX has started a backend."""
    from surefit.compat import jax_distributed

    def listen_towards_the_coordinator(original: Function) -> Function:
        return lambda **options: original(**{"hostname": own_address(member), **options})

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    where = address(member.host, member.port)
    jax.distributed.initialize(
        where,
        member.size,
        member.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=_FOR_EVER,
        heartbeat_timeout_seconds=_FOR_EVER,
        shutdown_timeout_seconds=_FOR_EVER,
        coordinator_bind_address=where if member.is_on_loopback else None,
    )
    if member.is_on_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return hooks.install({jax_distributed.MAKE_GLOO: listen_towards_the_coordinator})


def take_place(backend: str, member: Member, settings: Settings, journal: Journal) -> None:
    """Takes this process's device, once Keras is imported. The launcher had to guess the backend from the source."""
    if backend != member.backend:
        journal.running_on(backend, journal.devices)
        _stop(f"the script runs Keras on {backend}, and its processes were started for {member.backend}", journal)
    if backend == "torch" and settings.expected_gpus:
        cuda = sys.modules["torch"].cuda
        count = cuda.device_count() if cuda.is_available() else 0
        if count < member.local_size:
            journal.running_on(backend, [f"gpu:{index}" for index in range(count)] or ["cpu:0"])
            _stop(f"torch has {count} GPUs in the script, and {member.local_size} processes were started", journal)
        cuda.set_device(member.local_rank)
        turn_on("this process's GPU in other threads", lambda: _set_default_gpu(member), journal)


def _set_default_gpu(member: Member) -> None:
    from surefit.compat import keras_torch

    keras_torch.set_default_gpu(member.local_rank)


def give_up_sharing(member: Member, journal: Journal) -> None:
    """Has the launcher start one process in place of this host's several, which would each train the whole model."""
    if member.nodes == 1:
        journal.running_on(member.backend, journal.devices[:1])
        _stop("batches can't be shared out, so one process is enough", journal)


def _stop(seen: str, journal: Journal) -> NoReturn:
    journal.add(finding(MISJUDGED, "the script needs other processes than were started", seen=seen))
    raise SystemExit(2)
