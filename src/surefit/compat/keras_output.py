"""Private names behind what Keras prints, saves, loads and downloads."""

import copy
import sys
from typing import Any

from surefit.compat.hooks import Target, attributes

_SAVING = "keras.src.saving.saving_api"
_FILES = "keras.src.utils.file_utils"
_BACKUP = "keras.callbacks:BackupAndRestore"
_BACKUP_PATHS = ("_weights_path", "_training_metadata_path", "_prev_weights_path", "_prev_training_metadata_path")

PRINT = Target("keras.src.utils.io_utils", "print_msg", "message line_break")
PRINT_SUMMARY = Target("keras.src.utils.summary_utils", "print_summary")
SAVES = (Target(_SAVING, "save_model"), Target(_SAVING, "save_weights"), Target("keras:Model", "export"))
LOADS = (Target(_SAVING, "load_model"), Target(_SAVING, "load_weights"))
"""The loads and the saves have a parameter `filepath`."""
GET_FILE = Target(_FILES, "get_file")
MAKE_FOLDERS = Target(_FILES, "makedirs", "path")
LOG_BEGIN, LOG_END = (Target("keras.callbacks:CSVLogger", f"on_train_{edge}", "self logs") for edge in ("begin", "end"))
TENSORBOARD_SET_UP = Target("keras.callbacks:TensorBoard", "set_model", "self model")
BACKUP_BEGIN, BACKUP_END = (Target(_BACKUP, f"on_train_{edge}", "self logs") for edge in ("begin", "end"))
BACKUP_SAVE = Target(_BACKUP, "_save_model", "self")
_IS_REMOTE, _JOIN, _COPY = (Target(_FILES, name) for name in ("is_remote_path", "join", "copy"))
NEEDS = [_IS_REMOTE, _JOIN, _COPY, *attributes(_BACKUP, " ".join(_BACKUP_PATHS))]


def under_all_names(target: Target) -> list[Target]:
    """`target` in each module that holds its own reference to it, as the public ones and the data sets do."""
    function = target.find()
    holders = [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "keras" and getattr(module, "__dict__", {}).get(target.name) is function
    ]
    return [Target(name, target.name) for name in holders] or [target]


def is_remote(path: str) -> bool:
    return bool(_IS_REMOTE(path))


def first_epoch(model: Any) -> int:
    """Where BackupAndRestore has made the fit go on."""
    return int(model._initial_epoch or 0)


def backup_into(callback: Any, folder: str) -> Any:
    """A BackupAndRestore in the state of `callback`, with another folder."""
    moved = copy.copy(callback)
    moved.backup_dir = folder
    for name in _BACKUP_PATHS:
        setattr(moved, name, _JOIN(folder, getattr(callback, name).rpartition("/")[2]))
    return moved


def copy_file(source: Any, target: str) -> None:
    """Copies `source` to `target`, which may be remote."""
    _COPY(str(source), target)
