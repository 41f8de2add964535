"""A recurrence on the CPU: its source, and the arguments of kernels/cpu.

A kernel does a whole layer, with the input's projection and every gradient. It takes its sizes at run time, so one
library serves a cell and its activations at every width.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surefit.bridges.arguments import Kernel, Result, size_of
from surefit.cpu import processor
from surefit.findings import plural
from surefit.rnn.plan import KernelCall, Wanted, run_launch, source_of
from surefit.rnn.recurrence import CELLS, Inputs, Recurrence, Results

_FILES = ("activations.h", "cells.h", "cpu/matrices.h", "cpu/layer.h", "cpu/forward.h", "cpu/backward.h")
_MOST_LANES = 16
_FEWER_THREADS = 4


@dataclass(frozen=True)
class CpuPlan:
    """A `Plan` for the CPU. Its results are the same on any number of threads."""

    recurrence: Recurrence
    threads: int

    @property
    def layout(self) -> str:
        return f"on {plural(self.threads, 'thread')}"

    def source(self) -> str:
        return source_of(self.recurrence, _FILES)

    def load(self, device: Any, image: bytes, name: str) -> Kernel:
        return processor.load(image, name)

    def for_self_test(self) -> tuple["CpuPlan", int, int]:
        """A plan with units that don't fill their last vector, and lines for two chunks and for several threads."""
        return CpuPlan(dataclasses.replace(self.recurrence, units=37, recurrent_dropout=True), 3), 59, 6

    def forward(self, xp: Any, call: KernelCall, inputs: Inputs, save: bool) -> tuple[list[Results], Any]:
        cell, units = CELLS[self.recurrence.cell], self.recurrence.units
        rows, steps = (size_of(inputs.sequences, axis) for axis in range(2))
        saved_sizes = [count * (units + -units % _MOST_LANES) for count in (cell.gates, cell.states + cell.has_extra)]
        wanted = tuple(
            (
                tuple(Result((rows, steps, size), "float32") if save else None for size in saved_sizes),
                Results(
                    Result((rows, steps, units), "float32") if call.return_sequences else None,
                    tuple(map(Result.like, operands.initial)),
                ),
            )
            for operands in inputs.directions
        )
        fields = self._fields(call, inputs, wanted)
        saved, results = zip(*run_launch(call.kernels.forward, "float32", fields, wanted), strict=True)
        return list(results), saved

    def backward(
        self, xp: Any, call: KernelCall, inputs: Inputs, saved: Any, d_results: Sequence[Results], wanted: Wanted
    ) -> Inputs:
        directions = (own if wanted.weights else own.without_weights() for own in inputs.directions)
        like = Inputs(None, None, tuple(directions)).differentiable().map(Result.like, Result.like)
        gradients = tuple((Result.like(inputs.sequences) if wanted.sequences else None, own) for own in like.directions)
        fields = self._fields(call, inputs, tuple(zip(saved, d_results, gradients, strict=True)))
        d_sequences, d_directions = zip(*run_launch(call.kernels.backward, "float32", fields, gradients), strict=True)
        return Inputs(functools.reduce(operator.add, d_sequences) if wanted.sequences else None, None, d_directions)

    def _fields(self, call: KernelCall, inputs: Inputs, further: tuple[Any, ...]) -> tuple[Any, ...]:
        """The fields of a `Layer`, and for each direction those of a `Direction` and its `further` ones."""
        sizes = *(size_of(inputs.sequences, axis) for axis in range(3)), self.recurrence.units, len(inputs.directions)
        directions = [
            (operands, int(go_backwards), 0 if operands.input_dropout is None else operands.input_dropout.shape[1], own)
            for operands, go_backwards, own in zip(inputs.directions, call.go_backwards, further, strict=True)
        ]
        return self.threads, *sizes, inputs.sequences, inputs.mask, *directions


def cpu_plans(recurrence: Recurrence, threads: int) -> list[CpuPlan]:
    """Plans for all threads, and for ever fewer: a small layer loses more by waking them than it gains."""
    plans = [CpuPlan(recurrence, threads)]
    while plans[-1].threads > 1:
        plans.append(CpuPlan(recurrence, max(1, plans[-1].threads // _FEWER_THREADS)))
    return plans
