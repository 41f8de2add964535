"""Every variable that a step can change: the model's, its metrics' and its optimizers'."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from surefit.compat.keras_common import all_layers
from surefit.state import values
from surefit.state.values import Tree


def owners(model: Any) -> list[Any]:
    """The model's layers, optimizers and loss objects, in an order that a rerun has too."""
    layers = all_layers(model)
    # Keras doesn't track a GAN's own optimizers and losses.
    parts = [model.optimizer, getattr(model.optimizer, "inner_optimizer", None), *_held(layers)]
    others = {id(part): part for part in parts if isinstance(part, keras.Optimizer | keras.Loss)}
    return [*layers, *others.values()]


def of(model: Any) -> dict[str, list[Any]]:
    found = owners(model)
    optimizers = [owner for owner in found if isinstance(owner, keras.Optimizer)]
    groups = {
        "model": list(model.variables),
        "optimizer": list({id(part): part for optimizer in optimizers for part in optimizer.variables}.values()),
        "metrics": list(model.metrics_variables),
    }
    # Keras tracks neither a stateful RNN's states, nor a plain `tf.Variable`, nor what a loss holds.
    tracked = {id(variable) for group in groups.values() for variable in group}
    held = filter(values.is_variable, _held([owner for owner in found if not isinstance(owner, keras.Optimizer)]))
    groups["model"] += {id(variable): variable for variable in held if id(variable) not in tracked}.values()
    if keras.backend.backend() == "torch":
        from surefit.state import torch_state

        groups["buffers"] = torch_state.buffers(all_layers(model))
    return groups


def are_built(model: Any) -> bool:
    return all(getattr(owner, "built", True) for owner in owners(model))


def ids(model: Any) -> dict[int, int]:
    """Each variable's position, by its `id`."""
    return {id(variable): at for at, variable in enumerate(itertools.chain.from_iterable(of(model).values()))}


def _held(holders: list[Any]) -> list[Any]:
    return [part for holder in holders for part in _leaves(vars(holder))]


def _leaves(value: Any, depth: int = 4) -> Iterator[Any]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:  # a collection may hold itself
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part, depth - 1)


def save(model: Any) -> Tree:
    return {
        group: [{"kind": _kind(variable), "value": values.copy_to_host(variable)} for variable in variables]
        for group, variables in of(model).items()
    }


def difference(model: Any, saved: Tree) -> str | None:
    for group, variables in of(model).items():
        kinds = (item["kind"] for item in saved[group])
        pairs = itertools.zip_longest(kinds, map(_kind, variables), fillvalue="absent")
        for number, (then, now) in enumerate(pairs, 1):
            if then != now:
                return f"{group}: variable {number} was {then}, and is {now}"
    return None


def restore(model: Any, saved: Tree) -> None:
    for group, variables in of(model).items():
        for variable, item in zip(variables, saved[group], strict=True):
            if item["value"] is not None:
                variable.assign(item["value"].copy())


def _kind(variable: Any) -> str:
    return f"{keras.backend.standardize_dtype(variable.dtype)} {tuple(variable.shape)}"
