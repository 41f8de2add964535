"""A forecasting script written for TensorFlow, with `tf.keras` and `tf.data`. It runs unchanged on JAX too.

surefit run [--backend jax] forecast.py [lstm gru bigru lstm512]
"""

import sys

import numpy as np
import tensorflow as tf

HOURS, READINGS, WINDOW = 700, 19, 24
layers = tf.keras.layers

MODELS = {
    "lstm": lambda: [layers.LSTM(32, return_sequences=True) for _ in range(2)],
    "gru": lambda: [layers.GRU(32, return_sequences=True) for _ in range(2)],
    "bigru": lambda: [layers.Bidirectional(layers.GRU(32, return_sequences=True)) for _ in range(2)],
    "lstm512": lambda: [layers.LSTM(512, return_sequences=True), layers.Dense(32, "tanh")],
}


def windows(series: np.ndarray) -> tf.data.Dataset:
    """A day of all readings, and the first reading an hour later."""
    spans = tf.keras.utils.timeseries_dataset_from_array(series, None, WINDOW + 1, sequence_stride=3, batch_size=32)
    return spans.map(lambda span: (span[:, :-1], span[:, 1:, :1]))


random = np.random.default_rng(0)
daily_cycles = np.sin(2 * np.pi * np.arange(HOURS)[:, None] / 24 + random.uniform(0, 6, READINGS))
weather = (daily_cycles + random.normal(scale=0.1, size=daily_cycles.shape)).astype("float32")
training, validation = windows(weather[:550]), windows(weather[550:])

for name in sys.argv[1:] or MODELS:
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.models.Sequential([*MODELS[name](), layers.Dense(1)], name=name)
    model.compile(tf.optimizers.Adam(), tf.losses.MeanSquaredError(), metrics=[tf.metrics.MeanAbsoluteError()])
    stopping = tf.keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    history = model.fit(training, validation_data=validation, epochs=3, callbacks=[stopping], verbose=2)
    print(f"{name}: loss from {history.history['loss'][0]:.4f} to {history.history['loss'][-1]:.4f}")
