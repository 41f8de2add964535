"""Private names in Keras's JAX trainer.

During a call the trainer takes the values out of the model's variables and passes them from step to step as `state`:
a tuple of lists of arrays. `model._jax_state` holds the latest, by name, for `state_sync` to put back.
"""

import sys
from collections.abc import Iterable
from typing import Any

from surefit.compat.hooks import Function, Target
from surefit.compat.keras_common import CALL_NAMES

State = tuple[list[Any], ...]

_MODULE = "keras.src.backend.jax.trainer"
_TRAINER = f"{_MODULE}:Trainer"
_STATE_NAMES = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")

CALLS = tuple(Target(_TRAINER, name) for name in CALL_NAMES)
MAKE_FUNCTION = Target(_TRAINER, "_make_function", "self step_function out_shardings concatenate_outputs")
TAKE_STATE = Target(_TRAINER, "_get_jax_state", " ".join(("self", *_STATE_NAMES, "purge_model_variables")))
RETURN_STATE = Target(_TRAINER, "state_sync", "self")
SET_ATTRIBUTE = Target("keras:Layer", "__setattr__", "self name value")
PLACE_DATA = Target(_MODULE, "_data_to_jax_arrays_on_devices", "data layouts is_super_batch")
KEEP_64_BITS = Target(_MODULE, "_keep_64bit_dtypes", "data")
UNROLL_STEPS = Target(_MODULE, "_unroll_steps", "step_function state batches concatenate_outputs concat_fn")
SEVERAL_BATCHES = Target("keras.src.trainers.data_adapters.data_adapter_utils", "PartialBatchList")


def place(data: Any, is_stack: bool) -> Any:
    """As Keras's iterator would, with whatever hooks are on that."""
    return getattr(sys.modules[_MODULE], PLACE_DATA.name)(data, None, is_stack)


def start_state(model: Any, state: State, arguments: tuple[bool, ...], keywords: dict[str, bool]) -> None:
    """Record `state`, which `_get_jax_state(*arguments, **keywords)` returned, as the latest."""
    wanted = {**dict(zip(_STATE_NAMES, arguments, strict=False)), **keywords}
    _set_state(model, [name for name in _STATE_NAMES if wanted.get(name)], state)


def state_is_out(model: Any) -> bool:
    return not model._jax_state_synced and bool(getattr(model, "_jax_state", None))


def latest_state(model: Any) -> State:
    return tuple(list(values) for values in model._jax_state.values())


def phase_of(state: State) -> str:
    """Of the step that takes `state`. Only training has the optimizer's variables, and predicting has no metrics'."""
    return {4: "train", 3: "test", 2: "predict"}[len(state)]


def update_state(model: Any, state: State) -> None:
    if state_is_out(model):
        _set_state(model, model._jax_state, state)


def _set_state(model: Any, names: Iterable[str], state: State) -> None:
    model._jax_state = dict(zip(names, state, strict=False))


def hook_untracked_state(original: Function) -> Function:
    """Keras searches whatever a layer is given for variables. The state has none, and is given at every step."""

    def set_attribute(layer: Any, name: str, value: Any) -> None:
        (object.__setattr__ if name == "_jax_state" else original)(layer, name, value)

    return set_attribute


def variable_values(model: Any) -> list[Any]:
    """The arrays in the model's variables, with none made up for a variable that is empty."""
    return [variable._value for variable in model.variables]
