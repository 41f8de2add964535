"""Finds a model's recurrent layers, and says which of them the kernels cover. It works on any backend."""

from typing import Any

import keras

from surefit.compat import keras_common
from surefit.rnn.gpu_plan import MOST_UNITS
from surefit.rnn.place import Place
from surefit.rnn.recurrence import ACTIVATIONS, DTYPES, Recurrence

OWN_CHOICE = "use_cudnn=False"
_STOCK_LAYERS = {
    keras.layers.GRU: ("gru", keras.layers.GRUCell),
    keras.layers.LSTM: ("lstm", keras.layers.LSTMCell),
    keras.layers.SimpleRNN: ("simple", keras.layers.SimpleRNNCell),
}


def recurrent_layers(model: Any) -> dict[Any, str]:
    """Each recurrent layer in `model`, with the name that users know it by."""
    names: dict[Any, str] = {}
    for layer in keras_common.all_layers(model):
        if isinstance(layer, keras.layers.Bidirectional):
            names.update({half: f"{layer.name}/{half.name}" for half in (layer.forward_layer, layer.backward_layer)})
        names.setdefault(layer, layer.name)
    return {layer: name for layer, name in names.items() if isinstance(layer, keras.layers.RNN)}


def describe(layer: Any, place: Place) -> Recurrence | str:
    """What `layer` computes, or why no kernel computes that on `place`."""
    name, cell_type = _STOCK_LAYERS.get(type(layer), ("", None))
    cell = layer.cell
    if type(cell) is not cell_type:  # a subclass may compute something else
        return f"{type(layer).__name__} with {type(cell).__name__} is not Keras's own GRU, LSTM or SimpleRNN"
    functions = cell.activation, getattr(cell, "recurrent_activation", keras.activations.sigmoid)
    activation, recurrent_activation = map(_activation_name, functions)
    dtype, on_cpu = cell.compute_dtype, place.platform == "cpu"
    obstacles = {
        OWN_CHOICE: getattr(layer, "use_cudnn", None) is False,
        "unroll=True": layer.unroll,
        f"{cell.units} units, more than {MOST_UNITS}": cell.units > MOST_UNITS and not on_cpu,
        f"it computes in {dtype}": dtype not in DTYPES,
        f"it computes in {dtype}, and kernels for the CPU in float32": on_cpu and dtype != "float32",
        "the layer and its cell differ in dtype": layer.compute_dtype != dtype,
        f"an activation that no kernel has, {_title(functions[0])}": not activation,
        f"a recurrent activation that no kernel has, {_title(functions[1])}": not recurrent_activation,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        return reason
    if not getattr(cell, "reset_after", True):
        name = "gru_reset_before"
    dropout, on_jax = cell.recurrent_dropout > 0, keras.backend.backend() == "jax"
    return Recurrence(name, cell.units, activation, recurrent_activation, dtype, dropout, zero_is_positive=on_jax)


def _title(function: Any) -> str:
    return str(getattr(function, "__name__", None) or f"a {type(function).__name__} object")


def _activation_name(function: Any) -> str:
    """Keras's name for an activation, or "". It goes by identity, as a user's function may have any name."""
    return next((name for name in ACTIVATIONS if function is getattr(keras.activations, name)), "")
