"""Runs a step that launches CPU kernels on TensorFlow's single-threaded executor, for the same numbers.

The default executor moves to another thread after each launch, and runs small operations beside the next one. Both
take cores from the kernel's own threads. Each operation still has the intra-op pool.
"""

from typing import Any

import tensorflow as tf

from surefit.compat import tensorflow_graphs, tensorflow_xla
from surefit.compat.hooks import Function

NAMES_NO_NODE = "To see which layer failed, run again with Surefit's `--off fusion`."
"""This executor leaves the operation out of its errors."""
_VARIABLE_OPS = ("ReadVariableOp", "Assign", "Resource", "VariableShape")


def suits(step: Any) -> bool:
    """Whether the graph of `step` launches a kernel, and holds nothing that waits for another thread.

    A call, a loop, a copy between devices or a queue does, and could wait for good behind this executor.
    """
    graph = step.graph
    operations = graph.get_operations()
    others = [op for op in operations if op.type != tensorflow_xla.CALL_MODULE_OP]
    devices = {tf.DeviceSpec.from_string(op.device).device_index or 0 for op in operations}
    return (
        len(others) < len(operations)
        and devices == {0}
        and all(device.device_type == "CPU" for device in tf.config.list_logical_devices())
        and not tensorflow_graphs.is_compiled_by_xla(step)
        and not any(value.HasField("func") or value.list.func for op in others for value in op.node_def.attr.values())
        and all(op.type.startswith(_VARIABLE_OPS) for op in others if tensorflow_graphs.is_stateful(op))
    )


def on_one_thread(step: Any) -> Function:
    """`step`, to be called from another graph."""
    apart = tensorflow_graphs.never_inlined(step)  # inlined, it would run on its caller's executor

    def call(*arguments: Any) -> Any:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return apart(*arguments)

    return call


def is_refusal(error: Exception) -> bool:
    """Whether the executor has refused the graph, before any of it ran. Auto-clustering makes it do so."""
    return isinstance(error, tf.errors.OpError) and "Single-threaded executor does not support" in error.message
