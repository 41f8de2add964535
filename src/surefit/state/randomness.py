"""The global random states: Python's, NumPy's, the one behind `keras.random`, and on that backend torch's."""

import json
import random

import keras
import numpy as np

from surefit.compat import keras_fit
from surefit.state import digests, values
from surefit.state.values import Tree


def save() -> Tree:
    version, words, spare = random.getstate()
    seed = keras_fit.global_seed()
    saved = {
        "keras": None if seed is None else values.copy_to_host(seed),
        "python": [version, np.array(words, np.uint32), spare],
        "numpy": values.Encoder().encode(np.random.get_state(legacy=False)),
    }
    if keras.backend.backend() == "torch":
        from surefit.state import torch_state

        saved |= torch_state.save_generators()
    return saved


def restore(saved: Tree) -> None:
    """`saved` may hold only some of the states."""
    if saved.get("keras") is not None:  # first, since making the variable draws from Python's
        keras_fit.make_global_seed().assign(saved["keras"].copy())
    if "python" in saved:
        version, words, spare = saved["python"]
        random.setstate((version, tuple(words.tolist()), spare))
    if "numpy" in saved:
        np.random.set_state(values.Decoder().decode(saved["numpy"]))
    if keras.backend.backend() == "torch":
        from surefit.state import torch_state

        torch_state.restore_generators(saved)


def described(saved: Tree) -> dict[str, str]:
    """A digest of each state."""
    return {name: digests.of_text(json.dumps(state, default=digests.of_table)) for name, state in saved.items()}


def differing(first: Tree, second: Tree) -> set[str]:
    return {name for name, _ in described(first).items() - described(second).items()}
