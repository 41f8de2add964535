"""Every kind of input that Keras takes, with batches that don't divide among the devices."""

import jax
import keras
import numpy as np
import pytest
from models import FEATURES, ROWS, X, Y, small_model, trained
from support import KERAS, assert_exact, needs_keras, normal

pytestmark = pytest.mark.gpu_too

BATCH = 10
STARTS = range(0, ROWS, BATCH)


def batches():
    return [(X[start : start + BATCH], Y[start : start + BATCH]) for start in STARTS]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return len(STARTS)

    def __getitem__(self, index):
        return batches()[index]


def pandas_frames():
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame(X), pandas.DataFrame(Y)


def tf_dataset():
    return (pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(BATCH),)


def tf_tensors():
    return tuple(map(pytest.importorskip("tensorflow").constant, (X, Y)))


def torch_loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return (torch.utils.data.DataLoader(rows, BATCH),)


def grain_dataset():
    if KERAS < (3, 11):
        pytest.skip("stock Keras doesn't take it")
    return (pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True))).batch(BATCH),)


SOURCES = {
    "float64 arrays": lambda: (X.astype("float64"), Y.astype("float64")),
    "committed JAX arrays": lambda: jax.device_put((X, Y), jax.devices()[0]),
    "generator": lambda: (iter(batch for batch in batches()),),
    "generator of JAX arrays": lambda: (iter(jax.device_put(batch, jax.devices()[0]) for batch in batches()),),
    "PyDataset": lambda: (Batches(),),
    "PyDataset in threads": lambda: (Batches(workers=2),),
    "pandas": pandas_frames,
    "tf.data": tf_dataset,
    "tf tensors": tf_tensors,
    "DataLoader": torch_loader,
    "grain": grain_dataset,
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("kind", SOURCES)
def test_an_unbuilt_model_trains_and_predicts_on(kind):
    source = SOURCES[kind]

    def work():
        model, size = small_model(built=False), BATCH if len(source()) == 2 else None
        history = model.fit(*source(), batch_size=size, shuffle=False, verbose=0)
        return history.history, model.predict(source()[0], size, verbose=0), model.get_weights()

    assert_exact(work)


@needs_keras(3, 12)
def test_named_inputs_of_mixed_types_with_a_missing_and_a_scalar_one():
    tokens = np.arange(ROWS) % 7

    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.dense = keras.layers.Embedding(7, FEATURES), keras.layers.Dense(2)

        def call(self, inputs):
            assert inputs["absent"] is None
            kept = inputs["x"] * inputs["keep"][:, None] * inputs["scale"]
            return self.dense(kept + self.embed(inputs["tokens"]) + inputs["table"].sum(0))

    def work():
        model = Mixed()
        model.compile("sgd", "mse")
        no_rows = {"scale": np.float32(0.5), "table": normal(4, FEATURES), "absent": None}
        inputs = {"x": X, "tokens": tokens, "keep": tokens > 2, **no_rows}
        model(inputs)
        return model.predict_on_batch(inputs)

    assert_exact(work)


def test_sparse_input_runs_whole_and_says_so():
    sparse = pytest.importorskip("scipy.sparse").csr_matrix(X * (X > 0))
    report = assert_exact(lambda: trained(small_model(), sparse, shuffle=False), findings=["batch-not-shared"])
    assert report.finding("batch-not-shared")["evidence"] == "an input is sparse"


def test_fewer_rows_than_devices():
    assert_exact(lambda: trained(small_model(), X[:3], Y[:3], batch_size=2, validation_data=(X[:1], Y[:1])), devices=8)


def test_a_generator_is_read_no_further_than_stock_reads_it():
    def work():
        taken = []

        def endless():
            while True:
                taken.append(1)
                yield X[:7], Y[:7]

        small_model().fit(endless(), steps_per_epoch=3, epochs=2, verbose=0)
        return len(taken)

    assert_exact(work)
