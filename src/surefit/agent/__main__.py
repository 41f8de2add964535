"""Runs the agent: `python -m surefit.agent CONFIG`, where CONFIG is an `AgentConfig` as JSON."""

import contextlib
import dataclasses
import importlib
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType

from surefit.compat.stores import KeyValueStore
from surefit.findings import describe_error
from surefit.protocol.agent import AgentConfig, Worker, encode
from surefit.protocol.job import listen, listening_address

_POLL_SECONDS = 0.05
_SECONDS_FOR_THE_LAST_STATUS = 2.0
_FOR_THE_SCRIPT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Agent:
    """Serves the launcher's requests: to start the script's processes, and to exchange statuses with other nodes."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._socket = socket.socket(fileno=config.descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        self._statuses = queue.SimpleQueue[str | None]()
        self._backend: ModuleType
        self._server: object = None
        self._is_syncing = False

    def serve(self) -> None:
        """Runs until the launcher hangs up. The store has its own thread, since a call to a dead host can block."""
        store_thread = self._in_background(self._run_store)
        for line in self._socket.makefile("rb"):
            kind, content = json.loads(line)
            if kind == "status":
                self._statuses.put(content)
            else:
                self._in_background(self._run_workers, [Worker(**fields) for fields in content])
        self._statuses.put(None)
        store_thread.join(_SECONDS_FOR_THE_LAST_STATUS if self._is_syncing else 0)

    def _in_background(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self._send("failed", describe_error(error))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _send(self, kind: str, content: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(encode(kind, content))

    def _run_store(self) -> None:
        config = self._config
        try:
            listener = listen(config.host, config.port) if config.hosts_store else None
        except OSError as error:
            self._send("cannot-listen", error.strerror or str(error))
            return
        self._backend = importlib.import_module(f"surefit.agent.on_{config.backend}")
        if listener:
            host = listening_address(config.host) or "127.0.0.1"
            config = dataclasses.replace(config, host=host, port=listener.getsockname()[1])
            self._server = self._backend.start_store(config, listener)
        try:
            _await_listener(config)
            store = self._backend.connect_store(config)
            self._send("ready", config.port)
            self._sync(store)
        except (RuntimeError, OSError) as error:
            self._send("cut", describe_error(error))

    def _sync(self, store: KeyValueStore) -> None:
        self._is_syncing, is_last = True, False
        while not is_last:
            waiting = [self._statuses.get(), *(self._statuses.get() for _ in range(self._statuses.qsize()))]
            is_last = waiting[-1] is None
            if newest := next(filter(None, reversed(waiting)), None):
                self._send("statuses", [status.decode() for status in self._exchange(store, newest.encode())])

    def _exchange(self, store: KeyValueStore, own: bytes) -> list[bytes]:
        """Writes this node's status. Returns the other nodes' on node 0, and node 0's on another."""
        if self._config.hosts_store:
            store.set("first", own)
            return store.values("others")
        store.set_listed("others", self._config.name, own)
        first = store.get("first")
        return [first] if first else []

    def _run_workers(self, workers: list[Worker]) -> None:
        """Starts the processes and reports each exit. torch's `wait` would hide which of them failed first."""
        with self._backend.start(workers) as pids:
            self._send("pids", pids)
            running = dict(enumerate(pids))
            while running:
                time.sleep(_POLL_SECONDS)
                for position, pid in list(running.items()):
                    has_ended, status, used = os.wait4(pid, os.WNOHANG)
                    if has_ended:
                        del running[position]
                        self._send("exit", [position, os.waitstatus_to_exitcode(status), used.ru_maxrss * 1024])


def _await_listener(config: AgentConfig) -> None:
    """Waits for the store's port, until the launcher gives up. The frameworks' clients retry ever more slowly."""
    while True:
        with contextlib.suppress(OSError), socket.create_connection((config.host, config.port), timeout=5):
            return
        time.sleep(5 * _POLL_SECONDS)


if __name__ == "__main__":
    for _number in _FOR_THE_SCRIPT:
        if signal.getsignal(_number) != signal.SIG_IGN:
            signal.signal(_number, lambda *_: None)  # the script would inherit SIG_IGN
    Agent(AgentConfig(**json.loads(sys.argv[1]))).serve()
    os._exit(0)  # the frameworks' destructors wait for peers that may be gone
