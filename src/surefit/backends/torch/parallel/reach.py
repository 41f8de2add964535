"""Judges the objects that a line of the script's code can reach.

A function in Python is harmless to reach, since its own lines are judged as they run. A library's is harmless if it
only computes. Lists, dicts, sets and arrays are copied, so that a change shows and can be undone. Anything else, such
as a file, an iterator or a random generator, may hold state.
"""

import abc
import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from surefit.backends.torch.parallel.effects import CONTAINERS, MOST_ITEMS, Copy, items_of
from surefit.compat import keras_common, keras_torch
from surefit.state.values import is_scripts_own

_ARRAY_LIBRARIES = {"keras", "torch", "numpy", "ml_dtypes", "optree", "tree", "einops", "surefit"}
LIBRARIES = {*_ARRAY_LIBRARIES, "tensorflow", "jax", *sys.stdlib_module_names}
"""The packages whose lines aren't judged."""
_PURE_MODULES = {
    *("builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools", "collections"),
    *("typing", "numbers", "contextlib", "dataclasses", "bisect", "_bisect"),
}
_ACTING_BUILTINS = {
    *("print", "open", "input", "exec", "eval", "breakpoint", "__import__"),
    *("setattr", "delattr", "globals", "locals", "vars", "id"),
}
_ACTING_MODULES = re.compile(
    r"numpy\.random|keras\.src\.(callbacks|optimizers|saving|visualization|utils\.(file|io|progbar|rng)\w*)\b"
    r"|torch\.(cuda|distributed|hub|optim|profiler|random|utils\.(data|tensorboard))\b"
)
_ACTING_FUNCTIONS = re.compile(
    r"_?(set_?(?!diff|xor)|register_|save|load|print|build|enable_(?!grad)|disable_|clear_|predict)\w*|\w*_on_batch"
    r"|compile|fit|evaluate|summary|export|train|eval|zero_grad|quantize|add_module|manual_seed|use_determ\w*"
)
_ACTING_METHODS = {
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "tofile", "dump"),
    *("__dict__", "__setattr__", "__globals__"),
}
"""Those of objects that a line may make, and which so aren't there to be judged."""
_LEAD_TO_LAYERS = {"layers", "get_layer", "modules", "children", "get_submodule"}
_VALUES = (
    *(type(None), int, float, complex, str, bytes, slice, range, type(...), enum.Enum, np.generic, np.dtype, np.ufunc),
    *(torch.Tensor, torch.dtype, torch.device, torch.layout, torch.memory_format, keras.Variable, types.UnionType),
)
_PLAIN_BASES = {
    *(object, tuple, frozenset, *CONTAINERS, collections.OrderedDict, collections.defaultdict, collections.Counter),
    *(types.SimpleNamespace, argparse.Namespace, abc.ABC, typing.Generic, *keras.Model.__mro__),
}
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)
_MOST_BYTES = 16 << 20


class UnsafeError(Exception):
    """A line can reach something through which it may have an effect. The argument names that."""


class Reach:
    """Follows the lines of one run of a layer call, and keeps a copy of each container that they can reach."""

    def __init__(self) -> None:
        self.copies: dict[int, Copy] = {}

    def follow(self, start: Any, attributes: Collection[str], is_local: bool) -> None:
        """Judges all that a line with these attributes can reach from `start`.

        A local value was made in the call, or was judged by the line that got it.
        """
        if acting := _ACTING_METHODS.intersection(attributes):
            raise UnsafeError(min(acting))
        waiting, seen = [(start, is_local)], {}
        while waiting:
            value, is_local = waiting.pop()
            if isinstance(value, _VALUES) or id(value) in seen:
                continue
            seen[id(value)] = value
            if not is_local and isinstance(value, (*CONTAINERS, np.ndarray)):
                self._copy(value)
            if isinstance(value, (*CONTAINERS, tuple, frozenset)):
                waiting += [(item, is_local) for item in items_of(value)]
            if not (is_local and _is_temporary(value)):
                waiting += [(part, False) for part in _parts(value, attributes)]

    def _copy(self, value: Any) -> None:
        if id(value) not in self.copies:
            is_array = isinstance(value, np.ndarray)
            if value.nbytes > _MOST_BYTES or value.dtype.hasobject if is_array else len(value) > MOST_ITEMS:
                raise UnsafeError(f"a large {type(value).__name__}")
            self.copies[id(value)] = Copy(value)


def _is_temporary(value: Any) -> bool:
    return isinstance(value, Iterator | collections.abc.MappingView)


def _parts(value: Any, attributes: Collection[str]) -> Iterable[Any]:
    """The objects to which `value` leads, apart from its items. It raises if `value` itself is unsafe."""
    if type(value) in (list, tuple, dict, set) or isinstance(value, (np.ndarray, *_DESCRIPTORS)):
        return ()
    if isinstance(value, types.ModuleType):
        return _values_in(vars(value), attributes)
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        owner = value.__self__
        if owner is not None and not isinstance(owner, types.ModuleType):
            return [owner]
        _judge_callable(value, is_python=False)
        return ()
    if isinstance(value, types.FunctionType):
        _judge_callable(value, is_python=True)
        return _values_in(vars(value), attributes)
    if isinstance(value, type):
        _judge_callable(value, is_python=_is_plain_class(value))
    elif _package(type(value)) == "numpy" and hasattr(value, "__name__"):  # its functions are objects
        _judge_callable(value, is_python=False)
    elif not _is_plain_class(value.__class__) or isinstance(value, Iterator | torch.Generator):
        raise UnsafeError(getattr(value, "__name__", type(value).__name__))
    return _attributes_of(value, attributes)


def _values_in(namespace: dict[str, Any], attributes: Collection[str]) -> list[Any]:
    return [namespace[name] for name in attributes if name in namespace]


def _attributes_of(owner: Any, attributes: Collection[str]) -> Iterator[Any]:
    namespaces = [getattr(owner, "__dict__", {})]
    if isinstance(owner, torch.nn.Module):
        namespaces.append(keras_torch.submodules(owner))
        if not _LEAD_TO_LAYERS.isdisjoint(attributes):
            yield from keras_common.all_layers(owner) if isinstance(owner, keras.Layer) else owner.modules()
    if "getattr" in attributes:  # which may be given any name
        attributes = [*attributes, *(name for space in namespaces for name in space if not name.startswith("_"))]
    namespaces += map(vars, owner.__mro__ if isinstance(owner, type) else type(owner).__mro__)
    for name in attributes:
        found = next((space[name] for space in namespaces if name in space), None)
        yield getattr(owner, name, None) if inspect.ismemberdescriptor(found) else found


def _package(part: Any) -> str:
    return str(getattr(part, "__module__", None)).partition(".")[0]


def _judge_callable(value: Any, is_python: bool) -> None:
    package, name = _package(value), value.__name__
    if package in _ARRAY_LIBRARIES:
        is_safe = not (_ACTING_MODULES.match(value.__module__) or _ACTING_FUNCTIONS.fullmatch(name))
    elif package in LIBRARIES:
        is_safe = package in _PURE_MODULES and name not in _ACTING_BUILTINS
    else:
        is_safe = is_python
    if not is_safe:
        raise UnsafeError(name)


@functools.cache
def _is_plain_class(kind: type) -> bool:
    """Whether an instance keeps its state in attributes and items, where lines that change it are seen."""
    is_known = issubclass(kind, torch.nn.Module) or dataclasses.is_dataclass(kind)
    return all(
        base in _PLAIN_BASES
        or is_scripts_own(base.__module__)
        or (_package(base) in _ARRAY_LIBRARIES and not _ACTING_MODULES.match(base.__module__))
        or (is_known and _package(base) not in LIBRARIES)
        for base in kind.__mro__
    )
