"""What TensorFlow and torch both say of splitting: which layers run whole, and why."""

import collections
from collections.abc import Mapping
from typing import Any

import keras

from surefit.compat.keras_common import all_layers
from surefit.findings import finding
from surefit.protocol.journal import Journal

SUMS_IN_FLOAT16 = "a gradient is a float16 sum over the rows, which must overflow just when it would on one device"
_LAYERS_NAMED = 8


def report_whole_layers(model: Any, reasons: Mapping[Any, str], where: str, journal: Journal) -> None:
    names = collections.defaultdict(list)
    for layer, reason in reasons.items():
        names[reason].append(f"the operations between the layers of {layer.name}" if _is_a_block(layer) else layer.name)
    for reason, layers in names.items():
        more = f" and {len(layers) - _LAYERS_NAMED} more" if len(layers) > _LAYERS_NAMED else ""
        summary = f"in {model.name}, can't split {', '.join(layers[:_LAYERS_NAMED])}{more}"
        did = f"computing that on {where}: the right numbers, at the cost of moving the batch there and back"
        journal.add(finding("layer-runs-whole", summary, seen=reason, did=did))


def _is_a_block(layer: Any) -> bool:
    return len(all_layers(layer)) > 1 and not isinstance(layer, keras.layers.RNN)
