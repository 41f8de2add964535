"""Keeps a model's weights safe while Keras has them out of its variables.

Keras empties the variables for a call, and a jitted step takes over the memory of the state it is given. Stock Keras
loses the weights if anything goes wrong in between.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefit.backends.jax.parallel.layout import Layout, Placement
from surefit.compat import keras_jax
from surefit.compat.hooks import Function
from surefit.compat.jax_arrays import uncommitted_view
from surefit.compat.keras_jax import State
from surefit.watchdog.free_memory import free_memory


@dataclass
class StatePlacement:
    """Where one model's state lies, from when Keras takes it until Keras puts it back."""

    placement: Placement | None = None
    """Where a step has put it; None until one has."""


class Replicas:
    """Moves a model's state onto the devices for a call, and home afterwards.

    Between calls the weights are ordinary arrays on one device, so the script's own code sees what it would without
    Surefit. The copies on the other devices are remembered, so a loop of `train_on_batch` calls moves nothing.
    """

    def __init__(self) -> None:
        self._behind_view: dict[int, tuple[weakref.ref[jax.Array], jax.Array]] = {}

    def replicate(self, state: State, layout: Layout) -> State:
        def spread(array: Any) -> Any:
            _, replicated = self._behind_view.get(id(array), (None, array))
            if getattr(replicated, "sharding", None) == layout.replicated:
                return replicated
            return layout.put(array, layout.replicated)

        return tuple(jax.tree.map(spread, state))

    def bring_home(self, state: State) -> State:
        return tuple(jax.tree.map(self._view, state))

    def clear(self) -> None:
        self._behind_view.clear()

    def _view(self, array: Any) -> Any:
        if not getattr(array, "committed", False) or array.is_deleted():
            return array
        if not array.is_fully_replicated:  # a step that isn't jitted leaves per-row state, as of an RNN, shared out
            array = jax.device_put(array, jax.NamedSharding(array.sharding.mesh, jax.sharding.PartitionSpec()))
        view = uncommitted_view(array)
        key = id(view)
        self._behind_view[key] = weakref.ref(view, lambda _: self._behind_view.pop(key, None)), array
        return view


class Weights:
    """Knows where each model's state lies while Keras has it out."""

    def __init__(self) -> None:
        self.replicas = Replicas()
        self._placed: weakref.WeakKeyDictionary[Any, StatePlacement] = weakref.WeakKeyDictionary()

    def placement_of(self, model: Any) -> StatePlacement:
        """Where the state lies. A script that calls `model.train_function` itself passes some that Keras never took."""
        return self._placed.get(model) or StatePlacement()

    def hook_taking(self, original: Function) -> Function:
        def take(model: Any, *arguments: bool, **keywords: bool) -> Any:
            state = original(model, *arguments, **keywords)
            keras_jax.start_state(model, state, arguments, keywords)
            self._placed[model] = StatePlacement()
            return state

        return take

    def hook_returning(self, original: Function) -> Function:
        def give_back(model: Any) -> Any:
            if keras_jax.state_is_out(model):
                placement = self._placed.pop(model, StatePlacement()).placement
                if placement and placement.layout and not placement.layout.is_scripts_own:
                    keras_jax.update_state(model, self.replicas.bring_home(keras_jax.latest_state(model)))
            return original(model)

        return give_back


def back_up(state: State) -> State | None:
    """A copy on the host, or None for state that would crowd the host's memory or isn't all in this process."""
    arrays = jax.tree.leaves(state)
    if not all(isinstance(array, jax.Array) and array.is_fully_replicated for array in arrays):
        return None
    if sum(array.nbytes for array in arrays) > free_memory() // 3:
        return None
    return tuple(jax.tree.map(np.array, state))


def restore(backup: State) -> State:
    return tuple(jax.tree.map(lambda array: jnp.array(array, array.dtype), backup))


def is_lost(state: Any) -> bool:
    """Whether any of `state` was given to a step, or comes from one, that failed."""
    try:
        jax.block_until_ready(state)
    except RuntimeError:
        return True
    return False
