"""One call of `fit`: takes its checkpoints, and brings it back from one.

A checkpoint is taken just before a step, or once `fit` has returned. So a resumed epoch always has a step left, and
Keras ends it in the usual way.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import keras

from surefit.checkpoints import archive, callback_state, variables
from surefit.checkpoints.hyperparameters import Hyperparameters
from surefit.checkpoints.position import Position, ReadError
from surefit.checkpoints.script import Script
from surefit.compat import keras_common, keras_fit
from surefit.findings import describe_error, finding, plural
from surefit.state import identity, randomness
from surefit.state.values import Tree


class Fit:
    """One call of `fit`, with the checkpoint that it goes on from and the one that it has yet to write."""

    def __init__(self, script: Script, model: Any, arguments: dict[str, Any]) -> None:
        self._script = script
        self._number = script.fits
        self._model = model
        self._arguments = arguments
        self._identity = {
            **identity.of(model, arguments),
            "the list of earlier fits that were cut short": str(script.raised),
        }
        self.position = Position(model, arguments["x"], bool(arguments["shuffle"]))
        self.callbacks: Any = None
        self._epoch = 0
        self._has_stepped = False
        self._last_taken = time.monotonic()
        self._is_at_checkpoint = False
        self._is_stream = False
        self._unwritten: Tree | None = None
        """A checkpoint that waits until one is due. A stream's is taken at the start of each epoch."""
        self._saved: Tree | None = None
        """The checkpoint to go on from, until that is done."""
        self._is_resuming = False
        self._repeats_first_validation = False
        self.had_finished = False
        self._has_given_up = False

    def _find(self) -> tuple[str, Tree] | None:
        try:
            found = (self._script.job or self._script.store).newest(self._number)
        except archive.OtherFormatError as error:
            self._refuse(str(error))
        self._is_resuming = found is not None
        return found

    def _load(self, file: str, saved: Tree) -> None:
        contents = self.position.first_contents()
        now = {**self._identity, **{name: contents[name] for name in saved["contents"] if name in contents}}
        if difference := identity.difference({**saved["identity"], **saved["contents"]}, now):
            self._refuse(difference)
        if "kernels" in saved:  # before the step is traced
            self._script.fused_layers.restore(self._model, saved["kernels"])
        is_unbuilt = variables.difference(self._model, saved["variables"]) is not None
        random_operations = []
        if keras.backend.backend() == "tensorflow" and saved["has_stepped"] and (is_unbuilt or not saved["finished"]):
            from surefit.checkpoints import tensorflow_step

            random_operations = tensorflow_step.trace(self._model, self.position.iterator)
        if difference := variables.difference(self._model, saved["variables"]):
            self._refuse(difference)
        self._saved, self._has_stepped, self._script.has_resumed = saved, saved["has_stepped"], True
        self.had_finished = saved["finished"]
        self._announce(saved, file)
        self._report_draws(saved, random_operations)

    def _refuse(self, difference: str) -> NoReturn:
        summary = f"the checkpoint of fit {self._number} in {self._script.store.folder} doesn't fit this run"
        did = "stopping, and leaving the folder as it is"
        self._script.journal.add(finding("checkpoint-mismatch", summary, seen=difference, did=did))
        raise SystemExit(2)

    def _announce(self, saved: Tree, file: str) -> None:
        add, folder = self._script.journal.add, self._script.store.folder
        if self.had_finished:  # the same words for each, so that a loop of fits is announced once
            summary, did = (
                "skipping the fits that had finished",
                "restoring the result of each, and returning its History",
            )
            add(finding("resumed-from-checkpoint", summary, seen=f"their results are in {folder}", did=did))
        else:
            where = f"epoch {saved['epoch'] + 1}, after {plural(saved['step'], 'step')}"
            add(finding("resumed-from-checkpoint", f"fit {self._number} goes on in {where}", seen=str(folder / file)))
        if saved.get("weights_dropped"):
            summary = "the model has other weights between its first fits than it had in the earlier run"
            add(finding("checkpoint-weights-dropped", summary, seen="their results were kept without weights"))
        if stale := saved["hyperparameters"]["stale"]:
            summary = f"{self._model.name}'s step may be compiled with other values than in an uninterrupted run"
            add(finding("resume-step-differs", summary, seen=f"the fit changed {', '.join(stale)}"))

    def _report_draws(self, saved: Tree, random_operations: list[str]) -> None:
        reasons = [f"its step draws with {', '.join(random_operations)}"] if random_operations else []
        then, now = saved["devices"], self._script.devices
        has_drawn = any(keras_common.is_seed(variable) for variable in self._model.variables)
        if keras.backend.backend() == "tensorflow" and then != now and has_drawn:
            reasons.append(f"it ran on {plural(then, 'device')} and now runs on {now}")
        if reasons:
            summary = f"{self._model.name} won't draw the random numbers of an uninterrupted run"
            self._script.journal.add(finding("resume-draws-differ", summary, seen="\n".join(reasons)))

    def before_training(self, callback_list: Any) -> None:
        """Finds the checkpoint, before the callbacks begin, so that a refusal finds their files as they were."""
        self.callbacks = callback_list
        with self._giving_up_on_error():
            found = self._find()  # first, since the other processes of a job wait for this one there
            validation_data = self._arguments["validation_data"]
            self._callback_state = callback_state.CallbackState(
                self._model, callback_list.callbacks, validation_data, self._script.leads
            )
            self._hyperparameters = Hyperparameters(self._model, callback_list.callbacks)
            self._is_stream = self.position.is_stream
            if found:
                self._load(*found)
            if self._script.has_resumed:
                self._report_streams(validation_data)

    def _report_streams(self, validation_data: Any) -> None:
        summary = "a stream can't go on where it was"
        if self._is_stream:
            seen = f"the data is a {type(self._arguments['x']).__name__}"
            did = "reading it from its beginning, at the start of an epoch"
            self._script.journal.add(finding("resume-stream-restarts", summary, seen=seen, did=did))
        for stream in filter(identity.is_stream, keras.tree.flatten(validation_data)):
            seen, did = f"the validation data is a {type(stream).__name__}", "reading it from its beginning"
            self._script.journal.add(finding("resume-stream-restarts", summary, seen=seen, did=did))

    def after_train_begin(self) -> None:
        self._note_changes()
        if not (saved := self._saved):
            return
        with self._giving_up_on_error():
            keras_fit.start_at_epoch(self._model, self._arguments["epochs"] if self.had_finished else saved["epoch"])
            if not self.had_finished:  # the epoch begins again, and its callbacks should find what they found then
                variables.restore(self._model, saved["variables"])
                self._hyperparameters.restore(saved["hyperparameters"])
                self._callback_state.restore(saved["companions"])

    def after_epoch_begin(self, epoch: int) -> None:
        self._epoch = epoch
        self._note_changes()

    def _note_changes(self) -> None:
        if not (self._has_given_up or self.had_finished):
            with self._giving_up_on_error():
                self._callback_state.note_changes()

    def steps(self, keras_steps: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        """The steps of an epoch, without those that the checkpoint holds."""
        steps = self._steps_left(keras_steps)
        return self._before_each_read(steps) if keras_fit.reads_before_callbacks() else steps

    def _before_each_read(self, steps: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        for *numbers, source in steps:
            self.before_step(numbers[0])
            self.before_read()
            yield *numbers, self.position.watched(source)

    def before_opening(self) -> None:
        if not self._has_given_up:
            with self._giving_up_on_error():
                self.position.before_opening()

    def _steps_left(self, keras_steps: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        if self._saved:
            first = self._saved["step"]
            # Keras calls the PyDataset here, so an error is the script's.
            for step in keras_steps:
                if step[0] >= first:
                    source = self._resume()
                    yield step if source is None else (*step[:-1], source)
                    break
        yield from keras_steps

    def _resume(self) -> Iterator[Any] | None:
        """Returns what the next step reads from, if not what Keras has opened."""
        saved, self._saved, source = self._saved or {}, None, None
        with self._giving_up_on_error():
            self._restore_model(saved)
            source, lost = self.position.restore(saved["data"], saved["epoch"])
            self._report_lost(lost)
            if self.position.doubts:
                summary = f"fit {self._number} may get other batches than an uninterrupted run"
                self._script.journal.add(
                    finding("resume-batches-differ", summary, seen="\n".join(self.position.doubts))
                )
            self._repeats_first_validation = saved["has_validated"]
            self._is_at_checkpoint, self._last_taken = True, time.monotonic()
        self._is_resuming = False
        return source

    def _restore_model(self, saved: Tree) -> None:
        variables.restore(self._model, saved["variables"])
        self._model.stop_training = saved["stop_training"]
        lost = self._hyperparameters.restore(saved["hyperparameters"])
        self._report_lost(lost + self._callback_state.restore(saved["companions"]))

    def _report_lost(self, lost: list[str]) -> None:
        if lost:
            summary, did = "can't restore all of a fit's state", "going on with that as the script has made it"
            self._script.journal.add(finding("resume-state-not-restored", summary, seen=", ".join(lost), did=did))

    @contextlib.contextmanager
    def sampling(self, dataset: Any) -> Iterator[None]:
        """Undoes what sampling `dataset` draws. TensorFlow samples validation data once a fit, and so a resume does."""
        saved = None
        with self._giving_up_on_error():
            if self._repeats_first_validation and (attributes := self._callback_state.of(dataset)):
                random, saved = randomness.save(), attributes.save()
        yield
        if saved and attributes:
            with self._giving_up_on_error():
                randomness.restore(random)
                attributes.restore(saved)

    def before_step(self, step: int) -> None:
        script = self._script
        if is_ending := script.is_ending():
            script.termination.cancel_deadline()
        if script.leads:
            self._checkpoint_if_due(step, is_ending)
        self._has_stepped, self._is_at_checkpoint = True, False
        if is_ending:
            script.end()

    def _checkpoint_if_due(self, step: int, is_ending: bool) -> None:
        """Takes a checkpoint if it is time. No step depends on that, so in a job only rank 0 looks at its clock."""
        script, is_stream = self._script, self._is_stream
        # Without a checkpoint from before the first row, a rerun would append the same rows again.
        guards_log = not (self._has_stepped or self._has_given_up) and self._callback_state.appends_to_a_log
        is_news = (self._has_stepped or guards_log) and not self._is_at_checkpoint
        is_due = time.monotonic() - self._last_taken >= script.seconds_between and not script.store.is_busy
        if is_news and (step == 0 if is_stream else is_due or is_ending or guards_log):
            self._unwritten = self._take(step)
        if self._unwritten and (is_due or is_ending or guards_log):
            self._write()
        if guards_log:
            script.store.wait()

    def before_read(self) -> None:
        if not self._has_given_up:
            with self._failing_softly():
                self._hyperparameters.before_step()
                if not self._is_stream and keras_fit.reads_done(self.position.iterator) == 0:
                    self.position.begin_pass(self._epoch)

    def finish(self) -> None:
        if self.had_finished and self._saved:
            with self._giving_up_on_error():
                self._restore_model(self._saved)
                self._report_lost(self.position.restore_beginning(self._saved["data"]))
        else:
            self._script.termination.cancel_deadline()
            self._unwritten = self._take(None) if self._script.leads else None
            self._write()
        if not (self._has_given_up or (self._saved and self._saved.get("weights_dropped"))):
            with self._failing_softly():
                self._script.store.note_result(self._number, self._model, _without_weights)

    def _take(self, step: int | None) -> Tree | None:
        """A copy of the state on the host: before `step`, or of the finished fit."""
        if self._has_given_up:
            return None
        with self._failing_softly():
            keras_fit.finish_queued_callbacks(self.callbacks)  # Keras raises their errors again
            keras_fit.return_state(self._model)
            return {
                "identity": self._identity,
                "finished": step is None,
                "epoch": self._epoch,
                "step": step,
                "has_stepped": self._has_stepped,
                "has_validated": self._repeats_first_validation or keras_fit.has_validated(self._model),
                "stop_training": bool(self._model.stop_training),
                "devices": self._script.devices,
                "kernels": self._script.fused_layers.save(self._model, is_finished=step is None),
                "variables": variables.save(self._model),
                "hyperparameters": self._hyperparameters.save(),
                "companions": self._callback_state.save(),
                "data": self.position.save(self._epoch, is_inside_pass=step is not None),
                "contents": self.position.lasting_contents(),
            }
        self._last_taken = time.monotonic()
        return None

    def _write(self) -> None:
        content, self._unwritten, self._last_taken = self._unwritten, None, time.monotonic()
        if content:
            with self._failing_softly():
                self._script.store.write(self._number, content)

    @contextlib.contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._script.store.report_failure(error)

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        """Lets the fit train on after an error. Its state is in doubt, so it writes no more checkpoints."""
        try:
            yield
        except ReadError as error:
            raise (error.__cause__ or error) from None
        except Exception as error:
            if self._script.job and self._is_resuming:
                self._script.job.stop(self._number, describe_error(error))
            self._has_given_up, self.had_finished, self._saved, self._unwritten = True, False, None, None
            summary = f"can't resume fit {self._number} or take its checkpoints"
            did = "going on without them; if that fit was announced as resumed, only a part may have been restored"
            self._script.journal.add(finding("resume-failed", summary, seen=describe_error(error), did=did))


def _without_weights(saved: Tree) -> Tree:
    return {
        **saved,
        "weights_dropped": True,
        "variables": variables.without_weights(saved["variables"]),
        "companions": callback_state.without_weights(saved["companions"]),
    }
