"""From the measures of recurrent.py and cpu.py to ratios and verdicts. A ratio counts only if its sides agree."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from contest import Measure

BACKENDS = ("jax", "torch")
LONGER = 10

_NO_SLOWER = 1 / 1.03  # what Surefit may cost a stock step
_MEAN_FIT_TARGET, _OFF_CUDNN_TARGET = 3.0, 8.0
_OFF_CUDNN_MODELS = ("text-bilstm-masked", "dropout-lstm128", "relu-lstm50")
_NO_MORE_MEMORY, LINEAR = 1.0, 1.1 * LONGER

Sides = Mapping[str, Measure | str]
"""By names such as `cudnn`, `stock jax` and `surefit torch`. A string is an error."""


@dataclass(frozen=True)
class Ratio:
    work: str
    value: float | None
    target: float | None
    detail: str
    """The two figures, or why there is no value."""
    is_speed_up: bool = True
    """Otherwise the target is the most that it may be."""

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.work:<52}{'FAILED':>8}  {self.detail}"
        verdict = ""
        if self.target:
            is_met = self.value >= self.target if self.is_speed_up else self.value <= self.target
            verdict = f"{'>=' if self.is_speed_up else '<='} {self.target:.3g}: {'met' if is_met else 'MISSED'}"
        return f"{self.work:<52}{self.value:>8.2f}  {verdict:<17}{self.detail}"


def of_layer(name: str, units: int, sides: Sides) -> Iterator[Ratio]:
    target = 1.5 if units <= 128 else 2.0 if units <= 256 else 1.0
    for backend in BACKENDS:
        yield speed_up(f"{name} on {backend}, to cuDNN", sides, f"surefit {backend}", "cudnn", target)
    yield from memory(f"{name} on torch, memory to cuDNN's", sides["surefit torch"], sides["cudnn"], _NO_MORE_MEMORY)


def of_length(name: str, short: Sides, long: Sides) -> Iterator[Ratio]:
    for backend in BACKENDS:
        yield from of_growth(
            f"{name} on {backend} at {LONGER} x the steps", *(s[f"surefit {backend}"] for s in (long, short))
        )


def of_growth(work: str, large: Measure | str, small: Measure | str) -> Iterator[Ratio]:
    if error := _error(large, small):
        yield Ratio(work, None, None, error)
        return
    yield Ratio(f"{work}, time", large.seconds / small.seconds, LINEAR, _times(large, small), is_speed_up=False)
    yield from memory(f"{work}, memory", large, small, LINEAR)


def of_wide_layer(name: str, sides: Sides) -> Iterator[Ratio]:
    for backend in BACKENDS:
        yield speed_up(f"{name} on {backend}, to stock", sides, f"surefit {backend}", f"stock {backend}", _NO_SLOWER)


def of_fits(models: Mapping[str, Sides]) -> Iterator[Ratio]:
    for backend in BACKENDS:
        ours, own_stock, values = f"surefit {backend}", f"stock {backend}", []
        for name, sides in models.items():
            stock = {side: measure for side, measure in sides.items() if side.startswith("stock")}
            fastest = min(stock, key=lambda side: getattr(stock[side], "seconds", 0))  # a failed one might have been
            target = _OFF_CUDNN_TARGET if name in _OFF_CUDNN_MODELS else None
            # Each backend draws its own first weights, so only the same one can confirm the loss.
            ratio = speed_up(f"fit {name} on {backend}, to {fastest}", sides, ours, fastest, target, own_stock)
            values.append(ratio.value)
            yield ratio
            work = f"fit {name} on {backend}, memory to stock's"
            yield from memory(work, sides[ours], sides[own_stock], _NO_MORE_MEMORY)
        mean, detail = (None, "a model is missing") if None in values else (statistics.geometric_mean(values), "")
        yield Ratio(f"fit on {backend}, geometric mean", mean, _MEAN_FIT_TARGET, detail)


def speed_up(work: str, sides: Sides, ours: str, peer: str, target: float | None, witness: str = "") -> Ratio:
    ours, peer, witness = sides[ours], sides[peer], sides[witness or peer]
    if error := _error(ours, peer, witness):
        return Ratio(work, None, target, error)
    if not ours.agrees_with(witness):
        return Ratio(work, None, target, f"the results differ: {ours.value:.6g} and {witness.value:.6g}")
    return Ratio(work, peer.seconds / ours.seconds, target, f"{_times(peer, ours)}; {ours.path}")


def memory(work: str, first: Measure | str, second: Measure | str, target: float) -> Iterator[Ratio]:
    if not _error(first, second) and first.peak_bytes and second.peak_bytes:
        detail = f"{first.peak_bytes / 1e6:.1f} MB / {second.peak_bytes / 1e6:.1f} MB"
        yield Ratio(work, first.peak_bytes / second.peak_bytes, target, detail, is_speed_up=False)


def _times(first: Measure, second: Measure) -> str:
    return f"{first.seconds * 1e3:.3f} ms / {second.seconds * 1e3:.3f} ms"


def _error(*measures: Measure | str) -> str | None:
    return next((measure for measure in measures if isinstance(measure, str)), None)
