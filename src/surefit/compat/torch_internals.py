"""Private names in torch's dispatcher, autograd and process groups."""

import contextlib
import ctypes
import datetime
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch

from surefit.compat.hooks import Target

DispatchMode = _python_dispatch.TorchDispatchMode
_ABOVE_FUNCTION = Target("torch.autograd.function", "_SingleLevelFunction")
SAVED_TENSOR_HOOKS = Target("torch:_C._autograd", "_top_saved_tensors_default_hooks")
NAMES = (
    _ABOVE_FUNCTION,
    SAVED_TENSOR_HOOKS,
    Target("torch:_C", "_are_functorch_transforms_active"),
    Target("torch:_C._functorch", "is_legacy_batchedtensor"),
    Target("torch.autograd.forward_ad", "_current_level"),
    *(Target("torch", name) for name in ("_add_batch_dim", "_remove_batch_dim")),
    *(Target("torch.overrides", name) for name in ("_get_current_function_mode", "_pop_mode_temporarily")),
    *(Target(_python_dispatch.__name__, name) for name in ("_get_current_dispatch_mode", "_pop_mode_temporarily")),
)
OP_SYNONYMS = {"_unsafe_view": "view", "lift_fresh_copy": "lift_fresh"}
ITEM_OP = "_local_scalar_dense"  # what `Tensor.item` runs

_overrides: Any = torch.overrides
_dispatch: Any = _python_dispatch
_urgencies = itertools.count(1 << 62)
_distributed: Any = torch.distributed


def native_library() -> ctypes.CDLL:
    """torch's native library. Its symbols include those of the libraries that it links, such as OpenMP's."""
    return ctypes.CDLL(torch._C.__file__)


def innermost_modes() -> tuple[Any, Any]:
    return _overrides._get_current_function_mode(), _dispatch._get_current_dispatch_mode()


@contextlib.contextmanager
def without_innermost_modes() -> Iterator[None]:
    with _overrides._pop_mode_temporarily(), _dispatch._pop_mode_temporarily():
        yield


def saved_tensors_packer() -> Any:
    """The hook that packs tensors for the backward pass, if there is one, as under activation checkpointing."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, or is differentiated in forward mode."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def unbatched(gradient: torch.Tensor) -> torch.Tensor | None:
    """The stack of gradients that this one stands for under `is_grads_batched`, if it does."""
    return torch._remove_batch_dim(gradient, 1, 1, 0) if torch._C._functorch.is_legacy_batchedtensor(gradient) else None


def batched(stack: torch.Tensor) -> torch.Tensor:
    return torch._add_batch_dim(stack, 0, 1)


def on_custom_function(notify: Callable[[], None]) -> contextlib.ExitStack:
    """Calls `notify` at each `Function.apply`. Hooking the parent's also catches a caller that bound it long before."""
    parent = _ABOVE_FUNCTION.find()

    def apply(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        notify()
        return super(parent, kind).apply(*arguments, **keywords)

    parent.apply = classmethod(apply)
    undo = contextlib.ExitStack()
    undo.callback(delattr, parent, "apply")
    return undo


def run_when_ready(node: Any) -> None:
    """Has autograd run `node` as soon as it can. Of the nodes that are ready, it runs the newest first."""
    node._set_sequence_nr(next(_urgencies))


def storage_of(tensor: torch.Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Each tensor's count of changes in place."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def by_name(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """An operation's arguments by name, with the defaults."""
    defaults = _defaults(operation)
    return {**defaults, **dict(zip(defaults, arguments, strict=False)), **keywords}


@functools.cache
def _defaults(operation: Any) -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in operation._schema.arguments}


@functools.cache
def integer_parameters(operation: Any) -> frozenset[str]:
    return frozenset(one.name for one in operation._schema.arguments if "int" in str(one.type).lower())


@functools.cache
def written_parameters(operation: Any) -> list[str]:
    names = [one.name for one in operation._schema.arguments if one.alias_info and one.alias_info.is_write]
    # Batch normalisation doesn't declare that it updates its statistics.
    return names + [name for name in ("running_mean", "running_var") if name in _defaults(operation)]


def prefixed_store(prefix: str, store: Any) -> Any:
    return _distributed.PrefixStore(prefix, store)


def gloo(store: Any, rank: int, size: int, timeout: datetime.timedelta, address: str | None) -> Any:
    """Makes a gloo group that isn't the default one. Without an `address` to listen at, gloo chooses."""
    backend = _distributed.ProcessGroupGloo
    if address is None:
        return backend(store, rank, size, timeout)
    options = backend._Options()
    options._timeout, options._devices = timeout, [backend.create_device(hostname=address)]
    return backend(store, rank, size, options)


def nccl(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    options = _distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _distributed.ProcessGroupNCCL(store, rank, size, options)


def gather_into(backend: Any, joined: torch.Tensor, own: torch.Tensor) -> Any:
    return backend._allgather_base(joined, own)
