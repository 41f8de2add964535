"""Turns the script's values into JSON and arrays, and back, without pickles.

A value is a JSON scalar, or a list of a tag and its fields. Reading one never imports or calls anything that it names:
an object of the script's is filled in, not made.
"""

import collections
import contextlib
import enum
import functools
import inspect
import logging
import math
import operator
import random
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import keras
import numpy as np

from surefit.state import fingerprints

Tree = dict[str, Any]
"""JSON, with NumPy arrays allowed as leaves."""

_ITEMS_SAMPLED = 512
_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_CONTAINERS = (list, dict, set, collections.deque)
_STATELESS = (
    *(type, types.ModuleType, logging.Logger, range, type(threading.Lock()), enum.Enum, re.Pattern),
    *(np.dtype, np.ufunc),
)
_FILLED_IN = (
    *(types.SimpleNamespace, keras.callbacks.Callback, keras.utils.PyDataset, keras.random.SeedGenerator),
    keras.optimizers.schedules.LearningRateSchedule,
)
_ALWAYS_LIBRARIES = {"surefit", "keras", "jax", "jaxlib", "tensorflow", "torch", "numpy"}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@functools.cache
def is_scripts_own(module_name: object) -> bool:
    if not isinstance(module_name, str):  # as on a built-in type whose instances each have a module
        return False
    if _is_installed(module_name.partition(".")[0]):
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or file is None:
        return module_name.partition(".")[0] not in sys.stdlib_module_names
    return not file.startswith(_LIBRARIES) and "site-packages" not in file


@functools.cache
def _is_installed(package: str) -> bool:
    """Whether `package` is a library wherever it lies, as one is that pip has put into a `--target` folder."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return package in _ALWAYS_LIBRARIES or any(any(Path(one).parent.glob(f"{package}-*.dist-info")) for one in folders)


def is_variable(value: Any) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def is_torch(value: Any, kind: str) -> bool:
    """Whether `value` is an instance of `kind`, a name within torch, which this doesn't import."""
    return keras.backend.backend() == "torch" and isinstance(value, operator.attrgetter(kind)(sys.modules["torch"]))


def copy_to_host(tensor: Any) -> Any:
    """A NumPy copy of a tensor or variable. A later step takes over the memory that a view would show."""
    return np.array(tensor.numpy() if is_variable(tensor) else keras.ops.convert_to_numpy(tensor))


Places = dict[tuple[Any, ...], int]
"""The `id` of each container and array within a value, by its path of keys."""


class Encoder:
    """Encodes one value. With `sampling`, the result is small, and good only for telling values apart.

    What is still in one of `first_places` is marked to be refilled, since the script may hold it under another name.
    """

    def __init__(
        self,
        skipped: Iterable[Any] = (),
        sampling: bool = False,
        first_places: Places | None = None,
        most_bytes: float = math.inf,
    ) -> None:
        self.is_whole = True
        """Whether no part was left out that may hold state."""
        self.places: Places = {}
        self._first_places = first_places or {}
        self._path: list[Any] = []
        self._enclosing = set(map(id, skipped))
        self._sampling = sampling
        self._bytes_left = most_bytes

    def encode(self, value: Any, key: Any = None) -> Any:
        """Returns `value` as JSON and arrays. `key` leads to it from what holds it."""
        if type(value) in _SCALARS:
            return value
        if id(value) in self._enclosing:
            return ["kept"]
        self._enclosing.add(id(value))
        self._path.append(key)
        try:
            path, tagged = tuple(self._path), self._tagged(value)
        finally:
            self._path.pop()
            self._enclosing.remove(id(value))
        # An `id` can pass to a new object, and refilling a view would then write to what it shows.
        if isinstance(value, _CONTAINERS) or (isinstance(value, np.ndarray) and (value.base is None or len(path) == 1)):
            self.places[path] = id(value)
        return ["same", tagged] if self._first_places.get(path) == id(value) else tagged

    def _tagged(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in _SEQUENCES.values():
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return ["sequence", kind.__name__, getattr(value, "maxlen", None), len(value), self._each(items)]
        if kind in _MAPPINGS.values():
            return ["mapping", kind.__name__, len(value), self._each(value.items())]
        if kind is collections.defaultdict:
            name = getattr(value.default_factory, "__name__", "") + "s"
            return ["mapping", name, len(value), self._each(value.items())]
        if kind is PosixPath:
            return ["path", str(value)]
        if kind is bytes:
            return self._array("bytes", np.frombuffer(value, np.uint8))
        if isinstance(value, np.generic):
            return self._array("scalar", np.asarray(value))
        if isinstance(value, np.ndarray):
            return self._array("array", value)
        if is_variable(value):
            return self._array("variable", copy_to_host(value))
        if keras.ops.is_tensor(value):
            return self._array("tensor", value)
        if isinstance(value, keras.Layer | keras.Optimizer | keras.Metric):
            return ["variables", [self.encode(variable) for variable in value.variables]]
        if isinstance(value, np.random.Generator):
            return ["generator", self.encode(value.bit_generator.state)]
        if isinstance(value, np.random.RandomState):
            return ["numpy-random", self.encode(value.get_state(legacy=False))]
        if is_torch(value, "Generator"):
            return self._array("torch-random", value.get_state().numpy())
        if kind is random.Random:
            return ["python-random", self.encode(value.getstate())]
        if isinstance(value, functools.partial):
            return ["partial", self.encode((value.func, value.args, value.keywords))]
        if inspect.isroutine(value) and hasattr(value, "__self__"):
            return ["method", self.encode(value.__self__)]
        if isinstance(value, _STATELESS) or inspect.isroutine(value) or hasattr(kind, "element_spec"):
            return ["kept"]
        is_filled_in = isinstance(value, _FILLED_IN) or is_torch(value, "utils.data.Dataset")
        if hasattr(value, "__dict__") and (is_filled_in or is_scripts_own(kind.__module__)):
            self.is_whole &= not isinstance(value, _CONTAINERS)  # a subclass's items aren't among its attributes
            return ["object", kind.__name__, {name: self.encode(part, name) for name, part in vars(value).items()}]
        if self._sampling and fingerprints.is_table(value):
            return ["table", fingerprints.of_table(value)]
        self.is_whole = False
        return ["kept"]

    def _each(self, items: Iterable[Any]) -> list[Any]:
        listed = list(items)
        positions = fingerprints.spread(len(listed), _ITEMS_SAMPLED) if self._sampling else range(len(listed))
        return [self.encode(listed[position], position) for position in positions]

    def _array(self, tag: str, array: Any) -> list[Any]:
        if self._sampling:
            return [tag, fingerprints.of_table(array)]
        self._bytes_left -= getattr(array, "nbytes", 0)
        if self._bytes_left < 0:
            raise OverflowError("it is too large to keep in a checkpoint")
        copy = copy_to_host(array) if tag == "tensor" else np.array(array)
        if copy.dtype.hasobject:
            return ["objects", list(copy.shape), self._each(copy.flat)]
        if copy.dtype.names:
            raise TypeError("a structured array can't be kept in a checkpoint")
        return [tag, copy]


class Fingerprint(NamedTuple):
    """A summary of a value, to tell whether it has changed."""

    text: str
    """A tag and a digest, which tell a value from others."""
    is_whole: bool
    places: Places


def fingerprint(value: Any, skipped: Iterable[Any] = ()) -> Fingerprint:
    encoder = Encoder(skipped, sampling=True)
    try:
        sample = encoder.encode(value)
    except Exception:  # the script's objects can fail in any way
        return Fingerprint("unreadable", False, {})
    tag = sample[0] if isinstance(sample, list) else "plain"
    return Fingerprint(f"{tag} {fingerprints.digest(repr(sample))}", encoder.is_whole, encoder.places)


MISSING = object()


def decode(encoded: Any, current: Any = MISSING, in_place: bool = False) -> Any:
    """The value, given the one that is there now. With `in_place`, a container or an array is refilled.

    Raises:
        Exception: It needs an object to fill in, and `current` is no such object.
    """
    match encoded:
        case ["same", inner]:
            return decode(inner, current, in_place=True)
        case ["sequence", name, longest, _, items]:
            old = list(current) if type(current) in (list, tuple) else []
            parts = [decode(item, old[at] if at < len(old) else MISSING) for at, item in enumerate(items)]
            new = collections.deque(parts, longest) if name == "deque" else _SEQUENCES[name](parts)
            return _refilled(current, new) if in_place else new
        case ["mapping", name, _, pairs]:
            known = current if isinstance(current, dict) else {}
            keyed = ((decode(key), item) for *_, (key, item) in pairs)
            entries = {key: decode(item, known.get(key, MISSING)) for key, item in keyed}
            if in_place and isinstance(current, dict):
                return _refilled(current, entries)
            if name in _MAPPINGS:
                return _MAPPINGS[name](entries)
            return collections.defaultdict(_FACTORIES.get(name[:-1]) or current.default_factory, entries)
        case ["array", array]:
            return _refilled(current, array.copy()) if in_place else array.copy()
        case ["objects", shape, items]:
            array = np.fromiter(map(decode, items), object, len(items)).reshape(shape)
            return _refilled(current, array) if in_place else array
        case ["path", text]:
            return Path(text)
        case ["bytes", array]:
            return array.tobytes()
        case ["scalar", array]:
            return array[()]
        case ["tensor", array]:
            tensor = keras.ops.convert_to_tensor(array.copy())
            return tensor.to(current.device) if is_torch(tensor, "Tensor") and is_torch(current, "Tensor") else tensor
        case list():
            _fill_in(current, encoded)
            return current
    return encoded


def _fill_in(current: Any, encoded: list[Any]) -> None:
    if current is MISSING:
        raise LookupError("the script hasn't made it yet")
    match encoded:
        case ["variable", array]:
            current.assign(array.copy())
        case ["variables", saved]:
            for variable, item in zip(current.variables, saved, strict=True):
                decode(item, variable)
        case ["partial", parts]:
            decode(parts, (current.func, current.args, current.keywords))
        case ["method", owner]:
            decode(owner, current.__self__)
        case ["generator", state]:
            current.bit_generator.state = decode(state)
        case ["numpy-random", state]:
            current.set_state(decode(state))
        case ["torch-random", state]:
            current.set_state(sys.modules["torch"].from_numpy(state.copy()))
        case ["python-random", state]:
            current.setstate(decode(state))
        case ["object", name, attributes]:
            if type(current).__name__ != name:
                raise TypeError(f"it was a {name}")
            for attribute, item in attributes.items():
                old = vars(current).get(attribute, MISSING)
                if old is not MISSING or not (isinstance(item, list) and item[0] in ("kept", "method")):
                    vars(current)[attribute] = decode(item, old)


def _refilled(current: Any, new: Any) -> Any:
    """`current` with the contents of `new` if it can take them, since the script may hold it under another name."""
    if isinstance(current, np.ndarray) and isinstance(new, np.ndarray):
        if (current.shape, current.dtype) == (new.shape, new.dtype):
            with contextlib.suppress(ValueError):  # it is read-only, so it can't have changed
                current[...] = new
                return current
    elif isinstance(current, dict) and isinstance(new, dict):
        current.clear()
        for key, item in new.items():
            current[key] = item
        return current
    elif type(current) is type(new) and isinstance(current, list | collections.deque | set):
        current.clear()
        (current.update if isinstance(current, set) else current.extend)(new)
        return current
    return new
