"""Private names with which TensorFlow records, inspects and changes a graph."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util

from surefit.compat.hooks import Target

SHAPE = Target("tensorflow.python.ops.array_ops", "shape_internal", "input name optimize out_type")
"""The body of `tf.shape`, which gives a constant for a static shape."""
TAPING = Target("tensorflow.python.eager.execute", "record_gradient", "op_name inputs attrs outputs")
CUSTOM_TAPING = Target("tensorflow.python.eager.record", "record_operation")
REGISTRY_LOOKUP = Target("tensorflow.python.framework.registry:Registry", "lookup", "self name")
REWRITING_NEEDS = [
    *(Target("tensorflow:Operation", name) for name in ("_update_input", "_set_device", "_is_stateful")),
    Target("tensorflow:Graph", "num_operations"),
]


def all_nodes(concrete_function: Any) -> list[Any]:
    """The nodes of a function's graph, and of every function that it calls."""
    graph = concrete_function.graph.as_graph_def()
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def is_compiled_by_xla(concrete_function: Any) -> bool:
    return bool(getattr(concrete_function.function_def.attr.get("_XlaMustCompile"), "b", False))


def never_inlined(concrete_function: Any) -> Any:
    """Another function of the same graph, which stays a call wherever it is called."""
    graph, kind = concrete_function.graph, concrete_function.function_type
    return concrete_function.from_func_graph(graph, kind, {"_noinline": True})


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
    return any(frame.f_code.co_name == "_GradientsHelper" for frame, _ in traceback.walk_stack(None))


def holds_gradients(registry: Any) -> bool:
    return registry is ops._gradient_registry


def gradients_of(op: Any, incoming: Sequence[Any]) -> list[Any]:
    """The gradients by the operands of `op`, given those by its results."""
    outgoing = ops.get_gradient_function(op)(op, *incoming)
    return list(outgoing) if isinstance(outgoing, list | tuple) else [outgoing]


def copy_op(op: Any, operands: Sequence[Any], op_type: str | None = None) -> Any:
    """Adds an operation like `op` to the current graph, on the current device."""
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    dtypes = [output.dtype for output in op.outputs]
    return ops.get_default_graph().create_op(op_type or op.type, list(operands), dtypes, name=op.name, attrs=attributes)


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def set_operand(op: Any, position: int, tensor: Any) -> None:
    op._update_input(position, tensor)


def set_device(op: Any, device: str) -> None:
    op._set_device(device)
