"""Resuming on TensorFlow: the tests that both backends share, and what only this one has."""

import keras
import numpy as np
import tensorflow as tf
from support import assert_same
from test_resume import (  # noqa: F401
    SHUFFLE,
    X,
    Y,
    assert_resumes,
    closed_logs,
    interrupt,
    outcome,
    rerun,
    small_model,
    test_a_pass_that_spans_epochs_resumes_with_several_steps_a_call,
    test_a_py_dataset_resumes_with_its_shuffling_and_augmentation,
    test_a_run_resumes_on_another_number_of_devices_and_without_data_parallelism,
    test_a_stream_of_validation_data_is_named,
    test_a_stream_resumes_at_the_start_of_the_epoch_and_says_so,
    test_an_attribute_that_the_compiled_step_took_as_a_constant_is_named,
    test_arrays_resume_with_dropout_and_every_callbacks_state,
    test_finished_fits_give_their_results_without_training,
)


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
