"""Sees each operation that a layer's code runs."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surefit.compat import torch_internals

READS = ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "__reduce_ex__")
"""The methods that take values out of torch without an operation."""
_ON_GRADIENTS = ("register_hook", "retain_grad", "backward", "grad")
_UNSEEN_BY_DISPATCH = {*READS, *_ON_GRADIENTS, "__set__"}
_COPIES = ("clone", "detach", "alias")
"""The operations that are ignored: whether they run depends on strides, and they can't mix rows."""

OnOperation = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Observer:
    """Intercepts torch's operations. `on_operation` runs each, and `on_event` hears of calls that aren't one."""

    def __init__(self, on_operation: OnOperation, on_event: Callable[[str, list[Tensor]], object]) -> None:
        self.on_operation, self.on_event = on_operation, on_event
        self.is_on = False
        self._modes = _FunctionMode(self), _DispatchMode(self)
        self._is_stacked = False

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        """Turns observing on or off. While off, the modes leave torch's stacks if they can, as they are slow."""
        before = self.is_on, self._is_stacked
        with contextlib.ExitStack() as stack:
            if on and not self._is_stacked:
                self._is_stacked = True
                for mode in self._modes:
                    stack.enter_context(mode)
            elif not on and self._is_stacked and torch_internals.innermost_modes() == self._modes:
                self._is_stacked = False
                stack.enter_context(torch_internals.without_innermost_modes())
            self.is_on = on
            try:
                yield
            finally:
                self.is_on, self._is_stacked = before

    def unobserved(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` with observing off, as the callbacks may use torch themselves."""
        was_on, self.is_on = self.is_on, False
        try:
            return function(*arguments)
        finally:
            self.is_on = was_on


class _FunctionMode(TorchFunctionMode):
    """The mode that catches the calls that the dispatcher never sees."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._observer.is_on and (name := getattr(func, "__name__", "")) in _UNSEEN_BY_DISPATCH:
            self._observer.unobserved(self._observer.on_event, name, [one for one in args if isinstance(one, Tensor)])
        return func(*args, **(kwargs or {}))


class _DispatchMode(torch_internals.DispatchMode):
    """The mode that hands each dispatched operation to the observer."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._observer.is_on:
            return func(*args, **(kwargs or {}))
        return self._observer.unobserved(self._observer.on_operation, func, args, kwargs or {})


@functools.cache
def name_of(operation: Any) -> str | None:
    """An operation's name, without the mark of working in place. None for a mere copy."""
    name = str(operation.overloadpacket.__name__)
    if operation.namespace != "aten":
        return f"{operation.namespace}::{name}"
    name = name if name.endswith("__") else name.removesuffix("_")
    return None if name in _COPIES else torch_internals.OP_SYNONYMS.get(name, name)


def signature_of(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """What a proof depends on in an operation. Of a factor, such as a rate, that is only whether it is zero."""
    name, given = name_of(operation), torch_internals.by_name(operation, arguments, keywords)
    if name == "lift_fresh" and arguments[0].ndim == 0:
        return name, bool(arguments[0])
    exact = torch_internals.integer_parameters(operation)
    return name, *[_signature_part(value, parameter in exact) for parameter, value in given.items()]


def _signature_part(value: Any, is_exact: bool) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, list | tuple):
        return tuple([_signature_part(item, is_exact) for item in value])
    if isinstance(value, int | float | complex):
        return value if is_exact else bool(value)
    return None if isinstance(value, torch.Generator | torch.device) else str(value)
