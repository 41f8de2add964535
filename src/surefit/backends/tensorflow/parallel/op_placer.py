"""Watches each operation as a split step is traced: places the backward pass, and catches a piece that escapes."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

_REPLICA = re.compile(r"surefit_replica_(\d+)_")


class Role(enum.Enum):
    """The kind of code that is being traced, outside a layer's call on a piece."""

    WHOLE = "the script's and Keras's code, which must see only whole batches"
    SPLIT_OR_JOIN = "cutting and joining"
    BACKWARD = "a tape's gradient"


@dataclass(eq=False)
class _Replica:
    """One device's call of a split layer."""

    layer: Any


class OpPlacer:
    """The device function of a step's graph: places backward operations, and catches pieces that leak."""

    def __init__(self, graph: Any, devices: Sequence[str], on_leak: Callable[[Any], None]) -> None:
        """Calls `on_leak` with a layer when other code uses one of its pieces."""
        self.graph = graph
        self.devices = devices
        self.role: Role | _Replica = Role.WHOLE
        self._on_leak = on_leak
        self._producers: dict[str, _Replica] = {}

    @contextlib.contextmanager
    def in_role(self, role: Role | _Replica) -> Iterator[None]:
        previous, self.role = self.role, role
        try:
            yield
        finally:
            self.role = previous

    @contextlib.contextmanager
    def on(self, index: int) -> Iterator[None]:
        # A tape doesn't remember devices, but it names each backward operation after the scope of its forward one.
        with tf.device(self.devices[index]), tf.name_scope(f"surefit_replica_{index}_"):
            yield

    @contextlib.contextmanager
    def replica(self, layer: Any, index: int) -> Iterator[None]:
        with self.in_role(_Replica(layer)), self.on(index):
            yield

    def __call__(self, op: Any) -> str:
        if op.graph is not self.graph:
            return str(op.device)
        if self.role is Role.BACKWARD:
            return op.device or self._backward_device(op)
        if self.role is not Role.SPLIT_OR_JOIN:
            for operand in op.inputs:
                self.check(operand)
        if isinstance(self.role, _Replica):
            self._producers[op.name] = self.role
        return str(op.device)

    def check(self, tensor: Any) -> None:
        producer = self._producers.get(tensor.op.name) if getattr(tensor, "graph", None) is self.graph else None
        # The graph captures a variable or constant once, wherever it is first used.
        if producer not in (None, self.role) and tensor.op.type not in ("Placeholder", "Const"):
            self._on_leak(producer.layer)

    def _backward_device(self, op: Any) -> str:
        if replica := _REPLICA.findall(op.name):
            return self.devices[int(replica[-1])]
        if "gradient_tape/" in op.name:
            return ""
        # The tape's own sums and zeros, and custom gradients, have no scope: they go where their operands are.
        devices = {operand.device for operand in op.inputs if operand.op.type != "Const"}
        return str(devices.pop()) if len(devices) == 1 else ""
