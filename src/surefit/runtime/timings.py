"""Names what holds a fit back. docs/speed.md gives the rules."""

import math
from typing import Any

import keras

from surefit.findings import Finding, finding
from surefit.loop.stopwatch import Stopwatch

_LEAST_SECONDS = 1.0
_DATA_SHARE, _DATA_SECONDS_A_STEP = 1 / 3, 1e-3
_LEAST_STEPS = 100
_SECONDS_A_FURTHER_DEVICE = 1e-3
_LINK_BYTES_A_SECOND = 10e9


def input_pipeline(model: Any, watch: Stopwatch) -> Finding | None:
    waited, whole = watch.waiting_for_data, watch.waiting_for_data + watch.stepping
    if not watch.steps or waited < max(_LEAST_SECONDS, _DATA_SHARE * whole, _DATA_SECONDS_A_STEP * watch.steps):
        return None
    seen = f"{1e3 * waited / watch.steps:.3g} ms of a step's {1e3 * whole / watch.steps:.3g} ms go to that"
    return finding("input-pipeline-is-the-limit", f"{model.name} waits for its batches", seen=seen)


def several_devices(model: Any, watch: Stopwatch, devices: int) -> Finding | None:
    if devices < 2 or watch.steps < _LEAST_STEPS or watch.stepping < _LEAST_SECONDS:
        return None
    gradients = sum(map(_bytes, model.trainable_variables))
    exchange = 2 * gradients * (devices - 1) / devices / _LINK_BYTES_A_SECOND
    cost, step = _SECONDS_A_FURTHER_DEVICE * (devices - 1) + exchange, watch.stepping / watch.steps
    if (step - cost) * devices > step:
        return None
    seen = f"a step takes {1e3 * step:.3g} ms, and sharing one out may cost {1e3 * cost:.3g} ms"
    summary = f"{model.name} is likely slower on {devices} devices than on one"
    return finding("several-devices-likely-slower", summary, seen=seen)


def _bytes(variable: Any) -> int:
    return math.prod(variable.shape) * (8 if "64" in keras.backend.standardize_dtype(variable.dtype) else 4)
