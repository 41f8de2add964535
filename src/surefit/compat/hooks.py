"""Names in other packages: checks that they are there, and replaces them, all or none and reversibly."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]
Hook = Callable[[Function], Function]
"""A function from the original function to its replacement."""


class MovedError(Exception):
    """A name that Surefit relies on is missing or has changed."""


@dataclass(frozen=True)
class Target:
    """A name in another package. It is looked up only when needed, so one that has moved breaks no import."""

    owner: str
    """A module, or `module:Class`."""
    name: str
    parameters: str | None = None
    """The parameters that it must have, separated by spaces. None accepts any."""

    def find(self) -> Any:
        """Returns what the name now stands for, or raises `MovedError`."""
        try:
            found = self._look_in(pkgutil.resolve_name(self.owner))
        except (ImportError, AttributeError):
            raise MovedError(f"{self.owner} has no {self.name}") from None
        if self.parameters is not None:
            actual = " ".join(inspect.signature(found).parameters)
            if actual != self.parameters:
                raise MovedError(f"{self.name} in {self.owner} takes ({actual}), not ({self.parameters})")
        return found

    def _look_in(self, owner: Any) -> Any:
        return getattr(owner, self.name)

    def exists(self) -> bool:
        try:
            self.find()
        except MovedError:
            return False
        return True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Calls the function of this name, which is looked up once."""
        return self._function(*arguments, **keywords)

    @functools.cached_property
    def _function(self) -> Any:
        return self.find()


class Attribute(Target):
    """An attribute of a class's instances. It is taken to be there if one of the class's methods names it."""

    def _look_in(self, owner: Any) -> Any:
        if not any(self.name in _names_in_methods(kind) for kind in owner.__mro__):
            raise AttributeError(self.name)


def attributes(owner: str, names: str) -> list[Target]:
    return [Attribute(owner, name) for name in names.split()]


def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that the body of `function` uses."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


@functools.cache
def _names_in_methods(kind: type) -> set[str]:
    return {name for method in vars(kind).values() if inspect.isfunction(method) for name in names_in(method)}


def first_found(newest: Target, *older: Target) -> Target:
    """Whichever of these the installed release has. With none, `newest`, which then says that it has moved."""
    return next((target for target in (newest, *older) if target.exists()), newest)


def check(needs: Iterable[Target]) -> None:
    """Raises `MovedError` unless all of these names are there."""
    for target in needs:
        target.find()


def install(hooks: Mapping[Target, Hook], needs: Iterable[Target] = ()) -> ExitStack:
    """Installs `hooks` if they and the names in `needs` all check out. Closing the result removes them."""
    check(needs)
    originals = {target: target.find() for target in hooks}
    with ExitStack() as undo:
        for target, hook in hooks.items():
            owner, original = pkgutil.resolve_name(target.owner), originals[target]
            inherited = target.name not in vars(owner)
            setattr(owner, target.name, _replacement(original, hook))
            if inherited:
                undo.callback(delattr, owner, target.name)
            else:
                undo.callback(setattr, owner, target.name, original)
        return undo.pop_all()


def _replacement(original: Any, hook: Hook) -> Any:
    if isinstance(original, property):
        return original.getter(_replacement(original.fget, hook))
    return functools.wraps(original)(hook(original))
