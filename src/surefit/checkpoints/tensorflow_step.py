"""Traces a step on TensorFlow without taking it. That makes the variables, which a resume needs first."""

import re
from typing import Any

import tensorflow as tf

from surefit.compat import keras_fit, keras_tensorflow, tensorflow_graphs
from surefit.rnn.scope import current_scope, setting
from surefit.state import randomness

_STATEFUL_RANDOM = re.compile(r"Random|(Parameterized)?TruncatedNormal|Multinomial|SampleDistortedBoundingBox")


def trace(model: Any, iterator: Any) -> list[str]:
    """Makes the variables without taking a step. Returns the step's draws that a rerun can't repeat."""
    batch = keras_tensorflow.batch_spec(keras_tensorflow.dataset_of(iterator))
    if model.run_eagerly:
        keras_fit.build_symbolically(model, batch)
        return []

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def step(data: Any) -> None:
        model.distribute_strategy.run(model.train_step, args=(data,))

    before, weights = randomness.save(), len(model.variables)
    with setting(current_scope, None):  # this trace never runs
        nodes = tensorflow_graphs.all_nodes(tf.function(step).get_concrete_function(batch))
    # What a trace draws is a constant of the step. But new layers and generators draw seeds from Python's generator.
    drawn = randomness.differing(before, randomness.save()) - {"keras"}
    if len(model.variables) != weights or (before["keras"] is None and keras_fit.global_seed() is not None):
        drawn.discard("python")
    operations = {node.op for node in nodes if _STATEFUL_RANDOM.match(node.op)}
    return sorted(operations | {f"{name}'s generator" for name in drawn})
