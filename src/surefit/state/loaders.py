"""Reads the state of torch's DataLoader. On torch, a pass over one that indexes its data set can be read again."""

import sys
from typing import Any

import keras

from surefit.state import values
from surefit.state.attributes import Attributes


def is_indexed(data: Any) -> bool:
    if keras.backend.backend() != "torch":
        return False
    kinds = sys.modules["torch"].utils.data
    if not isinstance(data, kinds.DataLoader) or isinstance(data.dataset, kinds.IterableDataset):
        return False
    return hasattr(data.dataset, "__len__")


def dataset_of(data: Any) -> Any:
    """The object that holds the rows of a PyDataset or an indexed DataLoader. None for other data, and a plain list."""
    if is_indexed(data):
        return data.dataset if hasattr(data.dataset, "__dict__") else None
    return data if isinstance(data, keras.utils.PyDataset) else None


def ordering(data: Any, model: Any) -> list[Attributes]:
    """The state that decides the order of a DataLoader's rows, beside the global generators."""
    if not is_indexed(data):
        return []
    tracked_apart = {id(data.dataset), id(data.sampler)}

    def own_attributes(sampler: Any) -> dict[str, Any]:
        return {name: part for name, part in vars(sampler).items() if id(part) not in tracked_apart}

    tracked = [Attributes(data, model, lambda loader: {"generator": loader.generator})]
    tracked += [Attributes(sampler, model, own_attributes) for sampler in _samplers(data)]
    for attributes in tracked:  # a rerun draws from it before it is restored, so its first state is needed too
        if values.is_torch(getattr(attributes.owner, "generator", None), "Generator"):
            attributes.changed.add("generator")
    return tracked


def has_own_sampler(data: Any) -> bool:
    return is_indexed(data) and any(not type(sampler).__module__.startswith("torch.") for sampler in _samplers(data))


def doubts(data: Any) -> list[str]:
    """Why the batches after a resume may not be the interrupted run's."""
    if not (is_indexed(data) and data.num_workers):
        return []
    found = ["the DataLoader's persistent workers have lost their random states"] if data.persistent_workers else []
    if not getattr(data, "in_order", True):
        found.append("the DataLoader's workers deliver in no fixed order")
    return found


def _samplers(loader: Any) -> list[Any]:
    found = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return list({id(sampler): sampler for sampler in found if hasattr(sampler, "__dict__")}.values())
