"""Private names with which TensorFlow reaches the functions inside a graph."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, control_flow_util_v2

from surefit.compat.hooks import Target

FUNCTION_CALL = Target("tensorflow.python.eager.polymorphic_function.polymorphic_function:Function", "__call__")
GRAPH_GRADIENTS = Target("tensorflow.python.ops.gradients_util", "_GradientsHelper")
FORWARD_WATCH = Target("tensorflow.python.eager.forwardprop:ForwardAccumulator", "_watch", "self primals tangents")


def all_nodes(concrete_function: Any) -> list[Any]:
    """The nodes of a function's graph, and of every function that it calls."""
    graph = concrete_function.graph.as_graph_def()
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def enclosing_functions() -> list[str]:
    """The names of the `tf.function`s that are being traced, without the bodies of loops and branches."""
    graph, names = ops.get_default_graph(), []
    while graph.building_function:
        if not graph.is_control_flow_graph:
            names.append(graph.name)
        graph = graph.outer_graph
    return names


def operations_under_xla() -> set[str]:
    """The types of the operations that have been traced so far, if XLA will compile them."""
    graph, types = ops.get_default_graph(), set[str]()
    while graph.building_function and control_flow_util.GraphOrParentsInXlaContext(graph):
        types.update(op.type for op in graph.get_operations())
        graph = graph.outer_graph
    return types


def call_with_gradient(function: Callable[..., Any], *tensors: Any) -> list[Any]:
    """Calls `tf.custom_gradient(function)(*tensors)`, with the gradient function owned by the graph.

    TensorFlow keeps it in a global registry for good, and with it the graph and every variable that the graph uses.
    """
    results = list(tf.custom_gradient(function)(*tensors))
    if tf.is_symbolic_tensor(results[0]):
        registry, name = ops._gradient_registry._registry, results[0].op.get_attr("_gradient_op_type").decode()
        graph = results[0].graph
        while graph.building_function and graph.outer_graph.building_function:
            graph = graph.outer_graph
        gradient = registry[name]["type"]
        graph.surefit_gradients = [*getattr(graph, "surefit_gradients", ()), gradient]
        registry[name]["type"] = weakref.proxy(gradient)
        weakref.finalize(graph, registry.pop, name, None)
    return results


def is_taped(tensors: Sequence[Any]) -> bool:
    """Whether a GradientTape could be asked for a gradient that passes through one of `tensors`."""
    return bool(record.should_record_backprop(list(tensors)))


def is_in_graph_gradients() -> bool:
    """Whether `tf.gradients`, which needs no tape, has called this."""
    return any(frame.f_code.co_name == GRAPH_GRADIENTS.name for frame, _ in traceback.walk_stack(None))


def loop_parts(op: Any) -> tuple[Any, Any]:
    return _function(op, "cond", op.inputs, "_cond_graph"), _function(op, "body", op.inputs, "_body_graph")


def branches(op: Any) -> tuple[Any, Any]:
    operands = op.inputs[1:]
    return _function(op, "then_branch", operands, "_true_graph"), _function(op, "else_branch", operands, "_false_graph")


def called_function(op: Any) -> Any:
    return _function(op, "f", op.inputs, "")


def _function(op: Any, attribute: str, operands: Any, cached_as: str) -> Any:
    shapes = [operand.shape for operand in operands]
    return getattr(op, cached_as, None) or control_flow_util_v2.get_func_graph(op, shapes, op.get_attr(attribute).name)


def custom_gradient(op: Any) -> Any:
    return ops.get_gradient_function(op) if "_gradient_op_type" in op.node_def.attr else None
