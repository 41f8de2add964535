"""Brings a generator, a tf.data pipeline or another stream to where it was, by reading it again without training.

A fit notes each epoch's and each validation's steps, and a digest of each batch. A rerun has Keras's own iterator take
the same steps, and compares the batches.
"""

import array
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from surefit.compat import keras_fit
from surefit.protocol.journal import say
from surefit.state import digests, randomness
from surefit.state.values import Tree

_SECONDS_BETWEEN_LINES = 10.0
_NAMES = {"train": "the training data", "test": "the validation data"}

Steps = Iterator[tuple[Any, ...]]


class MismatchError(Exception):
    """The data, read again, isn't what the checkpoint was trained on."""


class ReadError(Exception):
    """An error in reading the script's data. Its cause is the script's to handle."""


class Streams:
    """The record of what one fit has read from its streams, in the `phases` that have one."""

    def __init__(self, phases: set[str], on_progress: Callable[[], None]) -> None:
        self.phases, self._on_progress = phases, on_progress
        self._readings: list[Tree] = []
        """Each epoch and each validation: its phase, its steps, whether it ran out, and the random states before it."""
        self._passes: dict[str, list[array.array[int]]] = {phase: [] for phase in phases}
        self._expected: dict[str, list[Any]] = {}
        self._current: Tree | None = None
        self._mismatch: str | None = None
        self._read, self._to_read, self._last_line = 0, 0, time.monotonic()
        # TensorFlow reads ahead in a thread, so the random states at a step aren't those of its batch.
        self.reads_ahead = keras.backend.backend() == "tensorflow"

    def tap(self, iterator: Any, phase: str) -> None:
        """Has each batch that `iterator` reads from now on noted."""
        if phase in self.phases and not vars(iterator).get("surefit_is_tapped"):
            iterator.surefit_is_tapped = True
            keras_fit.tap_batches(iterator, lambda: self._new_pass(phase))

    def _new_pass(self, phase: str) -> Callable[[Any], None]:
        seen, passes = array.array("Q"), self._passes[phase]
        number = -1

        def note(batch: Any) -> None:
            nonlocal number
            if not seen:  # Keras opens passes that it never reads
                number = len(passes)
                passes.append(seen)
            seen.append(int(digests.of_batch(batch), 16))
            expected = self._expected.get(phase, [])
            is_known = number < len(expected) and len(seen) <= len(expected[number])
            if is_known and seen[-1] != int(expected[number][len(seen) - 1]):
                self._mismatch = self._mismatch or f"batch {len(seen)} of {_NAMES[phase]} isn't what it was"

        return note

    def counted(self, steps: Steps, phase: str) -> Steps:
        """The steps of an epoch or a validation, which are noted."""
        if phase not in self.phases:
            yield from steps
            return
        random = None if self.reads_ahead else randomness.save()
        reading: Tree = {"phase": phase, "steps": 0, "has_ended": False, "random": random}
        self._readings.append(reading)
        for step in steps:
            reading["steps"] += 1
            yield step
        reading["has_ended"] = True

    def save(self) -> Tree:
        passes = {phase: [np.array(seen[:], np.uint64) for seen in list(own)] for phase, own in self._passes.items()}
        return {"readings": [dict(reading) for reading in self._readings], "passes": passes}

    def replay(self, saved: Tree, is_checked: bool, is_within_an_epoch: bool, steps_of: Callable[[str], Any]) -> None:
        """Reads all that was read before the epoch that is to go on. `steps_of` gives a phase's iterator and steps."""
        self._expected, readings = saved["passes"] if is_checked else {}, saved["readings"]
        self._current = readings[-1] if is_within_an_epoch and "train" in self.phases and readings else None
        self._to_read = sum(reading["steps"] for reading in readings)
        for reading in readings[: -1 if self._current else None]:
            iterator, steps = steps_of(reading["phase"])
            self._restore_random(reading)
            with iterator.catch_stop_iteration():
                for count, step in enumerate(self.counted(steps, reading["phase"]), 1):
                    self.skip(iterator, step)
                    if count == reading["steps"] and not reading["has_ended"]:
                        break
            if is_checked and reading["steps"] != self._readings[-1]["steps"]:
                raise MismatchError(f"{_NAMES[reading['phase']]} has another number of batches")

    def begin_current_epoch(self) -> None:
        if self._current:
            self._restore_random(self._current)

    def _restore_random(self, reading: Tree) -> None:
        """Callbacks may have drawn from the generator from which the stream draws."""
        if reading["random"]:
            randomness.restore(reading["random"])

    def skip(self, iterator: Any, step: tuple[Any, ...]) -> None:
        """Reads the batches of one step. At the stream's end it raises as Keras's step would."""
        try:
            keras_fit.read_step(iterator, step[-1])
        except StopIteration:
            raise
        except Exception as error:
            raise ReadError from error
        if self._mismatch:
            raise MismatchError(self._mismatch)
        self._read += 1
        self._on_progress()
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"surefit: reading the data again, without training: step {self._read} of {self._to_read}")
