"""Describes a model by its configuration, for a job's processes to compare, and a fit as format 1 does."""

import warnings
from typing import Any

import keras
import numpy as np

from surefit.compat import keras_fit
from surefit.compat.keras_common import all_layers
from surefit.state import fingerprints, loaders

Identity = dict[str, str]

_OPTIONS = (
    *("batch_size", "epochs", "initial_epoch", "steps_per_epoch", "shuffle", "class_weight"),
    *("validation_split", "validation_steps", "validation_freq"),
)
_COMPILED = ("loss_weights", "metrics", "weighted_metrics")
_DATA = ("x", "y", "sample_weight", "validation_data")
# These vary between runs of one script, or with where it lies.
_INCIDENTAL = {"name", "seed", "module", "code", "closure", "shared_object_id", "build_config"}
_DIFFERENCES_SHOWN = 4


def of(model: Any, arguments: dict[str, Any]) -> Identity:
    identity = of_model(model)
    for name in _OPTIONS:
        identity |= _settings(name, arguments[name])
    for name in _DATA:
        for position, leaf in enumerate(keras.tree.flatten(arguments[name])):
            identity[f"data: {name}[{position}]" if position else f"data: {name}"] = _describe_data(leaf)
    return identity


def of_model(model: Any) -> Identity:
    layers = [layer for layer in all_layers(model) if not isinstance(layer, keras.Model | keras.layers.InputLayer)]
    with warnings.catch_warnings(), keras_fit.without_importing_tensorflow():
        warnings.simplefilter("ignore")  # Keras warns that a lambda in a config can't be loaded again
        parts = {
            "backend": keras.backend.backend(),
            "model": {"class": type(model).__name__, **{f"layer {at}": layer for at, layer in enumerate(layers, 1)}},
            "optimizer": getattr(model, "optimizer", None),
            "loss": getattr(model, "loss", None),
            **{name: keras_fit.compile_arguments(model).get(name) for name in _COMPILED},
            "steps_per_execution": model.steps_per_execution,
        }
        return {path: text for name, part in parts.items() for path, text in _settings(name, part).items()}


def difference(then: Identity, now: Identity) -> str | None:
    lines = [
        f"{name} was {then.get(name, 'absent')}, and is {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name)
    ]
    more = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"] if len(lines) > _DIFFERENCES_SHOWN else []
    return "\n".join(lines[:_DIFFERENCES_SHOWN] + more) or None


def _settings(path: str, value: Any) -> Identity:
    if value is None or isinstance(value, str | int | float | np.generic):
        return {path: str(value)}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: getattr(value, "__name__", type(value).__name__), **_settings(path, _config(value))}
    parts = (_settings(f"{path}: {key}", part) for key, part in value.items() if key not in _INCIDENTAL)
    return {name: text for part in parts for name, text in part.items()}


def _config(value: Any) -> dict[str, Any]:
    try:
        return dict(value.get_config())
    except Exception:  # it needn't have one; the shapes of its variables are still compared
        return {}


def _describe_data(leaf: Any) -> str:
    if isinstance(leaf, keras.utils.PyDataset):
        return f"{type(leaf).__name__} of {leaf.num_batches} batches"
    if loaders.is_indexed(leaf):
        return f"DataLoader of {len(leaf)} batches from {len(leaf.dataset)} rows, by {type(leaf.sampler).__name__}"
    if fingerprints.is_table(leaf):
        return f"rows {fingerprints.of_table(leaf)}"
    if hasattr(leaf, "element_spec"):
        shapes = [getattr(spec, "shape", None) for spec in keras.tree.flatten(leaf.element_spec)]
        return f"a data set of {', '.join(map(str, shapes))}"
    return str(leaf) if leaf is None or isinstance(leaf, int | float | str) else type(leaf).__name__
