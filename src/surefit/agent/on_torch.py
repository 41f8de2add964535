"""The agent's backend on PyTorch: torch.distributed's store, and its launcher."""

import contextlib
import datetime
import os
import socket
from collections.abc import Iterator

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing import start_processes
from torch.distributed.elastic.multiprocessing.api import LogsDest, LogsSpecs

from surefit.compat.stores import KeyValueStore, TorchStore
from surefit.protocol.agent import AgentConfig, Worker

_TIMEOUT = datetime.timedelta(seconds=60)


def start_store(config: AgentConfig, listener: socket.socket) -> object:
    """Serves the store while the result is held. Without the listener, it would listen on every interface."""
    return TCPStore(
        config.host, config.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def connect_store(config: AgentConfig) -> KeyValueStore:
    return TorchStore(PrefixStore("surefit", TCPStore(config.host, config.port, timeout=_TIMEOUT)))


class _Streams(LogsSpecs):
    """Tells torch where output goes. Each process shares stdout, and has a stderr of its own."""

    def __init__(self, workers: list[Worker]) -> None:
        super().__init__()
        self._stderrs = {position: worker.stderr for position, worker in enumerate(workers)}

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        return LogsDest(stdouts=dict.fromkeys(envs, ""), stderrs=self._stderrs)

    @property
    def root_log_dir(self) -> str:
        return os.devnull


@contextlib.contextmanager
def start(workers: list[Worker]) -> Iterator[list[int]]:
    """Starts the processes through torch's launcher. Off the main thread, torch leaves the signal handlers alone."""
    os.environ.clear()  # torch would add the agent's to each process's
    processes = start_processes(
        "script",
        workers[0].command[0],
        {position: tuple(worker.command[1:]) for position, worker in enumerate(workers)},
        {position: worker.environment for position, worker in enumerate(workers)},
        _Streams(workers),
    )
    yield [pid for _, pid in sorted(processes.pids().items())]
