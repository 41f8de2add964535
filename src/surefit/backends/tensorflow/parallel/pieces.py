"""Cuts a batch into one piece a device, and joins pieces again.

A device with no row of its own repeats the last one, since cuDNN refuses an empty batch. Joining drops the repeats,
and so their gradients are zero.
"""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Cut:
    """A batch as one piece a device, and its number of rows."""

    rows: Any
    pieces: list[Any]


def cut_rows(whole: Any, count: int) -> Cut:
    """Cuts a batch by rows. A device with no row of its own repeats the last, since cuDNN refuses an empty batch."""
    # The proof knew no number of rows, so the layer must not see one now.
    rows = tf.compat.v1.placeholder_with_default(tf.shape(whole)[0], [])
    indices = tf.range(count + 1)
    edges = indices * (rows // count) + tf.minimum(indices, rows % count)
    starts, ends = tf.unstack(tf.minimum(edges[:-1], rows - 1)), tf.unstack(edges[1:])
    return Cut(rows, [whole[start:end] for start, end in zip(starts, ends, strict=True)])


def join(cut: Cut, static_rows: int | None) -> Any:
    """Concatenates the pieces. Repeated rows are dropped, and so their gradients are zero."""
    producer = cut.pieces[0].op
    if producer.type in ("Softmax", "Sigmoid"):
        # Keras's losses look for these operations, to take the logits from them and not to clip.
        logits = join(Cut(cut.rows, [piece.op.inputs[0] for piece in cut.pieces]), static_rows)
        whole = tf.nn.softmax(logits) if producer.type == "Softmax" else tf.sigmoid(logits)
    else:
        whole = tf.concat(cut.pieces, 0)[: cut.rows]
    whole.set_shape([static_rows, *cut.pieces[0].shape[1:]])
    return whole
