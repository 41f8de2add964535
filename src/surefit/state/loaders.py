"""Reads the state of torch's DataLoader. On torch, a pass over one that indexes its data set can be read again."""

from typing import Any

import keras

from surefit.state import values


def is_loader(data: Any) -> bool:
    return values.is_torch(data, "utils.data.DataLoader")


def is_indexed(data: Any) -> bool:
    if keras.backend.backend() != "torch" or not is_loader(data):
        return False
    return hasattr(data.dataset, "__len__") and not values.is_torch(data.dataset, "utils.data.IterableDataset")


def dataset_of(data: Any) -> Any:
    """The object that holds the rows of a PyDataset or an indexed DataLoader. None for other data."""
    if is_indexed(data):
        return data.dataset
    return data if isinstance(data, keras.utils.PyDataset) else None


def has_own_sampler(data: Any) -> bool:
    return is_indexed(data) and any(not type(sampler).__module__.startswith("torch.") for sampler in samplers(data))


def keeps_state_in_workers(data: Any) -> bool:
    """Whether a pass depends on the earlier ones in a way that this process can't see."""
    return bool(is_indexed(data) and data.num_workers and data.persistent_workers)


def samplers(loader: Any) -> list[Any]:
    found = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return list({id(sampler): sampler for sampler in found if hasattr(sampler, "__dict__")}.values())
