"""Decides whether batches may be read ahead of their steps, as a fused call reads them.

Python that makes batches could tell if it looked at the model, changed it or stopped the call. So it is read ahead only
if a search through all that it holds and names finds no way to a model.
"""

import gc
import queue
import site
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from surefit.compat.packages import is_known_module
from surefit.compat.script_code import find_script_code
from surefit.loop.call import Call

_MOST_OBJECTS = 100_000
# Behind a queue lies another thread, and behind a proxy anything.
_WAYS_TO_A_MODEL = (keras.Layer, keras.Variable, queue.Queue, queue.SimpleQueue, *weakref.ProxyTypes)
_REFLECTION = frozenset(
    {"globals", "eval", "exec", "modules", "import_module", "__import__", "f_globals", "f_locals", "get_objects"}
)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


def why_not_read_ahead(call: Call) -> str | None:
    """Why the data of `call` has to be read between single steps. None if the script couldn't tell."""
    source = call.arguments.get("x")
    if not (name := find_script_code(source)):
        return None
    if _may_reach_a_model(source):
        return f"Python makes its batches ({name}), and may use the model between two steps"
    has_own_end = any(call.arguments.get(key) is not None for key in ("steps_per_epoch", "steps"))
    if has_own_end and keras.backend.backend() == "tensorflow":  # it reads ahead as far as the pace of the steps allows
        return f"Python makes its batches ({name}), and faster steps would stop reading at another one"
    return None


def _may_reach_a_model(source: Any) -> bool:
    frame = source.gi_frame if isinstance(source, types.GeneratorType) else None
    home = frame.f_globals.get("__name__") if frame else type(source).__module__
    seen, waiting = {id(source): source}, [source]
    while waiting:
        part = waiting.pop()
        if _is_a_way_to_a_model(part, home) or len(seen) > _MOST_OBJECTS:
            return True
        for other in _referents(part, home):
            if (gc.is_tracked(other) or type(other) in (np.ndarray, dict, tuple)) and id(other) not in seen:
                seen[id(other)] = other
                waiting.append(other)
    return False


def _is_a_way_to_a_model(part: Any, home: object) -> bool:
    kind = type(part)
    if kind is types.FunctionType:
        return _is_own(part.__globals__, home) and not _REFLECTION.isdisjoint(_names(part.__code__))
    # TensorFlow's data sets and functions hold their Python and their variables where no search finds them.
    is_opaque = str(kind.__module__).startswith("tensorflow.") and kind.__name__ not in ("EagerTensor", "DType")
    return is_opaque or issubclass(kind, _WAYS_TO_A_MODEL)


def _referents(part: Any, home: object) -> Iterable[Any]:
    """What code can get at through `part`. A library's modules and classes are taken to hold no model."""
    kind = type(part)
    if kind is types.FunctionType:
        named = _named_by(part) if _is_own(part.__globals__, home) else ()
        return (part.__closure__, part.__defaults__, part.__kwdefaults__, vars(part), *named)
    if issubclass(kind, types.ModuleType):
        return list(vars(part).values()) if _is_own(vars(part), home) else ()
    if issubclass(kind, type):
        module = sys.modules.get(part.__module__)
        return (*vars(part).values(), *part.__bases__) if module is None or _is_own(vars(module), home) else ()
    if issubclass(kind, weakref.ref):
        return (part(), *gc.get_referents(part))
    if issubclass(kind, np.ndarray) and part.dtype == object:
        return (*part.flat, *gc.get_referents(part))
    return gc.get_referents(part)


def _is_own(namespace: dict[str, Any], home: object) -> bool:
    """Whether a module's `namespace` is the script's. The module `home` has the source, and may itself be installed."""
    name = str(namespace.get("__name__"))
    if is_known_module(name):
        return False
    is_installed = str(namespace.get("__file__")).startswith(_INSTALLED)
    return not is_installed or name.partition(".")[0] in ("__main__", str(home).partition(".")[0])


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """The globals that `function` names, and the modules that it may import."""
    namespace = function.__globals__
    for name in _names(function.__code__):
        yield from (namespace.get(name), sys.modules.get(name))
        yield sys.modules.get(f"{namespace.get('__package__')}.{name}")


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
