"""The kernels as one differentiable torch operation. framework.py describes the functions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import torch

from surefit.bridges import torch_launch
from surefit.bridges.arguments import KernelError
from surefit.compat import torch_internals
from surefit.cpu.processor import usable_cores
from surefit.rnn import reference
from surefit.rnn.place import Place
from surefit.rnn.plan import KernelCall, Wanted
from surefit.rnn.recurrence import Inputs, Results
from surefit.rnn.tuples import flatten, rebuild

NAME, VERSION = "torch", str(torch.__version__)

register = torch_launch.register


def place(devices: Sequence[Any]) -> Place:
    (device,) = devices
    if device.type == "cpu":  # the launcher gives each process of a job its share of the threads
        return Place.on_cpu(min(usable_cores(), torch.get_num_threads()))
    if device.type != "cuda":
        return Place(device.type)
    return Place("rocm") if torch.version.hip else Place("gpu", (device.index,))


def is_compiling() -> bool:
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def why_unfit(sequences: Any) -> str | None:
    if not isinstance(sequences, torch.Tensor) or sequences.layout != torch.strided:
        return "its input is not a dense tensor"
    # The layer would run again in autograd's thread, outside the step and so as stock, and the two runs must match.
    return "it runs under activation checkpointing" if torch_internals.saved_tensors_packer() else None


def recur(call: KernelCall, inputs: Inputs, on_fallback: Callable[[Exception], None]) -> list[Results]:
    tensors = flatten(inputs)
    save = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    # Inference passes through the Function too, which refuses the forward-mode tangents that a kernel would drop.
    flat = _Recur.apply(_StaticArguments(call, _skeleton(inputs), save, on_fallback), *tensors)  # type: ignore[no-untyped-call]
    return list(rebuild(_like_results(inputs), iter(flat)))


def keep_process_to(place: Place) -> None:
    """Does nothing, since torch opens only the GPUs that it uses."""


@contextlib.contextmanager
def computing_on(place: Place, exactly: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(keras.device(f"gpu:{place.ordinals[0]}" if place.ordinals else "cpu"))
        if exactly:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def with_gradients(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def results_and_gradients(arrays: list[Any], *others: Any) -> list[Any]:
        untaped = function(arrays, *others)
        leaves = [array.detach().requires_grad_() for array in arrays]
        results = function(leaves, *others)
        return [*untaped, *results, *torch.autograd.grad(results, leaves, [result.detach() + 1 for result in results])]

    return results_and_gradients


def one_pass(layer: Any, sequences: Any, mask: Any, trains: bool, jit: bool) -> Callable[[], object]:
    leaves = [sequences.requires_grad_(trains), *(weight.value for weight in layer.trainable_weights)]

    def run() -> None:
        with torch.set_grad_enabled(trains):
            results = keras.tree.flatten(layer(sequences, mask=mask, training=trains))
        if trains:
            torch.autograd.grad(results, leaves, [result.detach() for result in results])
        if sequences.is_cuda:
            torch.cuda.synchronize(sequences.device)

    return run


@dataclass(frozen=True)
class _StaticArguments:
    """The arguments of `_Recur` that aren't tensors."""

    call: KernelCall
    like_inputs: Inputs
    save: bool
    on_fallback: Callable[[Exception], None]


class _Recur(torch.autograd.Function):
    """The autograd function from the inputs to each direction's results, all flattened."""

    @staticmethod
    def forward(context: Any, static: _StaticArguments, *tensors: Any) -> tuple[Any, ...]:
        inputs = rebuild(static.like_inputs, iter(tensors))
        with _own_precision(inputs.sequences.device):
            results, saved = static.call.kernels.plan.forward(torch, static.call, inputs, static.save)
        if static.save:
            context.save_for_backward(*flatten((inputs, saved)))
            context.static, context.like_saved = static, _skeleton(saved)
            context.set_materialize_grads(False)
        return tuple(flatten(tuple(results)))

    @staticmethod
    def backward(context: Any, *d_flat: Any) -> tuple[Any, ...]:
        static, call = context.static, context.static.call
        inputs, saved = rebuild((static.like_inputs, context.like_saved), iter(context.saved_tensors))
        d_results = rebuild(_like_results(inputs), iter(d_flat))
        needs = rebuild(inputs, iter(context.needs_input_grad[1:]))
        wanted = Wanted(needs.sequences, any(need for own in needs.directions for need in own.weights))
        with _own_precision(inputs.sequences.device):
            try:
                if torch.is_grad_enabled():
                    raise KernelError("a second derivative doesn't pass through a kernel")
                return None, *flatten(call.kernels.plan.backward(torch, call, inputs, saved, d_results, wanted))
            except Exception as error:
                gradients = _plain_gradients(call, inputs, d_results)
                static.on_fallback(error)
                return None, *gradients


def _plain_gradients(call: KernelCall, inputs: Inputs, d_results: tuple[Results, ...]) -> list[Any]:
    """The gradients from the reference, since it is too late for the stock layer. They can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), keras.device(str(inputs.sequences.device)):
        # Views end the search, which would go on through the input to an earlier use of the same weights.
        leaves = [one.view_as(one).requires_grad_() if _is_float(one) else one for one in flatten(inputs)]
        results = reference.recur(torch, keras.activations.get, call, rebuild(inputs, iter(leaves)))
        pairs = [(result, d) for result, d in zip(flatten(results), flatten(d_results), strict=True) if d is not None]
        if not pairs:
            return [None] * len(leaves)
        outputs, d_outputs = zip(*pairs, strict=True)
        wanted = list(filter(_is_float, leaves))
        found = iter(torch.autograd.grad(outputs, wanted, d_outputs, create_graph=create_graph, allow_unused=True))
    return [next(found) if _is_float(leaf) else None for leaf in leaves]


def _is_float(leaf: Any) -> bool:
    return leaf is not None and bool(leaf.is_floating_point())


def _skeleton(nested: Any) -> Any:
    """The same nesting with None for each tensor: only torch may hold them."""
    return rebuild(nested, iter(lambda: None, True))


def _like_results(inputs: Inputs) -> tuple[Results, ...]:
    return tuple(Results(None, operands.initial) for operands in inputs.directions)


def _own_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Turns off a `torch.autocast` around the call, since the layer's dtype policy decides."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()
