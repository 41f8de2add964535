"""Moves a model's state onto the devices for a call, and home afterwards.

Between calls the weights are ordinary arrays on one device, so the script's own code sees what it would without
Surefit. The copies on the other devices are remembered, so a loop of `train_on_batch` calls moves nothing.
"""

import weakref
from typing import Any

import jax

from surefit.backends.jax.parallel.layout import Layout
from surefit.compat.jax_arrays import uncommitted_view
from surefit.compat.keras_jax import State


class Replicas:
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
            array = jax.device_put(array, jax.NamedSharding(array.sharding.mesh, jax.P()))
        view = uncommitted_view(array)
        key = id(view)
        self._behind_view[key] = weakref.ref(view, lambda _: self._behind_view.pop(key, None)), array
        return view
