"""What the backends share of calling one train, test or predict function."""

import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from surefit.compat.hooks import Hook, Target
from surefit.findings import describe_error
from surefit.step_fusion.epoch import Epoch, report_unfused
from surefit.step_fusion.profile import StepProfile, StepProfiles, UnfusableError

Loop = TypeVar("Loop")


class Runner:
    """Takes the steps of one step function, singly or fused. A subclass raises `UnfusableError` for one that it can't.

    It lives on the function, so that what it has learnt and compiled lasts from call to call.
    """

    HOOKS: ClassVar[Mapping[Target, Hook]] = {}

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
        """Takes one or more steps, in place of `function(*arguments)`."""
        raise NotImplementedError

    def lap(self) -> float:
        """The seconds since the last lap."""
        before, self._last_return = self._last_return, time.monotonic()
        return self._last_return - before

    def build(self, epoch: Epoch, profile: StepProfile, make: Callable[[], Loop]) -> Loop | None:
        try:
            with epoch.compiling():
                return make()
        except Exception as error:
            self.refuse(epoch, profile, str(error) if isinstance(error, UnfusableError) else describe_error(error))
            return None
        finally:
            self.lap()

    def judge(self, epoch: Epoch, profile: StepProfile, steps: int) -> None:
        """Gives fusion up if it has turned out slower. It is called as a fused program returns."""
        if profile.turns_out_slower(self.lap() / steps):
            self.refuse(epoch, profile, "fused steps turned out slower")

    def refuse(self, epoch: Epoch, profile: StepProfile, reason: str) -> None:
        profile.is_refused = True
        report_unfused(epoch.call, epoch.journal, reason)
