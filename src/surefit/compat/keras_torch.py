"""Private names that Surefit uses on Keras's torch backend."""

import pkgutil
from collections.abc import Iterable
from typing import Any

import keras
import torch

from surefit.compat.hooks import Target, attributes, first_found
from surefit.compat.keras_common import GLOBAL_ATTRIBUTE, IN_SYMBOLIC_SCOPE, all_layers

MAKE_FUNCTIONS = tuple(
    Target("keras:Model", f"make_{step}_function", "self force") for step in ("train", "test", "predict")
)
DROPOUT_MASK = Target(
    "keras.src.layers.rnn.dropout_rnn_cell:DropoutRNNCell", "_create_dropout_mask", "self step_input dropout_rate"
)
DEFAULT_DEVICE = first_found(
    Target("keras.src.backend.torch.ops.core", "DEFAULT_DEVICE"),
    Target("keras.src.backend.torch.core", "DEFAULT_DEVICE"),
)
MASK = "_keras_mask"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

is_inferring_shapes = IN_SYMBOLIC_SCOPE
is_stateless = Target("keras.src.backend.common.stateless_scope", "in_stateless_scope", "")

PARALLEL_NEEDS = [
    *(is_inferring_shapes, is_stateless, GLOBAL_ATTRIBUTE),
    *attributes("keras:Variable", "_value"),
    *attributes("keras:Layer", "_layers _trainable_variables _non_trainable_variables _losses"),
    *attributes("keras:Layer", "_remat_mode _convert_input_args"),
    *attributes("keras.layers:BatchNormalization", "_reduction_axes"),
    *(Target("torch.nn.modules.module", f"_global{kind}") for kind in _HOOKS),
]


def default_device() -> torch.device:
    """The device outside any `keras.device` scope."""
    return torch.empty(0, device=DEFAULT_DEVICE.find()).device


def set_default_gpu(index: int) -> None:
    """Makes it Keras's GPU in all threads. torch's current one is each thread's own, and starts as the first."""
    if str(DEFAULT_DEVICE.find()).startswith("cuda"):
        setattr(pkgutil.resolve_name(DEFAULT_DEVICE.owner), DEFAULT_DEVICE.name, f"cuda:{index}")


def weight_slots(layer: Any) -> list[tuple[dict[str, Any], str]]:
    """Each dictionary and key from which the layer, or one inside it, reads a weight's tensor."""
    slots = [(vars(variable), "_value") for variable in layer.weights]
    for wrapper in all_layers(layer):
        for module in wrapper.module.modules() if isinstance(wrapper, keras.layers.TorchModuleWrapper) else ():
            slots += [(module._parameters, name) for name, _ in module._parameters.items()]
    return [(holder, name) for holder, name in slots if holder[name] is not None]


def stored_values(layer: Any) -> list[Any]:
    """The weights' own tensors. `variable.value` may be a cast copy."""
    return [holder[name] for holder, name in weight_slots(layer)]


def holds_anything(layer: Any) -> bool:
    return bool(layer._layers or layer._trainable_variables or layer._non_trainable_variables)


def added_losses(layer: Any) -> list[Any]:
    return list(layer._losses)


def is_rematerialized(layer: Any) -> bool:
    return bool(layer._remat_mode)


def submodules(module: Any) -> dict[str, Any]:
    """The attributes that torch keeps apart from a module's others."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def modules_of(layers: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Pairs each layer with itself, and with each of torch's modules that it wraps."""
    return [
        (layer, module)
        for layer in layers
        for module in (layer, *(layer.module.modules() if isinstance(layer, keras.layers.TorchModuleWrapper) else ()))
    ]


def has_hooks(module: Any) -> bool:
    return any(map(vars(module).get, _HOOKS))


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS)


def inherited_training() -> bool | None:
    """What the layer call that is running passes on to the layers in it."""
    training = getattr(GLOBAL_ATTRIBUTE("current_call_ctx"), "training", None)
    return None if training is None else bool(training)


def as_input(layer: Any, array: Any) -> Any:
    if not layer._convert_input_args:  # a model leaves it to each input
        return torch.from_numpy(array.copy())
    return layer.dtype_policy.convert_input(array, layer.autocast, layer.input_dtype)


def reduction_axes(batch_normalization: Any) -> list[int]:
    return list(batch_normalization._reduction_axes)
