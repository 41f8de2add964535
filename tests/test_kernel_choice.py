"""When a layer is timed, what follows from the times, and that the choice holds in a job and a resumed run."""

import random

import keras
import numpy as np
import pytest
from keras.layers import GRU, Bidirectional, Dense
from support import ON_JAX, assert_same, launched_with, normal, surefit_on

import surefit
from surefit.protocol.diagnosis import Diagnosis
from surefit.rnn import choice, trials
from surefit.rnn.supply import KernelSupply

pytestmark = pytest.mark.gpu_too

ON_TORCH = keras.backend.backend() == "torch"
X, Y = normal(14, 4, 3), normal(14, 1, seed=1)
BATCH, WORTH_TIMING = 4, 10
"""An epoch has three full batches and one of two rows. Timing is repaid by so many steps."""
slow_on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() == "tensorflow", reason="it is the same there, and slow"
)


@pytest.fixture(autouse=True)
def fresh_verdicts(monkeypatch, request):
    """Each test has its own verdicts in the cache, and shares the compiled kernels."""
    key = KernelSupply.key
    monkeypatch.setattr(KernelSupply, "key", lambda *given: [*key(*given), request.node.nodeid])
    monkeypatch.setattr(KernelSupply, "_prove", lambda *_: None)
    monkeypatch.setattr(choice, "steps_worth_timing", lambda *_: WORTH_TIMING)


class Clock:
    """In place of the timing. The last layout is the fastest, and takes a second."""

    def __init__(self):
        self.stock, self.timed = 3.0, []

    def __call__(self, framework, place, devices, trial, sides):
        self.timed.append(trial)
        self.fastest = sides[-1].plan.layout
        return [self.stock, *range(len(sides), 0, -1)]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(trials, "time_sides", clock := Clock())
    return clock


def make_model(*before):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), *before, GRU(17, name="gru"), Dense(1)], name="net")
    model.compile("adam", "mse")
    return model


def fit(model, epochs, **options):
    model.fit(X, Y, BATCH, epochs, verbose=0, shuffle=False, **options)
    return model.get_weights()


def stream(steps):
    return ((X[:BATCH], Y[:BATCH]) for _ in range(steps))


def paths_said(capsys):
    return [line.split()[2] for line in capsys.readouterr().err.splitlines() if line.startswith("surefit: net/gru")]


def test_a_short_fit_compiles_and_times_nothing(monkeypatch, clock):
    monkeypatch.delattr(KernelSupply, "get")
    with surefit_on(1) as report:
        fit(make_model(), 2)
    assert (report.paths, report.codes, clock.timed) == (["stock"], [], [])
    assert "too few steps" in report["layers"][0]["reason"]


def test_a_long_fit_times_its_usual_batch_once_and_a_later_run_not_at_all(clock, capsys):
    for epochs in (3, 1):
        with surefit_on(1) as report:
            fit(make_model(), epochs, validation_data=(X[:1], Y[:1]))
        assert (paths_said(capsys), report.codes) == (["fused"], [])
        said = f"GRU(17) kernel {clock.fastest}, 3.00 times as fast as stock in training on 4 rows of 4 steps"
        assert report["layers"][0]["reason"] == said
    assert len(clock.timed) == 1


@slow_on_tensorflow
def test_stock_is_kept_where_it_is_faster(clock):
    clock.stock = 0.8
    with surefit_on(1) as report:
        fit(make_model(), 3)
    found = report.finding("rnn-not-fused")
    assert (report.paths, found["severity"]) == (["stock"], "info")
    assert found["evidence"].startswith("stock Keras is 1.25 times as fast")


@pytest.mark.parametrize(
    "train",
    [
        lambda model: model.fit(stream(3 * WORTH_TIMING), verbose=0),
        pytest.param(lambda model: [fit(model, 1) for _ in range(4)], marks=slow_on_tensorflow),
        pytest.param(lambda model: [model.train_on_batch(*one) for one in stream(12)], marks=slow_on_tensorflow),
    ],
    ids=["a stream of unknown length", "many short fits", "single batches"],
)
def test_a_run_that_turns_out_long_turns_to_kernels(clock, capsys, train):
    train(expected := make_model())
    with surefit_on(1) as report:
        train(model := make_model())
    assert (paths_said(capsys), report.codes, len(clock.timed)) == (["stock", "fused"], [], 1)
    assert_same(model.get_weights(), expected.get_weights(), 1e-4)


class Counting(keras.Layer):
    calls = 0

    def call(self, x):
        Counting.calls += 1
        return x


@pytest.mark.skipif(ON_TORCH, reason="it traces nothing")
@pytest.mark.parametrize(
    ("train", "paths"),
    [
        (lambda model: model.fit(stream(12), verbose=0), ["fused"]),
        pytest.param(lambda model: [fit(model, 1) for _ in range(11)], ["stock"], marks=slow_on_tensorflow),
    ],
    ids=["a stream is timed at once", "short fits leave the verdict to the next run"],
)
def test_the_scripts_own_code_is_never_traced_again(monkeypatch, clock, capsys, train, paths):
    def calls(**options):
        model = make_model(Counting())
        monkeypatch.setattr(Counting, "calls", 0)
        with surefit_on(1, **options):
            train(model)
        return Counting.calls

    expected = calls(off="kernels")
    capsys.readouterr()
    assert (calls(), paths_said(capsys), len(clock.timed)) == (expected, paths, 1)


@pytest.mark.skipif(not ON_JAX, reason="torch traces nothing, and TensorFlow is the same")
def test_a_step_keeps_the_values_that_it_was_traced_with(clock):
    def work():
        model = make_model(keras.layers.Rescaling(2.0))
        fit(model, 1)
        model.layers[0].scale = 5.0
        return [fit(model, 1) for _ in range(4)]

    expected = work()
    with surefit_on(1) as report:
        assert_same(work(), expected, tolerance=0)
    assert report.paths == ["stock"]


def test_real_timing_leaves_the_script_as_it_was():
    def work():
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        layer = Bidirectional(GRU(5, dropout=0.2, recurrent_dropout=0.2))
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Masking(), layer, Dense(1)])
        model.compile("sgd", "mse")
        model.fit(X[:12], Y[:12], BATCH, 4, verbose=0)
        draws = random.random(), np.random.random(), float(keras.random.normal(()))
        return model.get_weights(), (draws, GRU(1).name)

    weights, afterwards = work()
    with surefit_on(1) as report:
        actual = work()
    assert_same(actual[0], weights, 1e-4)
    assert actual[1] == afterwards
    assert all("times as fast" in layer["reason"] for layer in report["layers"]), report["findings"]


@slow_on_tensorflow
def test_timing_that_fails_keeps_stock_and_says_so(monkeypatch):
    monkeypatch.setattr(trials, "_set_up", lambda _: 1 / 0)
    with surefit_on(1) as report:
        fit(make_model(), 3)
    assert (report.paths, report.codes) == (["stock"], ["kernel-unavailable"])


class Crash(keras.callbacks.Callback):
    at = None

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == Crash.at:
            raise KeyboardInterrupt


@slow_on_tensorflow
@pytest.mark.parametrize(("epochs", "path"), [(2, "stock"), (3, "fused")])
def test_a_resumed_run_keeps_its_choice_whatever_the_cache_now_says(monkeypatch, tmp_path, clock, epochs, path):
    def run(folder, crash_at=None):
        monkeypatch.setattr(Crash, "at", crash_at)
        with launched_with(Diagnosis(), checkpoint_dir=str(tmp_path / folder), checkpoint_every=0) as journal:
            return fit(make_model(), epochs, callbacks=[Crash()]), [one.path for one in journal.layers.values()]

    expected = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken", crash_at=1)
    clock.stock, key = 3.0 if path == "stock" else 0.5, KernelSupply.key
    monkeypatch.setattr(KernelSupply, "key", lambda *given: [*key(*given), "another cache"])
    with surefit_on(1) as report:
        fit(make_model(), 3)
    weights, paths = run("broken")
    assert paths == expected[1] == [path] != report.paths
    assert_same(weights, expected[0], tolerance=0)


@pytest.mark.skipif(not ON_TORCH, reason="its jobs start quickest")
@pytest.mark.parametrize(("lacking", "path"), [(None, "fused"), (1, "stock")], ids=["rank 0 times", "one lacks it"])
def test_all_processes_of_a_job_make_the_same_choice(clock, lacking, path):
    import forked_job

    from surefit.runtime import session

    def work():
        clock.stock = 0.5 if forked_job.rank else 3.0
        if forked_job.rank == lacking:
            KernelSupply.get = lambda *_: "its kernel couldn't be compiled or loaded"
        model = make_model()
        for _ in range(4):
            fit(model, 1)
        return [one.path for one in session.current.journal.layers.values()], len(clock.timed)

    assert forked_job.results_in_job(2, work)[0] == [([path], 1), ([path], 0)]


@pytest.mark.skipif(not ON_JAX, reason="it needs no backend")
def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SUREFIT_KERNELS", "never")
    with pytest.raises(ValueError, match="must be auto or always"):
        surefit.enable()
