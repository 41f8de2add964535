"""Decides when fusing steps pays for its compile, and how many steps a call takes."""

import os
import statistics
from collections.abc import Hashable
from typing import NamedTuple

from surefit.step_fusion.epoch import Epoch

FORCE_VARIABLE = "SUREFIT_FUSE_STEPS"
SECONDS_A_CALL = 0.1
_STAGED_BYTES = 16 << 20
_MOST_STEPS, _LEAST_STEPS = 256, 4
MOST_SAMPLES, _LEAST_SAMPLES, _SECONDS_SAMPLED = 16, 3, 0.25
_CALL_COST_IN_STEPS = 3
_LEAST_SHARE_SAVED = 0.1
_CALLS_JUDGED = 8


class Sample(NamedTuple):
    """The seconds of one step."""

    python: float
    """What fusing spares the host."""
    hidden: float
    """Work that goes on beside the host's, and takes as long when fused."""
    whole: float


def forced_steps() -> int:
    text = os.environ.get(FORCE_VARIABLE) or "0"
    if not text.isdecimal():
        raise ValueError(f"{FORCE_VARIABLE} must be a number of steps; got {text!r}")
    return int(text)


class StepProfile:
    """What is known of the steps with batches of one shape."""

    def __init__(self, compile_seconds: float) -> None:
        self.is_refused = False
        self.typical: Sample | None = None
        """The median sample, or None while steps are being sampled."""
        self.steps = self.runs = 0
        self.compile_seconds = compile_seconds
        self._samples: list[Sample] = []
        self._fused_seconds: list[float] = []
        self._forced = forced_steps()

    def add(self, sample: Sample) -> None:
        samples = self._samples
        samples.append(sample)
        is_slow = len(samples) >= _LEAST_SAMPLES and sum(one.whole for one in samples) > _SECONDS_SAMPLED
        if is_slow or len(samples) == MOST_SAMPLES:
            self.typical = Sample(*map(statistics.median, zip(*samples, strict=True)))

    def pays(self, sure_steps: int) -> bool:
        """Whether fusing will repay its compile. Where the future is unknown, the past is taken for it."""
        if self.is_refused or self._forced or not self.typical:
            return not self.is_refused and self._forced > 1
        python, hidden, whole = self.typical
        saved = (python - hidden) * (1 - _CALL_COST_IN_STEPS * self.runs / self.steps)
        is_worth_it = python > hidden and saved > _LEAST_SHARE_SAVED * whole and whole * _LEAST_STEPS < SECONDS_A_CALL
        return is_worth_it and saved * max(sure_steps, self.steps) > self.compile_seconds

    def capacity(self, bytes_a_step: int) -> int:
        """The most steps that a call stages. It doesn't depend on timing, so a later run finds its program cached."""
        steps = self._forced or min(_MOST_STEPS, _STAGED_BYTES // max(bytes_a_step, 1))
        if steps < _LEAST_STEPS and not self._forced:
            raise UnfusableError(f"a batch takes {bytes_a_step / 2**20:.0f} MiB, and few would fit into one call")
        return steps

    def steps_a_call(self, capacity: int) -> int:
        return capacity if self._forced or not self.typical else min(capacity, int(SECONDS_A_CALL / self.typical.whole))

    def turns_out_slower(self, seconds_a_step: float) -> bool:
        """Whether the first fused programs were all slower than single steps. This is judged once."""
        if self._forced or not self.typical or len(self._fused_seconds) == _CALLS_JUDGED:
            return False
        self._fused_seconds.append(seconds_a_step)
        return len(self._fused_seconds) == _CALLS_JUDGED and min(self._fused_seconds) > self.typical.whole


class StepProfiles(dict[Hashable, StepProfile]):
    """The profiles of one step function, by the shape of its batches."""

    _last: StepProfile | None = None

    def count(self, profile: StepProfile, epoch: Epoch) -> bool:
        """Notes a single step. Returns whether its like should be fused from now on."""
        profile.steps += 1
        profile.runs += self._last is not profile or epoch.step == 0
        self._last = profile
        # Beyond a full and a last batch, nothing says which shapes the coming steps have.
        return epoch.may_fuse and profile.pays(epoch.sure_steps() if len(self) <= 2 else 0)


class UnfusableError(Exception):
    """Says why these steps can't be fused."""
