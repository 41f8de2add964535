"""Compares a compiled kernel with the reference, which NumPy computes in float64.

As a program it is a child that may crash or hang. Stdin is the pickled backend, place, plan and compiled image, and
the last line of stdout is the largest relative error. For the CPU it imports no framework, and so takes a moment.
"""

import functools
import math
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surefit.bridges import numpy_launch
from surefit.rnn import reference
from surefit.rnn.framework import Framework, load_framework
from surefit.rnn.place import Place
from surefit.rnn.plan import KERNEL_NAMES, KernelCall, Kernels, Plan, Wanted
from surefit.rnn.recurrence import CELLS, Inputs, Operands, Recurrence, Results
from surefit.rnn.tuples import flatten, present, rebuild

Passes = Callable[[Inputs], list[Any]]
"""A function that gives the results of inference and of training, and the gradients, as `with_gradients` does."""

_FEATURES = 3
_REPEATS = 3  # XLA may record the first run as a CUDA graph and replay it
_CANDIDATE_GATE = 2  # in a GRU and an LSTM, the one whose sum goes through `activation`
_EPSILON = 1e-7


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "softsign": lambda x: x / (1 + abs(x)),
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))),
}


def largest_error(backend: str, place: Place, plan: Plan, image: bytes) -> float:
    """A kernel's largest relative error. A gradient is checked against a finite difference in a random direction."""
    plan, rows, steps = plan.for_self_test()
    # A CPU's kernel is called in the same way by every framework.
    framework = None if place.platform == "cpu" else load_framework(backend)
    register = framework.register if framework else functools.partial(numpy_launch.register, threads=rows)
    device = None if place.platform == "cpu" else place.open()
    kernels = Kernels(plan, *(register(plan.load(device, image, name)) for name in KERNEL_NAMES))
    random, errors = np.random.default_rng(0), list[float]()
    for directions in (2,) if framework else (2, 1):  # a CPU's kernel shares out a lone direction's rows in another way
        call = KernelCall(kernels, go_backwards=(False, True)[:directions], return_sequences=True)
        passes = _through(framework, place, call) if framework else functools.partial(_directly, call)
        for _ in range(_REPEATS if framework else 1):
            inputs = draw(plan.recurrence, rows, steps, random, directions)
            errors += _errors(call, inputs, passes(inputs), random)
    return float(np.max(errors))  # unlike the built-in, this keeps a NaN


def _errors(call: KernelCall, inputs: Inputs, found: list[Any], random: np.random.Generator) -> Iterator[float]:
    """The relative error of each result and gradient that was `found`."""

    def expected(inputs: Inputs) -> list[Any]:
        return flatten(reference.recur(np, ACTIVATIONS.__getitem__, call, inputs))

    results = expected(inputs)
    for got, want in zip(found, results * 2, strict=False):
        yield float(np.linalg.norm(got - want) / np.linalg.norm(want))
    for gradient, array in zip(found[2 * len(results) :], present(inputs.differentiable()), strict=True):
        direction = random.choice([-1.0, 1.0], array.shape)
        moved = rebuild(inputs, (one + _EPSILON * direction if one is array else one for one in flatten(inputs)))
        change = sum(np.sum((new - old) * (old + 1)) for new, old in zip(expected(moved), results, strict=True))
        yield float(abs(np.sum(gradient * direction) - change / _EPSILON) / np.linalg.norm(gradient))


def _directly(call: KernelCall, inputs: Inputs) -> list[Any]:
    inputs = rebuild(inputs, (one if one is None or one is inputs.mask else np.float32(one) for one in flatten(inputs)))
    plan = call.kernels.plan
    (untaped, _), (results, saved) = (plan.forward(np, call, inputs, save) for save in (False, True))
    d_results = [Results(own.outputs + 1, tuple(state + 1 for state in own.final)) for own in results]
    return [*flatten((*untaped, *results)), *present(plan.backward(np, call, inputs, saved, d_results, Wanted()))]


def _through(framework: Framework, place: Place, call: KernelCall) -> Passes:
    from keras import ops

    def refuse(error: Exception) -> None:
        raise error

    def fused(arrays: list[Any], inputs: Inputs) -> list[Any]:
        return flatten(tuple(framework.recur(call, inputs.with_arrays(arrays), refuse)))

    def on_device(array: Any) -> Any:
        if array is None or array.dtype == bool:
            return array if array is None else ops.convert_to_tensor(array)
        return ops.cast(array.astype("float32"), call.kernels.plan.recurrence.dtype)

    function = framework.with_gradients(fused)

    def passes(inputs: Inputs) -> list[Any]:
        with framework.computing_on(place, exactly=True):
            inputs = rebuild(inputs, map(on_device, flatten(inputs)))
            found = function(present(inputs.differentiable()), inputs)
            return [ops.convert_to_numpy(ops.cast(one, "float32")) for one in found]

    return passes


def draw(recurrence: Recurrence, rows: int, steps: int, random: np.random.Generator, directions: int = 2) -> Inputs:
    """Draws inputs whose projections are exact in every dtype, and that keep each unit to one side of zero.

    Rounding that carries a value across a kink changes its gradient, and a sound kernel would fail.
    """
    cell, units = CELLS[recurrence.cell], recurrence.units
    columns, sides = cell.gates * units, np.where(np.arange(units) % 3 == 2, -1, 1)

    def eighths(*shape: int, most: int) -> Any:
        return random.integers(-most, most + 1, shape) / 8

    def rounded(array: Any) -> Any:
        return np.round(array * 256) / 256

    def direction(input_masks: int) -> Operands:
        bias = 0.5 + eighths(cell.gates, units, most=1)
        bias[min(_CANDIDATE_GATE, cell.gates - 1)] *= 2 * sides
        drops_state = recurrence.recurrent_dropout and input_masks
        return Operands(
            kernel=eighths(_FEATURES, columns, most=4),
            bias=bias.ravel(),
            recurrent_kernel=rounded(random.normal(scale=0.25 * units**-0.5, size=(units, columns))),
            recurrent_bias=eighths(columns, most=1) if cell.last_product_is_apart else None,
            input_dropout=1.0 * (random.random((rows, input_masks, _FEATURES)) < 0.8) if input_masks else None,
            state_dropout=1.25 * (random.random((rows, cell.gates, units)) < 0.8) if drops_state else None,
            initial=tuple(rounded(sides * random.uniform(0.1, 1, (rows, units))) for _ in range(cell.states)),
        )

    sequences, mask = eighths(rows, steps, _FEATURES, most=4), random.random((rows, steps)) < 0.8
    return Inputs(sequences, mask, (direction(input_masks=0), direction(cell.gates))[:directions])


def main() -> None:
    backend, place, plan, image = pickle.load(sys.stdin.buffer)
    if place.platform != "cpu":
        load_framework(backend).keep_process_to(place)
    print(largest_error(backend, place, plan, image))


if __name__ == "__main__":
    main()
