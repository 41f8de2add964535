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
from typing import Protocol

from surefit.compat.stores import KeyValueStore
from surefit.findings import describe_error
from surefit.protocol.agent import Orders, Worker, encode
from surefit.protocol.job import listen

_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_THE_LAST_NOTE = 2.0
_FOR_THE_SCRIPT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Engine(Protocol):
    """What the agent needs of a framework. The modules `on_jax` and `on_torch` each provide it."""

    def keep_store(self, orders: Orders, listener: socket.socket) -> object:
        """The store is served for as long as the result is held."""

    def reach_store(self, orders: Orders) -> KeyValueStore: ...

    def start(self, workers: list[Worker]) -> contextlib.AbstractContextManager[list[int]]:
        """Their ids. Each process leads a session of its own."""


class Agent:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._line = socket.socket(fileno=orders.line)
        self._line.set_inheritable(False)
        self._turn = threading.Lock()
        self._notes = queue.SimpleQueue[str | None]()
        self._engine: Engine
        self._server: object = None
        self._is_mirroring = False

    def serve(self) -> None:
        """Until the launcher hangs up. The store has a thread of its own, since a call to a dead host can block."""
        mirror = self._in_background(self._keep_notes)
        for line in self._line.makefile("rb"):
            kind, content = json.loads(line)
            if kind == "note":
                self._notes.put(content)
            else:
                self._in_background(self._tend, [Worker(**fields) for fields in content])
        self._notes.put(None)
        mirror.join(_SECONDS_FOR_THE_LAST_NOTE * self._is_mirroring)

    def _in_background(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self._tell("failed", describe_error(error))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _tell(self, kind: str, content: object) -> None:
        with self._turn, contextlib.suppress(OSError):
            self._line.sendall(encode(kind, content))

    def _keep_notes(self) -> None:
        orders = self._orders
        try:
            listener = listen(orders.host, orders.port, orders.is_on_loopback) if orders.keeps_store else None
        except OSError as error:
            self._tell("cannot-listen", error.strerror or str(error))
            return
        self._engine = importlib.import_module(f"surefit.agent.on_{orders.backend}")
        if listener:
            host = orders.host if orders.is_on_loopback else "127.0.0.1"
            orders = dataclasses.replace(orders, host=host, port=listener.getsockname()[1])
            self._server = self._engine.keep_store(orders, listener)
        try:
            _await_listener(orders)
            store = self._engine.reach_store(orders)
            self._tell("ready", orders.port)
            self._mirror(store)
        except (RuntimeError, OSError) as error:
            self._tell("cut", describe_error(error))

    def _mirror(self, store: KeyValueStore) -> None:
        self._is_mirroring, is_last = True, False
        while not is_last:
            waiting = [self._notes.get(), *(self._notes.get() for _ in range(self._notes.qsize()))]
            is_last = waiting[-1] is None
            if newest := next(filter(None, reversed(waiting)), None):
                self._tell("notes", [note.decode() for note in self._exchange(store, newest.encode())])

    def _exchange(self, store: KeyValueStore, own: bytes) -> list[bytes]:
        """Writes this node's status. Returns the other nodes' on node 0, and node 0's on another."""
        if self._orders.keeps_store:
            store.set("first", own)
            return store.values("others")
        store.set_listed("others", self._orders.name, own)
        first = store.get("first")
        return [first] if first else []

    def _tend(self, workers: list[Worker]) -> None:
        with self._engine.start(workers) as pids:
            self._tell("pids", pids)
            self._report_exits(dict(enumerate(pids)))

    def _report_exits(self, running: dict[int, int]) -> None:
        """Not through torch's `wait`, which ends all at the first failure, and so hides which that was."""
        while running:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            for position, pid in list(running.items()):
                has_ended, status, used = os.wait4(pid, os.WNOHANG)
                if has_ended:
                    del running[position]
                    self._tell("exit", [position, os.waitstatus_to_exitcode(status), used.ru_maxrss * 1024])


def _await_listener(orders: Orders) -> None:
    """The engines' clients retry too, but ever more slowly. The launcher says when it has waited long enough."""
    while True:
        with contextlib.suppress(OSError), socket.create_connection((orders.host, orders.port), timeout=5):
            return
        time.sleep(5 * _SECONDS_BETWEEN_LOOKS)


if __name__ == "__main__":
    for _number in _FOR_THE_SCRIPT:
        if signal.getsignal(_number) != signal.SIG_IGN:
            signal.signal(_number, lambda *_: None)  # the script would inherit SIG_IGN
    Agent(Orders(**json.loads(sys.argv[1]))).serve()
    os._exit(0)  # the engines' destructors wait for peers that may be gone
