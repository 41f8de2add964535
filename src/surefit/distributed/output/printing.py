"""Keeps Keras quiet in the processes after the first. What the script prints itself is left alone."""

import contextlib
from typing import Any

from surefit.compat import hooks, keras_output
from surefit.compat.hooks import Function


def silence() -> contextlib.ExitStack:
    return hooks.install({keras_output.PRINT: lambda _: _make_mute(), keras_output.PRINT_SUMMARY: _hook_summary})


def _make_mute() -> Function:
    return lambda *_, **__: None


def _hook_summary(original: Function) -> Function:
    def print_summary(model: Any, *, print_fn: Any = None, **keywords: Any) -> Any:
        return original(model, print_fn=print_fn or _make_mute(), **keywords)

    return print_summary
