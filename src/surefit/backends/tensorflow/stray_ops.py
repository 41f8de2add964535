"""Recognises an error that comes from TensorFlow code in a model that runs on another backend."""

import contextlib
import re
import sys
import traceback
from types import TracebackType
from typing import Any

from surefit.compat import hooks
from surefit.compat.hooks import Function
from surefit.compat.keras_common import FILTER_TRACEBACK, MODEL_CODE
from surefit.findings import Finding, finding
from surefit.loop.call import Call
from surefit.loop.feature import Feature, Proceed
from surefit.loop.tracebacks import OWN_FILES, chain
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings

_EVIDENCE = "_surefit_tensorflow_call"
_TENSORFLOW_CODE = "/tensorflow/python/"
_INPUT_PIPELINE = ("/tensorflow/python/data/", "/data_adapters/")
_LIBRARY_CODE = ("/keras/src/", OWN_FILES, "/jax/", "/torch/", _TENSORFLOW_CODE)
_MESSAGES = {
    r"KerasTensor cannot be used as input to a TensorFlow function": "a `tf.*` function was given a Keras tensor",
    r"tensorflow\.python\.framework\.ops\.\w*Tensor": "a TensorFlow tensor reached the model's computation",
    r"\b(train|test|predict)_step\(\) takes 2 positional arguments but 3": "a custom step has TensorFlow's signature",
}


class StrayTensorFlowOps(Feature):
    """Keeps the evidence for `explain`, and in a notebook gives its finding as a call fails."""

    name = "the check for TensorFlow operations"

    def __init__(self, backend: str, settings: Settings, journal: Journal) -> None:
        self._backend, self._journal = backend, journal
        self._is_launched = settings.events_file is not None  # then the cause follows the traceback

    def install(self) -> contextlib.ExitStack:
        return hooks.install({FILTER_TRACEBACK: _hook_traceback_filter})

    def around(self, proceed: Proceed, call: Call) -> Any:
        try:
            return proceed(call)
        except Exception as error:
            if not self._is_launched and (cause := explain(error, self._backend)):
                self._journal.add(cause)
            raise


def _hook_traceback_filter(original: Function) -> Function:
    """Looks at TensorFlow's frames before Keras cuts them out of a traceback."""

    def process(tb: TracebackType | None) -> object:
        error = sys.exception()
        if error is not None and (call := _tensorflow_call(tb)):
            vars(error).setdefault(_EVIDENCE, call)
        return original(tb)

    return process


def explain(error: BaseException, backend: str) -> Finding | None:
    for link in chain(error) if "tensorflow" in sys.modules else ():
        said = (meaning for pattern, meaning in _MESSAGES.items() if re.search(pattern, str(link.args[:1])))
        if seen := getattr(link, _EVIDENCE, None) or _tensorflow_call(link.__traceback__) or next(said, None):
            summary = f"the model uses TensorFlow operations, and Keras runs on {backend}"
            return finding("tensorflow-ops-on-other-backend", summary, seen=seen)
    return None


def _tensorflow_call(tb: TracebackType | None) -> str | None:
    """Where a layer, loss or metric entered TensorFlow, if one did."""
    in_model, place = False, ""
    for frame, line in traceback.walk_tb(tb):
        file = frame.f_code.co_filename
        if any(part in file for part in _INPUT_PIPELINE):
            return None
        if _TENSORFLOW_CODE in file:
            return f"a call into TensorFlow failed{place}" if in_model else None
        in_model = in_model or any(part in file for part in MODEL_CODE)
        if in_model and not any(part in file for part in _LIBRARY_CODE):
            place = f" at {file}:{line}"
    return None
