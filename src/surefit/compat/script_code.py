"""Finds code that isn't Keras's, a framework's or Python's. Only such code can tell how often, or when, it is run.

Any other installed package counts as the script's: a script may itself be installed, and nothing is known of the rest.
"""

import contextlib
import functools
import signal
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import keras

from surefit.compat.packages import is_known_module

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def find_script_code(*parts: Any) -> str | None:
    """Names some code of the script's that using `parts` may run, such as a model, callbacks or data. None if none."""
    seen: dict[int, Any] = {}
    waiting = list(parts)
    while waiting:
        part = waiting.pop()
        if type(part) in _PLAIN or id(part) in seen:
            continue
        seen[id(part)] = part
        if _is_script_code(part):
            return str(part.__name__ if isinstance(part, type | types.FunctionType) else type(part).__name__)
        waiting.extend(_held_by(part))
    return None


def runs_in_background() -> bool:
    """Whether the script has another thread or a signal handler, either of which can run at any moment."""
    # Python lists a framework's own thread as a dummy, for good, once it has called back.
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    has_thread = any(not thread.name.startswith(("surefit-", "Dummy-")) for thread in others)
    return has_thread or find_script_code(*map(signal.getsignal, signal.valid_signals())) is not None


def _is_script_code(part: Any) -> bool:
    kind = type(part)
    if isinstance(part, types.GeneratorType | keras.utils.PyDataset):
        return True
    if isinstance(part, types.FunctionType):  # `functools.wraps` copies `__module__`
        return not is_known_module(part.__globals__.get("__name__"))
    if isinstance(part, type):
        return not is_known_module(part.__module__)
    if kind.__module__.startswith("tensorflow.") and hasattr(kind, "element_spec") and hasattr(kind, "__iter__"):
        from surefit.compat import tensorflow_data

        return tensorflow_data.may_run_python(part)
    is_data = hasattr(kind, "__array__") or isinstance(part, dict | list | tuple)
    return not is_known_module(kind.__module__) and (callable(part) or not is_data)


def _held_by(part: Any) -> Iterator[Any]:
    if isinstance(part, dict):
        yield from part.values()
    elif isinstance(part, list | tuple | set | frozenset | deque):
        yield from part
    elif isinstance(part, functools.partial):
        yield from (part.func, part.args, part.keywords)
    elif isinstance(part, types.MethodType):
        yield from (part.__func__, part.__self__)
    elif isinstance(part, types.FunctionType):
        for cell in part.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents
    elif type(part).__module__.startswith("keras."):
        yield from getattr(part, "__dict__", {}).values()
    elif callable(part):  # such as a `tf.function`, a `jax.jit` or a `np.vectorize`
        yield from (getattr(part, name, None) for name in ("__wrapped__", "pyfunc"))
