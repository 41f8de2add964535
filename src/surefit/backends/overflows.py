"""Warns where splitting a layer changes which steps a loss scale skips."""

from typing import Any

from surefit.compat.keras_common import all_layers
from surefit.findings import finding
from surefit.protocol.journal import Journal


def warn_of_overflows(model: Any, journal: Journal) -> None:
    """Warns if a training step whose layer calls are split computes gradients in float16."""
    if any(layer.compute_dtype == "float16" and layer.variable_dtype != "float16" for layer in all_layers(model)):
        summary = f"{model.name} may skip other steps for overflow than it would on one device"
        seen = "mixed_float16: each device's part of a gradient is in 16 bits, and their sum in 32"
        journal.add(finding("overflows-differ", summary, seen=seen))
