"""An interrupted script, run again, ends as stock Keras does when nothing interrupts it."""

import collections
import functools
import random
import threading

import keras
import numpy as np
import pytest
from resuming import (
    SHUFFLE,
    Augmented,
    Stop,
    StoppedError,
    X,
    Y,
    assert_resumes,
    interrupt,
    outcome,
    plain_script,
    rerun,
    small_model,
    uninterrupted,
)
from support import KERAS, ON_JAX, assert_same

from surefit.checkpoints import store


class Notes(keras.callbacks.Callback):
    def __init__(self, losses):
        super().__init__()
        self.losses = losses
        self.recent = collections.deque(maxlen=2)
        self.generator = np.random.default_rng(0)
        self.epochs = 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs += 1

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])
        self.recent.append(self.generator.random() + np.random.rand() + random.random())


@pytest.mark.usefixtures("closed_logs")
@pytest.mark.backends("jax", "tensorflow", "torch")
def test_arrays_resume_with_dropout_and_every_callbacks_state(tmp_path):
    def script(stop):
        layers = [keras.layers.Dense(4, use_bias=False), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        model, losses = small_model(*layers, optimizer=keras.optimizers.SGD(0.05, momentum=0.9)), []
        callbacks = [
            early := keras.callbacks.EarlyStopping(patience=4, min_delta=5, restore_best_weights=True),
            plateau := keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=5, factor=0.5),
            best := keras.callbacks.ModelCheckpoint(
                tmp_path / "m.weights.h5", save_best_only=True, save_weights_only=True
            ),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            notes := Notes(losses),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
            stop,
        ]
        history = model.fit(X, Y, 6, 9, verbose=0, callbacks=callbacks, validation_split=0.25, shuffle=SHUFFLE)
        assert early.stopped_epoch == 4
        log = np.loadtxt(tmp_path / "log.csv", delimiter=",", skiprows=1)
        states = [early.best, plateau.best, plateau.wait, best.best, losses, list(notes.recent), notes.epochs]
        return [outcome(model, history), states, log]

    assert_resumes(tmp_path / "run", script, (0, 3, 0))


@pytest.mark.backends("jax", "tensorflow", "torch")
def test_a_py_dataset_resumes_with_its_shuffling_and_augmentation(tmp_path):
    def script(stop):
        model = small_model()
        return outcome(
            model, model.fit(Augmented(), epochs=4, validation_data=Augmented(), verbose=0, callbacks=[stop])
        )

    assert_resumes(tmp_path, script, (0, 1, 1))


@pytest.mark.backends("jax", "torch")
def test_a_py_dataset_with_workers_resumes(tmp_path):
    def script(stop):
        model = small_model()
        shuffle = KERAS >= (3, 16)  # an older one shuffles in a worker's thread, which a finding says
        history = model.fit(Augmented(noise=0, workers=2), epochs=3, verbose=0, callbacks=[stop], shuffle=shuffle)
        return outcome(model, history)

    assert_resumes(tmp_path, script, (0, 1, 1))


@pytest.mark.backends("jax", "tensorflow", "torch")
def test_a_pass_that_spans_epochs_resumes_with_several_steps_a_call(tmp_path):
    if keras.backend.backend() == "torch" and KERAS < (3, 16):
        pytest.skip("stock Keras takes one step a call there")

    def script(stop):
        model = small_model(steps_per_execution=2)
        history = model.fit(X[:16], Y[:16], 2, 5, verbose=0, callbacks=[stop], steps_per_epoch=4, shuffle=SHUFFLE)
        return outcome(model, history)

    assert_resumes(tmp_path, script, (0, 3, 1 if KERAS > (3, 10) else 0))  # 3.10 gives a call's first step


@pytest.mark.backends("jax", "tensorflow", "torch")
def test_a_stream_resumes_at_the_start_of_the_epoch_and_says_so(tmp_path):
    def script(stop):
        model, batches = small_model(), ((X[at % 3 :: 3][:7], Y[at % 3 :: 3][:7]) for at in range(99))
        return outcome(model, model.fit(batches, epochs=3, steps_per_epoch=3, verbose=0, callbacks=[stop]))

    assert_resumes(tmp_path, script, (0, 1, 1), warnings=["resume-stream-restarts"])


@pytest.mark.backends("jax", "tensorflow", "torch")
def test_a_stream_of_validation_data_is_named(tmp_path):
    def script(stop):
        model, draws = small_model(), np.random.default_rng(0)
        batches = ((X[rows], Y[rows]) for rows in (draws.permutation(8)[:4] for _ in range(99)))
        options = {"validation_data": batches, "validation_steps": 1, "shuffle": SHUFFLE}
        return outcome(model, model.fit(X, Y, verbose=0, **options))

    assert_same(rerun(tmp_path, script), (uninterrupted(script), {}))
    assert rerun(tmp_path, script)[1]["resume-stream-restarts"] == "the validation data is a generator"


def several_fits(stop, log):
    model, results = small_model(optimizer=keras.optimizers.SGD(0.05, momentum=0.9)), []
    for current in (model, small_model(), model):
        callbacks = [stop, keras.callbacks.CSVLogger(log, append=True)]
        history = current.fit(X[:16] + np.random.rand(), Y[:16], 8, 2, verbose=0, callbacks=callbacks, shuffle=SHUFFLE)
        results.append(outcome(current, history))
    return [results, np.loadtxt(log, delimiter=",", skiprows=1, usecols=[0, 1])]


@pytest.mark.usefixtures("closed_logs")
@pytest.mark.backends("jax", "tensorflow", "torch")
def test_finished_fits_give_their_results_without_training(tmp_path, monkeypatch):
    expected = uninterrupted(lambda stop: several_fits(stop, tmp_path / "expected.csv"))

    def script(stop):
        return several_fits(stop, tmp_path / "log.csv")

    interrupt(tmp_path / "run", script, (2, 0, 0))
    assert_same(rerun(tmp_path / "run", script), (expected, {}))
    assert [path.name[:8] for path in sorted(tmp_path.glob("run/*"))] == ["fit-0001", "fit-0002", *["fit-0003"] * 2]
    monkeypatch.setattr(Stop, "on_train_batch_begin", lambda *_, **__: pytest.fail("it trained"))
    assert_same(rerun(tmp_path / "run", script), (expected, {}))


@pytest.mark.usefixtures("closed_logs")
def test_an_appending_log_gets_no_row_twice_when_no_checkpoint_was_due(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            raise StoppedError

    def script(stop):
        log = keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True)
        small_model().fit(X, Y, epochs=2, verbose=0, callbacks=[log, *[Crash()] * bool(stop.after)], shuffle=SHUFFLE)

    interrupt(tmp_path / "run", script, "by a crash")
    rerun(tmp_path / "run", script)
    assert [line.split(",")[0] for line in (tmp_path / "log.csv").read_text().split()] == ["epoch", "0", "1"]


@pytest.mark.usefixtures("closed_logs")
def test_the_script_finds_each_folds_files_although_a_later_fold_wrote_over_them(tmp_path):
    def script(stop):
        results, best, log = [], tmp_path / "best.weights.h5", tmp_path / "log.csv"
        for fold in range(2):
            keeper = keras.callbacks.ModelCheckpoint(best, "loss", save_best_only=True, save_weights_only=True)
            model, callbacks = small_model(), [keeper, keras.callbacks.CSVLogger(log), stop]
            model.fit(X[fold::2], Y[fold::2], 6, 2, verbose=0, callbacks=callbacks, shuffle=SHUFFLE)
            model.load_weights(best)
            results.append([model.get_weights(), np.loadtxt(log, delimiter=",", skiprows=1, usecols=[0, 1])])
        return results

    assert_resumes(tmp_path / "run", script, (1, 1, 0))


def test_numbered_model_files_that_have_changed_are_named(tmp_path):
    def script(stop):
        keeper = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch:02}.weights.h5", save_weights_only=True)
        small_model().fit(X, Y, verbose=0, callbacks=[keeper])

    rerun(tmp_path / "run", script)
    assert rerun(tmp_path / "run", script)[1] == {}
    (tmp_path / "01.weights.h5").write_text("a later fit's")
    assert "{epoch:02}.weights.h5" in rerun(tmp_path / "run", script)[1]["resume-state-not-restored"]


@pytest.mark.usefixtures("closed_logs")
def test_a_finished_fit_leaves_the_rows_that_others_have_appended(tmp_path):
    def script(stop):
        small_model().fit(X, Y, verbose=0, callbacks=[keras.callbacks.CSVLogger(log, append=True)])

    log = tmp_path / "log.csv"
    rerun(tmp_path / "run", script)
    log.write_bytes(rows := log.read_bytes() + b"another run's")
    assert (rerun(tmp_path / "run", script)[1], log.read_bytes()) == ({}, rows)


def test_state_behind_methods_and_partials_is_restored_under_the_scripts_own_names(tmp_path):
    class Decay:
        def __init__(self, rates):
            self.rate, self.notes = 0.1, {"rates": rates}

        def next(self, epoch):
            self.rate /= 2
            self.notes["rates"].append(self.rate)
            return self.rate

    def add_up(total, epoch, logs):
        total += logs["loss"]

    def script(stop):
        model, rates, total = small_model(), [], np.zeros(1)
        adder = keras.callbacks.LambdaCallback(on_epoch_end=functools.partial(add_up, total))
        callbacks = [keras.callbacks.LearningRateScheduler(Decay(rates).next), adder, stop]
        return outcome(model, model.fit(X, Y, 11, 3, verbose=0, callbacks=callbacks, shuffle=SHUFFLE)), rates, total

    assert_resumes(tmp_path, script, (0, 1, 0))


class Anneal(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.layers[0].scale /= 2


@pytest.mark.backends("jax", "tensorflow")
def test_an_attribute_that_the_compiled_step_took_as_a_constant_is_named(tmp_path):
    class Weigh(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.weight = keras.Variable(1.0)

        def on_epoch_end(self, epoch, logs=None):
            self.weight.assign(2.0)

    def script(stop):
        small_model(keras.layers.Rescaling(1.0)).fit(X, Y, 11, 2, verbose=0, callbacks=[Anneal(), Weigh(), stop])

    interrupt(tmp_path, script, (0, 1, 0))
    named = "the fit changed Rescaling.scale" + ", Weigh.weight" * ON_JAX
    assert rerun(tmp_path, script)[1]["resume-step-differs"] == named


@pytest.mark.backends("jax", "torch")
def test_an_eager_fit_resumes_with_its_layers_attributes_and_its_losss_variables(tmp_path):
    class Weighted(keras.Loss):
        def __init__(self):
            super().__init__()
            self.weight = keras.Variable(1.0)

        def call(self, y_true, y_pred):
            return self.weight * (y_true - y_pred) ** 2

    class Weigh(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.loss.weight.assign(self.model.loss.weight / 2)

    def script(stop):
        model = keras.Sequential([keras.layers.Rescaling(1.0), keras.layers.Dense(1)])
        model.compile("sgd", Weighted(), run_eagerly=True)
        callbacks = [Anneal(), Weigh(), stop]
        return outcome(model, model.fit(X, Y, 11, 2, verbose=0, callbacks=callbacks, shuffle=SHUFFLE))

    assert_resumes(tmp_path, script, (0, 1, 0))


def test_a_long_loop_of_fits_keeps_within_its_room_and_says_what_that_cost(tmp_path, monkeypatch):
    def script(stop):
        model = small_model()
        return [outcome(model, model.fit(X, Y, verbose=0)) for _ in range(3)]

    monkeypatch.setattr(store, "SUPERSEDED_BYTES", 1)
    expected, found = rerun(tmp_path, script)
    assert set(found) == {"checkpoint-weights-dropped"}
    actual, found = rerun(tmp_path, script)
    assert set(found) == {"checkpoint-weights-dropped"}
    assert_same([actual[0][1:], actual[2]], [expected[0][1:], expected[2]])
    assert not np.allclose(actual[0][0][0], expected[0][0][0])


@pytest.mark.backends("jax", "tensorflow")
def test_a_run_resumes_on_another_number_of_devices_and_without_data_parallelism(tmp_path):
    interrupt(tmp_path, plain_script, (0, 0, 1), devices=3)
    interrupt(tmp_path, plain_script, (0, 1, 0), off=("parallel",))
    assert_same(rerun(tmp_path, plain_script, devices=2), (uninterrupted(plain_script), {}))


def test_state_that_no_checkpoint_can_hold_is_named(tmp_path):
    class Odd(keras.callbacks.Callback):
        shared = collections.Counter()  # noqa: RUF012

        def on_epoch_end(self, epoch, logs=None):
            self.shared[epoch] += 1

        def __init__(self):
            super().__init__()
            self.ticks = iter(range(99))
            self.lock = threading.Lock()

    class Unseeded(Augmented):
        def __getitem__(self, index):
            return self.x[:5] + np.random.default_rng().random(), self.y[:5]

    def script(stop):
        seen = []

        def helper(epoch, earlier=[]):  # noqa: B006
            seen.append(epoch)
            earlier.append(epoch)

        note = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: helper(epoch))
        small_model().fit(Unseeded(), epochs=2, verbose=0, callbacks=[stop, Odd(), note])

    interrupt(tmp_path, script, (0, 1, 0))
    assert rerun(tmp_path, script)[1] == {
        "resume-state-not-restored": (
            "the variable `Odd.shared`, the variable `helper.earlier`, the variable `seen`, Odd.ticks"
        ),
        "resume-batches-differ": "the PyDataset's first batch, read again, isn't what it was",
    }


@pytest.mark.skipif(not ON_JAX, reason="TensorFlow always reads ahead")
def test_a_py_dataset_resumes_where_jax_reads_a_batch_ahead_as_it_does_on_a_gpu(tmp_path, monkeypatch):
    def script(stop):
        model = small_model()
        return outcome(model, model.fit(Augmented(), epochs=2, verbose=0, callbacks=[stop]))

    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert_resumes(tmp_path, script, (0, 1, 0))


def test_a_fit_under_the_scripts_own_distribution_resumes_at_its_batch(tmp_path):
    def script(stop):
        with keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:2]).scope():
            model = small_model()
            return outcome(model, model.fit(X[:16], Y[:16], 4, 2, verbose=0, callbacks=[stop]))

    assert_resumes(tmp_path, script, (0, 1, 1))
