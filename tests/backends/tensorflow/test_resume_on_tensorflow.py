"""What only TensorFlow has to resume."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from resuming import (
    X,
    Y,
    assert_resumes,
    interrupt,
    outcome,
    rerun,
    small_model,
    trains_anew,
    uninterrupted,
)
from support import assert_same


def test_the_scripts_own_strategy_resumes(tmp_path):
    def script(stop):
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = small_model(optimizer=keras.optimizers.SGD(0.05, momentum=0.9))
        return outcome(model, model.fit(X[:16], Y[:16], 8, 2, verbose=0, callbacks=[stop]))

    expected, _ = rerun(tmp_path / "whole", script, devices=2)
    interrupt(tmp_path / "cut", script, (0, 1, 0), devices=2)
    assert_same(rerun(tmp_path / "cut", script, devices=2), (expected, {}))


def test_a_stateful_rnn_resumes_with_its_states(tmp_path):
    def script(stop):
        model = small_model(keras.Input(batch_shape=(4, 3, 1)), keras.layers.SimpleRNN(2, stateful=True))
        return outcome(model, model.fit(X[:12, :, None], Y[:12], 4, verbose=0, callbacks=[stop], shuffle=False))

    assert_resumes(tmp_path, script, (0, 0, 0))


def test_weights_that_a_step_changes_outside_the_model_come_back(tmp_path):
    def script(stop):
        steps, frozen, inner = tf.Variable(0.0), tf.Variable(1.0), keras.layers.Dense(2)

        class Warming(keras.Layer):
            def call(self, x):
                return inner(x) * frozen * steps.assign_add(0.1)

        layer = Warming()
        layer.inner = inner
        model = small_model(layer)
        return outcome(model, model.fit(X, Y, 11, verbose=0, callbacks=[stop])), steps.numpy()

    assert_resumes(tmp_path, script, (0, 0, 0))


@pytest.mark.parametrize(
    ("noise", "named"), [(lambda x: np.random.rand() * x, "numpy"), (lambda x: x + tf.random.normal(()), "tf.random")]
)
def test_a_step_whose_random_numbers_can_not_come_back_trains_anew(tmp_path, noise, named):
    def script(stop):
        model = small_model(keras.layers.Lambda(noise, output_shape=(3,)))
        return outcome(model, model.fit(X[:16], Y[:16], 8, verbose=0, callbacks=[stop]))

    assert named in interrupt(tmp_path, script, (0, 0, 0))["resume-state-not-restored"]
    assert named in trains_anew(tmp_path, script)


def test_dropout_resumes_on_another_number_of_devices(tmp_path):
    def script(stop):
        model = small_model(keras.layers.Dropout(0.5))
        return outcome(model, model.fit(X[:16], Y[:16], 8, verbose=0, callbacks=[stop]))

    interrupt(tmp_path, script, (0, 0, 0), devices=2)
    assert_same(rerun(tmp_path, script), (uninterrupted(script), {}))
