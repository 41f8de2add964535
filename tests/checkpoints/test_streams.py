"""A stream resumes at its step, and one that has changed is never trained on as if it hadn't."""

import os

import keras
import numpy as np
import pytest
from resuming import X, Y, assert_resumes, interrupt, outcome, rerun, small_model, steps_trained, trains_anew
from support import assert_same

pytestmark = pytest.mark.backends("jax", "tensorflow", "torch")


def drawn(seed):
    draws = np.random.default_rng(seed)
    while True:
        rows = draws.permutation(22)[:5]
        yield X[rows] + np.float32(os.environ.get("SHIFT", 0)), Y[rows]


def slices():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X[:20], Y[:20]))


def from_grain():
    import grain

    return grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(1).repeat().batch(5).to_iter_dataset()


STREAMS = {
    "generator": lambda: {"x": drawn(0), "steps_per_epoch": 3},
    "reshuffled": lambda: {
        "x": slices().shuffle(20, seed=1).batch(5),
        "validation_data": slices().shuffle(9).take(4).batch(2),
    },
    "repeated": lambda: {"x": slices().shuffle(4, seed=1).batch(5).repeat(), "steps_per_epoch": 3},
    "of unknown length": lambda: {"x": slices().filter(lambda x, y: y[0] > -1).batch(4)},
    "validation": lambda: {"x": X, "y": Y, "batch_size": 8, "validation_data": drawn(1), "validation_steps": 2},
    "grain": lambda: {"x": from_grain(), "steps_per_epoch": 3},
}
QUICK = "generator", "reshuffled", "validation"


def fit_on(kind, epochs=3):
    def script(stop):
        model = small_model()
        return outcome(model, model.fit(**STREAMS[kind](), epochs=epochs, shuffle=False, verbose=0, callbacks=[stop]))

    return script


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "kind", [one if one in QUICK else pytest.param(one, marks=pytest.mark.thorough) for one in STREAMS]
)
def test_a_stream_resumes_at_its_step(tmp_path, kind):
    if kind == "validation" and keras.backend.backend() == "tensorflow":
        pytest.skip("stock Keras drops what it has read ahead of each validation, so no two runs agree")
    if kind == "grain" and not hasattr(keras.src.trainers.data_adapters, "GrainDatasetAdapter"):
        pytest.skip("this Keras can't read it")
    expected = assert_resumes(tmp_path, fit_on(kind), (0, 0, 0), (0, 2, 0))
    assert steps_trained() <= 4
    assert_same(rerun(tmp_path, fit_on(kind)), (expected, {}))
    assert steps_trained() == 0


def test_more_epochs_go_on_in_a_stream(tmp_path):
    rerun(tmp_path, fit_on("generator", 2))
    assert_resumes(tmp_path, fit_on("generator", 3))


def test_a_stream_that_gives_other_batches_stops_the_run_and_the_next_trains_anew(tmp_path, monkeypatch):
    interrupt(tmp_path, fit_on("generator"), (0, 1, 0))
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(SystemExit, match="2"):
        rerun(tmp_path, fit_on("generator"))
    assert steps_trained() == 0
    assert "couldn't go on" in trains_anew(tmp_path, fit_on("generator"))


def test_an_unseeded_shuffle_goes_on_as_one_possible_run(tmp_path):
    def script(stop):
        __import__("tensorflow").random.set_seed(None)
        small_model().fit(slices().shuffle(20).batch(5), epochs=3, shuffle=False, verbose=0, callbacks=[stop])

    interrupt(tmp_path, script, (0, 2, 0))
    assert (list(rerun(tmp_path, script)[1]), steps_trained()) == (["resume-batches-differ"], 3)
