"""Which layers are split among processes, and that each gives one device's outputs and weights either way."""

import forked_job
import keras
import numpy as np
import pytest
import torch
from forked_job import in_job, results_in_job
from keras import layers, ops
from support import assert_exact, needs_keras, normal

from surefit.backends.torch.parallel import run, weights
from surefit.distributed import barriers

ROW, SEQUENCE, IMAGE = (4,), (3, 4), (4, 4, 2)


class Custom(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def compute_output_shape(self, shape):
        return (None, *self.function(torch.ones((7, *shape[1:]))).shape[1:])

    def call(self, x):
        return self.function(x)


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.positions = layers.MultiHeadAttention(2, 2, dropout=0.2), layers.Embedding(9, 4)
        self.norm = layers.LayerNormalization()

    def build(self, shape):
        self.attention.build(shape, shape)
        self.positions.build()
        self.norm.build(shape)

    def call(self, x):
        x = x + self.positions(ops.arange(ops.shape(x)[1]))
        return self.norm(x + self.attention(x, x, use_causal_mask=True))


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / gradient.norm()


def hooked(x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def chain(*made):
    return keras.Sequential(made)


def images():
    return chain(
        layers.ZeroPadding2D(),
        layers.SeparableConv2D(4, 2, activation="swish"),
        layers.Conv2DTranspose(4, 2),
        layers.BatchNormalization(),
        layers.GroupNormalization(2),
        layers.SpatialDropout2D(0.3),
        layers.MaxPooling2D(),
        layers.AveragePooling2D(2, 1, "same"),
        layers.UpSampling2D(),
        layers.Cropping2D(),
        layers.Flatten(),
    )


def sequences():
    return chain(
        layers.Conv1D(4, 2, padding="causal", dilation_rate=2, activation="gelu"),
        layers.Permute((2, 1)),
        layers.PReLU(),
        layers.Reshape((2, -1)),
        layers.GlobalMaxPooling1D(),
        layers.RepeatVector(2),
        layers.Softmax(),
    )


def recurrent():
    both_ways = layers.Bidirectional(layers.LSTM(2, return_sequences=True, dropout=0.2, recurrent_dropout=0.2))
    return chain(layers.Masking(), layers.BatchNormalization(), both_ways, layers.GRU(2))


def wrapped(*modules):
    return layers.TorchModuleWrapper(torch.nn.Sequential(*modules), output_shape=(None, *ROW))


SPLIT = {
    "images": (IMAGE, images),
    "sequences": (SEQUENCE, sequences),
    "transformer": (SEQUENCE, Block),
    "recurrent": (SEQUENCE, recurrent),
    "noise": (ROW, lambda: chain(layers.Dropout(0.4), layers.GaussianNoise(0.1), layers.AlphaDropout(0.2))),
    "mask shared by the rows": (ROW, lambda: layers.Dropout(0.3, noise_shape=(1, 4))),
    "merged rows": (SEQUENCE, lambda: Custom(lambda x: x.reshape(-1, 2).softmax(1).reshape(-1, 12))),
    "assigns a weight": (ROW, lambda: layers.SpectralNormalization(layers.Dense(3))),
    "torch module": (ROW, lambda: wrapped(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3), torch.nn.ELU())),
}

WHOLE = {
    "centred": lambda: Custom(lambda x: x - x.mean(0)),
    "only on rare data": lambda: Custom(lambda x: x if x.abs().max() < 1e6 else x * 0),
    "counts the rows": lambda: Custom(lambda x: x / len(x)),
    "numbers the rows": lambda: Custom(lambda x: x + torch.arange(len(x))[:, None]),
    "through NumPy": lambda: Custom(lambda x: x - float(x.detach().numpy().mean())),
    "reversed": lambda: Custom(lambda x: x.flip(0)),
    "activation": lambda: layers.Dense(3, lambda x: ops.softmax(x, axis=0)),
    "normalised along them": lambda: layers.UnitNormalization(axis=0),
    "backward only": lambda: Custom(Normalised.apply),
    "gradient hook": lambda: Custom(hooked),
    "added loss": lambda: layers.Dense(3, activity_regularizer="l2"),
    "torch's batch norm": lambda: wrapped(torch.nn.BatchNorm1d(4)),
}


def train(shape, make_layer, rows=11, batch_size=7):
    """On three devices the last window of 7 rows overlaps the one before, and that of 4 is all overlap."""
    x = normal(rows, *shape)
    x[::2, -1] = 0
    inputs = keras.Input(shape)
    hidden = make_layer()(layers.Dense(shape[-1], use_bias=False, kernel_regularizer="l2")(inputs))
    model = keras.Model(inputs, layers.Dense(1)(hidden))
    model.compile(keras.optimizers.SGD(0.005), "mse")
    history = model.fit(x, normal(rows, *model.output_shape[1:], seed=1), batch_size, epochs=2, verbose=0).history
    return history, model.get_weights()


@pytest.mark.parametrize("name", SPLIT)
def test_a_layer_that_treats_rows_apart_is_split(name):
    assert_exact(lambda: train(*SPLIT[name]), tolerance=1e-4)


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_layer_runs_whole_and_is_named(name):
    report = assert_exact(lambda: train(ROW, WHOLE[name]), findings=["layer-runs-whole"], tolerance=1e-4)
    (found,) = report["findings"]
    assert "fails" not in found["evidence"]


def test_a_process_computes_only_its_share_of_the_rows():
    def work():
        with torch.profiler.profile(record_shapes=True) as profile:
            train(ROW, lambda: Custom(torch.sinh), rows=25, batch_size=25)
        return [event.input_shapes[0][0] for event in profile.events() if event.name == "aten::sinh"][-1]

    assert results_in_job(3, work) == ([9, 9, 9], [])


def counted_in_a_closure(seen):
    return Custom(lambda x: seen.append(len(x)) or x)


def noted_in_a_set(seen):
    seen.append(sizes := set())
    return Custom(lambda x: sizes.add(len(x)) or x)


def with_a_hook(seen):
    layer = layers.Dense(4)
    layer.register_forward_hook(lambda _, given, result: seen.append(result.shape[0] or 0))
    return layer


def drawing_from_numpy(seen):
    return Custom(lambda x: x * np.random.rand())


@pytest.mark.parametrize("make", [counted_in_a_closure, noted_in_a_set, with_a_hook, drawing_from_numpy])
def test_code_with_an_effect_runs_as_often_as_on_one_device_and_sees_every_row(make):
    def work():
        seen = []
        results = train(ROW, lambda: make(seen))
        return results, [sorted(one) if isinstance(one, set) else one for one in seen], np.random.rand()

    assert_exact(work, findings=["layer-runs-whole"])


def test_a_stateful_layer_carries_each_rows_state():
    def work():
        model = keras.Sequential([keras.Input(SEQUENCE, 4), layers.GRU(2, stateful=True), layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(normal(12, *SEQUENCE), normal(12, 1), 4, shuffle=False, verbose=0)
        return model.get_weights(), model.layers[0].states[0].numpy()

    assert_exact(work, findings=["layer-runs-whole"])


def test_a_layer_that_begins_to_mix_rows_later_is_caught_and_its_count_is_kept():
    class Late(keras.Layer):
        calls = 0

        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            self.calls += bool(training)
            return x - x.mean(0) if self.calls > 3 else x

    def work():
        late = Late()
        made = chain(layers.BatchNormalization(), layers.Dropout(0.3), late)
        return train(ROW, lambda: made, rows=21), late.calls

    assert_exact(work, findings=["layer-runs-whole"])


def test_a_tensor_that_a_layer_stores_for_the_loss_is_whole():
    stored = {}

    def remember(x):
        stored["features"] = x = x.tanh()
        return x

    def work():
        model = keras.Sequential([keras.Input(ROW), layers.Dense(3), Custom(remember), layers.Dense(1)])
        model.compile("sgd", lambda y, predicted: ops.square(y - predicted) + ops.mean(ops.square(stored["features"])))
        return model.train_on_batch(normal(7, *ROW), normal(7, 1)), model.get_weights()

    assert "changes a dict" in assert_exact(work, findings=["layer-runs-whole"])["findings"][0]["evidence"]


def test_gradients_that_are_summed_during_the_backward_pass(monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 40)

    def shared_twice():
        shared = layers.Dense(4, "tanh")
        return chain(chain(shared), layers.Dense(4, trainable=False), chain(shared), layers.Dense(3))

    assert_exact(lambda: train(ROW, shared_twice))


@needs_keras(3, 11)
def test_a_large_draw_is_one_devices():
    def work():
        inputs = keras.Input((1 << 22,))
        model = keras.Model(inputs, ops.mean(layers.Dropout(0.5)(inputs, training=True) - 1, axis=1))
        return model.predict_on_batch(np.ones((5, 1 << 22), "float32"))

    assert_exact(work, 2, tolerance=1e-3)


def test_a_layer_for_whose_whole_batch_there_is_no_memory_is_split():
    def needy(x):
        if len(x) > 7 and x.device.type != "meta":
            raise torch.OutOfMemoryError
        return x

    assert results_in_job(3, lambda: train(ROW, lambda: Custom(needy), rows=9, batch_size=9))[1] == []


def test_a_loss_may_ask_another_model():
    def work():
        teacher, student = (chain(keras.Input(ROW), layers.Dense(1)) for _ in range(2))
        student.compute_loss = lambda x, y, y_pred, *_, **__: ops.mean(
            (y_pred - torch.as_tensor(teacher.predict_on_batch(x))) ** 2
        )
        student.compile("sgd")
        return student.fit(normal(7, *ROW), normal(7, 1), verbose=0).history, student.get_weights()

    assert_exact(work)


def test_a_fault_in_splitting_costs_only_speed(monkeypatch):
    monkeypatch.setattr(run.Run, "moments", lambda *_: 1 / 0)
    report = assert_exact(lambda: train(ROW, layers.BatchNormalization), findings=["layer-runs-whole"])
    assert "ZeroDivisionError" in report["findings"][0]["evidence"]


def test_the_scripts_own_error_in_one_window_is_raised_as_it_is(monkeypatch):
    monkeypatch.setattr(barriers, "SECONDS_TO_FAIL_ALIKE", 1)

    def work():
        model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(5, 2)])
        model.predict(np.array([[0], [1], [2], [3], [4], [3], [2], [9]]), 4, verbose=0)

    first, second = in_job(2, work)
    assert "index out of range" in second.error
    assert first.error


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffled_data_loader(workers):
    def work():
        rows = torch.utils.data.TensorDataset(torch.tensor(normal(13, *ROW)), torch.tensor(normal(13, 1, seed=1)))
        loader = torch.utils.data.DataLoader(rows, 6, shuffle=True, num_workers=workers)
        model = keras.Sequential([keras.Input(ROW), layers.Dense(3), layers.BatchNormalization(), layers.Dense(1)])
        model.compile("sgd", "mse")
        history = model.fit(loader, validation_data=loader, epochs=2, verbose=0).history
        return history, model.predict(loader, verbose=0), model.get_weights()

    assert_exact(work, 2, tolerance=1e-4)


def test_a_hook_that_one_process_adds_within_a_fit_sees_whole_batches():
    def work():
        model, seen = keras.Sequential([keras.Input(ROW), layers.Dense(3), layers.Dense(1)]), []

        def add_hook(epoch, logs):
            if epoch == 0 and forked_job.rank == 0:
                model.layers[0].register_forward_hook(lambda _, given, result: seen.append(len(result)))

        model.compile("sgd", "mse")
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=add_hook)]
        model.fit(normal(18, *ROW), normal(18, 1), 6, epochs=2, verbose=0, callbacks=callbacks)
        return seen

    assert results_in_job(2, work)[0] == [[6, 6, 6], []]
