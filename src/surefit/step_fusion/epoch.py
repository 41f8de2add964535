"""One `fit`, `evaluate` or `predict`, and the epoch that it is in."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import keras

from surefit.compat import keras_loop
from surefit.findings import finding
from surefit.loop.stopwatch import Stopwatch
from surefit.protocol.journal import Journal

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


@dataclass
class Call:
    model: Any
    phase: str | None
    """None for the `*_on_batch` calls, which have no loop."""
    journal: Journal
    show_compiling: Callable[[], contextlib.AbstractContextManager[None]]
    watch: Stopwatch
    callbacks: Any = None
    epoch_number: int = 0
    epoch: "Epoch | None" = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            with self.show_compiling():
                yield
        finally:
            self.watch.compiling += time.monotonic() - started

    def end_epoch(self) -> None:
        """Frees the iterator now, as Keras would. The older one of TensorFlow's is, the longer freeing it can block."""
        if self.epoch:
            self.epoch.batches = self.epoch.keras_iterator = None
        self.epoch = None

    def report_unfused(self, seen: str, fix: str = "") -> None:
        summary = f"{self.model.name} takes its steps one at a time"
        self.journal.add(finding("steps-not-fused", summary, seen=seen, fix=fix))

    def epochs_after_this(self) -> int:
        """Those that are sure to come."""
        if self.phase != "train":
            return 0
        stoppers = [one for one in self.callbacks.callbacks if isinstance(one, keras.callbacks.EarlyStopping)]
        planned = self.callbacks.params.get("epochs", 0) - self.epoch_number - 1
        return int(max(0, min([planned, *(stopper.patience for stopper in stoppers)])))


current: ContextVar[Call | None] = ContextVar("surefit_loop", default=None)


class Reader(Protocol):
    def read(self, epoch: "Epoch") -> Any: ...


class Epoch:
    """Stands in for the iterator that Keras hands to a step function, and lets that function take further steps."""

    def __init__(self, call: Call, keras_iterator: Any, may_fuse: bool, reader: Reader) -> None:
        self.call = call
        self.reader = reader
        self.may_fuse = may_fuse
        self.batches: Any = None
        self.step = 0
        """The one that Keras has asked for."""
        self.extra_steps = 0
        """Taken in the same call, after `step`."""
        self.finite_steps: Any = None
        """How many of the call's steps came before the first whose loss isn't finite."""
        self.deferred_error: BaseException | None = None
        """What reading raised inside a call. It belongs to the next step, and the steps before it still count."""
        self.held: list[Any] = []
        """A batch that a call has read, and left to the next."""
        self.kind = ""
        """Of `batches`, as the backend tells them apart."""
        self.checked_loop: Any = None
        """Between epochs a script can change what a step computes, so each epoch checks the loop that it uses."""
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
        return bool(getattr(self.call.model, _STOP_FLAGS[str(self.call.phase)], False))

    def steps_on_offer(self, most: int) -> int:
        """How many steps this call may take, with the one that Keras asked for."""
        after = keras_loop.steps_after(self.keras_iterator, self.step)
        return 1 if not self.may_fuse else most if after is None else min(most, after + 1)

    def sure_steps(self) -> int:
        """How many more steps the call is known to have."""
        after = keras_loop.steps_after(self.keras_iterator, self.step)
        return 0 if after is None else after + (self.step + 1 + after) * self.call.epochs_after_this()

    def took(self, steps: int) -> None:
        keras_loop.skip_steps(self.keras_iterator, steps - 1)
        self.extra_steps = steps - 1
