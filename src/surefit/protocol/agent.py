"""The messages between the launcher and its agent: one JSON list `[kind, content]` a line.

To the agent: `status`, this node's newest; and `start`, a `Worker` for each process.
From it: `ready`, with the store's port; `statuses`, those it read; `cut`, with why the store no longer answers;
`pids`; `exit`, with a process's position, status and peak memory; and `cannot-listen` or `failed`, with the reason.
"""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class AgentConfig:
    """What the launcher starts its agent with."""

    descriptor: int
    """The descriptor of the agent's socket to the launcher."""
    backend: str
    host: str
    port: int
    """The store's port. 0 takes any."""
    hosts_store: bool
    """Whether this is node 0, which serves the store. It reads every other node's status, and they read its own."""
    name: str
    """The key of this node's status."""


@dataclass(frozen=True)
class Worker:
    """How to start one of the script's processes."""

    command: list[str]
    environment: dict[str, str]
    stderr: str
    """The path to which its stderr goes."""


def encode(kind: str, content: object) -> bytes:
    return json.dumps([kind, content]).encode() + b"\n"
