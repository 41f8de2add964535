"""The script's own code is found wherever Keras would run it, and Keras's own isn't taken for it."""

import functools
import signal
import threading

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from models import X, Y, small_model

from surefit.compat.script_code import find_script_code, runs_in_background


def own(x, *_):
    return x


class Own(layers.Identity):
    pass


@pytest.mark.backends("jax", "tensorflow")
def test_stock_models_callbacks_and_arrays_have_none(tmp_path):
    inputs = keras.Input((5,))
    hidden = layers.Bidirectional(layers.GRU(2, dropout=0.1))(layers.Reshape((5, 1))(inputs * 2))
    model = keras.Model(inputs, layers.Dense(2, "gelu", kernel_regularizer="l2", kernel_constraint="non_neg")(hidden))
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse", metrics=["mae"])
    used = [callbacks.EarlyStopping("loss"), callbacks.CSVLogger(tmp_path / "log.csv")]
    (small := small_model()).fit(X[:2], Y[:2], callbacks=used, verbose=0)
    assert find_script_code(model, small, used, callbacks.ModelCheckpoint(tmp_path / "m.keras"), {"x": [X]}) is None


def patched():
    callback = callbacks.EarlyStopping()
    callback.on_epoch_end = functools.wraps(callback.on_epoch_end)(lambda *_: None)
    return callback


def with_loss():
    (model := small_model()).compile("sgd", {"out": functools.partial(own)})
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: small_model(keras.Sequential([Own()])),
        lambda: layers.Dense(1, own),
        lambda: callbacks.LearningRateScheduler(own),
        lambda: keras.optimizers.SGD(lambda: 0.1),
        lambda: layers.Lambda(np.vectorize(own)),
        lambda: {"validation_data": (batch for batch in ())},
        with_loss,
        patched,
    ],
)
def test_it_is_found_inside_keras_objects(make):
    assert find_script_code(make())


@pytest.mark.backends("tensorflow")
def test_it_is_found_anywhere_in_a_pipeline():
    import tensorflow as tf

    pure = tf.data.Dataset.range(9).map(own).shuffle(3).window(2).flat_map(own).prefetch(1)
    drawn = tf.data.Dataset.from_generator(lambda: range(3), output_signature=pure.element_spec)
    assert find_script_code(pure.batch(2)) is None
    for data in (
        tf.data.Dataset.zip(pure, drawn).batch(2),
        pure.filter(lambda x: tf.ensure_shape(tf.py_function(bool, [x], tf.bool), ())),
        pure.interleave(lambda _: drawn),
        tf.data.Dataset.from_tensors(drawn).flat_map(own),
        tf.function(own),
    ):
        assert find_script_code(data)


def test_a_thread_or_a_signal_handler_runs_in_the_background(monkeypatch):
    handlers = {signal.SIGINT: signal.default_int_handler}
    threads = [threading.current_thread(), threading.Thread(name="surefit-heartbeat")]
    monkeypatch.setattr(signal, "getsignal", lambda number: handlers.get(number, signal.SIG_DFL))
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    assert not runs_in_background()
    threads.append(threading.Timer(1, own))
    assert runs_in_background()
    threads.pop()
    handlers[signal.SIGUSR1] = own
    assert runs_in_background()
