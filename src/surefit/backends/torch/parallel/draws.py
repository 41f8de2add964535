"""Draws a window's random numbers. Each process draws the whole batch's and keeps its rows, to match one device."""

from typing import Any

from torch import Tensor

from surefit.backends.torch.parallel.proof import RandomDraw
from surefit.backends.torch.parallel.sharding import Window
from surefit.compat import torch_internals


def draw(operation: Any, arguments: Any, keywords: Any, plan: RandomDraw, window: Window) -> Any:
    given = torch_internals.by_name(operation, arguments, keywords)
    whole: dict[str, Any] = {name: _padded_to_whole(given[name], plan.axis, window) for name in plan.operands}
    if "size" in given:
        whole["size"] = window.whole_shape(tuple(given["size"]), plan.axis)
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
