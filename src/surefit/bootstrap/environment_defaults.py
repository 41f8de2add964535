"""Makes the variables that Surefit has set give way to the script's own defaults.

They must be in the environment from the start, since nobody knows when CUDA, NCCL or a subprocess will read them. So
they stay there, and only look unset to code that asks in order to set them. Standard library only, in syntax that
Python 3.6 reads.
"""

import os
import sys
from types import CodeType, FrameType

# These must find Surefit's values, whichever way they ask.
_READERS = ("jax", "jaxlib", "jax_plugins", "keras", "surefit", "tensorflow", "torch")
# A script that reads one of these and sets it adds to it, and should keep Surefit's part.
_LISTS = ("XLA_FLAGS", "LD_LIBRARY_PATH", "PATH")
_COMPREHENSIONS = ("<dictcomp>", "<listcomp>", "<genexpr>")


def install(names: "list[str]") -> None:
    """Has `os.environ` treat `names` as unset for `setdefault`, and for an `in` or a `get` before an assignment."""
    defaults = set(names).intersection(os.environ)

    class Environ(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, key: str) -> object:  # `setdefault`, `in` and `get` all come here
            if key in defaults and _asks_in_order_to_set(sys._getframe(1), key):
                raise KeyError(key)
            return super().__getitem__(key)

        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, value)
            defaults.discard(key)

    os.environ.__class__ = Environ  # in place, since `from os import environ` may have run


def _asks_in_order_to_set(frame: FrameType, name: str) -> bool:
    method = ""
    while frame.f_back and (_package(frame) in ("os", "collections") or frame.f_code.co_name == "__getitem__"):
        method, frame = frame.f_code.co_name, frame.f_back
    while frame.f_back and frame.f_code.co_name in _COMPREHENSIONS:
        frame = frame.f_back
    if _package(frame) in _READERS:
        return False
    only_asks = method in ("__contains__", "get", "getenv") and name not in _LISTS
    return method == "setdefault" or (only_asks and _may_assign(frame.f_code, name))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _may_assign(code: CodeType, name: str) -> bool:
    """Whether `code` has `environ[name] = ...`, with that name or a variable, or calls `environ.update`."""
    import dis

    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for owner, key, action in zip(steps, steps[1:], steps[2:]):  # noqa: B905
        is_a_store = action.opname == "STORE_SUBSCR" and (key.argval == name or key.opname != "LOAD_CONST")
        if owner.argval == "environ" and (is_a_store or key.argval == "update"):
            return True
    return False
