"""Decides how a layer call is split."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import OutOfMemoryError, Tensor

from surefit.backends.torch.parallel.calls import LayerCall
from surefit.backends.torch.parallel.group import Group
from surefit.backends.torch.parallel.kinds import Sizes
from surefit.backends.torch.parallel.proof import Stage, prove
from surefit.backends.torch.parallel.stock import is_stock
from surefit.backends.torch.parallel.trace import trace
from surefit.backends.torch.parallel.window import Window
from surefit.compat import keras_common
from surefit.findings import describe_error

_MOST_WINDOWS_TRACED = 8  # the whole batch of a large job wouldn't fit on one device


@dataclass
class Plan:
    """How one layer call is split: a tree of its layers, and this process's rows."""

    root: Stage
    window: Window
    written: list[Tensor] = field(default_factory=list)
    """The tensors that the call changes."""

    def __post_init__(self) -> None:
        stages = list(self.root.walk())
        self.whole_layers = {stage.layer: stage.reason for stage in stages if stage.how == "whole"}
        self.changeable = {
            *(layer for whole in self.whole_layers for layer in keras_common.all_layers(whole)),
            *(stage.layer for stage in stages if stage.how == "watched" and not is_stock(stage.layer)),
        }
        """The layers whose attributes the call may change."""

    @property
    def cost(self) -> float:
        return math.inf if self.root.how == "whole" else len(self.whole_layers)


def plan_call(call: LayerCall, group: Group, unsteady: Collection[Any]) -> Plan:
    """Decides how a call is split. Every process traces the same rows, and so should come to the same plan."""
    plan = _for_windows_of(math.ceil(call.rows / group.size), call, group, unsteady)
    if plan.cost and plan.window.size == 1 and call.rows > 2:  # an axis of one can be squeezed away, or take a shortcut
        plan = min(plan, _for_windows_of(2, call, group, unsteady), key=lambda one: one.cost)
    summary = [plan.window.size, *((stage.how, len(stage.events)) for stage in plan.root.walk())]
    if group.agrees_on(summary):
        return plan
    return Plan(Stage(call.layer, "whole", reason="the processes traced it with different results"), plan.window)


def _for_windows_of(
    size: int, call: LayerCall, group: Group, unsteady: Collection[Any], traced: int = _MOST_WINDOWS_TRACED
) -> Plan:
    window, sizes = Window(group, call.rows, size), Sizes(size, min(call.rows, traced * size))
    try:
        small = trace(call, sizes.small, size)
        if small.leaks:  # it may only have filled a cache
            small = trace(call, sizes.small, size)
        large = trace(call, sizes.large, size)
        return Plan(prove(small, large, sizes, unsteady), window, small.written)
    except Exception as error:
        reason = f"it fails on a part of the batch: {describe_error(error)}"
        lacks_memory = isinstance(error, OutOfMemoryError)  # its traceback holds tensors, so the retry comes below
    if lacks_memory and sizes.large > 2 * size:  # running whole would need still more
        return _for_windows_of(size, call, group, unsteady, 2)
    return Plan(Stage(call.layer, "whole", reason=reason), window)
