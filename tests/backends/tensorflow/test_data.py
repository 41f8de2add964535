"""Every kind of input, arrays that are copied only where they could change, and validation data checked first."""

import re
import tracemalloc

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.trainers.data_adapters import array_slicing
from models import X, Y, small_model, trained
from support import assert_exact, assert_same, normal, surefit_on


@pytest.fixture(params=["row numbers cut at once", "row numbers in Keras's pipeline"])
def every_array_is_large(request, monkeypatch):
    monkeypatch.setattr("surefit.backends.tensorflow.parallel.arrays._SMALL_BYTES", 0)
    if "pipeline" in request.param:
        monkeypatch.setattr("surefit.backends.tensorflow.small_arrays._MOST_VALUES", 0)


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
@pytest.mark.parametrize("rows", [3, 12, 28, 30])
def test_batches_read_in_bulk_keep_their_order_and_declared_shape(rows, monkeypatch, capfd):
    monkeypatch.setattr("surefit.backends.tensorflow.parallel.arrays._BYTES_A_READ", 3 * 4 * 8)  # three batches

    class Recorder(keras.Model):
        def predict_step(self, data):
            (x,) = keras.tree.flatten(data)
            return x + tf.cast(tf.shape(x)[0], x.dtype) * 100

        def test_step(self, data):
            return {"declared": tf.constant(data[0].shape[0] or -1), "last": tf.reduce_sum(data[0])}

        def call(self, x):
            return x

    def work():
        x, model = np.arange(2 * rows, dtype="float32").reshape(rows, 2), Recorder()
        model.compile()
        return model.predict(x, 4, verbose=0), model.evaluate(x, batch_size=4, verbose=0, return_dict=True)

    assert_exact(work, devices=1)
    assert not re.findall(r"^E\d{4} .*", capfd.readouterr().err, re.MULTILINE)  # joining batches makes TensorFlow log


@pytest.mark.usefixtures("every_array_is_large")
@pytest.mark.parametrize("batch_size", [7, len(X)])
def test_a_shuffled_fit_on_numeric_arrays_alone_is_stocks(batch_size):
    assert_exact(lambda: trained(small_model(), X, Y, batch_size, shuffle=True, epochs=3, validation_split=0.2))


@pytest.fixture
def alone(monkeypatch):
    """As in a script of its own: pytest has a signal handler, and may have threads."""
    monkeypatch.setattr("surefit.backends.tensorflow.parallel.arrays.runs_in_background", lambda: False)


@pytest.fixture
def no_copy_fits(monkeypatch):
    monkeypatch.setattr("surefit.backends.tensorflow.parallel.arrays.free_memory", lambda: 0)


@pytest.mark.usefixtures("alone")
def test_an_array_is_copied_only_if_the_scripts_code_runs():
    x = np.ones((1 << 20, 5), "float32")  # large beside the few megabytes that are read ahead

    def growth(callback):
        tracemalloc.start()
        try:
            model.evaluate(x, x[:, :2], steps=1, batch_size=4, callbacks=[callback], verbose=0)
            return tracemalloc.get_traced_memory()[1] / x.nbytes
        finally:
            tracemalloc.stop()

    with surefit_on(1):
        (model := small_model()).evaluate(X, Y, batch_size=4, verbose=0)
        assert growth(keras.callbacks.EarlyStopping()) < 0.5
        assert 1 < growth(keras.callbacks.LambdaCallback(on_test_end=lambda logs: None)) < 2


def zeroing(x):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: x[:, epoch].fill(0))


@pytest.mark.usefixtures("every_array_is_large", "alone")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_change_of_an_array_is_seen_where_stock_sees_it(dtype):
    def work():
        x = X.astype(dtype)
        return trained(small_model(), x, epochs=3, validation_split=0.3, callbacks=[zeroing(x)])

    assert_exact(work, devices=1)


@pytest.mark.usefixtures("every_array_is_large", "no_copy_fits")
def test_where_no_copy_fits_only_a_change_stops_the_fit():
    x = X.copy()
    assert_exact(lambda: trained(small_model(), x, callbacks=[zeroing(X.copy())]), 1, findings=["arrays-not-copied"])
    with surefit_on(1) as report, pytest.raises(tf.errors.OpError, match="changed an array"):
        trained(model := small_model(), x, callbacks=[zeroing(x)])
    assert (report.codes[-1], int(model.optimizer.iterations)) == ("array-changed-in-call", 0)


@pytest.mark.usefixtures("every_array_is_large", "alone")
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
}


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("name", BAD_VALIDATION)
def test_validation_data_that_cannot_work_fails_before_the_first_epoch(name, built):
    model = small_model(built=built)
    with surefit_on(2), pytest.raises((ValueError, AttributeError)):  # as Keras raises them after an epoch
        trained(model, validation_data=BAD_VALIDATION[name]())
    assert int(model.optimizer.iterations) == 0


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def call(self, x):
        self.calls += 1
        return x + np.random.rand()


def test_the_inputs_of_a_model_with_the_scripts_own_layer_are_checked_without_calling_it():
    model = small_model(counting := Counting())
    before = counting.calls
    with surefit_on(1), pytest.raises(ValueError, match="incompatible"):
        trained(model, validation_data=(X[:, :4], Y))
    assert counting.calls == before


def test_data_that_a_fit_never_validates_on_is_not_checked():
    assert_exact(lambda: trained(small_model(), validation_data=(X[:, :4], Y), validation_freq=2), devices=1)


class Logged(keras.utils.PyDataset):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.log.append(1)
        return X[:4], Y[:4, :1]


@pytest.mark.parametrize("kind", ["generator", "PyDataset", "arrays"])
def test_the_check_reads_nothing_and_traces_none_of_the_scripts_code(kind):
    def work():
        reads, seen = [], []
        data = {
            "generator": (Logged(reads)[0] for _ in range(2)),
            "PyDataset": Logged(reads),
            "arrays": (X, Y[:, :1]),
        }[kind]
        model = small_model(counting := Counting())
        watcher = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: seen.extend([len(reads), counting.calls]))
        return trained(model, X[:10], Y[:10], validation_data=data, callbacks=[watcher]), seen, counting.calls

    assert_exact(work, devices=1)


def test_under_the_scripts_strategy_a_shuffled_data_set_has_stocks_order():
    def work():
        with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
            model = small_model()
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X), seed=1).batch(8, drop_remainder=True)
        return trained(model, data, None, None)

    assert_exact(work, devices=1)
