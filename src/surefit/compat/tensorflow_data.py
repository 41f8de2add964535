"""Private names with which a `tf.data.Dataset` holds its inputs and functions."""

import weakref
from typing import Any

import tensorflow as tf

from surefit.compat.tensorflow_graphs import all_nodes

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def calls_python(concrete_function: Any) -> bool:
    """Whether a graph has a `tf.py_function`, a `tf.numpy_function` or a data set from a generator."""
    return any(node.op in _PYTHON_OPS for node in all_nodes(concrete_function))


def may_run_python(dataset: Any) -> bool:
    """Whether reading `dataset` may call into Python. It may wherever a part of it can't be inspected."""
    try:
        if dataset not in _verdicts:
            _verdicts[dataset] = _may_itself_run_python(dataset) or any(map(may_run_python, dataset._inputs()))
        return _verdicts[dataset]
    except Exception:
        return True


def _may_itself_run_python(dataset: Any) -> bool:
    functions = [wrapper.function for wrapper in dataset._functions()]
    # A data set that is passed as a tensor doesn't say what it is made of.
    is_a_tensor = type(dataset).__name__ == "_VariantDataset"
    gives_datasets = any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(dataset.element_spec))
    captures = any(tensor.dtype == tf.variant for function in functions for tensor in function.captured_inputs)
    return is_a_tensor or (gives_datasets and not dataset._inputs()) or captures or any(map(calls_python, functions))
