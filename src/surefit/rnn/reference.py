"""The recurrence in plain array operations: what a kernel must agree with before it is used.

`xp` is NumPy or a framework's counterpart, and `activations` gives the function for each of Keras's names.
"""

import functools
from collections.abc import Callable
from typing import Any

from surefit.rnn import products
from surefit.rnn.plan import KernelCall
from surefit.rnn.recurrence import Inputs, Operands, Recurrence, Results

Activations = Callable[[str], Callable[[Any], Any]]
Step = Callable[[Any, Any, tuple[Any, ...]], tuple[Any, ...]]
"""A function from a step's projected inputs, whether it counts ([B, 1] or None) and the states, to the next states."""
Loop = Callable[[Step, Any, Any, tuple[Any, ...], bool], Results]
"""A function of a step, the projected inputs, the mask, the initial states and whether to go backwards."""


def recur(
    xp: Any, activations: Activations, call: KernelCall, inputs: Inputs, loop: Loop | None = None
) -> tuple[Results, ...]:
    results = []
    for operands, go_backwards in zip(inputs.directions, call.go_backwards, strict=True):
        step = functools.partial(_step, xp, activations, call.kernels.plan.recurrence, operands)
        projected = products.project(xp, inputs.sequences, operands)
        own = (loop or functools.partial(_unrolled, xp))(step, projected, inputs.mask, operands.initial, go_backwards)
        results.append(own if call.return_sequences else own._replace(outputs=None))
    return tuple(results)


def _unrolled(xp: Any, step: Step, projected: Any, mask: Any, states: tuple[Any, ...], go_backwards: bool) -> Results:
    outputs = {}
    for time in sorted(range(projected.shape[1]), reverse=go_backwards):
        states = step(projected[:, time], None if mask is None else mask[:, time, None], states)
        outputs[time] = states[0]
    return Results(xp.stack([outputs[time] for time in sorted(outputs)], 1), states)


def _step(
    xp: Any,
    activations: Activations,
    recurrence: Recurrence,
    operands: Operands,
    projected: Any,
    counts: Any,
    states: tuple[Any, ...],
) -> tuple[Any, ...]:
    activate, open_gate = map(activations, (recurrence.activation, recurrence.recurrent_activation))
    state = states[0]

    def columns(matrix: Any, gate: int) -> Any:
        return matrix[:, gate * recurrence.units : (gate + 1) * recurrence.units]

    def product(gate: int, vector: Any) -> Any:
        dropped = vector if operands.state_dropout is None else vector * operands.state_dropout[:, gate]
        result = dropped @ columns(operands.recurrent_kernel, gate)
        return result if operands.recurrent_bias is None else result + columns(operands.recurrent_bias[None], gate)

    def total(gate: int) -> Any:
        return columns(projected, gate) + product(gate, state)

    advanced: tuple[Any, ...]
    if recurrence.cell == "simple":
        advanced = (activate(total(0)),)
    elif recurrence.cell == "lstm":
        carry = open_gate(total(1)) * states[1] + open_gate(total(0)) * activate(total(2))
        advanced = open_gate(total(3)) * activate(carry), carry
    else:
        update, reset = open_gate(total(0)), open_gate(total(1))
        recalled = reset * product(2, state) if recurrence.cell == "gru" else product(2, reset * state)
        advanced = (update * state + (1 - update) * activate(columns(projected, 2) + recalled),)
    return advanced if counts is None else tuple(xp.where(counts, *pair) for pair in zip(advanced, states, strict=True))
