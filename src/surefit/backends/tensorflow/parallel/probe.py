"""Decides whether a layer call can be split, by tracing it in a scratch graph that never runs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import keras
import tensorflow as tf

from surefit.backends.tensorflow.parallel.calls import LayerCall, is_dense, with_attachments
from surefit.backends.tensorflow.parallel.kinds import SAME, SEEDED, Mixed, Rows
from surefit.backends.tensorflow.parallel.proof import EffectError, Proof
from surefit.compat.keras_common import all_layers, is_seed
from surefit.findings import describe_error

Result = TypeVar("Result")

_ONLY_RESHAPES = {"Reshape", "Identity", "EnsureShape", "ExpandDims", "Squeeze", "BroadcastTo"}
_NEEDS_NO_VALUES = {"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}


@dataclass(frozen=True)
class Verdict:
    """How to split a layer call that is proven to treat rows apart."""

    sources: list[list[Any]]
    """The operands that the rows of each result and attachment come from. With none, it has no rows."""
    captured: list[Any]
    """What the call took from the step's graph, other than its cut operands."""
    arithmetic: Counter[Any] | None
    """What the call computes with an unknown number of rows, if the script's own code could see that number."""


def probe(call: LayerCall) -> Verdict | str:
    """Returns how to split `call`, or why it must run whole. It traces the call in a scratch graph that never runs."""
    if call.has_composite_operand():
        return "an input is sparse or ragged"
    try:
        verdict = _in_scratch_graph(_judge, call)
        blind = verdict.arithmetic if isinstance(verdict, Verdict) else None
        if blind is not None and blind != _in_scratch_graph(_arithmetic_with_fixed_rows, call):
            return "it computes something else when it knows the number of rows"
    except EffectError as error:
        return f"its {error} operation has an effect"
    except Exception as error:
        return f"it fails without a fixed number of rows ({describe_error(error)[:120]})"
    return verdict


def _in_scratch_graph(work: Callable[[LayerCall], Result], call: LayerCall) -> Result:
    results = []
    tf.function(lambda: results.append(work(call)), autograph=False).get_concrete_function()
    return results[0]


def _arithmetic_with_fixed_rows(call: LayerCall) -> Counter[Any]:
    operands = {whole.ref(): tf.compat.v1.placeholder(whole.dtype, whole.shape) for whole in call.batched()}
    call.on(operands, [])
    return _arithmetic(tf.compat.v1.get_default_graph(), list(operands.values()))


def _judge(call: LayerCall) -> Verdict | str:
    graph, placeholder = tf.compat.v1.get_default_graph(), tf.compat.v1.placeholder
    operands = [(whole, placeholder(whole.dtype, [None, *whole.shape[1:]])) for whole in call.batched()]
    seeds = [(seed, placeholder(seed.dtype, seed.shape)) for seed in call.layer.variables if is_seed(seed)]
    outputs, state = call.on({whole.ref(): piece for whole, piece in operands}, seeds)
    may_peek = call.batched()[0].shape[0] is not None and _has_scripts_own_code(call.layer)
    arithmetic = _arithmetic(graph, [piece for _, piece in operands]) if may_peek else None
    if state.losses:
        return "it adds a loss"
    proof = Proof(graph, [*((piece, Rows(0)) for _, piece in operands), *((value, SEEDED) for _, value in seeds)])

    for variable, value in state.updates.values():
        if getattr(value, "graph", graph) is not graph:
            return "it changes state inside a loop or a branch"
        if proof.kind(value) != (SEEDED if is_seed(variable) else SAME):
            return "it has no seed generator of its own" if is_seed(variable) else "it keeps state from the batch"
    sources = []
    for result in with_attachments(outputs):
        if result is not None and not is_dense(result):
            return "a result is not a dense tensor"
        kind = SAME if result is None else proof.kind(result)
        if isinstance(kind, Mixed):
            return f"its {kind.op_type} may mix rows"
        if kind not in (SAME, Rows(0)):
            return "a result doesn't have the rows first"
        reached = frozenset() if result is None else proof.origins(result)
        sources.append([whole for whole, piece in operands if piece.name in reached])
    return Verdict(sources, list(graph.external_captures), arithmetic)


def _has_scripts_own_code(layer: Any) -> bool:
    kinds = map(type, all_layers(layer))
    return any(kind is keras.layers.Lambda or not kind.__module__.startswith("keras.") for kind in kinds)


def _arithmetic(graph: Any, operands: list[Any]) -> Counter[Any]:
    """Counts the operations on the operands' values, with their constant factors. Those on shapes are left out."""
    reached, found = {operand.name for operand in operands}, Counter[Any]()
    for op in graph.get_operations():
        if op.type not in _NEEDS_NO_VALUES and any(operand.name in reached for operand in op.inputs):
            reached.update(output.name for output in op.outputs)
            scalars = [x for x in op.inputs if x.dtype.is_floating and x.shape.rank == 0 and x.name not in reached]
            if op.type not in _ONLY_RESHAPES:
                found[op.type, *(repr(tf.get_static_value(scalar)) for scalar in scalars)] += 1
    return found
