"""The files that CSVLogger and ModelCheckpoint write.

A script reads them after a fit, and by the time of a rerun a later epoch or a later fit may have written over them.
"""

import csv
import glob
import os
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np

from surefit.distributed import output
from surefit.state.values import Tree

MOST_BYTES = 1 << 30
_PLACEHOLDER = re.compile(r"\{[^}]*\}")


def is_a_log(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.CSVLogger)


def save(callback: Any) -> Tree:
    """Returns the file that a CSVLogger or ModelCheckpoint has written.

    A script reads it after a fit, and by the time of a rerun a later epoch or a later fit may have written over it.
    """
    if is_a_log(callback) and Path(callback.filename).is_file():
        # The text and not its length, since the rerun's logger empties the file.
        text = np.fromfile(callback.filename, np.uint8)
        return {
            "log": {"text": text, "has_writer": callback.writer is not None, "wants_header": callback.append_header}
        }
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        path = Path(callback.filepath)
        is_kept = path.is_file() and path.stat().st_size <= MOST_BYTES
        return {"stamps": _stamps(callback), **({"model_file": np.fromfile(path, np.uint8)} if is_kept else {})}
    return {}


def restore(callback: Any, saved: Tree, leads: bool) -> list[str]:
    """Puts the callback's file back, and returns the names of what it couldn't restore."""
    try:
        if is_a_log(callback):
            return [] if _restore_log(callback, saved.get("log")) else [f"the log {callback.filename}"]
        if "model_file" in saved:
            output.write(callback.filepath, lambda path: _put(Path(path), saved["model_file"].tobytes()))
        elif leads and saved.get("stamps") and not saved["stamps"].items() <= _stamps(callback).items():
            return [f"the file {callback.filepath}"]
    except OSError as error:
        return [f"a file of {type(callback).__name__} ({error})"]
    return []


def _stamps(callback: Any) -> dict[str, str]:
    """The size and time of each of the callback's files: enough to notice that those which aren't kept have changed."""
    pattern = "*".join(map(glob.escape, _PLACEHOLDER.split(str(callback.filepath))))
    found = {path: Path(path).stat() for path in glob.glob(pattern)}  # noqa: PTH207  # the pattern may be absolute
    return {path: f"{status.st_size} {status.st_mtime_ns}" for path, status in found.items()}


def _restore_log(logger: Any, saved: Tree | None) -> bool:
    is_open = getattr(logger, "csv_file", None) is not None and not logger.csv_file.closed
    if saved is None:  # it is no local file
        return not is_open
    text = saved["text"].tobytes()
    if not is_open:
        return _restore_closed_log(logger, text)
    path = Path(logger.csv_file.name)  # in a job, only rank 0 has the script's file open
    now = _content(path)
    if logger.append and not (text.startswith(now) or now.startswith(text)):
        return False
    _put(path, text)  # the fit will write the later rows again
    logger.csv_file.seek(0, os.SEEK_END)
    logger.append_header = saved["wants_header"]
    if saved["has_writer"]:  # left to make its own, the logger would repeat the header
        logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *logger.keys], delimiter=logger.sep)
    return True


def _restore_closed_log(logger: Any, text: bytes) -> bool:
    path = Path(logger.filename)

    def put(target: Any) -> None:
        if not logger.append or text.startswith(_content(path)):  # rows that it has gained may be another run's
            _put(Path(target), text)

    output.write(path, put)
    return _content(path).startswith(text)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _put(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
