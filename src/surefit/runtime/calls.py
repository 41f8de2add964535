"""What every backend does around one of Keras's calls."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from surefit.compat import hooks, keras_common
from surefit.compat.hooks import Function
from surefit.loop.tracebacks import hide_own_frames
from surefit.protocol.journal import Journal

TurnOn = Callable[[str, Callable[[], contextlib.ExitStack | None]], bool]
"""Installs a named feature, and says whether that worked."""


@contextlib.contextmanager
def timed(method: str, journal: Journal) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        journal.add_call(method, time.monotonic() - started)


def hide_frames_from_callers() -> contextlib.ExitStack:
    """To be installed last, around every other hook on these calls."""

    def hook(original: Function) -> Function:
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return original(*arguments, **keywords)
            except BaseException as error:  # not in a context manager, which would put the traceback back
                hide_own_frames(error)
                raise

        return call

    return hooks.install({hooks.Target("keras:Model", name): hook for name in keras_common.CALL_NAMES})
