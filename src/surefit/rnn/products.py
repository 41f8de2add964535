"""The large matrix products before and after a GPU's kernel, which the framework does best."""

import functools
import operator
from typing import Any

from surefit.rnn.recurrence import CELLS, Operands, Recurrence


def with_last_recurrent_bias(xp: Any, operands: Operands, units: int) -> Operands:
    """Moves all but the last gate's recurrent bias into the input's bias, since they only add to their sums."""
    bias, recurrent = operands.bias, operands.recurrent_bias
    if recurrent is None:
        return operands
    joined = _side_by_side(xp, [bias[:-units] + recurrent[:-units], bias[-units:]])
    return operands._replace(bias=joined, recurrent_bias=recurrent[-units:])


def project(xp: Any, sequences: Any, operands: Operands) -> Any:
    """The inputs times the kernel, plus the bias: [B, T, G * H], in memory of its own."""
    shares = [_dropped(sequences, mask) @ operands.kernel[:, columns] for mask, columns in _input_shares(operands)]
    projected = _side_by_side(xp, shares)
    if operands.bias is not None:
        projected += operands.bias
    return projected


def sequences_gradient(xp: Any, operands: Operands, d_sums: Any) -> Any:
    shares = [
        _dropped(xp.einsum("btk,fk->btf", d_sums[..., columns], operands.kernel[:, columns]), mask)
        for mask, columns in _input_shares(operands)
    ]
    return functools.reduce(operator.add, shares)


def input_weights_gradients(xp: Any, sequences: Any, operands: Operands, d_sums: Any) -> tuple[Any, Any]:
    """The gradients of the kernel and the bias."""
    shares = [
        xp.einsum("btf,btk->fk", _dropped(sequences, mask), d_sums[..., columns])
        for mask, columns in _input_shares(operands)
    ]
    return _side_by_side(xp, shares), None if operands.bias is None else xp.sum(d_sums, (0, 1))


def recurrent_weights_gradients(
    xp: Any, recurrence: Recurrence, operands: Operands, states: Any, extra: Any, d_sums: Any, d_last_product: Any
) -> tuple[Any, Any]:
    """The gradients of the recurrent kernel and the recurrent bias. `states` are those before each step."""
    cell, units, dropout = CELLS[recurrence.cell], recurrence.units, operands.state_dropout
    # Gates that multiply the same vector, and whose gradients lie side by side, share one product.
    starts = range(cell.gates) if dropout is not None else (0, cell.gates - 1) if cell.has_extra else (0,)
    shares = []
    for start, end in zip(starts, [*starts[1:], cell.gates], strict=True):
        is_last = end == cell.gates
        vectors = extra if is_last and cell.last_gate_is_late else states
        is_apart = is_last and cell.last_product_is_apart
        d_products = d_last_product if is_apart else d_sums[..., start * units : end * units]
        dropped = _dropped(vectors, None if dropout is None else dropout[:, start])
        shares.append(xp.einsum("bth,btk->hk", dropped, d_products))
    if operands.recurrent_bias is None:
        return _side_by_side(xp, shares), None
    d_biases = [xp.sum(d_sums, (0, 1))[:-units], xp.sum(d_last_product, (0, 1))]
    return _side_by_side(xp, shares), _side_by_side(xp, d_biases)


def _input_shares(operands: Operands) -> list[tuple[Any, slice]]:
    """Each dropout mask, and the kernel's columns that it is for."""
    masks = operands.input_dropout
    if masks is None:
        return [(None, slice(None))]
    width = operands.kernel.shape[1] // masks.shape[1]
    return [(masks[:, at], slice(at * width, (at + 1) * width)) for at in range(masks.shape[1])]


def _dropped(sequences: Any, mask: Any) -> Any:
    return sequences if mask is None else sequences * mask[:, None]


def _side_by_side(xp: Any, shares: list[Any]) -> Any:
    return xp.concatenate(shares, axis=-1) if len(shares) > 1 else shares[0]
