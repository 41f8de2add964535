"""The epoch that a `fit`, `evaluate` or `predict` is in, and the steps that a fused program may take in it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from surefit.compat import keras_loop
from surefit.findings import finding
from surefit.loop.call import Call
from surefit.protocol.journal import Journal

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}

epochs: dict[Call | None, "Epoch"] = {}
"""The epoch of each running call whose steps go through a runner."""


class Reader(Protocol):
    """Reads an epoch's next batch in its backend's way."""

    def read(self, epoch: "Epoch") -> Any: ...


class Epoch:
    """Stands in for the iterator that Keras hands to a step function, and lets that function take further steps."""

    def __init__(
        self,
        call: Call,
        keras_iterator: Any,
        may_fuse: bool,
        reader: Reader,
        journal: Journal,
        on_compile: Callable[[], None],
    ) -> None:
        self.journal = journal
        self._on_compile = on_compile
        self.call = call
        self.reader = reader
        self.may_fuse = may_fuse
        self.batches: Any = None
        self.step = 0
        """The step that Keras has asked for."""
        self.extra_steps = 0
        """How many more steps the same program took, after `step`."""
        self.finite_steps: Any = None
        """How many of the call's steps came before the first whose loss isn't finite."""
        self.deferred_error: BaseException | None = None
        """What reading raised inside a call. It belongs to the next step, and the steps before it still count."""
        self.held: list[Any] = []
        """A batch that a call has read, and left to the next."""
        self.kind = ""
        """The kind of `batches`, as the backend tells them apart."""
        self.checked_loop: Any = None
        """The loop that this epoch has checked. Between epochs a script can change what a step computes."""
        self.keras_iterator = keras_iterator

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> Any:
        if self.deferred_error:
            error, self.deferred_error = self.deferred_error, None
            raise error
        return self.held.pop() if self.held else self.reader.read(self)

    @property
    def is_stopped(self) -> bool:
        return bool(getattr(self.call.model, _STOP_FLAGS[self.call.phase], False))

    def steps_on_offer(self, most: int) -> int:
        """How many steps this call may take, with the one that Keras asked for."""
        after = keras_loop.steps_after(self.keras_iterator, self.step)
        return 1 if not self.may_fuse else most if after is None else min(most, after + 1)

    def sure_steps(self) -> int:
        """How many more steps the call is known to have."""
        after = keras_loop.steps_after(self.keras_iterator, self.step)
        return 0 if after is None else after + (self.step + 1 + after) * self.call.sure_epochs_left()

    def took(self, steps: int) -> None:
        keras_loop.skip_steps(self.keras_iterator, steps - 1)
        self.extra_steps = steps - 1

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self._on_compile()
        started = time.monotonic()
        try:
            yield
        finally:
            self.call.stopwatch.compiling += time.monotonic() - started


def end_epoch(call: Call) -> None:
    """Frees the iterator now, as Keras would. The older one of TensorFlow's is, the longer freeing it can block."""
    if epoch := epochs.pop(call, None):
        epoch.batches = epoch.keras_iterator = None


def report_unfused(call: Call, journal: Journal, seen: str, fix: str = "") -> None:
    journal.add(finding("steps-not-fused", f"{call.model.name} takes its steps one at a time", seen=seen, fix=fix))
