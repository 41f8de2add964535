"""Hooks the script's calls of `fit`, and passes the events of Keras's loop to the `Fit` that they belong to."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefit.checkpoints.distributed import DistributedCheckpoints
from surefit.checkpoints.fit import Fit
from surefit.checkpoints.last_step import LastStep
from surefit.checkpoints.script import Script
from surefit.checkpoints.store import Store
from surefit.compat import hooks, keras_common, keras_fit, keras_loop
from surefit.compat.hooks import Function
from surefit.distributed.store import store_of
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.rnn.feature import FusedRnnLayers


def install(settings: Settings, journal: Journal, fused_layers: FusedRnnLayers) -> contextlib.ExitStack:
    """Does nothing without `settings.checkpoint_dir`."""
    if settings.checkpoint_dir is None:
        return contextlib.ExitStack()
    folder = Path(settings.checkpoint_dir)
    member = settings.member
    if member is None or member.leads:
        folder.mkdir(parents=True, exist_ok=True)
    store = Store(folder, journal)
    team = DistributedCheckpoints(member, functools.partial(store_of, member), store, journal) if member else None
    return _Run(Script(store, journal, fused_layers, settings.checkpoint_every, team)).install()


class _Run:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._one_fit_at_a_time = threading.Lock()
        self._thread: threading.Thread | None = None
        self._fit: Fit | None = None

    def install(self) -> contextlib.ExitStack:
        replacements = {
            keras_fit.FIT: self._hook_fit,
            keras_fit.RESET_ITERATOR: self._hook_reset,
            keras_loop.ENUMERATE_STEPS: self._hook_steps,
            keras_fit.READ_BATCH: self._hook_read_batch,
            keras_fit.PY_DATASET_AS_DATASET: self._hook_sampling,
            keras_fit.TRAIN_BEGIN: self._hook_train_begin,
            keras_fit.TRAIN_END: self._hook_train_end,
            keras_loop.EPOCH_BEGIN: self._hook_epoch_begin,
        }
        if keras_fit.reads_before_callbacks():  # `Fit.steps` then finds the moment before each step
            replacements[keras_fit.OPEN_TORCH_PASS] = self._hook_opening
        else:
            replacements[keras_fit.STEP_BEGIN] = self._hook_step_begin
        needs = [keras_common.FLATTEN_LAYERS, keras_loop.SYMBOLIC_BUILD, keras_fit.ARRAY_ADAPTER]
        return hooks.install(replacements, needs)

    def _hook_fit(self, original: Function) -> Function:
        signature = inspect.signature(original)

        def fit(model: Any, *arguments: Any, **keywords: Any) -> Any:
            try:
                bound = signature.bind(model, *arguments, **keywords)
            except TypeError:
                bound = None
            if bound is None or not model.compiled:  # Keras has the better words for these
                return original(model, *arguments, **keywords)
            if not self._one_fit_at_a_time.acquire(blocking=False):
                self._report_unguarded("it runs during another fit, in a callback or another thread")
                return original(model, *arguments, **keywords)
            bound.apply_defaults()
            try:
                with self._counting(), self._following(model, bound.arguments):
                    return original(model, *arguments, **keywords)
            finally:
                self._one_fit_at_a_time.release()

        return fit

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        """Numbers a fit, and holds SIGTERM back while it runs. A job's processes leave it together."""
        script = self._script
        script.fits += 1
        with script.termination.deferred() as is_deferred:
            if script.team is None:
                yield
                return
            script.last_step = LastStep(script.team, script.termination, script.fits)
            with script.last_step.watching() if is_deferred else contextlib.nullcontext():
                yield
                script.last_step.finish_together()

    @contextlib.contextmanager
    def _following(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        script = self._script
        try:
            self._fit, self._thread = Fit(script, model, arguments), threading.current_thread()
        except Exception as error:
            if script.team and script.team.newest(script.fits):
                script.team.stop(script.fits, describe_error(error))
            self._report_unguarded(describe_error(error))
        try:
            yield
            if self._fit and self._fit.callbacks is not None:
                self._fit.finish()
        except BaseException:
            script.raised.append(script.fits)
            raise
        finally:
            self._fit = None
            keras_fit.start_at_epoch(model, None)
            script.store.wait()

    def _report_unguarded(self, seen: str) -> None:
        summary, did = "a fit has no checkpoints", "training on; a rerun would start it over"
        fix = "call `fit` from the script's main code; for any other cause, report it with the text under `seen`"
        self._script.journal.add(finding("checkpoint-not-written", summary, seen=seen, did=did, fix=fix))

    def _starting(self) -> Fit | None:
        """The fit, if this call comes from it and its callbacks have yet to begin."""
        fit = self._fit
        return fit if fit and fit.callbacks is None and threading.current_thread() is self._thread else None

    def _fit_with(self, callbacks: Any) -> Fit | None:
        return self._fit if self._fit and self._fit.callbacks is callbacks else None

    def _hook_reset(self, original: Function) -> Function:
        def reset(iterator: Any) -> None:
            original(iterator)
            if fit := self._starting():
                fit.position.iterator = iterator

        return reset

    def _hook_steps(self, original: Function) -> Function:
        def steps(iterator: Any) -> Any:
            fit = self._fit
            return fit.steps(original(iterator)) if fit and fit.position.iterator is iterator else original(iterator)

        return steps

    def _hook_opening(self, original: Function) -> Function:
        def get_iterator(iterator: Any) -> Any:
            if self._fit and self._fit.position.iterator is iterator:
                self._fit.before_opening()
            return original(iterator)

        return get_iterator

    def _hook_read_batch(self, original: Function) -> Function:
        def read_batch(adapter: Any, batch: Any) -> Any:
            fit = self._fit
            if fit and getattr(fit.position.iterator, "data_adapter", None) is adapter:
                fit.position.on_batch_read(batch)
            return original(adapter, batch)

        return read_batch

    def _hook_sampling(self, original: Function) -> Function:
        def get_tf_dataset(adapter: Any) -> Any:
            with self._fit.sampling(adapter.py_dataset) if self._fit else contextlib.nullcontext():
                return original(adapter)

        return get_tf_dataset

    def _hook_train_begin(self, original: Function) -> Function:
        def on_train_begin(callbacks: Any, logs: Any = None) -> None:
            fit = self._starting()
            if fit:
                fit.before_training(callbacks)
            if not (fit and fit.had_finished):
                original(callbacks, logs)
            if fit:
                fit.after_train_begin()

        return on_train_begin

    def _hook_train_end(self, original: Function) -> Function:
        def on_train_end(callbacks: Any, logs: Any = None) -> None:
            fit = self._fit_with(callbacks)
            if not (fit and fit.had_finished):
                original(callbacks, logs)

        return on_train_end

    def _hook_epoch_begin(self, original: Function) -> Function:
        def on_epoch_begin(callbacks: Any, epoch: int, logs: Any = None) -> None:
            original(callbacks, epoch, logs)
            if fit := self._fit_with(callbacks):
                fit.after_epoch_begin(epoch)

        return on_epoch_begin

    def _hook_step_begin(self, original: Function) -> Function:
        def on_train_batch_begin(callbacks: Any, batch: int, logs: Any = None) -> None:
            fit = self._fit_with(callbacks)
            if fit:
                fit.before_step(batch)
            original(callbacks, batch, logs)
            if fit:
                fit.before_read()

        return on_train_batch_begin
