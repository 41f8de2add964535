"""Traces a step on TensorFlow without taking it. That makes the variables, which a resume needs first."""

from typing import Any

import tensorflow as tf

from surefit.compat import keras_fit, keras_tensorflow
from surefit.rnn.scope import current_scope, setting


def make_variables(model: Any, iterator: Any) -> None:
    batch = keras_tensorflow.batch_spec(keras_tensorflow.dataset_of(iterator))
    if model.run_eagerly:
        keras_fit.build_symbolically(model, batch)
        return

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def step(data: Any) -> None:
        model.distribute_strategy.run(model.train_step, args=(data,))

    with setting(current_scope, None):  # this trace never runs
        tf.function(step).get_concrete_function(batch)
