"""Draws whole training scripts from what people do. Each prints what it counted, its results and its random states."""

import random
import textwrap
from typing import NamedTuple

EVERYWHERE = "jax", "tensorflow", "torch"


class Part(NamedTuple):
    """An expression, and the definitions that it needs."""

    use: str
    definitions: str = ""
    backends: tuple[str, ...] = EVERYWHERE


START = """
    import collections
    import itertools
    import random

    import keras
    import numpy as np
    from keras import layers, ops

    keras.utils.set_random_seed({seed})
    keras.config.set_dtype_policy("{policy}")
    ROWS, BATCH, EPOCHS = {rows}, {batch}, {epochs}
    STEPS = -(-ROWS // BATCH)
    X = np.random.normal(size=(ROWS, 4, 6)).astype("float32")
    Y = X[:, 0, :1] - X[:, 1, 1:2]
    counts, noted = collections.Counter(), []


    def log(name, line):
        with open(name, "a") as file:
            print(line, file=file)
"""
IMPORTS = {"jax": "", "tensorflow": "import tensorflow as tf", "torch": "import torch"}

ON_SEQUENCES = [
    Part("layers.GRU(8, return_sequences=True, dropout=0.2)"),
    Part("layers.LSTM(8, return_sequences=True, recurrent_dropout=0.2)"),
    Part("layers.Bidirectional(layers.LSTM(4, return_sequences=True))"),
    Part("layers.Conv1D(5, 2, activation='tanh')"),
    Part("layers.SpatialDropout1D(0.3)"),
    Part("layers.BatchNormalization()"),
    Part("lambda x: layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x))"),
    Part(
        "augmented",
        """
        def augmented(x):
            image = layers.RandomTranslation(0.2, 0.2)(layers.RandomFlip()(layers.Reshape((*x.shape[1:], 1))(x)))
            return layers.Reshape(x.shape[1:])(image)
        """,
    ),
]


def custom_layer(name, call, init="pass", backends=EVERYWHERE):
    source = f"class {name}(keras.Layer):\n    def __init__(self):\n        super().__init__()\n        {init}\n\n"
    body = textwrap.indent(textwrap.dedent(call).strip(), " " * 8)
    return Part(f"{name}()", f"{source}    def call(self, x):\n{body}", backends)


ON_ROWS = [
    Part("layers.Dense(5, 'tanh', activity_regularizer='l2')"),
    Part("layers.Dropout(0.3)"),
    Part("layers.GaussianNoise(0.2)"),
    Part("layers.AlphaDropout(0.2)"),
    Part("layers.BatchNormalization()"),
    Part("layers.Lambda(lambda x: x - 0.5 * ops.mean(x, axis=0))"),
    Part("layers.Lambda(lambda x: noted.append('lambda') or 2 * x, output_shape=lambda shape: shape)"),
    custom_layer(
        "Sampling",
        "return x + 0.2 * keras.random.normal(ops.shape(x), dtype=x.dtype, seed=self.seeds)",
        "self.seeds = keras.random.SeedGenerator(3)",
    ),
    custom_layer(
        "GlobalNoise",
        "return x + 0.2 * keras.random.uniform(ops.shape(x), dtype=x.dtype)",
        backends=("tensorflow", "torch"),
    ),
    custom_layer("Noise", "return x + 0.2 * tf.random.normal(tf.shape(x), dtype=x.dtype)", backends=("tensorflow",)),
    custom_layer("Noise", "return x + 0.2 * torch.randn_like(x)", backends=("torch",)),
    custom_layer("NumpyGain", "return x * (0.5 + np.random.rand())"),
    custom_layer("Counting", "self.calls += 1\nreturn x * (1 + 1 / self.calls)", "self.calls = 0"),
    custom_layer("CountingGlobally", "counts['layer calls'] += 1\nreturn x"),
    custom_layer("Logging", "log('layer.log', x.shape[1:])\nreturn x"),
    custom_layer("Printing", "print('called')\nreturn x"),
    custom_layer(
        "CountingRows",
        """
        self.rows.assign_add(ops.cast(ops.shape(x)[0], "float32"))
        return x * ops.cast(1 + 1 / (1 + self.rows), x.dtype)
        """,
        "self.rows = self.add_weight((), 'zeros', dtype='float32', trainable=False, autocast=False)",
    ),
    custom_layer("Penalising", "self.add_loss(0.1 * ops.mean(ops.var(ops.cast(x, 'float32'), axis=0)))\nreturn x"),
    custom_layer(
        "CallingPython",
        """
        def count(rows):
            counts["rows in Python"] += len(rows)
            return np.float32(1)

        gain = tf.reshape(tf.numpy_function(count, [tf.stop_gradient(x)], tf.float32), ())
        return x * tf.cast(gain, x.dtype)
        """,
        "self.supports_jit = False",
        ("tensorflow",),
    ),
    Part(
        "hooked(layers.Dense(5, 'tanh'))",
        """
        def hooked(layer):
            layer.register_forward_hook(lambda _, given, result: counts.update({"hooked rows": result.shape[0] or 0}))
            return layer
        """,
        ("torch",),
    ),
]

CALLBACKS = [
    Part("keras.callbacks.CSVLogger('history.csv')"),
    Part("keras.callbacks.EarlyStopping('loss', min_delta=1e3, patience=1, restore_best_weights=True)"),
    Part("keras.callbacks.LearningRateScheduler(lambda epoch, rate: noted.append(epoch) or 0.8 * rate)"),
    Part("keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: log('loss.log', (epoch, logs['loss'])))"),
    Part("keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: noted.append(np.random.randint(999)))"),
    Part("keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: np.multiply(X, 0.5, out=X))"),
    Part(
        "StoppingAtAStep()",
        """
        class StoppingAtAStep(keras.callbacks.Callback):
            steps = 0

            def on_train_batch_begin(self, batch, logs=None):
                self.steps += 1
                counts["steps"] += 1
                self.model.stop_training = self.steps > STEPS
        """,
    ),
    Part(
        "Predicting()",
        """
        class Predicting(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                noted.append(float(self.model.predict(X[:5], verbose=0).mean()))
        """,
    ),
]

BATCHES = """
    class Batches(keras.utils.PyDataset):
        def __init__(self, name):
            super().__init__()
            self.name, self.rows, self.order = name, (X.copy(), Y.copy()), np.arange(ROWS)
            self.random = np.random.default_rng(5)

        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            counts[self.name] += 1
            x, y = (part[self.order[index * BATCH : (index + 1) * BATCH]] for part in self.rows)
            return x + 0.1 * self.random.normal(size=x.shape).astype("float32"), y

        def on_epoch_end(self):
            self.random.shuffle(self.order)
"""
# TensorFlow itself reads a generator ahead in a thread, so there one that shares state gives no repeatable result.
GENERATOR = """
    def generated(x, y, random):
        while True:
            rows = random.integers(ROWS, size=BATCH)
            yield x[rows], y[rows]
"""
SHARING_GENERATOR = """
    def generated_with_feedback(name):
        for step in itertools.count():
            counts[name] += 1
            rows = np.random.randint(ROWS, size=BATCH)
            yield X[rows], Y[rows] * np.float32(1 + 0.1 * len(noted) + 0.01 * step)
"""
FROM_GENERATOR = """
    def noisy_rows(name):
        x, y, random = X.copy(), Y.copy(), np.random.default_rng(6)

        def rows():
            counts[name] += 1
            yield from zip(x + random.normal(size=x.shape).astype("float32"), y)

        return tf.data.Dataset.from_generator(rows, output_signature=(tf.TensorSpec((4, 6)), tf.TensorSpec((1,))))
"""
SLICES = "tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(ROWS).batch(BATCH)"
LOADER = "torch.utils.data.DataLoader(list(zip(X, Y)), BATCH, shuffle=True)"
TRAINING_DATA = [
    Part("X, Y, BATCH"),
    Part("X, Y, BATCH, shuffle=False, sample_weight=np.linspace(0.5, 1.5, ROWS)"),
    Part("Batches('batches'), shuffle=False", BATCHES),
    Part("generated(X.copy(), Y.copy(), np.random.default_rng(7)), steps_per_epoch=STEPS, shuffle=False", GENERATOR),
    Part(
        "generated_with_feedback('batches'), steps_per_epoch=STEPS, shuffle=False", SHARING_GENERATOR, ("jax", "torch")
    ),
    Part(f"{SLICES}, shuffle=False", backends=("tensorflow",)),
    Part(f"{LOADER}, shuffle=False", backends=("torch",)),
]
VALIDATION_DATA = [
    Part("validation_data=None"),
    Part("validation_data=(X[:7], Y[:7])"),
    Part("validation_data=(X, Y), validation_freq=2, validation_batch_size=5"),
    Part("validation_data=Batches('validation batches')", BATCHES),
    Part(
        "validation_data=generated_with_feedback('validation'), validation_steps=2", SHARING_GENERATOR, ("jax", "torch")
    ),
    Part("validation_data=noisy_rows('validations').batch(BATCH)", FROM_GENERATOR, ("tensorflow",)),
    Part(f"validation_data={SLICES}.take(2)", backends=("tensorflow",)),
    Part(f"validation_data={LOADER}", backends=("torch",)),
]
OPTIMIZERS = [
    "SGD(0.02, momentum=0.9)",
    "SGD(0.05, global_clipnorm=0.5)",
    "Adam(0.01, epsilon=1e-2)",  # with the default, it scales a gradient of pure rounding up to a step
]
POLICIES = [*["float32"] * 4, "mixed_float16", "mixed_bfloat16"]

TRAINING = """
    x = inputs = keras.Input(X.shape[1:])
    x = ({on_sequences})(x)
    x = layers.Dense(5, "tanh")(layers.Flatten()(x))
    for layer in [{on_rows}]:
        x = layer(x)
    model = keras.Model(inputs, layers.Dense(1, dtype="float32")(x))
    model.compile(keras.optimizers.{optimizer}, "mse", metrics=["mae"])
    callbacks = [{callbacks}]
    history = model.fit({data}, {validation}, epochs=EPOCHS, callbacks=callbacks, verbose=0)

    print("history", history.history)
    print("steps", int(model.optimizer.iterations))
    print("predictions", model.predict(X[:BATCH], BATCH, verbose=0).ravel().tolist())
    print("weights", [float(np.abs(weight).sum()) for weight in model.get_weights()])
    print("counts", sorted(counts.items()), "noted", noted)
    draws = random.random(), np.random.rand(), keras.random.uniform((), dtype="float32"), {own_draw}
    print("random states", [int(1e6 * float(draw)) for draw in draws])
"""
OWN_DRAWS = {"jax": "", "tensorflow": "tf.random.uniform(())", "torch": "torch.rand(())"}


def draw_script(seed, backend):
    """The source of a script that `python` can run on `backend`."""
    chance, definitions = random.Random(seed), {}

    def some_of(parts, count=1):
        chosen = chance.sample([part for part in parts if backend in part.backends], count)
        definitions.update(dict.fromkeys(part.definitions for part in chosen))
        return ", ".join(part.use for part in chosen)

    sizes = {"rows": chance.randint(7, 30), "batch": chance.randint(3, 12), "epochs": chance.randint(2, 4)}
    start = START.format(seed=seed, policy=chance.choice(POLICIES), **sizes)
    training = TRAINING.format(
        on_sequences=some_of(ON_SEQUENCES),
        on_rows=some_of(ON_ROWS, 2),
        optimizer=chance.choice(OPTIMIZERS),
        callbacks=some_of(CALLBACKS, chance.randint(0, 2)),
        data=some_of(TRAINING_DATA),
        validation=some_of(VALIDATION_DATA),
        own_draw=OWN_DRAWS[backend],
    )
    blocks = IMPORTS[backend], start, *definitions, training
    return "\n\n\n".join(textwrap.dedent(block).strip() for block in blocks if block) + "\n"
