"""Fused layers in TensorFlow's graphs: with and without XLA, with open sizes, and kept out of exports."""

import gc
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import GRU, LSTM, Bidirectional, Dense
from models import trained
from support import assert_exact, assert_same, gpu_count, normal, surefit_on

from surefit.backends.tensorflow import single_threaded
from surefit.bridges import tensorflow_launch
from surefit.rnn import self_test, supply
from surefit.rnn.gpu_plan import gpu_plans
from surefit.rnn.place import Place
from surefit.rnn.plan import KERNEL_NAMES
from surefit.rnn.recurrence import Recurrence

pytestmark = [pytest.mark.gpu_too, pytest.mark.usefixtures("unproven_kernels")]

X, Y = normal(11, 4, 3), normal(11, 1, seed=1)


def model_of(*layers, **options):
    model = keras.Sequential([keras.Input((None, 3)), *layers, Dense(1)], name="net")
    model.compile("sgd", "mse", **options)
    return model


def paths_when_exact(work, findings=()):
    return assert_exact(work, devices=1, findings=findings).paths


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 2}], ids=str
)
def test_rows_and_steps_may_differ_between_batches(options):
    def batches():
        for rows, steps in ((11, 4), (2, 1), (5, 3), (3, 2)):
            yield X[:rows, :steps], Y[:rows]

    def work():
        model = model_of(GRU(17), **options)
        specs = tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, 1))
        model.fit(tf.data.Dataset.from_generator(batches, output_signature=specs), verbose=0, shuffle=False)
        return model.get_weights()

    assert paths_when_exact(work) == ["fused"]


@pytest.mark.thorough
def test_a_gpus_kernel_takes_open_sizes_on_several_devices(gpu_kernels):
    assert assert_exact(lambda: trained(model_of(Bidirectional(GRU(17))), X, Y, batch_size=7)).paths == ["fused"] * 2


def test_the_self_test_of_a_gpus_kernel_runs_through_tensorflow():
    device = Place("emulator").open()
    plan = gpu_plans(Recurrence("gru", 5, recurrent_dropout=True), device.limits)[0]
    error = self_test.largest_error("tensorflow", Place("emulator"), plan, device.compile(plan.source(), KERNEL_NAMES))
    assert error < supply.TOLERANCES["float32"]


def test_kernels_need_no_sharing_out():
    with surefit_on(2, off="parallel") as report:
        model_of(GRU(17)).train_on_batch(X, Y)
    assert (report.paths, report.codes) == (["fused"], [])


class Around(keras.Layer):
    def __init__(self, use):
        super().__init__()
        self.inner, self.use = LSTM(3, return_sequences=True, go_backwards=True), use

    def build(self, shape):
        self.inner.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.use(self.inner, x)


def with_input_gradient(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, mask=x[..., 0] > -1) ** 2
    return tape.gradient(y, x)


def in_a_loop(layer, x):
    return tf.while_loop(lambda turn, _: turn < 2, lambda turn, x: (turn + 1, layer(x)), (0, x), maximum_iterations=2)[
        1
    ]


def on_chosen_rows(layer, x):
    return x + tf.reduce_sum(layer(tf.boolean_mask(x, x[:, 0, 0] > 0)), 0)


@pytest.mark.parametrize("use", [with_input_gradient, in_a_loop, on_chosen_rows])
def test_other_uses_of_a_layer_get_stocks_numbers(use):
    def work():
        model = model_of(Around(use))
        return trained(model, X, Y[..., None], batch_size=11), model.predict_on_batch(X)

    assert paths_when_exact(work) == ["fused"]


def test_under_xla_a_size_that_the_data_decides_keeps_the_layer_stock():
    def work():
        return model_of(Around(on_chosen_rows), jit_compile=True).predict_on_batch(X)

    assert paths_when_exact(work, ["rnn-not-fused"]) == ["stock"]


def test_an_open_size_that_turns_out_wrong_raises():
    def with_too_few_states(layer, x):
        state = tf.zeros((tf.shape(x)[0] - tf.cast(x[0, 0, 0] < 9, tf.int32), 3))
        return layer(x, initial_state=[state, state])

    with surefit_on(1), pytest.raises(tf.errors.InvalidArgumentError, match=r"broadcast|Incompatible"):
        model_of(Around(with_too_few_states)).predict_on_batch(X)


def test_a_launch_that_can_not_be_traced_costs_nothing_but_speed(monkeypatch):
    monkeypatch.setattr(tensorflow_launch.xla_ffi, "custom_call", None)

    def work():
        return trained(model_of(Bidirectional(LSTM(16, recurrent_dropout=0.3))), X, Y, batch_size=11)

    assert paths_when_exact(work, ["kernel-step-failed"]) == ["stock"] * 2


class WithItsOwnGraph(Around):
    @tf.function(input_signature=[tf.TensorSpec((None, None, 3))])
    def own(self, x):
        return self.inner(x)

    def call(self, x):
        return self.own(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_exported_model_holds_nothing_of_ours(tmp_path):
    class Export(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.export(tmp_path / "during", verbose=False)

    with surefit_on(1) as report:
        model = model_of(WithItsOwnGraph(None), GRU(17))
        model.fit(X, Y, verbose=0, callbacks=[Export()])
        expected = model.predict(X, verbose=0)
        model.export(tmp_path / "after", verbose=False)
        tf.saved_model.save(model, tmp_path / "plain")
    assert sorted(report.paths) == ["fused", "stock"]
    assert "own tf.function" in report.finding("rnn-not-fused")["evidence"]
    for folder in ("during", "after", "plain"):
        graph = (tmp_path / folder / "saved_model.pb").read_bytes()
        assert b"XlaCallModule" not in graph and b"surefit_" not in graph
    loaded = tf.saved_model.load(tmp_path / "after")
    assert_same(np.asarray(loaded.serve(X)), expected)


def test_a_fused_models_graph_is_freed_with_it():
    def graphs():
        gc.collect()
        return sum(type(one) is tf.__internal__.FuncGraph for one in gc.get_objects())

    before = graphs()
    with surefit_on(1) as report:
        model_of(GRU(17)).train_on_batch(X, Y)
    keras.backend.clear_session()
    assert (report.paths, graphs() <= before) == (["fused"], True)


def test_tf_gradients_gets_what_no_tape_asked_for():
    def work():
        return model_of(Around(lambda layer, x: tf.gradients(layer(x) ** 2, x)[0])).predict_on_batch(X)

    assert paths_when_exact(work) == ["fused"]


def fit_with_steps_fused(monkeypatch, steps, *layers, **options):
    """The weights and predictions after a fit, and how many loops took the single-threaded executor."""
    monkeypatch.setenv("SUREFIT_FUSE_STEPS", str(steps))
    with mock.patch.object(single_threaded, "on_one_thread", wraps=single_threaded.on_one_thread) as spy:
        with surefit_on(1) as report:
            keras.utils.set_random_seed(0)
            model = model_of(*(make() for make in layers), **options)
            results = trained(model, X, Y, batch_size=1, epochs=2), model.predict(X, 1, verbose=0)
        assert (set(report.paths), report.codes) == ({"fused"}, [])
    return results, spy.call_count


@pytest.mark.skipif(gpu_count() > 0, reason="a GPU's steps keep the default executor")
def test_fused_steps_with_kernels_run_on_one_thread_and_change_no_bit(monkeypatch):
    layers = [lambda: Bidirectional(LSTM(5, dropout=0.3))]
    (single, none), (fused, loops) = (fit_with_steps_fused(monkeypatch, steps, *layers) for steps in (1, 4))
    assert (none, loops) == (0, 2)
    assert_same(fused, single, tolerance=0)


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ([lambda: Around(in_a_loop), lambda: GRU(5)], {}),
        ([lambda: Around(lambda layer, x: tf.function(tf.sin)(layer(x))), lambda: GRU(5)], {}),
        ([lambda: GRU(5)], {"jit_compile": True}),
    ],
    ids=["a loop", "a call", "XLA"],
)
@pytest.mark.thorough
def test_a_step_that_needs_another_thread_keeps_the_default_executor(layers, options, monkeypatch):
    assert fit_with_steps_fused(monkeypatch, 4, *layers, **options)[1] == 0


def test_a_graph_that_the_single_threaded_executor_refuses_loses_no_step(monkeypatch):
    layers = [lambda: Around(in_a_loop), lambda: GRU(5)]
    monkeypatch.setattr(single_threaded, "suits", lambda step: True)
    monkeypatch.setattr(single_threaded, "is_refusal", refusal := mock.Mock(wraps=single_threaded.is_refusal))
    (single, _), (fused, _) = (fit_with_steps_fused(monkeypatch, steps, *layers) for steps in (1, 4))
    assert refusal.call_count == 2
    assert_same(fused, single, tolerance=0)


@pytest.mark.skipif(gpu_count() > 0, reason="a GPU's steps keep the default executor")
def test_an_error_on_the_single_threaded_executor_says_how_to_find_its_layer(monkeypatch):
    monkeypatch.setenv("SUREFIT_FUSE_STEPS", "4")
    tokens = np.arange(11)[:, None]
    with surefit_on(1), pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)not in \[0, 7\).*--off fusion"):
        model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(7, 3), GRU(5)])
        model.predict(tokens, 1, verbose=0)
