"""The state of a fit's callbacks, of its validation data, and of what its steps change outside the model."""

import collections
from typing import Any

import keras

from surefit.checkpoints import outputs, variables
from surefit.checkpoints.outer import outer_variables
from surefit.compat import keras_fit
from surefit.compat.keras_common import all_layers
from surefit.state import loaders, values
from surefit.state.attributes import Attributes
from surefit.state.values import Tree


class CallbackState:
    """Saves and restores callbacks and data sets.

    Each is known by its class and its place among those of that class, so a rerun may drop a callback.
    """

    def __init__(self, model: Any, callbacks: list[Any], validation_data: Any, leads: bool) -> None:
        self._leads = leads
        stateful = [callback for callback in callbacks if not isinstance(callback, keras.callbacks.ProgbarLogger)]
        datasets = [dataset] if (dataset := loaders.dataset_of(validation_data)) is not None else []
        followed = [
            *(Attributes(callback, model, _callback_attributes) for callback in stateful),
            *(Attributes(dataset, model) for dataset in datasets),
            *loaders.ordering(validation_data, model),
        ]
        counts = collections.Counter[str]()
        self._followed: dict[str, Attributes] = {}
        for attributes in followed:
            counts[kind := type(attributes.owner).__name__] += 1
            self._followed[f"{kind} {counts[kind]}"] = attributes
        self._outer = [Attributes(owner, model, outer_variables) for owner in (*stateful, *datasets)]
        own = {type(layer): layer for layer in all_layers(model) if values.is_scripts_own(type(layer).__module__)}
        for layer in own.values():
            self._outer.append(Attributes(layer, model, lambda owner: variables.outside(model, outer_variables(owner))))
        self._on_modules: list[Attributes] = []
        if keras.backend.backend() == "torch":
            from surefit.state import torch_state

            modules = torch_state.scripts_own(all_layers(model))
            self._on_modules = [Attributes(module, model, torch_state.unsaved) for module in modules]
        self._held = {id(owner) for owner in (*stateful, *datasets)}
        self.appends_to_a_log = any(outputs.is_a_log(callback) and callback.append for callback in callbacks)

    def look(self) -> None:
        for attributes in self._followed.values():
            attributes.look()

    def of(self, owner: Any) -> Attributes | None:
        return next((attributes for attributes in self._followed.values() if attributes.owner is owner), None)

    def save(self) -> Tree:
        owners = {name: {**part.save(), **_save_extras(part.owner)} for name, part in self._followed.items()}
        unsaved = {name for outer in self._outer for name in self._unsaved(outer)}
        for attributes in self._on_modules:
            attributes.look()
            unsaved |= attributes.changed
        return {"owners": owners, "outer": sorted(unsaved)}

    def _unsaved(self, outer: Attributes) -> set[str]:
        outer.look()
        now = outer_variables(outer.owner)
        held = self._held | {id(value) for part in self._followed.values() for value in vars(part.owner).values()}
        # A small number is one object wherever it occurs, so it says nothing that an attribute has it too.
        return {name for name in outer.changed if isinstance(now.get(name), int) or id(now.get(name)) not in held}

    def restore(self, saved: Tree) -> list[str]:
        """Restores them, and returns the names of what it couldn't."""
        lost = [f"the variable `{name}`" for name in saved["outer"]]
        for name, attributes in self._followed.items():
            if fields := saved["owners"].get(name):
                lost += attributes.restore(fields) + _restore_extras(attributes.owner, fields, self._leads)
            elif isinstance(attributes.owner, keras.callbacks.Callback):
                lost.append(f"{type(attributes.owner).__name__}, which the earlier run didn't have")
        return lost


def without_weights(saved: Tree) -> Tree:
    def slim(fields: Tree) -> Tree:
        return {
            **{name: item for name, item in fields.items() if name != "model_file"},
            "attributes": {name: item for name, item in fields["attributes"].items() if name != "best_weights"},
        }

    return {**saved, "owners": {name: slim(fields) for name, fields in saved["owners"].items()}}


def _callback_attributes(callback: Any) -> dict[str, Any]:
    left_out = {"monitor_op", *keras_fit.CALLBACK_WIRING}
    if keras_fit.chooses_direction_lazily(callback):
        left_out.add("min_delta")
    if outputs.is_a_log(callback):
        left_out |= {"csv_file", "writer"}
    if isinstance(callback, keras.callbacks.TensorBoard):
        left_out |= keras_fit.TENSORBOARD_WIRING
    return {name: value for name, value in vars(callback).items() if name not in left_out}


def _save_extras(owner: Any) -> Tree:
    has_direction = keras_fit.chooses_direction_lazily(owner) and owner.monitor_op is not None
    return {"has_direction": has_direction, **outputs.save(owner)}


def _restore_extras(owner: Any, saved: Tree, leads: bool) -> list[str]:
    if saved["has_direction"]:
        keras_fit.choose_direction(owner)
    return outputs.restore(owner, saved, leads)
