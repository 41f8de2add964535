"""Notes whether the script has seeded Python's generator, from which Keras draws every seed that it isn't given."""

import contextlib
import sys
from typing import Any

from surefit.compat import hooks
from surefit.compat.hooks import Function, Target

is_fixed = False


def watch() -> contextlib.ExitStack:
    """Starts watching. That must come before the script's first line."""
    global is_fixed
    is_fixed = False

    def hook(original: Function) -> Function:
        def seed(a: Any = None, version: int = 2) -> None:
            global is_fixed
            original(a, version)
            is_a_jobs = str(sys._getframe(1).f_globals.get("__name__")).startswith("surefit.")
            is_fixed = a is not None and not is_a_jobs

        return seed

    return hooks.install({Target("random", "seed"): hook})
