"""An ordinary Keras script: two bidirectional GRUs forecast made-up weather, and it times their steps.

python weather.py [RESULTS.npz]
"""

import os
import sys
import time

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

BATCHES, BATCH_SIZE, HOURS, READINGS = 300, 32, 24, 19

random = np.random.default_rng(0)
phases = random.uniform(0, 2 * np.pi, (BATCHES * BATCH_SIZE, 1, READINGS))
days = np.sin(2 * np.pi * np.arange(HOURS + 1)[:, None] / HOURS + phases)
days = (days + random.normal(scale=0.1, size=days.shape)).astype("float32")

keras.utils.set_random_seed(0)
layers = [keras.layers.Bidirectional(keras.layers.GRU(32, return_sequences=True)) for _ in range(2)]
model = keras.Sequential([keras.Input((HOURS, READINGS)), *layers, keras.layers.Dense(1)], name="weather")
model.compile("adam", "mse")

times = [time.perf_counter()]
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: times.append(time.perf_counter()))
history = model.fit(days[:, :-1], days[:, 1:, :1], BATCH_SIZE, epochs=5, callbacks=[clock], verbose=2)

if sys.argv[1:]:
    step = np.median(np.diff(times)[1:]) / BATCHES
    np.savez(sys.argv[1], step=step, fit=times[-1] - times[0], loss=history.history["loss"][-1])
