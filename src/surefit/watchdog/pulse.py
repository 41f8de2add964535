"""The heartbeat: how far a run has come, in memory that the script's process shares with its watchdog."""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

PHASES = ("start-up", "script", "compiling", "training", "validating", "evaluating", "predicting")
_NUMBERS = {phase: number for number, phase in enumerate(PHASES)}
_LAYOUT, _MARK = struct.Struct("B?qqqQ"), struct.Struct("Bqq")
_MARK_AT = _LAYOUT.size
_FAILURE_AT = _MARK_AT + _MARK.size
_SIZE = _FAILURE_AT + 1


class Pulse(NamedTuple):
    """One heartbeat: the run's phase, and the steps that it has made."""

    phase: str = "start-up"
    awaits_first_step: bool = False
    """Whether the next step is the first of a call, an epoch or a shape. Much may be compiled or read before it."""
    steps: int = 0
    """How many steps of any kind have finished on the device."""
    epoch: int = 0
    batch: int = 0
    """The last training step's epoch and batch, both counted from 1. Before any, 0."""
    caller: int = 0
    """The thread that called Keras, as stacks name it."""

    @property
    def is_in_keras(self) -> bool:
        return self.phase not in ("start-up", "script")

    def where(self) -> str:
        phase = {"start-up": "in start-up", "script": "in the script's own code"}.get(self.phase, f"while {self.phase}")
        step = f"step {self.batch} of epoch {self.epoch}" if self.epoch else f"step {self.batch}"
        return f"{phase}, after {step}" if self.batch else f"{phase}, before any training step"


class SharedPulse:
    """The newest `Pulse`, in shared memory that outlives a crash. A torn read only looks like progress."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            self._memory = mmap.mmap(-1, _SIZE)
            return
        with path.open("a+b") as file:
            file.truncate(_SIZE)
            self._memory = mmap.mmap(file.fileno(), _SIZE)

    def write(self, pulse: Pulse) -> None:
        # Not `pack_into`, which clears the memory first.
        self._memory[:_MARK_AT] = _LAYOUT.pack(_NUMBERS[pulse.phase], *pulse[1:])

    def read(self) -> Pulse:
        phase, *rest = _LAYOUT.unpack(self._memory[:_MARK_AT])
        return Pulse(PHASES[phase], *rest)

    def mark(self, phase: str, epoch: int, batch: int) -> None:
        """Records where the calling thread is. The pulse follows the device, and late, so it can't locate a crash."""
        self._memory[_MARK_AT:_FAILURE_AT] = _MARK.pack(_NUMBERS[phase], epoch, batch)

    def mark_failure(self) -> None:
        """Keeps the marked phase, which an error leaves on its way out of the call."""
        self._memory[_FAILURE_AT] = self._memory[_MARK_AT]

    def forget_failure(self) -> None:
        self._memory[_FAILURE_AT] = 0

    def last_mark(self, has_raised: bool = False) -> Pulse:
        phase, epoch, batch = _MARK.unpack(self._memory[_MARK_AT:_FAILURE_AT])
        return Pulse(PHASES[(has_raised and self._memory[_FAILURE_AT]) or phase], epoch=epoch, batch=batch)
