"""The models that fit.py trains, and their data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_WORDS = 20_000


@dataclass(frozen=True)
class Workload:
    layers: Callable[[Any], list[Any]]
    """From `keras.layers` to the layers in front of the one-unit output."""
    row_shape: tuple[int, ...]
    """One axis of features, two of steps and features, or one of tokens."""
    batch_size: int = 32
    steps: int = 200
    is_text: bool = False

    def build(self, steps: int) -> tuple[Any, np.ndarray, np.ndarray]:
        """The targets follow from the inputs, so a model that computes something else reaches another loss."""
        import keras

        keras.utils.set_random_seed(0)
        random, shape = np.random.default_rng(0), (steps * self.batch_size, *self.row_shape)
        if self.is_text:
            lengths = random.integers(20, shape[1], (shape[0], 1))
            x = (random.integers(1, _WORDS, shape) * (np.arange(shape[1]) >= shape[1] - lengths)).astype("int32")
            signal = lengths / shape[1]
        else:
            x = 0.3 * random.standard_normal(shape, "float32")  # with larger inputs, the relu layer diverges
            signal = np.tanh(x[..., :3].sum(-1, keepdims=True))
        start = keras.Input(self.row_shape, dtype=x.dtype.name)
        model = keras.Sequential([start, *self.layers(keras.layers), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        y = signal if signal.ndim == len(model.output_shape) else signal[:, -1]
        return model, x, y.astype("float32")


_DAY = (24, 19)
WORKLOADS = {
    "small-mlp": Workload(lambda layers: [layers.Dense(64, "relu") for _ in range(2)], (20,)),
    "small-convnet": Workload(
        lambda layers: [*(layers.Conv1D(64, 3, activation="relu") for _ in range(3)), layers.GlobalAveragePooling1D()],
        (128, 16),
        steps=50,
    ),
    "weather-gru": Workload(lambda layers: [layers.GRU(32, return_sequences=True) for _ in range(2)], _DAY),
    "weather-bigru": Workload(
        lambda layers: [layers.Bidirectional(layers.GRU(32, return_sequences=True)) for _ in range(2)], _DAY
    ),
    "weather-lstm": Workload(
        lambda layers: [*(layers.LSTM(32, return_sequences=True) for _ in range(2)), layers.Dense(8)], _DAY
    ),
    "weather-lstm512": Workload(
        lambda layers: [layers.LSTM(512, return_sequences=True), layers.Dense(32, "tanh")], _DAY, steps=100
    ),
    "text-bilstm-masked": Workload(
        lambda layers: [
            layers.Embedding(_WORDS, 128, mask_zero=True),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(64)),
        ],
        (200,),
        steps=20,
        is_text=True,
    ),
    "long-gru128": Workload(lambda layers: [layers.GRU(128)], (1000, 32), batch_size=64, steps=10),
    "dropout-lstm128": Workload(
        lambda layers: [layers.LSTM(128, dropout=0.2, recurrent_dropout=0.2)], (200, 32), batch_size=64, steps=20
    ),
    "relu-lstm50": Workload(lambda layers: [layers.LSTM(50, activation="relu")], (100, 8), steps=50),
    "speech-bigru256": Workload(
        lambda layers: [layers.Bidirectional(layers.GRU(256, return_sequences=True)) for _ in range(2)],
        (400, 80),
        steps=10,
    ),
}
