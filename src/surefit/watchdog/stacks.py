"""Reads what a process waits for from its threads' stacks, as faulthandler prints them."""

import re

_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)
OWN_FILES = {
    "a collective": (
        "compat/stores.py",
        "distributed/store.py",
        "distributed/joining.py",
        "backends/torch/parallel/group.py",
    ),
    "a device": ("backends/jax/step.py", "backends/jax/parallel/pacing.py"),
}
"""Surefit's files in which a thread waits, by what for."""
_OWN = {name: "|".join(re.escape(f"/surefit/{file}") for file in files) for name, files in OWN_FILES.items()}
# The first frame of the calling thread that matches, from the innermost outward, decides.
_SIGNS = {
    "a collective": _OWN["a collective"]
    + r"|cross_device_ops|nccl|distributed_c10d|multihost_utils|horovod|/jax/_src/distributed\.py",
    "a device": _OWN["a device"] + r"|block_until_ready|/jax/_src/(array|pjit|dispatch|interpreters/pxla)\.py"
    r"|in (quick_execute|_numpy|_call_tf_sessionrun|pythonify_logs|convert_to_numpy)$|/torch/(cuda|autograd)/",
    "data": r"/epoch_iterator\.py|/data_adapters/|/iterator_ops\.py|/gen_dataset_ops\.py|/dataloader\.py",
    "a callback": r"/callback_list\.py",
}
# Tracing runs any code, so here any frame decides.
_COMPILES = re.compile(r"in backend_compile|/func_graph\.py|/jax/_src/(compiler|interpreters/(partial_eval|mlir))\.py")
_RUNS_IN_A_GRAPH = re.compile(r"/script_ops\.py")
_FEEDS_A_GRAPH = re.compile(r"/from_generator_op\.py")
_RUNS_A_CALLBACK = re.compile(r"/callback_list\.py")
DATA_OR_A_LAYER = "data or a layer's Python function"
ON_THE_HOST = ("the compiler", "a callback", "data", DATA_OR_A_LAYER)


def waiting_for(stacks: str, caller: int = 0) -> str | None:
    """What the thread `caller` waits for, or else the main one, which comes last."""
    others = _THREAD.split(stacks)
    own = others.pop(next((index for index, one in enumerate(others) if f"hread 0x{caller:016x} " in one), -1))
    if _COMPILES.search(own):
        return "the compiler"
    found = next((name for line in own.splitlines() for name, sign in _SIGNS.items() if re.search(sign, line)), None)
    if found == "a device" and (called := list(filter(_RUNS_IN_A_GRAPH.search, others))):
        # TensorFlow fetches a batch within its step, and calls a `numpy_function` alike from a data set and a layer.
        return "data" if all(map(_FEEDS_A_GRAPH.search, called)) else DATA_OR_A_LAYER
    if found == "a callback":  # Keras runs some on threads of their own, which may in turn wait for the device
        return next((waiting_for(other) for other in others if _RUNS_A_CALLBACK.search(other)), found)
    return found
