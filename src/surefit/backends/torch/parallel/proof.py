"""Plans how to split a layer call, from two traces of it: on a window's rows, and on more.

The traces must run the same operations, and each must treat rows apart. Comparing results on sample data would miss a
layer that mixes rows only now and then, as one that clips by the batch's norm.
"""

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import OutOfMemoryError, Tensor

from surefit.backends.torch.parallel import rules
from surefit.backends.torch.parallel.calls import LayerCall, is_stock
from surefit.backends.torch.parallel.group import Group
from surefit.backends.torch.parallel.guard import MustRunWholeError, refuse_hooks
from surefit.backends.torch.parallel.observer import READS
from surefit.backends.torch.parallel.rules import Kind, TraceSizes, UnprovenError, Varies, require, with_rows
from surefit.backends.torch.parallel.sharding import Window
from surefit.backends.torch.parallel.trace import MOMENTS, Trace, TracedCall, TracedOp, trace
from surefit.compat import keras_common, keras_torch, torch_internals
from surefit.findings import describe_error

CUSTOM_GRADIENT = "a custom gradient"
IN_ANOTHER_PROCESS = "its code or hooks do something else in another process"
_OTHER_OPERATIONS = "its operations change with the number of rows"
_REFUSED = {
    CUSTOM_GRADIENT: "it has a custom gradient",
    "__set__": "it replaces a tensor's data",
    **dict.fromkeys(("register_hook", "retain_grad", "backward", "grad"), "it hooks or takes a gradient"),
}
_MOST_WINDOWS_TRACED = 8  # the whole batch of a large job wouldn't fit on one device


@dataclass(frozen=True)
class RandomDraw:
    """A random operation whose result has rows along `axis`."""

    axis: int
    operands: tuple[str, ...]
    """The parameters whose tensors have rows."""


@dataclass(frozen=True)
class ExpectedOp:
    """A proven operation, which a later call must repeat."""

    signature: Hashable
    draw: RandomDraw | None = None


@dataclass
class PlanNode:
    """One layer's part in a plan."""

    layer: Any
    how: Literal["trusted", "watched", "opaque", "whole"]
    """How the layer runs. A watched layer's operations are compared with the proven ones at each call."""
    operands: list[Kind] = field(default_factory=list)
    results: list[Kind] = field(default_factory=list)
    events: "list[ExpectedOp | PlanNode]" = field(default_factory=list)
    reason: str = ""
    """Why it runs whole."""
    exposed: Collection[int] = ()
    runs_scripts_code: bool = False
    """Whether it, or a layer inside it, must run under a guard."""

    def walk(self) -> Iterator["PlanNode"]:
        yield self
        for event in self.events:
            if isinstance(event, PlanNode):
                yield from event.walk()


def prove(small: Trace, large: Trace, sizes: TraceSizes, unstable: Collection[Any]) -> PlanNode:
    faults = dict.fromkeys(unstable, "its operations keep changing from call to call")
    for layer, kept in small.stored.items():
        if kept != large.stored[layer] or any(has_gradient for _, has_gradient in kept):
            faults[layer] = "it stores a tensor for other code to use"
    try:
        require(not (small.leaks or large.leaks), "it stores a tensor outside its layers")
        shares_memory = small.root.shares_memory or large.root.shares_memory
        require(not shares_memory, f"it {shares_memory}")
        root = _Proof(sizes, faults).plan_layer(small.root, large.root)
        # A layer may store a tensor without being called, as when another sets its attribute.
        covered = {one for node in root.walk() if node.reason for one in keras_common.all_layers(node.layer)}
        require(faults.keys() - unstable <= covered, "it stores a value for other code to use")
        exposed = sum(len(node.exposed) for node in root.walk())
        require(root.reason or exposed == small.links, "it computes one of its results from another")
        return root
    except UnprovenError as error:
        return PlanNode(small.root.layer, "whole", reason=_reason(error))


def _reason(error: UnprovenError) -> str:
    return str(error) or _OTHER_OPERATIONS


class _Proof:
    """Compares the two traces, layer by layer."""

    def __init__(self, sizes: TraceSizes, faults: dict[Any, str]) -> None:
        self._sizes, self._faults = sizes, faults

    def plan_layer(self, small: TracedCall, large: TracedCall) -> PlanNode:
        """Plans one layer. One that can't be split runs whole; it raises if its caller can't allow even that."""
        require(small.layer is large.layer)
        name = small.layer.name
        operands = self._tensors(small.operands, large.operands, f"what it passes to {name} can't be joined by rows")
        try:
            how, events = self._events(small, large, operands)
            reason = ""
        except UnprovenError as error:
            how, events, reason = "whole", [], _reason(error)
        why = f"the results of {name} can't be cut by rows" + (f", as {reason}" if reason else "")
        results = self._tensors(small.results, large.results, why)
        require(not (reason and small.shares_memory), f"{name} {small.shares_memory}")
        runs_scripts_code = small.runs_scripts_code or large.runs_scripts_code
        return PlanNode(small.layer, how, operands, results, events, reason, small.exposed, runs_scripts_code)

    def _tensors(self, small: list[Any], large: list[Any], why: str) -> list[Kind]:
        try:
            paired = self._sizes.pair(small, large)
        except UnprovenError:
            raise UnprovenError(why) from None
        require(Varies not in paired, why)
        return [leaf for leaf in paired if isinstance(leaf, Kind)]

    def _events(
        self, small: TracedCall, large: TracedCall, operands: list[Kind]
    ) -> tuple[Any, "list[ExpectedOp | PlanNode]"]:
        if fault := small.fault or large.fault or self._faults.get(small.layer):
            raise UnprovenError(fault)
        if small.is_opaque or large.is_opaque:
            require(small.is_opaque == large.is_opaque and all((one.axis, one.per_row) == (0, 1) for one in operands))
            return "opaque", []
        events: list[ExpectedOp | PlanNode] = []
        is_watched = not is_stock(small.layer) or hasattr(small.layer, "seed_generator")
        for one, other in zip(small.events, large.events, strict=False):
            if isinstance(one, TracedCall) and isinstance(other, TracedCall):
                events.append(self.plan_layer(one, other))
            else:
                require(isinstance(one, TracedOp) and isinstance(other, TracedOp) and one.name == other.name)
                assert isinstance(one, TracedOp) and isinstance(other, TracedOp)
                events.append(expected := self._operation(one, other))
                is_watched |= bool(expected.draw) or one.name in (*READS, torch_internals.ITEM_OP)
        require(len(small.events) == len(large.events))
        if is_watched:
            return "watched", events
        return "trusted", [event for event in events if isinstance(event, PlanNode) or event.signature == MOMENTS]

    def _operation(self, small: TracedOp, large: TracedOp) -> ExpectedOp:
        name = small.name
        require(name not in _REFUSED, _REFUSED.get(name, ""))
        try:
            require(small.arguments.keys() == large.arguments.keys())
            arguments = {key: self._sizes.pair(value, large.arguments[key]) for key, value in small.arguments.items()}
            results = self._sizes.pair(small.results, large.results)
            rules.check(name, arguments, results, small.is_random)
        except UnprovenError as error:
            raise UnprovenError(str(error) or f"it may mix rows in `{name}`") from None
        if name in rules.DRAWS and (axis := results[0].axis) is not None:
            operands = tuple(key for key in arguments if with_rows(arguments[key]))
            return ExpectedOp(small.signature, RandomDraw(axis, operands))
        return ExpectedOp(small.signature)


@dataclass(eq=False)
class Plan:
    """How one layer call is split: a tree of its layers, and this process's rows."""

    root: PlanNode
    window: Window
    written: list[Tensor] = field(default_factory=list)
    """The tensors that the call changes."""
    is_provisional: bool = False
    """Whether it runs whole for a reason that may pass, such as a hook, or a cache that its first call fills."""

    def __post_init__(self) -> None:
        nodes = list(self.root.walk())
        self.whole_layers = {node.layer: node.reason for node in nodes if node.how == "whole"}
        self.changeable = {layer for whole in self.whole_layers for layer in keras_common.all_layers(whole)}
        """The layers whose attributes the call may change."""
        self._layers = list({layer: None for node in nodes for layer in keras_common.all_layers(node.layer)})
        self._modules, self._code = keras_torch.modules_of(self._layers), list(map(_code_of, self._layers))

    @classmethod
    def provisional(cls, layer: Any, window: Window, error: MustRunWholeError) -> "Plan":
        plan = cls(PlanNode(layer, "whole"), window, is_provisional=True)
        plan.whole_layers = {layer if error.layer is None else error.layer: error.reason} if error.reason else {}
        return plan

    @property
    def cost(self) -> float:
        return math.inf if self.root.how == "whole" else len(self.whole_layers)

    def check_layers(self) -> None:
        """Raises if the script has given a layer a hook, or other code, since the proof."""
        refuse_hooks(self._modules)
        if self._code != list(map(_code_of, self._layers)):
            raise MustRunWholeError


def _code_of(layer: Any) -> tuple[Any, ...]:
    own = vars(layer)
    return type(layer).call, own.get("call"), own.get("activation"), layer.dtype_policy


def plan_call(call: LayerCall, group: Group, unstable: Collection[Any]) -> Plan:
    """Decides how a call is split. Every process traces the same rows, and so should come to the same plan."""
    size = math.ceil(call.rows / group.size)
    try:
        refuse_hooks(keras_torch.modules_of(keras_common.all_layers(call.layer)))
        plan = _for_windows_of(size, call, group, unstable)
        if plan.cost and size == 1 and call.rows > 2:  # an axis of one can be squeezed away, or take a shortcut
            plan = min(plan, _for_windows_of(2, call, group, unstable), key=lambda one: one.cost)
    except MustRunWholeError as error:
        plan = Plan.provisional(call.layer, Window(group, call.rows, size), error)
    nodes = [(node.how, len(node.events), node.runs_scripts_code) for node in plan.root.walk()]
    if group.agrees_on([plan.window.size, plan.is_provisional, nodes]) or plan.is_provisional:
        return plan
    return Plan.provisional(call.layer, plan.window, MustRunWholeError(IN_ANOTHER_PROCESS))


def _for_windows_of(
    size: int, call: LayerCall, group: Group, unstable: Collection[Any], traced: int = _MOST_WINDOWS_TRACED
) -> Plan:
    window, sizes = Window(group, call.rows, size), TraceSizes(size, min(call.rows, traced * size))
    try:
        small = trace(call, sizes.small, size)
        if small.leaks:  # it may only have filled a cache
            small = trace(call, sizes.small, size)
        large = trace(call, sizes.large, size)
        return Plan(prove(small, large, sizes, unstable), window, small.written)
    except Exception as error:
        reason = f"it fails on a part of the batch: {describe_error(error)}"
        lacks_memory = isinstance(error, OutOfMemoryError)  # its traceback holds tensors, so the retry comes below
    if lacks_memory and sizes.large > 2 * size:  # running whole would need still more
        return _for_windows_of(size, call, group, unstable, 2)
    return Plan(PlanNode(call.layer, "whole", reason=reason), window)
