"""Many steps in one call give what stock Keras gives. Fusion is forced here, so no test depends on the clock."""

import gc
import itertools
import signal
import sys
import warnings
from functools import partial

import keras
import numpy as np
import pytest
from resuming import StoppedError, checkpoints_in, outcome, rerun
from support import KERAS, ON_JAX, assert_same, gpu_count, normal, surefit_on

from surefit.loop.batch_callbacks import batch_callbacks
from surefit.step_fusion.epoch import Epoch

pytestmark = pytest.mark.backends("jax", "tensorflow")
X, Y = normal(58, 3), normal(58, 1, seed=1)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The phase and the number of steps of each fused call."""
    seen, took = [], Epoch.took
    monkeypatch.setenv("SUREFIT_FUSE_STEPS", "4")
    monkeypatch.setattr(
        f"surefit.backends.{'jax.step_runner' if ON_JAX else 'tensorflow.step_loop'}.SECONDS_A_CALL", 1e6
    )
    monkeypatch.setattr(
        Epoch, "took", lambda epoch, steps: (seen.append((epoch.call.phase, steps)), took(epoch, steps))
    )
    return seen


def model_of(*layers, **options):
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", **options)
    return model


def trained(model, *arguments, **options):
    history = model.fit(*arguments, verbose=0, **options)
    return [model.get_weights(), history.history, int(model.optimizer.iterations)]


def assert_as_stock(work, devices=1, tolerance=0.0, findings=(), **options):
    keras.utils.set_random_seed(0)
    expected = work()
    with surefit_on(devices, **options) as report:
        keras.utils.set_random_seed(0)
        actual = work()
    assert_same(actual, expected, tolerance)
    assert {found["code"] for found in report["findings"]} == set(findings), report["findings"]
    return report


def batches(count=None):
    return ((normal(4, 3, seed=step), Y[:4]) for step in itertools.islice(itertools.count(), count))


@pytest.mark.gpu_too
@pytest.mark.parametrize("devices", [1, 3])
def test_fit_evaluate_and_predict_give_stock_numbers(devices, calls):
    def work():
        dropout = [keras.layers.Dropout(0.3)] * (ON_JAX or devices == 1)
        model = model_of(keras.layers.Dense(4, use_bias=False), keras.layers.BatchNormalization(), *dropout)
        result = trained(model, X, Y, 4, 2, validation_data=(X, Y), sample_weight=np.abs(Y[:, 0]))
        return [result, model.predict(X, 4, verbose=0)]

    assert_as_stock(work, devices, tolerance=0.0 if devices == 1 and not gpu_count() else 1e-4)
    assert {phase for phase, steps in calls if steps == 4} == {"train", "test", "predict"}


def test_an_epoch_that_does_not_divide_takes_its_steps_and_its_rows_and_no_more(calls):
    def work():
        source = batches() if ON_JAX else sys.modules["tensorflow"].data.Dataset.from_tensors((X[:4], Y[:4])).repeat()
        result = trained(model_of(), source, epochs=3, steps_per_epoch=10)
        return [result, next(source) if ON_JAX else None]  # TensorFlow reads ahead as far as it likes

    assert_as_stock(work)
    assert [steps for _, steps in calls] == [4, 4, 4, 4, 2, 4, 4, 2]


def test_batches_of_other_shapes_and_an_unknown_end_are_taken_in_order(calls):
    class Stream(keras.utils.PyDataset):
        def __len__(self):
            return 13

        def __getitem__(self, step):
            rows = 3 if step in (1, 6, 7) else 4
            return X[step : step + rows], Y[step : step + rows]

    def work():
        model = model_of()
        known = trained(model, Stream(), epochs=2, shuffle=False)
        unknown = trained(model, (Stream()[step] for step in range(13)))
        return [known, unknown, model.predict(Stream(), verbose=0)]

    assert_as_stock(work)
    assert len(calls) > 6


def test_an_error_in_the_data_comes_after_the_steps_before_it(calls):
    def failing():
        yield from batches(7)
        raise ZeroDivisionError("no eighth batch")

    def work():
        model = model_of()
        with pytest.raises(Exception, match="no eighth batch"):
            model.fit(failing(), verbose=0)
        counts_the_failed_step = not ON_JAX and KERAS < (3, 16)  # as stock Keras then does
        return model.get_weights(), None if counts_the_failed_step else int(model.optimizer.iterations)

    assert_as_stock(work)
    assert calls


def test_the_loop_keeps_the_python_values_of_the_first_trace(calls):
    class Counting(keras.layers.Layer):
        traces = 0

        def call(self, x):
            Counting.traces += 1
            return x * Counting.traces

    def work():
        Counting.traces = 0
        return trained(model_of(Counting()), X[:40], Y[:40], 4)

    assert_as_stock(work)
    assert calls


def test_a_loop_is_not_used_once_a_frozen_layer_has_changed_the_step(calls):
    def work():
        model = model_of(keras.layers.Dense(3), keras.layers.Dense(3))
        before = model.predict(X[:40], 4, verbose=0)
        model.layers[0].trainable = False
        calls.clear()
        return before, model.predict(X[:40], 4, verbose=0)

    assert_as_stock(work)
    assert calls


def test_a_step_that_the_framework_is_told_to_run_eagerly_is_not_fused(calls):
    class Drawing(keras.layers.Layer):
        def call(self, x):
            return x * np.random.rand()

    def work():
        model = model_of(Drawing())
        model.predict(X[:20], 4, verbose=0)
        calls.clear()
        framework = sys.modules[keras.backend.backend()]
        switch = (
            partial(framework.config.update, "jax_disable_jit") if ON_JAX else framework.config.run_functions_eagerly
        )
        switch(True)
        try:
            with warnings.catch_warnings(action="ignore"):  # tf.data says that it isn't eager
                return model.predict(X[:20], 4, verbose=0)
        finally:
            switch(False)

    assert_as_stock(work)
    assert not calls


@pytest.mark.backends("tensorflow")
def test_determinism_that_is_turned_on_between_calls_ends_fusion_and_not_the_run(capfd):
    from tensorflow.python.framework import config

    def work():
        model = model_of()
        model.predict(X, 4, verbose=0)
        config.enable_op_determinism()
        try:
            return model.predict(X, 4, verbose=0)
        finally:
            config.disable_op_determinism()

    assert_as_stock(work)
    assert "Timestamp" not in capfd.readouterr().err


@pytest.mark.skipif(not ON_JAX or gpu_count() > 0, reason="only JAX compiles the step anew, and only a CPU repeats")
@pytest.mark.parametrize("rounds_alike", [True, False])
def test_a_loop_that_rounds_differently_is_not_used(calls, monkeypatch, rounds_alike):
    monkeypatch.setattr("surefit.backends.jax.step_runner.forced_steps", lambda: 0)
    if not rounds_alike:
        monkeypatch.setattr(
            "jax.lax.optimization_barrier", lambda given: (given[0], (given[1][0] * 1.001, given[1][1]))
        )
    assert_as_stock(lambda: trained(model_of(), X, Y, 4), findings=["steps-not-fused"] * (not rounds_alike))
    assert bool(calls) == rounds_alike


def test_a_callback_that_watches_batches_sees_each_and_is_named(calls):
    def work():
        seen = []
        watcher = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: seen.append((batch, logs["loss"])))
        return trained(model_of(), X, Y, 4, 2, callbacks=[watcher], validation_data=(X, Y)), seen

    report = assert_as_stock(work, findings=["steps-not-fused"])
    assert "LambdaCallback" in report.finding("steps-not-fused")["evidence"]
    assert {phase for phase, _ in calls} == {"test"}


def test_keras_own_callbacks_allow_fusion_while_they_act_once_an_epoch(calls, tmp_path, capsys):
    def fit(freq):
        callbacks = [
            keras.callbacks.ModelCheckpoint(tmp_path / "m.weights.h5", save_weights_only=True, save_freq=freq),
            keras.callbacks.BackupAndRestore(tmp_path / "backup"),
            keras.callbacks.EarlyStopping("loss"),
        ]
        with surefit_on(1) as report:
            model_of().fit(X, Y, 3, verbose=1, callbacks=callbacks)
        return report

    assert "ModelCheckpoint" in fit(5).finding("steps-not-fused")["evidence"]
    assert not calls
    assert fit("epoch").codes == []
    assert calls
    assert capsys.readouterr().out.count("20/20") >= 2


@pytest.mark.parametrize(("options", "named"), [({}, False), ({"update_freq": 5}, True)])
def test_tensorboard_watches_batches_only_when_asked_to(tmp_path, options, named):
    callbacks = keras.callbacks.CallbackList([keras.callbacks.TensorBoard(tmp_path, **options)])
    assert batch_callbacks(callbacks, "train") == batch_callbacks(callbacks, "test") == ["TensorBoard"] * named


@pytest.mark.parametrize(("options", "off"), [({"steps_per_execution": 2}, ()), ({}, ("fusion",))])
def test_the_users_choice_wins(calls, options, off):
    assert_as_stock(lambda: trained(model_of(**options), X, Y, 4), off=off)
    assert not calls


def test_a_wrapper_around_the_step_function_still_sees_each_step(calls):
    model, seen = model_of(), []
    with surefit_on(1):
        model.fit(X, Y, 4, verbose=0)
        inner, fused_before = model.train_function, len(calls)
        model.train_function = lambda *arguments: (seen.append(1), inner(*arguments))[1]
        model.fit(X, Y, 4, verbose=0)
    assert (len(seen), len(calls)) == (15, fused_before)


def test_the_data_is_freed_when_the_fit_returns_and_not_by_a_later_collection(calls):
    def held_after_fit():
        model, data = model_of(), Noisy()
        model.fit(data, verbose=0)
        iterators = [one for one in gc.get_objects() if type(one).__name__.endswith("EpochIterator")]
        return sum(getattr(one.data_adapter, "py_dataset", None) is data for one in iterators)

    gc.disable()
    try:
        expected = held_after_fit()
        with surefit_on(1):
            assert held_after_fit() <= expected
    finally:
        gc.enable()
    assert calls


def test_a_loop_that_cannot_be_built_costs_no_run(calls, monkeypatch):
    target = "jax.step_loop.make_loop" if ON_JAX else "tensorflow.step_loop.Loop._steps"
    monkeypatch.setattr(f"surefit.backends.{target}", lambda *_: 1 / 0)
    report = assert_as_stock(lambda: trained(model_of(), X, Y, 4), findings=["steps-not-fused"])
    assert "ZeroDivisionError" in report.finding("steps-not-fused")["evidence"]
    assert not calls


def test_the_first_loss_that_is_not_finite_is_placed_inside_a_call(calls):
    x = X.copy()
    x[4 * 6] = np.nan
    with surefit_on(1) as report:
        model_of().fit(x, Y, 4, verbose=0, shuffle=False)
    assert "at step 7 of epoch 1" in report.finding("loss-not-finite")["summary"]
    assert calls[:2] == [("train", 4), ("train", 4 if ON_JAX else 2)]  # TensorFlow's loop ends there, with that batch


class Noisy(keras.utils.PyDataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return X[index : index + 4] + np.random.rand(), Y[index : index + 4]


@pytest.mark.parametrize("data", [lambda: (X, Y, 4), lambda: (Noisy(),)], ids=["arrays", "PyDataset"])
def test_a_fused_fit_resumes_inside_an_epoch(tmp_path, calls, monkeypatch, data):
    def script(stop):
        model = model_of(keras.layers.Dropout(0.3))
        return outcome(model, model.fit(*data(), epochs=3, verbose=0))

    def took_and_stop(epoch, steps):
        took(epoch, steps)
        if (epoch.call.epoch, epoch.step) == (1, 7):
            signal.raise_signal(signal.SIGTERM)

    keras.utils.set_random_seed(0)
    expected, took = script(None), Epoch.took
    with monkeypatch.context() as patch, checkpoints_in(tmp_path), pytest.raises(StoppedError):
        patch.setattr(Epoch, "took", took_and_stop)
        script(None)
    calls.clear()
    assert_same(rerun(tmp_path, script), (expected, {}))
    assert calls


def test_a_generator_that_holds_the_model_is_read_between_single_steps(calls, monkeypatch):
    def work():
        def source():
            for batch in batches(9):
                model.stop_evaluating = False
                yield batch

        return trained(model := model_of(), source(), steps_per_epoch=9)

    monkeypatch.setattr("surefit.step_fusion.feature._STEPS_WORTH_A_WORD", 9)
    report = assert_as_stock(work, findings=["steps-not-fused"])
    assert "may use the model" in report.finding("steps-not-fused")["evidence"]
    assert not calls


@pytest.mark.skipif(ON_JAX, reason="tests/backends/jax has host callbacks")
def test_a_step_that_calls_python_may_stop_the_fit(calls):
    def work():
        def count(x):
            model.stop_training = next(steps) == 6
            return x

        def call(x):
            return keras.ops.reshape(sys.modules["tensorflow"].numpy_function(count, [x], x.dtype), (-1, 3))

        steps, model = itertools.count(), model_of(keras.layers.Lambda(call, output_shape=(3,)))
        return trained(model, X, Y, 4), next(steps)

    assert_as_stock(work, findings=["steps-not-fused"])
    assert not calls


@pytest.mark.skipif(not ON_JAX, reason="TensorFlow reads in a thread of its own")
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_generator_may_refill_its_array(calls, monkeypatch, platform):
    def work(refills):
        def source():
            x = np.empty((4, 3), "float32")
            for step in range(12):
                x[:] = X[step : step + 4]
                yield x if refills and step > 3 else x.copy(), Y[:4]

        keras.utils.set_random_seed(0)
        return trained(model_of(), source())

    monkeypatch.setattr("jax.default_backend", lambda: platform)  # on a GPU, Keras reads a batch ahead
    expected = work(refills=False)
    with surefit_on(1):
        assert_same(work(refills=True), expected, 0.0)
    assert calls


@pytest.mark.gpu_too
@pytest.mark.usefixtures("unproven_kernels")
def test_fused_layers_run_inside_fused_steps_on_several_devices(calls):
    def work():
        model = model_of(keras.layers.Reshape((3, 1)), keras.layers.GRU(4))
        return trained(model, X[:40], Y[:40], 5)

    assert assert_as_stock(work, 2, tolerance=1e-5).paths == ["fused"]
    assert calls


@pytest.mark.backends("tensorflow")
def test_a_step_that_draws_with_tensorflows_own_state_is_not_fused(calls):
    import tensorflow as tf

    def work():
        noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1), output_shape=(3,))
        return trained(model_of(noise), X[:40], Y[:40], 4)

    report = assert_as_stock(work, findings=["steps-not-fused"])
    assert "RandomStandardNormal" in report.finding("steps-not-fused")["evidence"]
    assert not calls


@pytest.mark.backends("tensorflow")
def test_steps_compiled_with_xla_are_fused_from_a_data_set_of_dictionaries(calls):
    import tensorflow as tf

    def work():
        inputs = {"a": keras.Input((3,), name="a")}
        model = keras.Model(inputs, {"b": keras.layers.Dense(1)(inputs["a"])})
        model.compile("sgd", {"b": "mse"}, jit_compile=True)
        data = tf.data.Dataset.from_tensor_slices(({"a": X}, {"b": Y})).batch(4).filter(lambda *_: True)
        return trained(model, data, epochs=2), model.predict(data, verbose=0)

    assert_as_stock(work)
    assert {phase for phase, _ in calls} == {"train", "predict"}
