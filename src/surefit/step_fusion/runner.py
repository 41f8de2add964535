"""What the backends share of calling one train, test or predict function."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from surefit.findings import describe_error
from surefit.step_fusion.epoch import Epoch
from surefit.step_fusion.profile import StepProfile, StepProfiles, UnfusableError

Loop = TypeVar("Loop")


class Runner:
    """It lives on the function, so that what it has learnt and compiled lasts from call to call."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.profiles = StepProfiles()
        self._last_return = time.monotonic()

    def obstacle(self) -> str | None:
        """Why nothing can be fused for now, whatever the batches."""
        raise NotImplementedError

    def read(self, epoch: Epoch) -> Any:
        raise NotImplementedError

    def run(self, epoch: Epoch, *arguments: Any) -> Any:
        """In place of `function(*arguments)`."""
        raise NotImplementedError

    def lap(self) -> float:
        """The seconds since the last one."""
        before, self._last_return = self._last_return, time.monotonic()
        return self._last_return - before

    def build(self, epoch: Epoch, profile: StepProfile, make: Callable[[], Loop]) -> Loop | None:
        try:
            with epoch.call.compiling():
                return make()
        except Exception as error:
            self.refuse(epoch, profile, str(error) if isinstance(error, UnfusableError) else describe_error(error))
            return None
        finally:
            self.lap()

    def judge(self, epoch: Epoch, profile: StepProfile, steps: int) -> None:
        """To be called as a fused call returns."""
        if profile.turns_out_slower(self.lap() / steps):
            self.refuse(epoch, profile, "fused steps turned out slower")

    def refuse(self, epoch: Epoch, profile: StepProfile, reason: str) -> None:
        profile.is_refused = True
        epoch.call.report_unfused(reason)
