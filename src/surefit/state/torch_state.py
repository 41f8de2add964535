"""The state that torch keeps and Keras doesn't track."""

from typing import Any

import keras
import numpy as np
import torch

from surefit.state.values import Tree


class Buffer:
    """A tensor of a module, with the interface of a Keras variable."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.dtype, self.shape = tensor.dtype, tensor.shape

    def numpy(self) -> Any:
        return keras.ops.convert_to_numpy(self._tensor)

    def assign(self, array: Any) -> None:
        with torch.no_grad():
            self._tensor.copy_(keras.ops.convert_to_tensor(array))


def buffers(layers: list[Any]) -> list[Buffer]:
    """The tensors that Keras doesn't track, such as a wrapped BatchNorm1d's statistics and a layer's own parameters."""
    found = [tensor for module in modules(layers) for tensor in module.buffers(recurse=False)]
    found += [tensor for layer in layers for _, tensor in torch.nn.Module.named_parameters(layer, recurse=False)]
    return [Buffer(tensor) for tensor in {id(tensor): tensor for tensor in found}.values()]


def modules(layers: list[Any]) -> list[Any]:
    wrapped = [layer.module for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
    return [*layers, *(part for module in wrapped for part in module.modules())]


def save_generators() -> Tree:
    on_gpu = torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
    return {"torch": torch.get_rng_state().numpy(), "torch_gpu": on_gpu}


def restore_generators(saved: Tree) -> None:
    if saved.get("torch") is not None:
        torch.set_rng_state(torch.from_numpy(np.array(saved["torch"])))
    if saved.get("torch_gpu") is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.from_numpy(np.array(saved["torch_gpu"])))
