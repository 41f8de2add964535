"""Finds the state that a callback or PyDataset may keep outside its attributes, where no checkpoint holds it."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import keras

from surefit.state.values import is_scripts_own

_MOST_ITEMS = 64
"""The longest collection that is searched. A longer one is data, and not a list of steps to call."""


def outer_variables(owner: Any) -> dict[str, Any]:
    """The global, enclosing and class variables and the defaults of all the script's code that `owner` leads to."""
    found: dict[str, Any] = {}
    visited, pending = {}, [*vars(owner).values(), type(owner)]
    while pending:
        part = pending.pop()
        if id(part) not in visited:
            visited[id(part)] = part
            named = dict(_named_by(part))
            found = named | found
            pending += [*named.values(), *_held_by(part)]
    return found


def _named_by(part: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(part) and _is_own(part):
        yield from _named_by_function(part)
    elif inspect.isclass(part) and _is_own(part):
        yield from ((f"{part.__name__}.{name}", value) for name, value in vars(part).items() if name[:2] != "__")


def _held_by(part: Any) -> list[Any]:
    if isinstance(part, types.MethodType):
        return [part.__func__, part.__self__]
    if isinstance(part, staticmethod | classmethod):
        return [part.__func__]
    if isinstance(part, property):
        return [part.fget]
    if isinstance(part, functools.partial):
        return [part.func, *part.args, *part.keywords.values()]
    if type(part) in (list, tuple, dict):
        return [] if len(part) > _MOST_ITEMS else list(part.values() if isinstance(part, dict) else part)
    if inspect.isclass(part):
        return [*part.__bases__, *vars(part).values()] if _is_own(part) else []
    if _is_own(type(part)) and not isinstance(part, keras.Layer):
        return [type(part), *getattr(part, "__dict__", {}).values()]
    return []


def _is_own(code: Any) -> bool:
    return is_scripts_own(code.__module__ or "builtins")


def _named_by_function(function: Any) -> Iterator[tuple[str, Any]]:
    for name in sorted(_names(function.__code__, "GLOBAL") & function.__globals__.keys()):
        yield name, (value := function.__globals__[name])
        if inspect.ismodule(value) and is_scripts_own(value.__name__):
            for member in sorted(_names(function.__code__, ("ATTR", "METHOD")) & vars(value).keys()):
                yield f"{name}.{member}", vars(value)[member]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(function.__kwdefaults__ or {}), **vars(function)}.items():
        yield f"{function.__name__}.{name}", value


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType, kinds: str | tuple[str, ...]) -> set[str]:
    """The names that instructions of these `kinds` use. `co_names` mixes globals with attributes."""
    steps = (step for step in dis.get_instructions(code) if step.opname.endswith(kinds))
    inner = (_names(constant, kinds) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {step.argval for step in steps}.union(*inner)
