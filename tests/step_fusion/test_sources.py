"""Python that makes batches is read ahead only if it has no way to the model."""

import functools
import itertools
import logging
import queue
import types
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
from models import X, Y, small_model
from support import ON_JAX

from surefit.loop.call import Call
from surefit.step_fusion.sources import why_not_read_ahead

pytestmark = pytest.mark.backends("jax", "tensorflow")


def obstacle(source, **arguments):
    return why_not_read_ahead(Call(None, "fit", {"x": source, **arguments}))


def scripted(text, model):
    """The generator `batches` of a script that has a model."""
    namespace = {"__name__": "__main__", "model": model, "np": np, "x": X}
    exec(text, namespace)
    return namespace["batches"]()


class Holding(keras.utils.PyDataset):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def __getitem__(self, index):
        return X[:4] + np.random.rand(), Y[:4]


def test_ordinary_sources_are_read_ahead():
    held = [pd.DataFrame(X), np.random.default_rng(0), logging.getLogger, {"paths": ["a", "b"]}, keras.ops.abs]
    assert obstacle(Holding(held)) is None
    assert obstacle(scripted("def batches():\n yield np.random.permutation(x)", small_model())) is None


@pytest.mark.parametrize(
    "text",
    [
        "def batches():\n yield model.get_weights()",
        "def steps():\n return [model for _ in x]\ndef batches():\n yield steps()",
        "rate = model.optimizer\ndef batches():\n yield rate",
        "def batches():\n yield globals()['model']",
        "class Budget:\n @property\n def stop(self): return model\ndef batches(budget=Budget()):\n yield budget.stop",
    ],
)
def test_a_model_is_found_by_name(text):
    assert "may use the model" in obstacle(scripted(text, small_model()))


def test_a_model_is_found_in_what_a_source_holds():
    model, callback, module = small_model(), keras.callbacks.Callback(), types.ModuleType("state")
    callback.set_model(model)
    module.model, boxed = model, np.empty(1, object)
    boxed[0] = model
    ways = [callback, module, boxed, weakref.ref(model), weakref.proxy(model), model.weights[0], queue.Queue()]
    for held in [*ways, functools.partial(model.predict), itertools.cycle(model for _ in X)]:
        assert obstacle(Holding({"held": (held,)})), held


@pytest.mark.skipif(ON_JAX, reason="only TensorFlow reads in a thread of its own")
def test_tensorflow_must_read_python_to_its_end():
    assert obstacle(Holding(None), steps_per_epoch=3)
    assert obstacle(X, steps_per_epoch=3) is None
