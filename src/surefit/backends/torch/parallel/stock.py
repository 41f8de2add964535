"""Which layers run only Keras's own code, and so do the same at every call with the same shapes."""

from typing import Any

import keras
import torch

from surefit.compat import keras_common, keras_torch

_RUN_OTHER_CODE = (keras.layers.Lambda, keras.layers.TorchModuleWrapper)


def is_stock(layer: Any) -> bool:
    """Whether a layer runs only Keras's code, and so the same for the same shapes. Layers inside it don't count."""
    parts = [type(layer), *(layer.operations if isinstance(layer, keras.Function) else ())]
    if not isinstance(layer, keras.Model):  # a model's functions are its steps
        parts += [value for value in vars(layer).values() if callable(value)]
    elif "call" in vars(layer):
        parts.append(layer.call)
    own_parts = (part for part in parts if not isinstance(part, torch.nn.Module))
    return (
        all(str(getattr(part, "__module__", None)).startswith("keras.src.") for part in own_parts)
        and not isinstance(layer, _RUN_OTHER_CODE)
        and not keras_torch.has_call_wrappers(layer)
    )


def is_known_recurrence(layer: Any) -> bool:
    """Whether this is a stock RNN. It treats rows apart, but may do so in a kernel, into which a proof can't see."""
    return isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and all(
        is_stock(one) and not getattr(one, "stateful", False) and one.activity_regularizer is None
        for one in keras_common.all_layers(layer)
    )
