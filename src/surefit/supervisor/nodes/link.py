"""The launcher's end of the line to its agent."""

import contextlib
import dataclasses
import json
import select
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surefit.protocol.agent import Orders, Worker, encode
from surefit.supervisor.crash import describe_status
from surefit.supervisor.guardian import Exit, Guarded
from surefit.supervisor.nodes.layout import NodeLayout

_SECONDS_TO_SEND = 5.0
_SECONDS_TO_END = 10.0  # the guardian may take 6.5 to end what is left


class Link:
    """Its attributes hold what the agent has said, as of the last `listen`."""

    def __init__(self, python: str, environment: Mapping[str, str], shape: NodeLayout, name: str, folder: Path) -> None:
        self.port: int | None = None
        """The store's, once it answers."""
        self.notes: list[str] = []
        self.pids: list[int] = []
        self.exits: dict[int, Exit] = {}
        self.troubles: dict[str, str] = {}
        """By kind: `cut`, `cannot-listen` or `failed`."""
        self.ended: Exit | None = None
        self._unread = b""
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_SECONDS_TO_SEND)
        place = shape.place
        orders = Orders(
            theirs.fileno(), shape.backend, place.host, place.port, place.is_on_loopback, place.node == 0, name
        )
        command = [python, "-P", "-m", "surefit.agent", json.dumps(dataclasses.asdict(orders))]
        with theirs, tempfile.NamedTemporaryFile(dir=folder, delete=False) as log:
            self._log = Path(log.name)
            self._agent = Guarded(command, environment, log.fileno(), folder, [theirs.fileno()])

    def post(self, note: str) -> None:
        self._send("note", note)

    def start(self, workers: Sequence[Worker]) -> None:
        self._send("start", [dataclasses.asdict(worker) for worker in workers])

    def listen(self, seconds: float) -> None:
        """It returns early once something has come."""
        while select.select([] if self.ended else [self._line], [], [], seconds)[0]:
            try:
                chunk = self._line.recv(1 << 16)
            except ConnectionError:
                chunk = b""
            if not chunk:
                self.ended = self._agent.wait(_SECONDS_TO_END) or Exit(1)
            *lines, self._unread = (self._unread + chunk).split(b"\n")
            for line in lines:
                self._take_in(*json.loads(line))
            seconds = 0

    def describe_end(self) -> str:
        """Why the agent is of no more use."""
        if self.troubles or not self.ended:
            return "; ".join(self.troubles.values())
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2] if self.ended.status > 0 else ""
        return f"Surefit's agent {describe_status(self.ended.status)}" + f": {last}" * bool(last)

    def close(self) -> int:
        """Ends the agent and all that is left of the script. Returns how many processes that was."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
        self.ended = self.ended or self._agent.wait(_SECONDS_TO_END)
        self._line.close()
        self._agent.close()
        return self.ended.leftovers if self.ended and len(self.exits) == len(self.pids) else 0

    def _send(self, kind: str, content: object) -> None:
        with contextlib.suppress(OSError):  # `listen` finds that it has ended, and the other nodes that it is silent
            self._line.sendall(encode(kind, content))

    def _take_in(self, kind: str, content: Any) -> None:
        match kind:
            case "ready":
                self.port = content
            case "notes":
                self.notes = content
            case "pids":
                self.pids = content
            case "exit":
                self.exits[content[0]] = Exit(*content[1:])
            case _:
                self.troubles[kind] = content
