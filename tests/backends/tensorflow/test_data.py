"""Every kind of input, arrays that are never copied whole, and validation data that is checked first."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.trainers.data_adapters import array_slicing
from models import X, Y, small_model, trained
from support import assert_exact, assert_same, normal, surefit_on


@pytest.fixture
def every_array_is_large(monkeypatch):
    monkeypatch.setattr("surefit.backends.tensorflow.parallel.arrays._SMALL_BYTES", 0)


@pytest.mark.usefixtures("every_array_is_large")
@pytest.mark.parametrize("shuffle", [False, True, "batch"])
def test_batches_cut_on_the_host_are_keras_own(shuffle):
    pandas = pytest.importorskip("pandas")
    x = {
        "table": pandas.DataFrame(X.astype("float64"), index=range(100, 100 + len(X))).assign(count=3),
        "ids": np.arange(len(X), dtype="uint8") % 4,
        "words": np.array(["a", "b"])[np.arange(len(X)) % 2].astype(object),
        "tensor": tf.constant(X),
    }

    def work():
        inputs = {
            "table": keras.Input((6,), name="table"),
            "ids": keras.Input((), dtype="uint8", name="ids"),
            "words": keras.Input((), dtype="string", name="words"),
            "tensor": keras.Input((5,), name="tensor"),
        }
        words = layers.StringLookup(vocabulary=["a", "b"])(inputs["words"])
        embedded = [layers.Embedding(4, 2)(ids) for ids in (inputs["ids"], words)]
        model = keras.Model(inputs, layers.Dense(1)(layers.concatenate([inputs["table"], inputs["tensor"], *embedded])))
        model.compile("sgd", "mse")
        options = {"shuffle": shuffle, "epochs": 2, "sample_weight": abs(Y[:, 1]), "validation_split": 0.2}
        return trained(model, x, pandas.Series(Y[:, 0]), 7, **options), model.predict(x, 12, verbose=0)

    assert_exact(work)


@pytest.mark.usefixtures("every_array_is_large")
def test_an_array_is_read_a_batch_at_a_time():
    reads = []

    class Watched(np.ndarray):
        def __getitem__(self, index):
            reads.append(len(rows := np.asarray(self)[index]))
            return rows

    with surefit_on(2):
        small_model().predict(X.view(Watched), 10, verbose=0)
    assert [count for count in reads if count > 1][:3] == [10, 10, 3]


@pytest.mark.usefixtures("every_array_is_large")
def test_an_hdf5_data_set_is_never_read_whole(tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    expected = trained(small_model(), X, Y, shuffle=True)
    monkeypatch.setattr(h5py.Dataset, "__array__", lambda *_, **__: 1 / 0)
    with h5py.File(tmp_path / "data.h5", "w") as file, surefit_on(2):
        keras.utils.set_random_seed(0)
        assert_same(trained(small_model(), file.create_dataset("x", data=X), Y, shuffle=True), expected)


@pytest.mark.usefixtures("every_array_is_large")
def test_a_validation_split_makes_views():
    wide, tensor = X.astype("float64"), tf.constant(Y)
    with surefit_on(2):
        training, validation = array_slicing.train_validation_split((wide, tensor, None), 0.2)
    assert_same((training, validation), array_slicing.train_validation_split((wide, tensor, None), 0.2))
    assert np.shares_memory(validation[0], wide)
    assert np.shares_memory(training[1], memoryview(tensor))


def test_sparse_and_ragged_inputs_run_whole_and_say_so():
    def work():
        inputs = keras.Input((5,), sparse=True)
        model = keras.Model(inputs, layers.Dense(2)(layers.Dense(3)(inputs)))
        model.compile("sgd", "mse")
        return trained(model, tf.sparse.from_dense(X * (X > 0)))

    assert "sparse" in assert_exact(work, findings=["layer-runs-whole"])["findings"][0]["evidence"]


def test_sequences_of_changing_length():
    def work():
        model = keras.Sequential([keras.Input((None, 2)), layers.Dense(3), layers.GRU(2)])
        model.compile("sgd", "mse")
        batches = ((normal(rows, steps, 2), normal(rows, 2)) for rows, steps in [(4, 3), (5, 2), (1, 6)])
        return trained(model, batches, None, None)

    assert_exact(work)


BAD_VALIDATION = {
    "features": lambda: (X[:, :4], Y),
    "targets": lambda: (X, normal(len(X), 3)),
    "rows": lambda: (X, Y[:-1]),
    "no targets": lambda: X,
    "unbatched": lambda: tf.data.Dataset.from_tensor_slices((X, Y)),
    "generator": lambda: ((X[:3, :4], Y[:3]) for _ in range(3)),
}


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("name", BAD_VALIDATION)
def test_validation_data_that_cannot_work_fails_before_the_first_epoch(name, built):
    model = small_model(built=built)
    with surefit_on(2), pytest.raises((ValueError, AttributeError)):  # as Keras raises them after an epoch
        trained(model, validation_data=BAD_VALIDATION[name]())
    assert int(model.optimizer.iterations) == 0


def test_a_validation_generator_that_shares_the_global_random_state_is_named():
    with surefit_on(1) as report:
        trained(small_model(), validation_data=((X[:4] + np.random.rand(), Y[:4]) for _ in range(3)))
    assert report.codes == ["validation-read-early"]


def test_the_check_takes_nothing_from_a_one_shot_generator():
    def work():
        batches = ((X[at : at + size], Y[at : at + size]) for at, size in [(0, 4), (4, 4), (8, 9), (17, 2)])
        return trained(small_model(built=False), validation_data=batches)

    assert_exact(work)
