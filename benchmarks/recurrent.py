"""Measures the fused recurrent layers on one GPU, prints every ratio beside its target, and draws the plot.

It exits with 1 if a side failed, two sides' results differ, or time ran out.
"""

import argparse
import dataclasses
import importlib.util
import os
import sys
import time
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path

import layer
import plot
import ratios
from contest import Runner, Side, contest, peak_gpu_bytes, resident_bytes
from duel import in_child, jax_devices
from layer import Layer
from workloads import WORKLOADS, Workload

CELLS = ("gru", "lstm")
_TURNS = 9
_MOST_PROCESSES = 16  # each holds a CUDA context, and its self-test another
_SECONDS_TO_FINISH = 60  # a round of processes isn't started with less left


@dataclasses.dataclass(frozen=True)
class Programme:
    layers: list[Layer]
    lengthened: list[Layer]
    wide: list[Layer]
    models: dict[str, int]
    """With the steps of an epoch."""


FULL = Programme(
    layers=[Layer(cell, units) for units in (32, 128, 256, 512) for cell in CELLS],
    lengthened=[Layer("lstm", 128), Layer("gru", 256)],
    wide=[Layer(cell, 1024, passes=5) for cell in CELLS],
    models={name: workload.steps for name, workload in WORKLOADS.items() if not name.startswith("small-")},
)
_TINY = Layer("gru", 5, steps=3, rows=2, passes=1)
SMOKE = Programme([_TINY], [_TINY], [dataclasses.replace(_TINY, units=513)], {"weather-lstm": 1})


def fitting(work: str | Layer, steps: int, with_surefit: bool, first_epochs: int = 1) -> Runner:
    """`work` names a workload, or is a layer with a one-unit output behind it.

    Layers take their kernels untimed, as these few steps wouldn't repay the timing. A first fit of several epochs
    lets step fusion begin, where a run of that length would have it.
    """
    import surefit
    from surefit.runtime import session

    if with_surefit:
        os.environ["SUREFIT_KERNELS"] = "always"
        surefit.enable(off=() if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "parallel")  # one device
    import keras

    class Clock(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
            self.started = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: dict) -> None:
            self.loss = float(logs["loss"])  # waits for the device
            self.seconds = time.perf_counter() - self.started

    workload, clock = WORKLOADS[work] if isinstance(work, str) else _around(work), Clock()
    model, x, y = workload.build(steps)

    def epoch(epochs: int = 1) -> float:
        model.fit(x, y, workload.batch_size, epochs, shuffle=False, verbose=0, callbacks=[clock])
        return clock.seconds / steps

    epoch(first_epochs)
    paths = {one.path for one in session.current.journal.layers.values()} if with_surefit else ()
    return Runner(
        epoch,
        clock.loss,
        peak_gpu_bytes(keras.backend.backend()) or resident_bytes(is_peak=True),
        " and ".join(sorted(paths)),
    )


def _around(one: Layer) -> Workload:
    def make(layers: object) -> list[object]:
        return [getattr(layers, one.cell.upper())(one.units, return_sequences=True)]

    return Workload(make, (one.steps, one.units), one.rows)


def contests(programme: Programme, stock_backends: tuple[str, ...]) -> Iterator[tuple[Hashable, dict[str, Side]]]:
    def fused(one: Layer) -> dict[str, Side]:
        functions = {"jax": layer.fused_on_jax, "torch": layer.fused_on_torch}
        return {f"surefit {name}": Side(name, partial(function, one)) for name, function in functions.items()}

    def fits(work: str | Layer, steps: int, stock: tuple[str, ...]) -> dict[str, Side]:
        return {
            f"{side} {name}": Side(name, partial(fitting, work, steps, side == "surefit"))
            for side, backends in (("stock", stock), ("surefit", ratios.BACKENDS))
            for name in backends
        }

    for one in programme.layers:
        yield one, {"cudnn": Side("torch", partial(layer.torchs_own, one)), **fused(one)}
    for one in programme.lengthened:
        yield ("long", one), fused(dataclasses.replace(one, steps=one.steps * ratios.LONGER))
    for name, steps in programme.models.items():
        yield name, fits(name, steps, stock_backends)
    for one in programme.wide:
        yield one, fits(one, one.passes, ratios.BACKENDS)


def measure(waiting: dict[Hashable, dict[str, Side]], deadline: float) -> dict[Hashable, ratios.Sides]:
    """As many contests at a time as there are cores for: starting the processes is most of the time."""
    results = {work: dict.fromkeys(sides, "time ran out") for work, sides in waiting.items()}
    room = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))
    while waiting and time.monotonic() < deadline - _SECONDS_TO_FINISH:
        sides = {}
        for work in list(waiting):
            if not sides or len(sides) + len(waiting[work]) <= room:
                sides |= {(work, name): side for name, side in waiting.pop(work).items()}
        print(f"measuring {len(sides)} sides, with {len(waiting)} comparisons to follow", file=sys.stderr)
        for (work, name), result in contest(sides, _TURNS).items():
            results[work][name] = result
    return results


def compare(programme: Programme, results: dict[Hashable, ratios.Sides]) -> Iterator[ratios.Ratio]:
    for one in programme.layers:
        yield from ratios.of_layer(str(one), one.units, results[one])
    for one in programme.wide:
        yield from ratios.of_wide_layer(str(one), results[one])
    for one in programme.lengthened:
        yield from ratios.of_length(str(one), results[one], results["long", one])
    yield from ratios.of_fits({name: results[name] for name in programme.models})


def _tensorflow_sees_a_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def _torch_sees_a_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, default=Path("build/recurrent.svg"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="raise it on a machine with fewer than 16 cores")
    parser.add_argument("--smoke", action="store_true", help="check this script with no GPU; the times mean nothing")
    options, started = parser.parse_args(), time.monotonic()
    platform, _, card = in_child(jax_devices)
    if options.smoke:
        os.environ["SUREFIT_EMULATE_KERNELS"] = "1"
    elif platform != "gpu" or not in_child(_torch_sees_a_gpu):
        sys.exit("JAX and torch must both see a GPU. Install Surefit with its torch extra, and cuda12 or cuda13.")
    has_tensorflow = platform == "gpu" and importlib.util.find_spec("tensorflow") and in_child(_tensorflow_sees_a_gpu)
    programme, stock = SMOKE if options.smoke else FULL, (*ratios.BACKENDS, *["tensorflow"] * bool(has_tensorflow))

    results = measure(dict(contests(programme, stock)), started + 60 * options.minutes)
    found = list(compare(programme, results))
    title = "A smoke test, whose figures mean nothing" if options.smoke else f"Surefit's recurrent layers on {card}"
    print(f"\n{title}", *found, sep="\n")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    bars = [plot.Bar(one.work, one.value, one.target) for one in found if one.is_speed_up and one.value]
    options.plot.write_text(plot.draw(title, bars), encoding="utf-8")
    print(f"Drew {options.plot}, after {time.monotonic() - started:.0f} s.")
    return 0 if all(one.value for one in found) else 1


if __name__ == "__main__":
    sys.exit(main())
