"""Keeps one check's failure from stopping the others."""

from collections.abc import Callable
from typing import TypeVar

from surefit.doctor.snapshot import Unchecked
from surefit.findings import describe_error

Result = TypeVar("Result")


class Checks:
    """Runs checks, and records those that crash or lack permission."""

    def __init__(self) -> None:
        self.unchecked: list[Unchecked] = []

    def attempt(self, name: str, check: Callable[[], Result], otherwise: Result) -> Result:
        """The result of `check`, or `otherwise` if it raises. `name` completes "couldn't check ..."."""
        try:
            return check()
        except PermissionError as error:
            self.unchecked.append(Unchecked(name, "denied", describe_error(error)))
        except Exception as error:
            self.unchecked.append(Unchecked(name, "crashed", describe_error(error)))
        return otherwise
