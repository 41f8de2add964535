"""What reaches cuDNN. With no GPU, a stand-in has its conditions and computes with the generic loop."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_same, gpu_count, normal, surefit_on

pytestmark = pytest.mark.gpu_too
rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")  # in some releases a function hides this name


@pytest.fixture
def cudnn_rows(monkeypatch):
    """The number of rows in each call that the stand-in ran."""
    rows = []

    def cudnn_gru(inputs, state, kernel, recurrent_kernel, bias, mask, time_major, go_backwards, return_sequences):
        rnn._assert_valid_mask(mask)
        tf.numpy_function(lambda count: rows.append(int(count)), [tf.shape(inputs)[0]], [])

        def step(x, states):
            x_gates, h_gates = (
                tf.split(x @ kernel + bias[0], 3, 1),
                tf.split(states[0] @ recurrent_kernel + bias[1], 3, 1),
            )
            update, reset = (tf.sigmoid(x_gates[gate] + h_gates[gate]) for gate in (0, 1))
            new = update * states[0] + (1 - update) * tf.tanh(x_gates[2] + reset * h_gates[2])
            return new, [new]

        options = dict.fromkeys(["return_all_outputs", "zero_output_for_mask"], return_sequences)
        return rnn.rnn(step, inputs, [state], go_backwards, mask, **options)

    if not gpu_count():
        monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
        monkeypatch.setattr(rnn, "_cudnn_gru", cudnn_gru)
    return rows


def trained_on(tokens, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layers.Embedding(9, 3, mask_zero=True), layers.GRU(2, **options)])
    model.compile("sgd", "mse")
    return model.train_on_batch(np.array(tokens), normal(len(tokens), 2)), model.get_weights()


@pytest.mark.parametrize(
    ("tokens", "calls"),
    [
        ([[1, 2, 0], [3, 0, 0]], [1, 1]),
        pytest.param([[0, 1, 2], [1, 0, 3], [0, 0, 0]], [], marks=pytest.mark.thorough),
        ([[1, 2, 3], [1, 2, 0], [0, 0, 1], [4, 0, 0]], [1, 2]),
    ],
    ids=["fewer rows than devices", "masks that it refuses", "one such row"],
)
def test_cudnn_gets_no_empty_batch_and_no_mask_that_it_refuses(cudnn_rows, tokens, calls):
    expected = trained_on(tokens, use_cudnn=False)
    with surefit_on(3) as report:
        assert_same(trained_on(tokens), expected)
    assert gpu_count() or sorted(cudnn_rows) == calls
    assert report.codes == ["rnn-mask-not-right-padded"]


@pytest.mark.parametrize(
    ("options", "reason", "off"),
    [({"use_bias": False}, "use_bias=False", "kernels"), ({"activation": "mish"}, "an activation other than tanh", ())],
)
def test_a_layer_that_misses_cudnn_and_has_no_kernel_is_named(cudnn_rows, options, reason, off):
    with surefit_on(2, off=off) as report:
        trained_on([[1, 2], [3, 0]], name="encoder", **options)
    found = report.finding("rnn-not-cudnn-eligible")
    assert (found["summary"], found["evidence"]) == ("encoder misses cuDNN", reason)


def test_a_layer_that_misses_cudnn_needs_no_other_backend(cudnn_rows, unproven_kernels):
    with surefit_on(2) as report:
        trained_on([[1, 2], [3, 0]], use_bias=False)
    assert (report.paths, report.codes) == (["fused"], [])


@pytest.mark.parametrize("go_backwards", [False, True])
def test_a_kernel_gives_what_cudnn_gives_at_padded_steps(cudnn_rows, unproven_kernels, go_backwards):
    recurrent = layers.GRU(2, return_sequences=True, go_backwards=go_backwards)
    model, tokens = keras.Sequential([layers.Embedding(9, 3, mask_zero=True), recurrent]), np.array([[1, 2, 0]])
    with surefit_on(1, off="kernels"):
        expected = model.predict_on_batch(tokens)
    with surefit_on(1) as report:
        assert_same(model.predict_on_batch(tokens), expected)
    assert report.paths == ["fused"]


@pytest.mark.parametrize("go_backwards", [False, True])
def test_a_rows_outputs_do_not_depend_on_its_neighbours_masks(cudnn_rows, go_backwards):
    recurrent = layers.GRU(2, return_sequences=True, go_backwards=go_backwards)
    model = keras.Sequential([layers.Embedding(9, 3, mask_zero=True), recurrent])
    with surefit_on(1):
        alone, beside = (model.predict_on_batch(np.array([[1, 2, 0], other])) for other in ([3, 3, 3], [0, 0, 0]))
    assert_same(beside[0], alone[0])
