"""The ways to lay a recurrence out on a GPU, and the source that says so.

A step is bound by latency, so the recurrent weights stay on the chip. Up to 128 units take one block; more take a
cluster (from sm_90 on) or a cooperative launch through L2. No kernel uses tensor cores, as no measurement has shown
that they pay. A layout doesn't depend on the batch, so a row's numbers don't depend on the rows beside it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefit.bridges.arguments import Kernel, name_for
from surefit.cuda.device import Device, Group, Limits, Link
from surefit.rnn.gpu_launches import GpuLaunches
from surefit.rnn.plan import source_of
from surefit.rnn.recurrence import CELLS, Recurrence

MOST_UNITS = 512
MOST_UNITS_A_BLOCK = 128

_FILES = ("gpu/numbers.cu", "activations.h", "cells.h", "gpu/exchange.cu", "gpu/weights.cu", "gpu/recurrence.cu")
_MOST_PLANS = 3  # each is compiled and self-tested before it is timed
_WARP, _SCHEDULERS = 32, 4
_CHUNK_FLOATS, _CHUNK_BYTES = 4, 16
_MOST_THREADS, _MOST_REGISTERS, _MOST_ROWS, _MOST_BLOCKS_A_MULTIPROCESSOR = 512, 255, 8, 4
_WORKING_REGISTERS = 55  # a thread's needs beside its weights; ptxas then spills a few at most


class Tiling(NamedTuple):
    """How a launch's rows are dealt out. A tile is some rows of one direction."""

    tile_rows: int
    tiles: int
    groups: int


@dataclass(frozen=True)
class GpuPlan(GpuLaunches):
    """A `Plan` for a GPU."""

    recurrence: Recurrence
    group: Group
    units: int
    """The units of one block, with padding."""
    parts: int
    """The number of partial sums into which the product over one block's units is cut."""
    columns: int
    """The outputs of one thread."""
    register_chunks: int
    """How many of a thread's chunks of four weights stay in registers; shared memory holds the rest."""
    most_rows: int

    @property
    def layout(self) -> str:
        kind = {Link.ALONE: "one block", Link.CLUSTER: "a cluster of {} blocks", Link.COOPERATIVE: "{} blocks"}
        return f"in {kind[self.group.link].format(self.group.blocks)} of {self.group.threads} threads"

    @property
    def partial_sums(self) -> int:
        return self.most_rows * CELLS[self.recurrence.cell].gates * self.group.blocks * self.parts * self.units

    def tiling(self, rows: int, directions: int) -> Tiling:
        """Deals out the rows in as few rounds as can be, and then with as few rows a tile."""
        rounds = math.ceil(math.ceil(rows / self.most_rows) * directions / self.group.at_once)
        tile_rows = math.ceil(rows / (rounds * self.group.at_once // directions))
        tiles = math.ceil(rows / tile_rows) * directions
        return Tiling(tile_rows, tiles, min(tiles, self.group.at_once))

    def source(self) -> str:
        recurrence, group = self.recurrence, self.group
        return source_of(
            recurrence,
            _FILES,
            H=recurrence.units,
            DTYPE=recurrence.dtype,
            RECURRENT_DROPOUT=int(recurrence.recurrent_dropout),
            THREADS=group.threads,
            SHARED_BYTES=group.shared_bytes,
            BLOCKS=group.blocks,
            LINK=group.link.name,
            UNITS=self.units,
            PARTS=self.parts,
            COLUMNS=self.columns,
            REGISTER_CHUNKS=self.register_chunks,
            MOST_ROWS=self.most_rows,
        )

    def load(self, device: Device, image: bytes, name: str) -> Kernel:
        launcher = device.load(image, name, self.group)

        def run(words: Sequence[int], stream: int) -> None:
            directions, rows, steps, *others = words
            if rows:
                tiling = self.tiling(rows, directions)
                launcher(tiling.groups, [rows, steps, tiling.tile_rows, tiling.tiles, *others], stream)

        return Kernel(name_for(image, name, self.group, device.ordinals), run, device.ordinals)

    def for_self_test(self) -> tuple["GpuPlan", int, int]:
        """A plan in which each of two groups runs two tiles, one not full, and uses each exchange buffer twice."""
        group = dataclasses.replace(self.group, at_once=min(2, self.group.at_once))
        return dataclasses.replace(self, group=group), max(2, 2 * self.most_rows - 1), 4


@functools.cache
def gpu_plans(recurrence: Recurrence, limits: Limits) -> list[GpuPlan]:
    """The layouts that are worth timing, those with the closest links and the fewest blocks first.

    There are none if the weights don't fit the chip.
    """
    plans = []
    for link, blocks, at_once in _groupings(limits) if recurrence.units <= MOST_UNITS else ():
        shapes = itertools.product((1, 2, 4, 8), (8, 4))
        fitting = [plan for shape in shapes if (plan := _lay_out(recurrence, limits, link, blocks, at_once, *shape))]
        # With 256 threads, each can have the most registers and together they have all. Of equals, the first stays.
        fitting.sort(key=lambda plan: abs(plan.group.threads - _MOST_THREADS // 2))
        by_threads = [next(same) for _, same in itertools.groupby(fitting, lambda plan: plan.layout)]
        plans += by_threads if link is Link.ALONE else by_threads[:1]
    alone = [plan for plan in plans if plan.group.link is Link.ALONE]
    return (alone or plans)[:_MOST_PLANS]


def _groupings(limits: Limits) -> Iterator[tuple[Link, int, int]]:
    """Each kind and size of group, and how many run at once with one block on a multiprocessor."""
    yield Link.ALONE, 1, limits.multiprocessors
    for blocks, at_once in limits.clusters:
        yield Link.CLUSTER, blocks, at_once
    for blocks in (2, 4, 8, 16, 32):
        if limits.can_cooperate and blocks <= limits.multiprocessors:
            yield Link.COOPERATIVE, blocks, limits.multiprocessors // blocks


def _lay_out(
    recurrence: Recurrence, limits: Limits, link: Link, blocks: int, at_once: int, parts: int, columns: int
) -> GpuPlan | None:
    gates = CELLS[recurrence.cell].gates
    units = _round_up(math.ceil(recurrence.units / blocks), max(columns, parts * _CHUNK_FLOATS))
    threads = _round_up(max(gates * blocks * units // columns * parts, units), _WARP)
    if threads > _MOST_THREADS or units > MOST_UNITS_A_BLOCK:
        return None

    # Warps are spread over four register files, and registers are handed out eight at a time.
    register_threads = _round_up(threads, _WARP * _SCHEDULERS)
    registers = min(_MOST_REGISTERS, limits.registers // register_threads // 8 * 8)
    chunks = units // parts * columns // _CHUNK_FLOATS
    register_chunks = min(chunks, (registers - _WORKING_REGISTERS) // _CHUNK_FLOATS)

    # The sizes are those of kernels/gpu/exchange.cu.
    partials, states = gates * blocks * parts * units, (gates if recurrence.recurrent_dropout else 1) * blocks * units
    inboxes = 2 if link is Link.CLUSTER else 1
    row_bytes = (gates * units + max(inboxes * states + partials, inboxes * partials)) * _CHUNK_BYTES // _CHUNK_FLOATS
    fixed_bytes = (1 + (chunks - register_chunks) * threads) * _CHUNK_BYTES
    most_rows = min(_MOST_ROWS, threads // units, (limits.shared_bytes - fixed_bytes) // row_bytes)
    if most_rows < 1 or register_chunks < 1:
        return None

    shared_bytes = fixed_bytes + most_rows * row_bytes
    if link is Link.ALONE:
        block_registers = register_threads * (register_chunks * _CHUNK_FLOATS + _WORKING_REGISTERS)
        at_once *= min(
            _MOST_BLOCKS_A_MULTIPROCESSOR, limits.registers // block_registers, limits.shared_bytes // shared_bytes
        )
    group = Group(threads, shared_bytes, blocks, link, at_once)
    return GpuPlan(recurrence, group, units, parts, columns, register_chunks, most_rows)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
