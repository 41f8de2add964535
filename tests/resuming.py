"""Interrupts and reruns a script: here a function of a callback that sends SIGTERM after a known step."""

import contextlib
import os
import random
import signal

import jax  # noqa: F401  Importing it draws from `np.random`, and an older Keras on torch would do that within a fit.
import keras
import numpy as np
import pytest
from support import assert_same, launched_with, normal

from surefit.protocol.diagnosis import Diagnosis

X, Y = normal(22, 3), normal(22, 1, seed=1)
NEVER = 1e9


class StoppedError(BaseException):
    pass


class Stop(keras.callbacks.Callback):
    """Sends SIGTERM after the step in `STOP_AFTER`: (fit, epoch, batch), all from 0. Steps go to `trained`."""

    def __init__(self):
        super().__init__()
        self.fit = -1

    def on_train_begin(self, logs=None):
        self.fit += 1

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        # The environment is no part of a fit's identity or state.
        os.environ["STEPS_TRAINED"] = str(steps_trained() + 1)
        if str((self.fit, self.epoch, batch)) == os.environ.get("STOP_AFTER"):
            signal.raise_signal(signal.SIGTERM)


def steps_trained():
    """In the latest run."""
    return int(os.environ.get("STEPS_TRAINED", 0))


@contextlib.contextmanager
def checkpoints_in(folder, devices=1, every=NEVER, seed=0, **options):
    def stop(*_):
        raise StoppedError

    before = signal.signal(signal.SIGTERM, stop)
    os.environ["STEPS_TRAINED"] = "0"
    try:
        settings = {"cpu_devices": devices, "checkpoint_dir": str(folder), "checkpoint_every": every}
        with launched_with(Diagnosis(), **settings, **options) as journal:
            if seed is not None:
                keras.utils.set_random_seed(seed)
            yield journal
    finally:
        signal.signal(signal.SIGTERM, before)


def interrupt(folder, script, after, **options):
    """Returns the evidence of each finding."""
    with checkpoints_in(folder, **options) as journal, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOP_AFTER", str(after))
        with pytest.raises(StoppedError):
            script(Stop())
    return {found.code: found.evidence for found in journal.findings}


def rerun(folder, script, **options):
    """The script's result, and the evidence of each finding but those that go with any resume."""
    with checkpoints_in(folder, **options) as journal:
        result = script(Stop())
    usual = "resumed-from-checkpoint", "steps-not-fused", "rnn-not-fused"
    return result, {found.code: found.evidence for found in journal.findings if found.code not in usual}


def uninterrupted(script):
    keras.utils.set_random_seed(0)
    os.environ["STEPS_TRAINED"] = "0"
    return script(Stop())


def assert_resumes(folder, script, *stops, warnings=(), **options):
    expected, all_steps = uninterrupted(script), steps_trained()
    for after in stops:
        interrupt(folder, script, after, **options)
    actual, found = rerun(folder, script, **options)
    assert_same(actual, expected)
    assert set(found) == set(warnings), found
    assert steps_trained() < all_steps
    return expected


def small_model(*layers, optimizer=None, **options):
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.SGD(0.05), "mse", **options)
    return model


def outcome(model, history):
    variables = [*model.variables, *model.optimizer.variables]
    return [
        [variable.numpy() for variable in variables],
        history.history,
        history.epoch,
        random.random(),
        np.random.rand(),
    ]


def plain_script(stop, x=X, epochs=3, **options):
    model = small_model(**options)
    return outcome(model, model.fit(x, Y, 8, epochs, verbose=0, callbacks=[stop]))


class Augmented(keras.utils.PyDataset):
    def __init__(self, x=X, noise=0.1, **options):
        super().__init__(**options)
        self.x, self.y, self.noise = x.copy(), Y.copy(), noise
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x, y = self.x[index::4][:5], self.y[index::4][:5]
        return (x + self.noise * (np.random.rand() + self.generator.random()) if self.noise else x), y

    def on_epoch_end(self):
        order = np.random.permutation(len(self.x))
        self.x[:], self.y = self.x[order], self.y[order]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def trains_anew(folder, script):
    """The script ends as it would under `python`, and keeps the older results. Returns the reason that it gives."""
    before = {name: content for name, content in contents(folder).items() if "result" in name}
    expected, all_steps = uninterrupted(script), steps_trained()
    actual, found = rerun(folder, script)
    assert_same(actual, expected)
    assert steps_trained() == all_steps
    assert before.items() <= contents(folder).items()
    return found["fit-trains-anew"]
