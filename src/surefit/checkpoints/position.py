"""Where a fit is in its arrays, PyDataset or DataLoader.

A pass over the data can't be entered in the middle. So a checkpoint holds the state in which the pass began, and a
rerun begins it in that state and reads, without training, as far as the fit had got.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from surefit.checkpoints.outer import outer_variables
from surefit.compat import keras_fit
from surefit.state import fingerprints, loaders, randomness, values
from surefit.state.attributes import Attributes
from surefit.state.values import Tree


class ReadError(Exception):
    """An error in reading the script's data. Its cause is the script's to handle."""


class Position:
    """A fit's place in its data. It is made before Keras first calls the PyDataset, which may shuffle it."""

    def __init__(self, model: Any, data: Any, shuffles: bool) -> None:
        self.iterator: Any = None
        self.doubts: list[str] = []
        """Why the batches after a resume may not be the interrupted run's."""
        self._shuffles = shuffles
        self._data = data
        self._is_loader = loaders.is_indexed(data)
        self._kind = "DataLoader" if self._is_loader else "PyDataset"
        dataset = loaders.dataset_of(data)
        self._dataset = None if dataset is None else Attributes(dataset, model)
        self._outer = None if dataset is None else Attributes(dataset, model, outer_variables)
        self._ordering = loaders.ordering(data, model)
        self._opening: Tree | None = None
        """The state in which a DataLoader's latest pass was opened. That draws seeds, well before the first read."""
        self._first_rows = self._rows_in_any_order()
        self._pass: Tree = {}
        """How this pass began."""
        self._batches_read = 0

    @property
    def is_stream(self) -> bool:
        return not (self._dataset or self._is_loader or keras_fit.reads_arrays(self.iterator))

    def _rows_in_any_order(self) -> dict[str, str]:
        held = vars(self._dataset.owner) if self._dataset else {}
        return {name: found for name, value in list(held.items()) if (found := fingerprints.in_any_order(value))}

    def first_contents(self) -> dict[str, str]:
        """Digests of what a PyDataset began the fit with."""
        if not self._dataset or not self._outer:
            return {}
        return _named(self._kind, self._dataset.first_data(), self._outer.first_data(), self._first_rows)

    def lasting_contents(self) -> dict[str, str]:
        """The digests of what the fit hasn't changed. That is the data, and a rerun must have it too."""
        if not self._dataset or not self._outer:
            return {}
        shuffled = {
            name: rows
            for name, rows in self._first_rows.items()
            if name in self._dataset.changed and rows == fingerprints.in_any_order(vars(self._dataset.owner).get(name))
        }
        return _named(self._kind, self._dataset.unchanged_data(), self._outer.unchanged_data(), shuffled)

    def before_opening(self) -> None:
        if self._is_loader:
            self._opening = self._state()

    def begin_pass(self, epoch: int) -> None:
        self._pass = {}  # if the next line fails, no checkpoint is taken with the last pass's state
        self._pass, self._batches_read = self._beginning(epoch), 0

    def _beginning(self, epoch: int) -> Tree:
        carried = [values.Encoder().encode(batch) for batch in keras_fit.carried_batches(self.iterator)]
        beginning = {"epoch": epoch, "state": self._state(), "carried": carried, "first_batch": None}
        return {**beginning, "opening": self._opening} if self._opening else beginning

    def watched(self, source: Iterator[Any]) -> Iterator[Any]:
        """`source`, with a DataLoader's batches noted. A hook on its adapter notes a PyDataset's."""
        return self._noting(source) if self._is_loader else source

    def _noting(self, source: Iterator[Any]) -> Iterator[Any]:
        for batch in source:
            self.on_batch_read(batch)
            yield batch

    def on_batch_read(self, batch: Any) -> None:
        began = self._pass  # on TensorFlow this is another thread, and the fit's may replace it
        if began and self._batches_read == len(began["carried"]):
            began["first_batch"] = values.fingerprint(batch).text
        self._batches_read += 1

    def _state(self) -> Tree:
        return {
            "random": randomness.save(),
            "shuffle_epoch": keras_fit.shuffle_epoch(self.iterator),
            "dataset": self._dataset.save() if self._dataset else None,
            **({"ordering": [attributes.save() for attributes in self._ordering]} if self._ordering else {}),
        }

    def _set_state(self, state: Tree) -> list[str]:
        """Returns the names of what it couldn't restore."""
        randomness.restore(state["random"])
        keras_fit.set_shuffle_epoch(self.iterator, state["shuffle_epoch"])
        pairs = [(self._dataset, state["dataset"]), *zip(self._ordering, state.get("ordering", []), strict=True)]
        return [name for attributes, saved in pairs if attributes and saved for name in attributes.restore(saved)]

    def save(self, epoch: int, is_inside_pass: bool) -> Tree:
        reads = keras_fit.reads_done(self.iterator) if is_inside_pass and not self.is_stream else 0
        if self._outer:
            self._outer.note_changes()
        if reads and not self._pass:
            raise LookupError("the state in which this pass over the data began is unknown")
        return {
            "reads": reads,
            "pass": dict(self._pass) if reads else self._beginning(epoch),
            "state": self._state() if reads else None,
            "outer": sorted(self._outer.changed) if self._outer else [],
        }

    def restore_beginning(self, saved: Tree) -> list[str]:
        """Restores the state in which the pass began. Returns the names of what it couldn't restore."""
        return [f"the variable `{name}`" for name in saved["outer"]] + self._set_state(saved["pass"]["state"])

    def restore(self, saved: Tree, epoch: int) -> tuple[Iterator[Any] | None, list[str]]:
        """Returns what the next step reads from, if not what Keras has opened, and what couldn't be restored."""
        if self.is_stream:
            return None, self.restore_beginning(saved)
        keras_fit.set_carried_batches(self.iterator, [values.decode(batch) for batch in saved["pass"]["carried"]])
        self._doubt_keras()
        self.doubts += loaders.doubts(self._data)
        if keras.backend.backend() == "torch":  # where opening a pass draws from the global generator
            self._set_state(saved["pass"].get("opening") or saved["pass"]["state"])
            source = keras_fit.open_pass(self.iterator)
            lost = self.restore_beginning(saved)
        else:
            lost = self.restore_beginning(saved)
            source = keras_fit.open_pass(self.iterator)
        if saved["reads"]:
            source = self._replay(source, saved, epoch)
        return keras_fit.continue_pass(self.iterator, source, saved["reads"]), lost

    def _replay(self, source: Iterator[Any], saved: Tree, epoch: int) -> Iterator[Any]:
        began, then = saved["pass"], saved["state"]
        self._pass, self._batches_read = {**began, "first_batch": None}, 0
        is_one_ahead = keras_fit.reads_one_ahead(self.iterator)
        try:
            keras_fit.skip_reads(self.iterator, self.watched(source), 1)
            after_first_read = randomness.save()
            keras_fit.skip_reads(self.iterator, source, saved["reads"] - 1)
            if is_one_ahead:  # as Keras was when the checkpoint was taken
                source = itertools.chain(list(itertools.islice(source, 1)), source)
        except Exception as error:
            raise ReadError from error
        if len({self._pass["first_batch"], began["first_batch"]} - {None}) > 1:
            self.doubts.append(f"the {self._kind}'s first batch, read again, isn't what it was")

        now = randomness.save()
        drawn_by_data = randomness.differing(began["state"]["random"], now)
        drawn_all_along = randomness.differing(after_first_read, now)
        in_background = keras.backend.backend() == "tensorflow" or keras_fit.has_workers(self.iterator)
        has_state = bool(
            (drawn_by_data if self._dataset else drawn_all_along) or (self._dataset and self._dataset.changed)
        )
        spans_epochs = began["epoch"] != epoch
        if (in_background or is_one_ahead) and spans_epochs and has_state:
            self.doubts.append("the PyDataset changes between epochs, and is read ahead across them")
        elif is_one_ahead and not in_background and drawn_all_along & randomness.differing(then["random"], now):
            self.doubts.append("the PyDataset is read ahead, and shares a random generator with a callback")
        if loaders.has_own_sampler(self._data) and drawn_all_along & randomness.differing(then["random"], now):
            self.doubts.append("the DataLoader's sampler may share a random generator with the steps")
        if drawn_by_data and keras_fit.has_workers(self.iterator):
            self.doubts.append("the PyDataset's workers draw from one random generator, in no fixed order")
        if in_background:  # the reader is ahead by some batches, and what it uses has to follow from the replay
            undrawn = {name: state for name, state in then["random"].items() if name not in drawn_by_data}
            then = {**then, "random": undrawn, "dataset": then["dataset"] if spans_epochs else None}
        self._set_state(then)
        return source

    def _doubt_keras(self) -> None:
        if self._shuffles and keras_fit.shuffle_epoch(self.iterator) is None:
            if keras_fit.reads_arrays(self.iterator) and keras.backend.backend() == "tensorflow":
                self.doubts.append(
                    f"Keras {keras.__version__} shuffles arrays with `tf.random`, which can't be restored"
                )
            elif keras_fit.has_workers(self.iterator):
                self.doubts.append(f"Keras {keras.__version__} shuffles in a worker's thread")
        if keras_fit.has_workers(self.iterator) and self.iterator.steps_per_epoch:
            self.doubts.append("with `steps_per_epoch`, workers carry some batches over from one epoch to the next")


def _named(kind: str, attributes: dict[str, str], outer: dict[str, str], shuffled: dict[str, str]) -> dict[str, str]:
    return {
        **{f"data: the {kind}'s {name}": found for name, found in attributes.items()},
        **{f"data: the variable `{name}`": found for name, found in outer.items()},
        **{f"data: the {kind}'s {name}, in any order,": found for name, found in shuffled.items()},
    }
