"""Hooks the stock callbacks that write files by other means than saving the model.

They run in every process, so that their state is the same in all. After the first, they write to a scratch folder.
"""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefit.compat import keras_output
from surefit.compat.hooks import Function, Hook, Target
from surefit.distributed.output.files import Files
from surefit.findings import finding
from surefit.protocol.journal import Journal


def replacements(files: Files, journal: Journal) -> dict[Target, Hook]:
    return {
        keras_output.LOG_BEGIN: functools.partial(_hook_log_begin, files),
        keras_output.LOG_END: functools.partial(_hook_log_end, files),
        keras_output.BACKUP_BEGIN: functools.partial(_hook_restoring, files, journal),
        keras_output.BACKUP_SAVE: functools.partial(_hook_backup, files),
        keras_output.BACKUP_END: functools.partial(_hook_backup_end, files),
        **({} if files.leads else {keras_output.TENSORBOARD_SET_UP: functools.partial(_hook_tensorboard, files)}),
    }


@contextlib.contextmanager
def _redirected(callback: Any, attribute: str, path: Path) -> Iterator[None]:
    own = getattr(callback, attribute)
    setattr(callback, attribute, str(path))
    try:
        yield
    finally:
        setattr(callback, attribute, own)


def _hook_log_begin(files: Files, original: Function) -> Function:
    def on_train_begin(logger: Any, logs: Any = None) -> None:
        if not files.leads:
            draft = files.scratch() / "log.csv"
            # Before the wait, so that no process of this host has replaced it at the end of the same fit.
            if logger.append and Path(logger.filename).is_file():
                shutil.copyfile(logger.filename, draft)
        files.lead(logger.filename, lambda: original(logger, logs))
        if not files.leads:
            with _redirected(logger, "filename", draft):
                original(logger, logs)

    return on_train_begin


def _hook_log_end(files: Files, original: Function) -> Function:
    def on_train_end(logger: Any, logs: Any = None) -> None:
        if files.leads or logger.csv_file is None or logger.csv_file.closed:
            files.lead(logger.filename, lambda: original(logger, logs))
            return
        draft = Path(logger.csv_file.name)
        original(logger, logs)
        files.write(logger.filename, lambda path: keras_output.copy_file(draft, path))
        draft.unlink()

    return on_train_end


def _hook_tensorboard(files: Files, original: Function) -> Function:
    folder = functools.cache(files.scratch)

    def set_model(tensorboard: Any, model: Any) -> None:
        with _redirected(tensorboard, "log_dir", folder()):
            original(tensorboard, model)

    return set_model


def _hook_restoring(files: Files, journal: Journal, original: Function) -> Function:
    def on_train_begin(backup: Any, logs: Any = None) -> None:
        def restore() -> int:
            original(backup, logs)
            return keras_output.first_epoch(backup.model)

        leaders = files.lead(backup.backup_dir, restore, shares_result=True)  # first, as it may mend the folder
        own = files.read(backup.backup_dir, (lambda: leaders) if files.leads else restore)
        if leaders not in (None, own):
            summary = f"BackupAndRestore finds different backups in {backup.backup_dir}"
            seen = f"rank 0 goes on after {leaders} epochs, and this process after {own}"
            fix = "give it a folder that all hosts share, or empty it on each host"
            journal.add(finding("checkpoint-dir-not-shared", summary, seen=seen, did="stopping", fix=fix))
            raise SystemExit(2)

    return on_train_begin


def _hook_backup(files: Files, original: Function) -> Function:
    def save(backup: Any) -> None:
        files.write(
            backup.backup_dir, lambda _: original(backup), lambda path: original(keras_output.backup_into(backup, path))
        )

    return save


def _hook_backup_end(files: Files, original: Function) -> Function:
    def on_train_end(backup: Any, logs: Any = None) -> None:
        files.lead(backup.backup_dir, lambda: original(backup, logs))
        while not files.leads:
            with contextlib.suppress(FileNotFoundError):  # another process of this host is removing their copy too
                original(backup, logs)
                break

    return on_train_end
