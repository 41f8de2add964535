"""Hooks Keras's functions that save, load and download."""

import contextlib
import functools
import inspect
import os
from pathlib import Path
from typing import Any

from surefit.compat import hooks, keras_output
from surefit.compat.hooks import Function, Hook, Target
from surefit.distributed.output.files import Files


def replacements(files: Files) -> dict[Target, Hook]:
    functions: dict[Target, Hook] = {
        **dict.fromkeys(keras_output.SAVES, functools.partial(_hook_save, files)),
        **dict.fromkeys(keras_output.LOADS, functools.partial(_hook_load, files)),
        keras_output.GET_FILE: functools.partial(_hook_download, files),
    }
    return {
        **{name: hook for target, hook in functions.items() for name in keras_output.under_all_names(target)},
        keras_output.MAKE_FOLDERS: _hook_make_folders,
    }


def _binder(original: Function) -> Function:
    """Makes a function that binds a call's arguments. It returns None unless they name a file by its path."""
    signature = inspect.signature(original)
    if "filepath" not in signature.parameters:
        raise hooks.MovedError(f"{original.__name__} takes no filepath")

    def bind(*arguments: Any, **keywords: Any) -> inspect.BoundArguments | None:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError:  # Keras has the better words for it
            return None
        return bound if isinstance(bound.arguments["filepath"], str | os.PathLike) else None

    return bind


def _hook_save(files: Files, original: Function) -> Function:
    bind = _binder(original)

    def save(*arguments: Any, **keywords: Any) -> Any:
        if (bound := bind(*arguments, **keywords)) is None:
            return original(*arguments, **keywords)
        path, results = bound.arguments["filepath"], []

        def write(target: Any) -> None:
            bound.arguments["filepath"] = target
            results.append(original(*bound.args, **bound.kwargs))

        def write_copy(target: Any) -> None:
            # Keras must find the file in order to ask whether it may replace it.
            write(path if not bound.arguments.get("overwrite", True) and Path(path).exists() else target)

        files.write(path, write, write_copy)
        return results[0] if results else None

    return save


def _hook_load(files: Files, original: Function) -> Function:
    bind = _binder(original)

    def load(*arguments: Any, **keywords: Any) -> Any:
        bound, read = bind(*arguments, **keywords), functools.partial(original, *arguments, **keywords)
        return read() if bound is None else files.read(bound.arguments["filepath"], read)

    return load


def _hook_download(files: Files, original: Function) -> Function:
    def get_file(*arguments: Any, **keywords: Any) -> Any:
        return files.fetch(repr((arguments, keywords)), functools.partial(original, *arguments, **keywords))

    return get_file


def _hook_make_folders(original: Function) -> Function:
    def makedirs(path: Any) -> None:
        with contextlib.suppress(FileExistsError):  # another process made it since Keras looked
            original(path)

    return makedirs
