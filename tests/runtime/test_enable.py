"""`enable` and `disable`, and a Keras that isn't the one we know."""

import dataclasses
import sys

import keras
import pytest
from keras.src.backend.jax import trainer
from models import X, Y, small_model, trained
from support import normal, surefit_on

import surefit


def hookable():
    owners = trainer, trainer.Trainer, keras.layers.GRU, keras.layers.LSTM, keras.layers.Bidirectional
    return [dict(vars(owner)) for owner in owners], list(sys.meta_path)


def test_the_public_names():
    assert surefit.__all__ == ["Finding", "disable", "enable"]
    fields = [field.name for field in dataclasses.fields(surefit.Finding)]
    assert fields == ["code", "severity", "summary", "evidence", "fix", "action"]


def test_disable_restores_keras_however_often_either_is_called():
    stock = hookable()
    surefit.enable(cpu_devices=2)
    surefit.enable(cpu_devices=3)
    assert hookable() != stock
    surefit.disable()
    surefit.disable()
    assert hookable() == stock


@pytest.mark.parametrize(
    ("arguments", "said"),
    [({"cpu_devices": 0}, "1 to 64"), ({"devices": "0,1"}, "GPU numbers"), ({"off": "all"}, "no feature 'all'")],
)
def test_a_bad_argument_changes_nothing(arguments, said):
    stock = hookable()
    with pytest.raises(ValueError, match=said):
        surefit.enable(**arguments)
    assert hookable() == stock


def test_it_says_when_it_comes_too_late():
    with surefit_on(9, backend="jax") as report:
        small_model().predict_on_batch(X)
    assert (report.codes, report["devices"]) == (["devices-unavailable"], ["cpu:0"])

    pytest.importorskip("torch")
    with surefit_on(2, backend="torch") as report:
        pass
    assert (report.codes, report["backend"]) == (["backend-already-loaded"], "jax")


def with_another_signature(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords)


@pytest.mark.parametrize(
    ("owner", "name", "devices", "paths"),
    [
        (trainer.Trainer, "_make_function", 0, []),
        (trainer, "_data_to_jax_arrays_on_devices", 1, ["fused"]),
        (keras.layers.GRU, "inner_loop", 3, ["stock"]),
    ],
)
def test_a_moved_hook_turns_off_only_its_feature(monkeypatch, unproven_kernels, owner, name, devices, paths):
    monkeypatch.setattr(owner, name, with_another_signature(getattr(owner, name)))
    with surefit_on(3) as report:
        model = keras.Sequential([keras.Input((4, 3)), keras.layers.GRU(17)])
        assert model.predict_on_batch(normal(5, 4, 3)).shape == (5, 17)
    assert (set(report.codes), len(report["devices"]), report.paths) == ({"keras-hook-moved"}, devices, paths)
    assert name in report.finding("keras-hook-moved")["evidence"]


def test_a_fault_in_surefits_own_start_costs_no_run(monkeypatch):
    monkeypatch.setattr("surefit.rnn.feature.cache_folder", lambda _: 1 / 0)
    with surefit_on(3) as report:
        history, _ = trained(small_model(), X, Y, batch_size=32)
    assert (report.codes, len(history["loss"])) == (["internal-error"], 1)


def test_a_jax_whose_array_constructor_has_changed_trains_on_one_device(monkeypatch):
    monkeypatch.setattr("surefit.backends.jax.parallel.layout.uncommitted_view", lambda: None)
    with surefit_on(3) as report:
        history, _ = trained(small_model(), X, Y, batch_size=32)
    assert (report.codes, report["devices"], len(history["loss"])) == (["internal-error"], ["cpu:0"], 1)


@pytest.mark.parametrize("culprit", ["layer", "constant", "train_step", "nothing of TensorFlow's"])
def test_tensorflow_code_in_a_model_is_named(culprit):
    tf = pytest.importorskip("tensorflow")

    class TapeModel(keras.Sequential):
        def train_step(self, data):
            raise NotImplementedError

    with surefit_on(1) as report, pytest.raises(Exception, match=r"."):
        if culprit == "layer":
            trained(small_model(keras.layers.Lambda(lambda x: tf.nn.relu(x), output_shape=(4,))))
        elif culprit == "constant":
            trained(small_model(keras.layers.Lambda(lambda x: x + tf.ones(4), output_shape=(4,))))
        elif culprit == "train_step":
            model = TapeModel([keras.layers.Dense(2)])
            model.compile("sgd", "mse")
            trained(model)
        else:
            small_model().fit(tf.data.Dataset.from_tensors((X[:, :2], Y)))
    assert report.codes == ["tensorflow-ops-on-other-backend"] * (culprit != "nothing of TensorFlow's")
