"""Draws a window's random numbers. Each process draws the whole batch's and keeps its rows, to match one device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefit.backends.torch.parallel.proof import RandomDraw
from surefit.backends.torch.parallel.sharding import Window
from surefit.compat import torch_internals

MOST_WHOLE_NUMBERS = 1 << 24
"""The largest whole-batch draw. A larger one would cost the time and memory that splitting is meant to save."""


def draw(
    operation: Any, arguments: Any, keywords: Any, plan: RandomDraw, window: Window, on_own_numbers: Callable[[], None]
) -> Any:
    given = torch_internals.by_name(operation, arguments, keywords)
    shape = given[plan.operands[0]].shape if plan.operands else given["size"]
    whole_shape = window.whole_shape(tuple(shape), plan.axis)
    if math.prod(whole_shape) > MOST_WHOLE_NUMBERS:
        on_own_numbers()
        device = given[plan.operands[0]].device if plan.operands else torch.device(given["device"] or "cpu")
        generator = given.get("generator") or _default_generator(device)
        return _with_own_seed(generator, window.group.rank, lambda: operation(*arguments, **keywords))

    whole: dict[str, Any] = {name: _padded_to_whole(given[name], plan.axis, window) for name in plan.operands}
    if "size" in given:
        whole["size"] = whole_shape
    results = operation(
        *(whole.get(name, value) for name, value in zip(given, arguments, strict=False)),
        **{name: whole.get(name, value) for name, value in keywords.items()},
    )
    if written := torch_internals.written_parameters(operation):
        return given[written[0]].copy_(window.of(results, plan.axis))
    if isinstance(results, Tensor):
        return window.of(results, plan.axis).clone()
    return tuple(window.of(result, plan.axis).clone() for result in results)


def _padded_to_whole(piece: Tensor, axis: int, window: Window) -> Tensor:
    whole = window.empty_whole(piece, axis).fill_(1)  # which is valid as a probability and as a spread
    window.of(whole, axis).copy_(piece)
    return whole


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def _with_own_seed(generator: torch.Generator, rank: int, run: Callable[[], Any]) -> Any:
    """Calls `run` with another seed in each process, and leaves the generator in the same state in all."""
    seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
    state = generator.get_state()
    try:
        generator.manual_seed(seed + rank)
        return run()
    finally:
        generator.set_state(state)
