"""`enable` and `disable`, and a Keras that isn't the one we know."""

import dataclasses
import pkgutil
import sys

import keras
import pytest
from models import X, Y, small_model, trained
from support import assert_same, normal, surefit_on

import surefit


def hookable():
    """All that Keras's modules and classes hold, so that any patch shows."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "keras"]
    classes = {one for module in modules for one in vars(module).values() if isinstance(one, type)}
    held = {
        owner: {name: one for name, one in vars(owner).items() if callable(one) or isinstance(one, property)}
        for owner in (*modules, *classes)
    }
    return {(owner, name): id(one) for owner, own in held.items() for name, one in own.items()}, list(sys.meta_path)


def test_the_public_names():
    assert surefit.__all__ == ["Finding", "disable", "enable"]
    fields = [field.name for field in dataclasses.fields(surefit.Finding)]
    assert fields == ["code", "severity", "summary", "evidence", "fix", "action"]


@pytest.mark.backends("jax", "tensorflow", "torch")
def test_disable_restores_keras_however_often_either_is_called():
    with surefit_on(2):  # this imports the modules that Surefit looks at
        pass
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
    ("moved", "devices", "paths"),
    [
        ("keras_jax.MAKE_FUNCTION", 0, []),
        ("keras_jax.PLACE_DATA", 1, ["fused"]),
        ("keras_rnn.BIDIRECTIONAL_CALL", 3, ["stock"]),
        ("keras_loop.ENUMERATE_STEPS", 3, ["fused"]),
    ],
)
def test_a_moved_hook_turns_off_only_its_features(monkeypatch, unproven_kernels, moved, devices, paths):
    target = pkgutil.resolve_name("surefit.compat." + moved.replace(".", ":"))
    owner, name = pkgutil.resolve_name(target.owner), target.name
    if name == "_distribute_data":  # an older trainer's steps all need it
        devices, paths = 0, []
    monkeypatch.setattr(owner, name, with_another_signature(getattr(owner, name)))
    with surefit_on(3) as report:
        model = keras.Sequential([keras.Input((4, 3)), keras.layers.GRU(17)])
        assert model.predict_on_batch(normal(5, 4, 3)).shape == (5, 17)
    assert (report.codes, len(report["devices"]), report.paths) == (["keras-hook-moved"], devices, paths)
    evidence = report.finding("keras-hook-moved")["evidence"]
    assert name in evidence and keras.__version__ in evidence


@pytest.mark.backends("jax", "tensorflow", "torch")
def test_a_keras_that_is_too_old_is_left_alone_and_named(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.9.2")
    expected = keras.utils.set_random_seed(0) or trained(small_model(), X, Y, batch_size=32)
    with surefit_on(3) as report:
        actual = keras.utils.set_random_seed(0) or trained(small_model(), X, Y, batch_size=32)
    assert_same(actual, expected, 0.0)
    assert (report.codes, report["devices"]) == (["keras-hook-moved"], ["cpu:0"])
    assert "Keras 3.9.2" in report.finding("keras-hook-moved")["evidence"]


@pytest.mark.backends("tensorflow")
def test_a_keras_that_is_too_old_for_a_strategy_is_warned_of(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.6.0")
    with surefit_on(2) as report, sys.modules["tensorflow"].distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        small_model().predict_on_batch(X)
    assert report.codes == ["keras-hook-moved", "keras-pre-3.7-mirrored-wrong-results"]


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
