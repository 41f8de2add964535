"""Chooses the checkpoint from which a fit ends as it would under `python`, or says why there is none."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from surefit.checkpoints import files
from surefit.checkpoints.script_state import Identity
from surefit.checkpoints.store import CheckpointStore
from surefit.protocol.checkpoints import Entry, FitName
from surefit.state import configuration
from surefit.state.values import Tree

_MOST_COMPARED = 8


@dataclass(frozen=True)
class Wanted:
    """What a checkpoint must have been taken of."""

    name: FitName
    number: int
    identity: Identity
    inputs: dict[str, str]
    epochs: int
    takes_results: bool
    """False for an unseeded fit that can't be told from its repetitions."""
    resumes_anyway: bool
    migrate: Callable[[Tree], Tree]
    """Turns a checkpoint of format 1 into one of the present format, with the reason if it is of another fit."""


@dataclass(frozen=True)
class Choice:
    """A checkpoint, or the reason why the folder's checkpoints don't serve. Neither, if it has none for this fit."""

    entry: Entry | None = None
    content: Tree | None = dataclasses.field(default=None, compare=False)
    reason: str | None = None


def choose(store: CheckpointStore, wanted: Wanted) -> Choice:
    reason = None
    for entry in store.candidates(wanted.name, wanted.resumes_anyway) or store.of_format_1(wanted.number):
        if (entry.is_result and not wanted.takes_results) or (content := store.read(entry)) is None:
            continue
        content = wanted.migrate(content) if content["format"] == 1 else content
        if not (objection := _objection(content, wanted)):
            return Choice(entry, content)
        reason = reason or objection
    return Choice(reason=reason or store.why_declined(wanted.name) or _what_changed(store, wanted))


def _objection(saved: Tree, wanted: Wanted) -> str | None:
    if saved.get("difference"):
        return str(saved["difference"])
    written = {*saved["files"]["replaced"], *saved["files"]["appended"]}
    for path, digest in saved["inputs"].items():
        if digest != wanted.inputs.get(path) and not any(Path(one).is_relative_to(path) for one in written):
            return f"the data at {path} has changed"
    if saved["epochs"] != wanted.epochs and not _serves_other_epochs(saved, wanted.epochs):
        return f"epochs was {saved['epochs']}, and is {wanted.epochs}"
    lost = [*saved["lost"], *(f"the file {path}" for path in files.changed_since(saved["files"]))]
    return f"its checkpoint lacks {', '.join(lost)}" if lost and not wanted.resumes_anyway else None


def _serves_other_epochs(saved: Tree, epochs: int) -> bool:
    if saved["reads_epochs"] or saved["epoch"] >= epochs:
        return False
    return bool(not saved["finished"] or saved["stop_training"] or saved["can_go_on"])


def _what_changed(store: CheckpointStore, wanted: Wanted) -> str | None:
    """The differences from the most similar fit of an earlier run that this run hasn't come to."""
    others = [one for one in store.unclaimed_identities(_MOST_COMPARED) if one != wanted.identity]
    nearest = min(others, key=lambda one: len(one.items() ^ wanted.identity.items()), default=None)
    if nearest is None:
        return None
    difference = configuration.difference(nearest, wanted.identity)
    return f"no checkpoint is of this fit; beside the most similar one,\n{difference}"
