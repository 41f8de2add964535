"""The interface of a feature: one thing that Surefit does around Keras's calls."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from surefit.loop.call import Call

Proceed = Callable[..., Any]
"""The rest of the chain, and then Keras. It takes the arguments that follow it in the method that got it."""


class Feature:
    """One link of the chain. A subclass overrides what it needs, and costs nothing at the methods that it leaves.

    The `on_*` methods wrap the events of a call's own `CallbackList`, in all three phases. Each passes its
    arguments to `proceed`, unless it means to keep the event from Keras and from the features further inside.
    """

    name: str
    """What it does, for the finding that says it is off."""
    requires: Sequence["Feature"] = ()
    """The features further inside without which this one stays off."""
    shares_batches = False
    """Whether a job needs it, as each process would otherwise train the whole model."""
    is_on = False

    def install(self) -> ExitStack:
        """Checks the private names that it needs, and installs the hooks that are its alone, with `hooks.install`.

        Closing the result undoes it all. If this raises, the feature stays off and the others run.
        """
        return ExitStack()

    def around(self, proceed: Proceed, call: Call) -> Any:
        return proceed(call)

    def on_call_begin(self, proceed: Proceed, call: Call, logs: Any = None) -> None:
        proceed(call, logs)

    def on_call_end(self, proceed: Proceed, call: Call, logs: Any = None) -> None:
        proceed(call, logs)

    def on_epoch_begin(self, proceed: Proceed, call: Call, epoch: int, logs: Any = None) -> None:
        proceed(call, epoch, logs)

    def on_epoch_end(self, proceed: Proceed, call: Call, epoch: int, logs: Any = None) -> None:
        proceed(call, epoch, logs)

    def on_step_begin(self, proceed: Proceed, call: Call, batch: int, logs: Any = None) -> None:
        proceed(call, batch, logs)

    def on_step_end(self, proceed: Proceed, call: Call, batch: int, logs: Any = None) -> None:
        proceed(call, batch, logs)
