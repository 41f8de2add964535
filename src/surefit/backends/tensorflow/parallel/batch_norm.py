"""Gives BatchNormalization the moments of the whole batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from surefit.backends.moments import merge_moments
from surefit.backends.tensorflow.parallel.op_placer import OpPlacer
from surefit.backends.tensorflow.parallel.pieces import Cut


class Unsynchronized:
    """A BatchNormalization with `synchronized` off, since a step has no replicas to synchronize with."""

    synchronized = False

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def whole_moments(moments: Callable[..., Any], inputs: Cut, mask: Cut | None, dtype: Any, op_placer: OpPlacer) -> Any:
    """Returns the whole batch's moments. `moments(inputs, mask)` is Keras's own, and runs on each piece."""
    parts = []
    for index, piece in enumerate(inputs.pieces):
        with op_placer.on(index):
            own_mask = mask and mask.pieces[index]
            size = tf.shape(piece)[0] if mask is None else tf.math.count_nonzero(tf.cast(own_mask, tf.bool))
            is_repeat = index >= inputs.rows
            weight = tf.where(is_repeat, tf.zeros([], dtype), tf.cast(size, dtype))
            mean, variance = moments(tf.cast(piece, dtype), own_mask)
            parts.append((weight + tf.zeros_like(mean), mean, variance))
    counts, means, variances = (tf.stack(column) for column in zip(*parts, strict=True))
    return merge_moments(counts, means, variances, add_up=lambda terms: tf.reduce_sum(terms, 0))
