"""One recurrent layer, forward and backward, on torch's own layer and on Surefit's kernels.

They are the sides that recurrent.py and cpu.py time. torch's layer is cuDNN's on a GPU, and oneDNN's on the CPU.

Each gets the same float32 weights, inputs and output gradients, may use TF32, projects the inputs and computes every
gradient. On a GPU torch replays a pass as a CUDA graph. On JAX it is one jitted call.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from contest import Runner, peak_gpu_bytes, resident_bytes


@dataclass(frozen=True)
class Layer:
    cell: str
    units: int
    """The input has as many features."""
    steps: int = 256
    rows: int = 32
    passes: int = 20
    layout: int = 0
    """Which of the layouts that a run would time."""

    def __str__(self) -> str:
        return f"{self.cell.upper()}({self.units})"

    def arrays(self) -> list[np.ndarray]:
        """The input, the kernel, the recurrent kernel and the bias in Keras's order, and the outputs' gradient."""
        random, columns = np.random.default_rng(0), self.units * (3 if self.cell == "gru" else 4)
        x, d_outputs = random.standard_normal((2, self.rows, self.steps, self.units), "float32")
        shapes = (self.units, columns), (self.units, columns), (columns,)
        return [x, *(random.standard_normal(shape, "float32") * self.units**-0.5 for shape in shapes), d_outputs]


def torchs_own(layer: Layer) -> Runner:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, kernel, recurrent_kernel, bias, d_outputs = layer.arrays()
    module = (torch.nn.GRU if layer.cell == "gru" else torch.nn.LSTM)(layer.units, layer.units)
    order = (1, 0, 2) if layer.cell == "gru" else (0, 1, 2, 3)  # torch has the GRU's reset gate first
    for parameter, values in zip(module.parameters(), (kernel, recurrent_kernel, bias, 0 * bias), strict=True):
        gates = np.split(values.T, len(order))
        parameter.data.copy_(torch.tensor(np.concatenate([gates[index] for index in order])))
    module.to(device)
    # Steps first, which spares it a transpose.
    x, d_outputs = (torch.tensor(array.swapaxes(0, 1).copy(), device=device) for array in (x, d_outputs))
    leaves = [x.requires_grad_(), *module.parameters()]

    def one_pass() -> list[Any]:
        outputs = module(x)[0]
        return [outputs.detach(), *torch.autograd.grad(outputs, leaves, d_outputs)]

    return _replayed(one_pass, layer.passes, "cuDNN" if device == "cuda" else "oneDNN")


def fused_on_torch(layer: Layer) -> Runner:
    import keras
    import torch

    *leaves, d_outputs = map(keras.ops.convert_to_tensor, layer.arrays())
    forward, path = _fused(layer, d_outputs.device)

    def one_pass() -> list[Any]:
        outputs = forward(*(leaf.requires_grad_() for leaf in leaves))
        return [outputs.detach(), *torch.autograd.grad(outputs, leaves, d_outputs)]

    return _replayed(one_pass, layer.passes, path)


def fused_on_jax(layer: Layer) -> Runner:
    import jax

    forward, path = _fused(layer, jax.devices()[0])
    *leaves, d_outputs = jax.device_put(layer.arrays())

    @jax.jit
    def one_pass(leaves: list[Any], d_outputs: Any) -> list[Any]:
        outputs, pull_back = jax.vjp(forward, *leaves)
        return [outputs, *pull_back(d_outputs)]

    def timed() -> float:
        started = time.perf_counter()
        for _ in range(layer.passes):
            results = one_pass(leaves, d_outputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - started) / layer.passes

    value, peak_bytes = _fingerprint(one_pass(leaves, d_outputs)), peak_gpu_bytes("jax")
    timed()
    return Runner(timed, value, peak_bytes, path)


def _fused(layer: Layer, device: Any) -> tuple[Callable[..., Any], str]:
    """The kernel itself, whether or not a run would choose it, and its layout."""
    import keras

    from surefit.cache import KERNELS, Cache, cache_folder
    from surefit.protocol.journal import Journal
    from surefit.rnn.plan import KernelCall, Kernels
    from surefit.rnn.recurrence import CELLS, Inputs, Operands, Recurrence
    from surefit.rnn.supply import KernelSupply

    journal = Journal(None, [])
    supply = KernelSupply(Cache(cache_folder(KERNELS), journal), journal)
    place = supply.framework.place([device])
    plans = supply.plans(Recurrence(layer.cell, layer.units), place) or "no plan"
    kernels = plans if isinstance(plans, str) else supply.get(plans[min(layer.layout, len(plans) - 1)], place)
    if not isinstance(kernels, Kernels):
        raise RuntimeError(f"{layer} has no kernel: {kernels}")
    initial = (keras.ops.zeros((layer.rows, layer.units)),) * CELLS[layer.cell].states

    def refuse(error: Exception) -> None:
        raise error

    def forward(x: Any, kernel: Any, recurrent_kernel: Any, bias: Any) -> Any:
        inputs = Inputs(x, None, (Operands(kernel, bias, recurrent_kernel, None, None, None, initial),))
        return supply.framework.recur(KernelCall(kernels, (False,), True), inputs, refuse)[0].outputs

    return forward, kernels.plan.layout


def _replayed(one_pass: Callable[[], list[Any]], passes: int, path: str) -> Runner:
    import torch

    replay, wait = one_pass, lambda: None
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")  # cuDNN takes TF32 unasked, as JAX does
        wait, stream, graph = torch.cuda.synchronize, torch.cuda.Stream(), torch.cuda.CUDAGraph()
        wait()
        with torch.cuda.stream(stream):  # the libraries must have set up this stream before it is captured
            one_pass()
        wait()
        peak_bytes = peak_gpu_bytes("torch")
        with torch.cuda.graph(graph, stream=stream):
            results = one_pass()
        replay = graph.replay
    else:
        before = resident_bytes(is_peak=False)
        results = one_pass()
        peak_bytes = resident_bytes(is_peak=True) - before

    def timed() -> float:
        started = time.perf_counter()
        for _ in range(passes):
            replay()
        wait()
        return (time.perf_counter() - started) / passes

    timed()  # so the results are those of a replay
    return Runner(timed, _fingerprint([result.cpu() for result in results]), peak_bytes, path)


def _fingerprint(results: list[Any]) -> float:
    """Moves with the outputs and with each gradient that all sides have, whatever the order of rows and gates."""
    return float(np.prod([np.linalg.norm(np.asarray(result, float)) for result in results[:5]]) ** (1 / 5))
