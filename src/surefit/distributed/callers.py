"""Tells from the stack on whose behalf something is done."""

import sys
from types import FrameType

_INSTALLED = ("/site-packages/", "/dist-packages/")
_STANDS_IN_FOR_PYTHONS = "surefit.bootstrap."


def calling_frame(frame: FrameType | None, unless_of: tuple[str, ...]) -> FrameType | None:
    """The innermost frame that isn't Python's own. None if it is the importer's, Surefit's or in `unless_of`."""
    while frame and _is_pythons(module := _module_of(frame)):
        if "importlib" in module:
            return None
        frame = frame.f_back
    return None if frame is None or f"{_module_of(frame)}.".startswith(("surefit.", *unless_of)) else frame


def is_installed(frame: FrameType) -> bool:
    """Whether it runs an installed package's code, other than what `python -m` was given."""
    return _module_of(frame) != "__main__" and any(part in frame.f_code.co_filename for part in _INSTALLED)


def is_importing_a_library(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and is_installed(frame)


def _is_pythons(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_STANDS_IN_FOR_PYTHONS)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
