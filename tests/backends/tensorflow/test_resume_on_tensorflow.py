"""What only TensorFlow has to resume."""

import keras
import numpy as np
import tensorflow as tf
from resuming import (
    SHUFFLE,
    X,
    Y,
    assert_resumes,
    interrupt,
    outcome,
    rerun,
    small_model,
)
from support import assert_same


def test_the_scripts_own_strategy_resumes(tmp_path):
    def script(stop):
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = small_model(optimizer=keras.optimizers.SGD(0.05, momentum=0.9))
        return outcome(model, model.fit(X[:16], Y[:16], 8, 2, verbose=0, callbacks=[stop], shuffle=SHUFFLE))

    expected, _ = rerun(tmp_path / "whole", script, devices=2)
    interrupt(tmp_path / "cut", script, (0, 1, 0), devices=2)
    assert_same(rerun(tmp_path / "cut", script, devices=2), (expected, {}))


def test_a_stateful_rnn_resumes_with_its_states(tmp_path):
    def script(stop):
        model = small_model(keras.Input(batch_shape=(4, 3, 1)), keras.layers.SimpleRNN(2, stateful=True))
        return outcome(model, model.fit(X[:12, :, None], Y[:12], 4, verbose=0, callbacks=[stop], shuffle=False))

    assert_resumes(tmp_path, script, (0, 0, 0))


def test_weights_that_a_step_changes_outside_the_model_are_named(tmp_path):
    def script(stop):
        steps, frozen, inner = tf.Variable(0.0), tf.Variable(1.0), keras.layers.Dense(2)

        class Warming(keras.Layer):
            def call(self, x):
                return inner(x) * frozen * steps.assign_add(0.1)

        layer = Warming()
        layer.inner = inner
        small_model(layer).fit(X, Y, 11, verbose=0, callbacks=[stop], shuffle=SHUFFLE)

    interrupt(tmp_path, script, (0, 0, 0))
    assert rerun(tmp_path, script)[1] == {"resume-state-not-restored": "the variable `steps`"}


def test_random_numbers_that_will_differ_are_reported(tmp_path):
    def script(stop):
        noise = keras.layers.Lambda(lambda x: np.random.rand() * x + tf.random.normal(tf.shape(x)), output_shape=(3,))
        small_model(noise, keras.layers.Dropout(0.5)).fit(X[:16], Y[:16], 8, verbose=0, callbacks=[stop])

    interrupt(tmp_path, script, (0, 0, 0), devices=2)
    assert rerun(tmp_path, script)[1]["resume-draws-differ"].splitlines() == [
        "its step draws with RandomStandardNormal, numpy's generator",
        "it ran on 2 devices and now runs on 1",
    ]
