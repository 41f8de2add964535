"""Measures the fused recurrent layers on this machine's CPU, prints every ratio beside its target, and draws the plot.

fit     A step of four models under Surefit, beside stock Keras on the same backend.
layer   One LSTM, forward and backward, beside torch.nn.LSTM and beside the cores' peak.
growth  The same layer at ten times the steps, and at ten times the rows.
memory  The process's peak over a fit of long-gru128, beside stock Keras's.

It exits with 1 if a side failed or two sides' results differ.
"""

import argparse
import ctypes
import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import layer
import plot
import ratios
from contest import Measure, Runner, Side, contest
from layer import Layer
from ratios import Ratio
from recurrent import fitting

from surefit.cpu import processor

FIT_TARGETS = {"jax": 2.0, "tensorflow": 4.0, "torch": 5.0}
MODELS = {"weather-bigru": 200, "relu-lstm50": 200, "text-bilstm-masked": 10, "dropout-lstm128": 10}
"""With the steps of an epoch."""
WIDTHS = (32, 64, 128, 256, 512)
LAYER_TARGET, PEAK_TARGET = 1.5, 0.8

_PEAK_SOURCE = """
EXPORT long multiply_adds(long turns) {
  constexpr int SUMS = VECTOR_REGISTERS * 3 / 4;  // enough that none waits for its last result
  Value sums[SUMS], total = {};
  for (int at = 0; at < SUMS; ++at) sums[at] = all(at);  // equal sums would be computed once
  for (long turn = 0; turn < turns; ++turn)
    _Pragma("GCC unroll 24") for (Value& sum : sums) sum = sum * .5f + .25f;
  _Pragma("GCC unroll 24") for (Value& sum : sums) total += sum;
  return total[0] > 0 ? turns * SUMS * LANES : 0;
}
"""


def peak(threads: int) -> Runner:
    """Its seconds are those of one floating-point operation, when each thread does nothing but fused multiply-adds."""
    loop = processor.load_library(processor.Processor(threads).compile(_PEAK_SOURCE, ())).multiply_adds
    loop.restype, loop.argtypes, pool = ctypes.c_long, [ctypes.c_long], ThreadPoolExecutor(threads)

    def timed() -> float:
        started = time.perf_counter()
        operations = 2 * sum(pool.map(loop, [100_000_000] * threads))
        return (time.perf_counter() - started) / operations

    return Runner(timed, 1.0, None)


def fit_sides(name: str, steps: int, backend: str, first_epochs: int = 1) -> dict[str, Side]:
    return {
        side: Side(backend, partial(fitting, name, steps, side == "surefit", first_epochs))
        for side in ("stock", "surefit")
    }


def fits(backends: list[str], turns: int) -> Iterator[Ratio]:
    for backend in backends:
        values = []
        for name, steps in MODELS.items():
            first_epochs = 4 if steps > 100 and backend != "torch" else 1  # only small steps are fused, and not torch's
            sides = contest(fit_sides(name, steps, backend, first_epochs), turns, seconds_a_side=3 * turns)
            yield (ratio := ratios.speed_up(f"{name} on {backend}", sides, "surefit", "stock", None))
            values.append(ratio.value)
        mean, detail = (None, "a model is missing") if None in values else (statistics.geometric_mean(values), "")
        yield Ratio(f"geometric mean on {backend}", mean, FIT_TARGETS[backend], detail)


def layers(backends: list[str], turns: int) -> Iterator[Ratio]:
    for units in WIDTHS:
        one = Layer("lstm", units, passes=max(1, 20 * 32**2 // units**2))
        sides = {
            "onednn": Side("torch", partial(layer.torchs_own, one)),
            "surefit": Side("torch", partial(layer.fused_on_torch, one)),
            "peak": Side("torch", partial(peak, processor.usable_cores())),
        }
        yield judge_layer(one, contest(sides, 3 * turns, seconds_a_side=4 * turns))


def judge_layer(one: Layer, sides: ratios.Sides) -> Ratio:
    """The target is 1.5 times oneDNN's speed, or what 80% of the peak would be, whichever is less."""
    ratio = ratios.speed_up(f"{one}, to torch.nn.LSTM", sides, "surefit", "onednn", LAYER_TARGET)
    if ratio.value is None or not isinstance(sides["peak"], Measure):
        return dataclasses.replace(ratio, value=None, detail=ratio.detail if ratio.value is None else sides["peak"])
    operations = 3 * 2 * one.rows * one.steps * (2 * one.units) * (4 * one.units)  # the products of both passes
    share = operations * sides["peak"].seconds / sides["surefit"].seconds
    detail = f"{ratio.detail}; {share:.0%} of the peak of {1e-9 / sides['peak'].seconds:.0f} GFLOP/s"
    return dataclasses.replace(ratio, target=min(LAYER_TARGET, ratio.value * PEAK_TARGET / share), detail=detail)


def growth(backends: list[str], turns: int) -> Iterator[Ratio]:
    small = Layer("lstm", 128, passes=1)
    sizes = {"small": small} | {
        axis: dataclasses.replace(small, **{axis: getattr(small, axis) * ratios.LONGER}) for axis in ("steps", "rows")
    }
    sides = {name: Side("torch", partial(layer.fused_on_torch, one)) for name, one in sizes.items()}
    found = contest(sides, 3 * turns, seconds_a_side=4 * turns)
    for axis in ("steps", "rows"):
        yield from ratios.of_growth(f"{small} at {ratios.LONGER} x the {axis}", found[axis], found["small"])


def memory(backends: list[str], turns: int) -> Iterator[Ratio]:
    for backend in backends:
        sides = contest(fit_sides("long-gru128", 2, backend), turns=1)  # a stock step on torch takes a minute
        yield ratios.speed_up(f"long-gru128 on {backend}", sides, "surefit", "stock", None)
        yield from ratios.memory(f"long-gru128 on {backend}, memory to stock's", sides["surefit"], sides["stock"], 1.0)


def main() -> int:
    parts = {"fit": fits, "layer": layers, "growth": growth, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backends", nargs="+", choices=FIT_TARGETS, default=list(FIT_TARGETS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("build/cpu.svg"), help="of `fit`; default: %(default)s")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    model = processor.Processor(1).identity.partition(":")[2].splitlines()[0].strip()
    title = f"A step of fit under Surefit, beside stock Keras, on {processor.usable_cores()} cores of {model}"
    found: dict[str, list[Ratio]] = {part: [] for part in options.parts}
    for part, own in found.items():
        for ratio in parts[part](options.backends, options.turns):
            print(ratio, flush=True)
            own.append(ratio)
        if part == "fit":
            options.plot.parent.mkdir(parents=True, exist_ok=True)
            bars = [plot.Bar(one.work, one.value, one.target) for one in own if one.value]
            options.plot.write_text(plot.draw(title, bars), encoding="utf-8")
    return 0 if all(one.value for own in found.values() for one in own) else 1


if __name__ == "__main__":
    sys.exit(main())
