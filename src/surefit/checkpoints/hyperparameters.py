"""The numbers, flags and strings on a model's layers, optimizers and losses, such as a `rate` that a callback anneals.

A compiled step keeps the values that it was traced with, and a rerun traces it with later ones.
"""

from typing import Any

import keras
import numpy as np

from surefit.checkpoints import variables
from surefit.state import values
from surefit.state.values import Tree

_WIRING = {"name", "built", "stop_training", "stop_evaluating", "stop_predicting"}


class Hyperparameters:
    """Saves and restores the values that a fit has changed, and notes those that a traced step doesn't see."""

    def __init__(self, model: Any, callbacks: list[Any]) -> None:
        self._model = model
        self._callbacks = callbacks
        self._first = {id(owner): _plain_attributes(owner) for owner in variables.owners(model)}
        self._traced: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._steps = 0
        self._stale: set[str] = set()

    def before_step(self) -> None:
        self._steps += 1
        is_traced = not self._model.run_eagerly and keras.backend.backend() != "torch"  # torch.compile traces anew
        if self._steps > 2 or not is_traced:  # on TensorFlow, the first step may build layers
            return
        for owner in (*variables.owners(self._model), *self._callbacks):
            if getattr(owner, "built", True) and id(owner) not in self._traced:
                self._traced[id(owner)] = owner, self._constants(owner)

    def _constants(self, owner: Any) -> dict[str, Any]:
        """What a step may have taken from `owner` when it was traced."""
        found = {} if isinstance(owner, keras.callbacks.Callback) else _plain_attributes(owner)
        if keras.backend.backend() == "jax" and isinstance(owner, keras.callbacks.Callback | keras.Loss):
            held = {name: part for name, part in vars(owner).items() if isinstance(part, keras.Variable)}
            passed = variables.passed_to_steps(self._model) if held else ()
            found |= {name: values.fingerprint(part).text for name, part in held.items() if id(part) not in passed}
        return found

    def save(self) -> Tree:
        for owner, traced in self._traced.values():
            now = self._constants(owner)
            self._stale |= {
                f"{type(owner).__name__}.{name}" for name in traced if repr(traced[name]) != repr(now.get(name))
            }
        held = [
            (position, owner, name, value, repr(value) != repr(self._first.get(id(owner), {}).get(name)))
            for position, owner in enumerate(variables.owners(self._model))
            for name, value in _plain_attributes(owner).items()
        ]
        # Setting a layer's `trainable` sets that of the layers within, which come later and must be set again.
        is_refrozen = any(name == "trainable" and has_changed for _, _, name, _, has_changed in held)
        changed = [
            [position, type(owner).__name__, name, values.Encoder().encode(value)]
            for position, owner, name, value, has_changed in held
            if has_changed or (is_refrozen and name == "trainable")
        ]
        return {"changed": changed, "stale": sorted(self._stale)}

    def restore(self, saved: Tree) -> list[str]:
        """Sets the changed values again, and returns the names of those that it couldn't."""
        self._stale |= set(saved["stale"])
        owners, lost = variables.owners(self._model), []
        for position, kind, name, encoded in saved["changed"]:
            if position < len(owners) and type(owners[position]).__name__ == kind:
                setattr(owners[position], name, values.decode(encoded))
            else:
                lost.append(f"{kind}.{name}")
        return lost


def _plain_attributes(owner: Any) -> dict[str, Any]:
    found = {"trainable": owner.trainable} if isinstance(owner, keras.Layer) else {}
    public = {name: value for name, value in vars(owner).items() if name[0] != "_" and name not in _WIRING}
    return found | {name: value for name, value in public.items() if isinstance(value, int | float | str | np.generic)}
