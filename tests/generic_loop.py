"""Compares a fused layer with Keras's generic loop, through Keras's own steps and the real launch route."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
from keras.layers import GRU, LSTM, SimpleRNN
from support import KERAS, assert_same, gpu_count, normal, surefit_on

from surefit.rnn import supply
from surefit.rnn.gpu_plan import gpu_plans

FEATURES = 3
KINDS = {"simple": SimpleRNN, "gru": GRU, "gru_reset_before": functools.partial(GRU, reset_after=False), "lstm": LSTM}
TOLERANCES = {"float32": 1e-5, "mixed_float16": 1e-2, "mixed_bfloat16": 8e-2}  # most of the last two is stock's


def plan_for(card, monkeypatch, choice=0):
    """Layers get one of the layouts that they would on `card`, or on a GPU the nearest that it has."""

    def plans(recurrence, limits):
        nearest = card
        if gpu_count():
            least = {
                name: min(getattr(limits, name), getattr(card, name)) for name in ("multiprocessors", "shared_bytes")
            }
            clusters = [(size, min(count, dict(limits.clusters).get(size, 0))) for size, count in card.clusters]
            nearest = dataclasses.replace(limits, **least, clusters=tuple(one for one in clusters if one[1]))
        found = gpu_plans(recurrence, nearest)
        return [found[choice % len(found)]]

    monkeypatch.setattr(supply, "gpu_plans", plans)


class KeepGradients(keras.optimizers.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        self.assign(variable, gradient)


class Harness(keras.Model):
    """Holds the layer's input and initial states as weights, so that a training step yields their gradients too."""

    def __init__(self, layer, rows, steps, states):
        super().__init__()
        self.layer = layer
        self.sequences = self.add_weight((rows, steps, FEATURES), "zeros")
        self.starts = [self.add_weight((rows, units), "zeros") for units in states]
        layer.build(self.sequences.shape)
        self.built = True

    def call(self, mask, training=False):
        starts = [start * 1 for start in self.starts] or None
        mask = mask if mask.ndim == 2 else None
        outputs = self.layer(self.sequences * 1, initial_state=starts, mask=mask, training=training)
        return [keras.ops.cast(output, "float32") for output in keras.tree.flatten(outputs)]


def outputs_and_gradients(layer, rows, steps, states, mask):
    """Those of inference, then the loss and gradients of a training step, and the states that it leaves."""
    model = Harness(layer, rows, steps, states)
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign(normal(*weight.shape, seed=seed) * min(0.5, weight.shape[0] ** -0.5))
    model.compile(KeepGradients(1.0), lambda aim, output: keras.ops.sum((output - aim) ** 2), auto_scale_loss=False)
    inputs = np.zeros(rows, bool) if mask is None else mask
    outputs = model.predict_on_batch(inputs)
    loss = model.train_on_batch(inputs, [normal(*output.shape, seed=seed) for seed, output in enumerate(outputs)])
    halves = [getattr(layer, name, layer) for name in ("forward_layer", "backward_layer")]
    kept = [state.numpy() for half in halves for state in half.states or ()]
    return outputs, loss, [weight.numpy() for weight in model.trainable_weights], kept


def assert_matches_generic_loop(make_layer, devices=1, rows=3, steps=7, states=(), mask=None, tolerance=1e-5):
    """`make_layer` takes the function that makes a recurrent layer from a key of KINDS, the units and its options."""

    def compute(**choice):
        def recurrent(kind, units, **options):
            own_choice = {} if kind == "simple" else choice  # SimpleRNN has only the generic loop
            return KINDS[kind](
                units, kernel_initializer="zeros", recurrent_initializer="zeros", **options, **own_choice
            )

        keras.utils.set_random_seed(0)
        return outputs_and_gradients(make_layer(recurrent), rows, steps, states, mask)

    try:
        expected = compute(use_cudnn=False)
    except TypeError:
        if KERAS > (3, 10):
            raise
        pytest.skip("stock Keras 3.10 fails on this layer")
    with surefit_on(1 if keras.backend.backend() == "torch" else devices) as report:
        actual = compute()
    assert set(report.paths) == {"fused"}, report["findings"]
    assert set(report.codes) <= {
        "stock-lstm-reverses-output",
        "layer-runs-whole",
    }  # the harness does, and not its layer
    assert_same(actual, expected, tolerance)
    return report


def states_of(kind, units, directions=1):
    return [units] * (2 if kind == "lstm" else 1) * directions
