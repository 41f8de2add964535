"""Fills in the arguments of kernels/gpu/recurrence.cu, and has the framework do the products around it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from surefit.bridges.arguments import Counters, Launch, Result, size_of
from surefit.cuda.device import Group, Link
from surefit.rnn import products
from surefit.rnn.plan import KernelCall, Wanted, run_launch
from surefit.rnn.recurrence import CELLS, Inputs, Operands, Recurrence, Results
from surefit.rnn.tuples import flatten

_COUNTER_SPACING = 32  # as in kernels/gpu/exchange.cu


class Saved(NamedTuple):
    """What one direction's forward pass leaves for its backward pass. cells.h says what the values are."""

    sums: Any
    extra: Any
    before: tuple[Any, ...]


class Gradients(NamedTuple):
    """What the backward kernel gives for one direction."""

    initial: tuple[Any, ...]
    sums: Any
    """The gradient of the gates' sums, which is that of the projected inputs too."""
    last_product: Any


class GpuLaunches:
    """The two passes of a `Plan` for a GPU."""

    recurrence: Recurrence
    group: Group

    @property
    def partial_sums(self) -> int:
        """The floats that a block receives in one backward step, at most."""
        raise NotImplementedError

    def forward(self, xp: Any, call: KernelCall, inputs: Inputs, save: bool) -> tuple[list[Results], Any]:
        cell, given, wanted = CELLS[self.recurrence.cell], [], []
        for operands in inputs.directions:
            own = products.with_last_recurrent_bias(xp, operands, self.recurrence.units)
            projected = products.project(xp, inputs.sequences, own)
            shape = size_of(projected, 0), size_of(projected, 1), self.recurrence.units
            outputs, extra, *before = (
                Result(shape, self.recurrence.dtype) if is_wanted else None
                for is_wanted in (call.return_sequences, save and cell.has_extra, *[save] * cell.states)
            )
            saved = Saved(Result.like(projected, overwrite=True) if save else None, extra, tuple(before))
            given.append((own.recurrent_kernel, own.state_dropout, projected, own.recurrent_bias, own.initial))
            wanted.append((Results(outputs, tuple(map(Result.like, own.initial))), saved))
        made = self._launch(call.kernels.forward, call, projected, inputs.mask, given, wanted)
        results, kept = zip(*made, strict=True)
        return list(results), kept

    def backward(
        self, xp: Any, call: KernelCall, inputs: Inputs, saved: Any, d_results: Sequence[Results], wanted: Wanted
    ) -> Inputs:
        recurrence, given, results = self.recurrence, [], []
        for own, kept, d_own in zip(inputs.directions, saved, d_results, strict=True):
            is_apart, shape = CELLS[recurrence.cell].last_product_is_apart, (size_of(kept.sums, 0), recurrence.units)
            initial = tuple(Result(shape, recurrence.dtype) for _ in own.initial)
            last_product = Result.like(kept.extra, call.may_overwrite) if is_apart else None
            given.append((xp.einsum("hk->kh", own.recurrent_kernel), own.state_dropout, kept, d_own))
            results.append(Gradients(initial, Result.like(kept.sums, call.may_overwrite), last_product))
        gradients = self._launch(call.kernels.backward, call, kept.sums, inputs.mask, given, results)

        d_sequences, d_directions = [], []
        for own, kept, d in zip(inputs.directions, saved, gradients, strict=True):
            d_input: tuple[Any, Any] = None, None
            d_recurrent = d_input
            if wanted.weights:
                d_input = products.input_weights_gradients(xp, inputs.sequences, own, d.sums)
                d_recurrent = products.recurrent_weights_gradients(
                    xp, recurrence, own, kept.before[0], kept.extra, d.sums, d.last_product
                )
            d_directions.append(Operands(*d_input, *d_recurrent, None, None, d.initial))
            if wanted.sequences:
                d_sequences.append(products.sequences_gradient(xp, own, d.sums))
        return Inputs(functools.reduce(operator.add, d_sequences) if d_sequences else None, None, tuple(d_directions))

    def _launch(
        self, launch: Launch, call: KernelCall, sums: Any, mask: Any, given: list[Any], wanted: list[Any]
    ) -> Any:
        """Launches a kernel. Flattened, each direction's `given` and `wanted` are in the order of its fields.

        The tiling isn't among them, as a TensorFlow graph may not know the rows. `GpuPlan.load` puts it in.
        """
        group = self.group
        scratch: tuple[Any, Any] = None, None
        if group.link is Link.COOPERATIVE:
            boxes = Result((group.at_once, 2, group.blocks, self.partial_sums), "float32")
            scratch = Counters(group.at_once * _COUNTER_SPACING), boxes
        directions = tuple(zip(map(int, call.go_backwards), given, wanted, strict=True))
        unused = (None,) * len(flatten(directions[0])) * (2 - len(directions))
        fields = len(directions), size_of(sums, 0), size_of(sums, 1), mask, scratch, directions, unused
        return run_launch(launch, self.recurrence.dtype, fields, tuple(wanted))
