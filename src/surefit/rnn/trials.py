"""Times kernels against the stock layer. It is done on a copy, so the model and its random states stay untouched."""

import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from surefit.findings import plural
from surefit.rnn.framework import Framework, run_in_new_thread
from surefit.rnn.place import Place
from surefit.rnn.plan import Kernels
from surefit.rnn.recurrence import Recurrence
from surefit.rnn.scope import StepScope, current_scope, setting

MOST_STEPS = 128  # time grows in proportion beyond them, and so would the memory that the stock layer takes
_LEAST_TURNS, _MOST_TURNS = 2, 30
_SECONDS = 0.2
_OF_THE_LAYER = ("return_sequences", "return_state", "go_backwards", "zero_output_for_mask", "stateful", "use_cudnn")
_OF_THE_CELL = ("use_bias", "dropout", "recurrent_dropout", "implementation", "reset_after")


@dataclass(frozen=True)
class Trial:
    """One layer or Bidirectional, and the batch that one device gives it."""

    recurrence: Recurrence
    options: str
    """Each direction's class and the arguments that decide its path and speed, as JSON."""
    features: int
    has_mask: bool
    rows: int
    steps: int
    trains: bool
    jit: bool

    @functools.cached_property
    def layer(self) -> str:
        """The layer's key, which is the same for all batches, and for the same layer in another model or run."""
        return f"{self.options} on {self.features} features{', masked' if self.has_mask else ''}"

    @property
    def batch(self) -> str:
        """The batch's key, which is the same for batches whose sizes have the same number of binary digits."""
        sizes = self.rows.bit_length(), min(self.steps, MOST_STEPS).bit_length()
        return f"{'training' if self.trains else 'inference'} {sizes}{' under XLA' if self.jit else ''}"

    @property
    def name(self) -> str:
        return f"{self.layer}: {self.batch}"

    def __str__(self) -> str:
        work = "training" if self.trains else "inference"
        return f"{work} on {plural(self.rows, 'row')} of {plural(min(self.steps, MOST_STEPS), 'step')}"


def options_of(layers: Sequence[Any], recurrence: Recurrence) -> str:
    """The layers' options as JSON. Their configs won't do: those hold names and the script's own initializers."""

    def own(layer: Any) -> list[Any]:
        parts = (layer, _OF_THE_LAYER), (layer.cell, _OF_THE_CELL)
        options = {name: getattr(part, name) for part, names in parts for name in names if hasattr(part, name)}
        options |= {"units": recurrence.units, "activation": recurrence.activation, "dtype": layer.dtype_policy.name}
        if recurrence.cell != "simple":
            options["recurrent_activation"] = recurrence.recurrent_activation
        return [type(layer).__name__, options]

    return json.dumps(list(map(own, layers)), default=lambda number: number.item())


def time_candidates(
    framework: Framework, place: Place, devices: Any, trial: Trial, candidates: Sequence[Kernels]
) -> list[float]:
    """The least seconds of a pass through the stock layer, and then through each of `candidates`. They take turns."""

    def work() -> list[float]:
        with framework.computing_on(place, exactly=False):
            layer, sequences, mask = _set_up(trial)
            scopes = [None, *(StepScope(layer, "train", devices, names={}, on_trial=kernels) for kernels in candidates)]
            passes = [
                functools.partial(_timed, framework.one_pass(layer, sequences, mask, trial.trains, trial.jit), scope)
                for scope in scopes
            ]
            for first in passes:  # it traces and compiles
                first()
            least, started = [math.inf] * len(passes), time.perf_counter()
            for turn in range(_MOST_TURNS):
                if turn >= _LEAST_TURNS and time.perf_counter() - started > _SECONDS:
                    break
                least = [min(seconds, timed()) for seconds, timed in zip(least, passes, strict=True)]
            return least

    return run_in_new_thread(work)


def _timed(one_pass: Callable[[], object], scope: StepScope | None) -> float:
    with setting(current_scope, scope):
        started = time.perf_counter()
        one_pass()
        return time.perf_counter() - started


def _set_up(trial: Trial) -> tuple[Any, Any, Any]:
    """Builds a copy of the layer, its input and its mask.

    Every step counts in the mask, which favours stock Keras: cuDNN takes such a mask, and a kernel skips nothing.
    """
    # Without these, it would draw from `random`.
    fixed = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros", "seed": 1}
    layer, *backward = (getattr(keras.layers, kind)(**options, **fixed) for kind, options in json.loads(trial.options))
    if backward:
        layer = keras.layers.Bidirectional(layer, backward_layer=backward[0], dtype=layer.dtype_policy.name)
    shape = trial.rows, min(trial.steps, MOST_STEPS), trial.features
    layer.build(shape)
    sequences = keras.ops.convert_to_tensor(np.random.default_rng(0).standard_normal(shape, "float32"))
    mask = keras.ops.convert_to_tensor(np.ones(shape[:2], bool)) if trial.has_mask else None
    return layer, keras.ops.cast(sequences, trial.recurrence.dtype), mask
