"""What a process does to become a member of its job: it takes its device, or connects to the other hosts."""

import atexit
import contextlib
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from surefit.compat import hooks, keras_common
from surefit.compat.hooks import Function
from surefit.distributed.barriers import await_leaving, leave
from surefit.distributed.store import own_address, store_of
from surefit.findings import finding
from surefit.protocol.job import MISJUDGED, Member, address
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.runtime.calls import TurnOn

_FOR_EVER = 10**6  # seconds: the launcher ends a wait, and can say whom it was for
_SECONDS_TO_LINGER = 3.0


def join_jax(jax: ModuleType, member: Member) -> contextlib.ExitStack:
    """Once JAX is imported, and before it has started a backend."""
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


def take_place(backend: str, member: Member, settings: Settings, journal: Journal, turn_on: TurnOn) -> None:
    """Once Keras is imported. The launcher had to guess from the script's source what it would run on."""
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
        turn_on("this process's GPU in other threads", lambda: _set_default_gpu(member))


def _set_default_gpu(member: Member) -> None:
    from surefit.compat import keras_torch

    keras_torch.set_default_gpu(member.local_rank)


def _stop(seen: str, journal: Journal) -> NoReturn:
    journal.add(finding(MISJUDGED, "the script needs other processes than were started", seen=seen))
    raise SystemExit(2)


def exit_without_waiting(member: Member) -> contextlib.ExitStack:
    """JAX waits at its exit for all processes. They never come if this one has left them in the middle of a call."""

    def exit_now(status: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        try:
            leave(store_of(member), member)
            if member.leads:  # the board goes with it, and the others may have yet to read why all must stop
                await_leaving(store_of(member), member, _SECONDS_TO_LINGER)
        finally:
            os._exit(status)

    def hook(original: Function) -> Function:
        def call(*arguments: Any, **keywords: Any) -> Any:
            atexit.unregister(exit_now)  # the script has caught the last exit
            try:
                return original(*arguments, **keywords)
            except SystemExit as leaving:
                if leaving.code:
                    atexit.register(exit_now, leaving.code if isinstance(leaving.code, int) else 1)
                raise

        return call

    return hooks.install({hooks.Target("keras:Model", name): hook for name in keras_common.CALL_NAMES})
