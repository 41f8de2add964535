"""Finds out before the first epoch, not after it, that the validation data can't work."""

import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from surefit.backends.tensorflow.parallel import mirrors
from surefit.compat import keras_tensorflow
from surefit.compat import tensorflow_distribute as distribute
from surefit.compat.keras_tensorflow import batch_spec
from surefit.findings import finding
from surefit.protocol.journal import Journal

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def with_a_preview(data: Any) -> tuple[Any, Any]:
    """`data` to use and to inspect. What the second reads of a one-shot generator, the first still gives."""
    if isinstance(data, keras.utils.PyDataset):
        return data, _stand_in(data)
    if not isinstance(data, Iterator):
        return data, data
    source, read = data, list[Any]()

    def previewed() -> Iterator[Any]:
        for batch in source:
            read.append(batch)
            yield batch

    return (batch for batch in itertools.chain(read, source)), previewed()


def _stand_in(dataset: Any) -> Any:
    """A copy with counters and random generators of its own, so that reading it changes nothing that is drawn later."""
    if hasattr(dataset, "__del__"):  # the copy's end would close what the two share
        return None
    other = object.__new__(type(dataset))
    vars(other).update(
        {name: copy.deepcopy(part) if isinstance(part, _GENERATORS) else part for name, part in vars(dataset).items()}
    )
    return other


def check(model: Any, training: Any, data: Any, batch_size: int | None, strategy: Any, journal: Journal) -> None:
    """Raises what validating on `data` would. `training` is the training data set."""
    if data is None:
        return
    with _random_state_kept() as has_drawn, distribute.scope_of(None):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        iterator = keras_tensorflow.new_iterator(x=x, y=y, sample_weight=sample_weight, batch_size=batch_size)
        if isinstance(data, Iterator) and not isinstance(data, keras.utils.PyDataset) and has_drawn():
            summary = "the validation generator draws its first batches before training, and not after an epoch"
            journal.add(finding("validation-read-early", summary, seen="it uses Python's or NumPy's global generator"))
    known, doubted = batch_spec(training), batch_spec(keras_tensorflow.dataset_of(iterator))
    if known == doubted or model.run_eagerly:
        return

    def test_step(batch: Any) -> None:
        with mirrors.as_one_device(strategy):
            model.test_step(batch)

    def trace(spec: Any) -> None:
        tf.function(test_step, autograph=False).get_concrete_function(spec)

    try:  # this builds the model from the right data, and shows that a failure below is the data's
        trace(known)
    except Exception:
        return
    try:
        trace(_with_sizes_of(known, doubted))
    except Exception as error:
        error.add_note(f"This is the validation data, whose batches are {doubted}. Training batches are {known}.")
        raise


def _with_sizes_of(known: Any, doubted: Any) -> Any:
    """`doubted` with the sizes of `known`. A step may need one that the validation data has but doesn't declare."""

    def fill(position: int, spec: Any) -> Any:
        model = known_leaves[position] if position < len(known_leaves) else None
        if not isinstance(spec, tf.TensorSpec) or not isinstance(model, tf.TensorSpec):
            return spec
        if spec.shape.is_compatible_with(model.shape):
            return tf.TensorSpec(spec.shape.merge_with(model.shape), spec.dtype)
        return spec

    known_leaves = keras.tree.flatten(known)
    return keras.tree.pack_sequence_as(doubted, list(itertools.starmap(fill, enumerate(keras.tree.flatten(doubted)))))


@contextlib.contextmanager
def _random_state_kept() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether anything has been drawn since."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield lambda: python != random.getstate() or not all(map(np.array_equal, numpy, np.random.get_state()))
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
