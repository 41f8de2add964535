"""Says for each of torch's operations when each row of its results follows from the same row of its operands.

The shapes in two traces with different numbers of rows already say where the rows are. A rule has only to exclude what
mixes rows and keeps the shape, such as a softmax along them. An operation without a rule counts as mixing rows.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from surefit.backends.torch.parallel.trace import MOMENTS, TracedTensor

Arguments = dict[str, Any]
Rule = Callable[[Arguments, "Kind"], None]

DRAWS = {
    *("bernoulli", "exponential", "native_dropout", "normal", "uniform"),
    *("rand", "rand_like", "randint", "randint_like", "randn", "randn_like"),
}
"""The random operations that use the same numbers whatever their operands hold, so each process can draw all."""
_FILLS = {"empty", "empty_strided", "empty_permuted", "full", "ones", "zeros"}
_NEW_FILLS = {f"new_{name}" for name in _FILLS}
_SIZES = {"size", "shape", "stride", "repeats", "N"}
"""The arguments that only restate a result's shape."""


class UnprovenError(Exception):
    """A call can't be proven to treat rows apart. The argument, if any, says why."""


def require(condition: object, *why: str) -> None:
    if not condition:
        raise UnprovenError(*why)


@dataclass(frozen=True)
class Kind:
    """A tensor's shape and the axis of its rows. Without an axis, it is the same whichever rows the call gets."""

    shape: tuple[int, ...]
    """The shape in the smaller trace."""
    axis: int | None = None
    per_row: int = 0
    """Entries a row: above 1 where a reshape has merged the rows with the axes after them."""

    @property
    def from_end(self) -> int | None:
        return None if self.axis is None else len(self.shape) - self.axis


class Varies:
    """A value that isn't a tensor and changes with the number of rows."""


@dataclass(frozen=True)
class TraceSizes:
    """The numbers of rows in a call's two traces."""

    small: int
    large: int

    def pair(self, small: Any, large: Any) -> Any:
        """Merges a value from the two traces into one. A tensor becomes a `Kind`."""
        if isinstance(small, list):
            require(isinstance(large, list) and len(small) == len(large))
            return list(map(self.pair, small, large))
        if isinstance(small, TracedTensor):
            require(isinstance(large, TracedTensor) and (small.dtype, small.origin) == (large.dtype, large.origin))
            return self._kind(small, large)
        return small if small == large or (small != small and large != large) else Varies

    def _kind(self, small: TracedTensor, large: TracedTensor) -> Kind:
        require(len(small.shape) == len(large.shape))
        axes = [axis for axis, size in enumerate(small.shape) if size != large.shape[axis]]
        if not axes:
            return Kind(small.shape)
        per_row = small.shape[axes[0]] // self.small
        require(len(axes) == 1 and small.origin is None)
        require((small.shape[axes[0]], large.shape[axes[0]]) == (per_row * self.small, per_row * self.large))
        return Kind(small.shape, axes[0], per_row)


def flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list) else [value]


def with_rows(value: Any) -> list[Kind]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, Kind) and leaf.axis is not None]


def check(name: str, arguments: Arguments, results: list[Any], is_random: bool) -> None:
    """Raises UnprovenError unless the operation treats rows apart."""
    if name in _NEW_FILLS:  # it takes only the dtype and device
        arguments = {**arguments, "self": None}
    operands, first = with_rows(list(arguments.values())), results[0] if results else None
    may_vary = _SIZES | ({"end"} if name == "slice" and operands else set()) if with_rows(first) else set()
    varying = {parameter for parameter, value in arguments.items() if Varies in flatten(value)}
    require(varying <= may_vary, "it computes with the number of rows, or with values from outside torch")
    if name == MOMENTS:
        require(arguments["inputs"].axis == 0 and all(kind.axis == 0 for kind in operands) and not with_rows(results))
    elif not operands:
        require(not with_rows(results) or name in {*_FILLS, *_NEW_FILLS, *DRAWS, "expand", "repeat"})
    else:
        require(isinstance(first, Kind) and with_rows(first))
        assert isinstance(first, Kind)
        require(name in _RESHAPES or all(kind.per_row == first.per_row for kind in operands))
        require(not is_random or name in DRAWS or arguments.get("dropout_p") == 0, f"it draws numbers in `{name}`")
        _rule_for(name)(arguments, first)


def _unknown(arguments: Arguments, result: Kind) -> None:
    require(False)


def _as_shapes_say(arguments: Arguments, result: Kind) -> None:
    """The rule for an operation that only moves axes, or whose result lacks the axes that it sums over."""


def _elementwise(arguments: Arguments, result: Kind) -> None:
    require(all(kind.from_end == result.from_end for kind in with_rows(list(arguments.values()))))


def _draw(arguments: Arguments, result: Kind) -> None:
    require(all(kind == result for kind in with_rows(list(arguments.values()))))


def _reshape(arguments: Arguments, result: Kind) -> None:
    source = arguments["self"]
    require(math.prod(source.shape[: source.axis]) == math.prod(result.shape[: result.axis]))


def _along_dim(arguments: Arguments, result: Kind) -> None:
    """The rule for an operation along given axes. No axis means all of them."""
    given = arguments.get("dim", arguments.get("dims"))
    first, *others = with_rows(list(arguments.values()))
    require(given not in (None, []) and all(kind.axis == first.axis for kind in others))
    require(first.axis not in [dim % len(first.shape) for dim in flatten(given)])


def _all_along_dim(arguments: Arguments, result: Kind) -> None:
    """The rule along given axes where every tensor must have rows: one without would be paired by position."""
    require(all(leaf.axis is not None for leaf in flatten(list(arguments.values())) if isinstance(leaf, Kind)))
    _along_dim(arguments, result)


def _slice(arguments: Arguments, result: Kind) -> None:
    require(arguments["dim"] % len(result.shape) == result.axis or arguments["end"] is not Varies)
    if arguments["dim"] % len(result.shape) == result.axis:
        require(arguments["end"] in (None, Varies) or arguments["end"] >= 1 << 62)


def _gather(arguments: Arguments, result: Kind) -> None:
    if arguments["self"].axis is None:
        require(arguments["dim"] % len(result.shape) == result.axis)
    else:
        _all_along_dim(arguments, result)


def _index_select(arguments: Arguments, result: Kind) -> None:
    if arguments["self"].axis is not None:
        require(arguments["index"].axis is None)
        _along_dim(arguments, result)


def _index(arguments: Arguments, result: Kind) -> None:
    source, indices = arguments["self"], arguments["indices"]
    if source.axis is not None:
        require(not with_rows(indices) and all(index is None for index in indices[source.axis : source.axis + 1]))


def _embedding(arguments: Arguments, result: Kind) -> None:
    require(arguments["weight"].axis is None and not arguments["scale_grad_by_freq"] and not arguments["sparse"])


def _on_last_axes(count: int | Callable[[Arguments], int]) -> Rule:
    def rule(arguments: Arguments, result: Kind) -> None:
        _elementwise(arguments, result)
        require((result.from_end or 0) > (count if isinstance(count, int) else count(arguments)))

    return rule


def _on_first_axis(*batched: str) -> Rule:
    """The rule for an operation whose `batched` operands have the rows first, and whose others are weights."""

    def rule(arguments: Arguments, result: Kind) -> None:
        require(result.axis == 0 and all(arguments[name].axis == 0 for name in batched))
        require(not with_rows([value for name, value in arguments.items() if name not in batched]))
        require(not arguments.get("training"))

    return rule


def _pad(arguments: Arguments, result: Kind) -> None:
    from_end = result.from_end or 0
    require(not any(arguments["pad" if "pad" in arguments else "padding"][2 * from_end - 2 : 2 * from_end]))


_RESHAPES = {"view", "_reshape_alias"}
_RULES: dict[str, Rule] = {
    name: rule
    for rule, names in [
        (_reshape, " ".join(_RESHAPES)),
        (_draw, " ".join(DRAWS)),
        (_slice, "slice"),
        (_gather, "gather"),
        (_index_select, "index_select"),
        (_index, "index"),
        (_embedding, "embedding"),
        (_pad, "constant_pad_nd"),
        (_pad, " ".join(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3))),
        (_as_shapes_say, "permute t transpose squeeze unsqueeze select unbind expand repeat stack diagonal unfold"),
        (_as_shapes_say, "mm bmm mv addmm addmv baddbmm _int_mm view_as_real view_as_complex"),
        (_elementwise, "_to_copy copy fill zero masked_fill empty_like zeros_like ones_like full_like complex polar"),
        (_elementwise, "floor_divide hardswish log_sigmoid_forward _prelu_kernel softshrink hardshrink threshold"),
        (_elementwise, "relu6 elu celu hardsigmoid hardtanh leaky_relu mish softplus gelu silu _conj _neg_view"),
        (_along_dim, "sum nansum mean prod var std var_mean std_mean amax amin aminmax argmax argmin all any"),
        (_along_dim, "count_nonzero logsumexp linalg_vector_norm norm median cumsum cumprod cummax cummin"),
        (_along_dim, "logcumsumexp _softmax _safe_softmax _log_softmax glu sort topk flip roll cat"),
        (_along_dim, "split split_with_sizes unsafe_split unsafe_split_with_sizes _fft_c2c _fft_r2c _fft_c2r"),
        (_all_along_dim, "scatter scatter_add scatter_reduce"),
        (_on_last_axes(lambda arguments: len(arguments["normalized_shape"])), "native_layer_norm _fused_rms_norm"),
        (_on_last_axes(1), "upsample_nearest1d upsample_linear1d"),
        (_on_last_axes(2), "tril triu max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d"),
        (_on_last_axes(2), "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d"),
        (_on_last_axes(2), "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"),
        (_on_last_axes(2), "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"),
        (_on_last_axes(2), "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"),
        (_on_last_axes(3), "max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d"),
        (_on_last_axes(3), "upsample_nearest3d upsample_trilinear3d pixel_shuffle pixel_unshuffle"),
        (_on_first_axis("input"), "convolution native_group_norm native_batch_norm cudnn_batch_norm"),
        (_on_first_axis("self"), "im2col col2im"),
        (_on_first_axis("input", "grid"), "grid_sampler_2d grid_sampler_3d"),
        (_on_first_axis("self", "grid"), "cudnn_grid_sampler"),
    ]
    for name in names.split()
}


@functools.cache
def _rule_for(name: str) -> Rule:
    if name in ("max", "min"):  # of one tensor along an axis, or of two
        return lambda arguments, result: (_elementwise if "other" in arguments else _along_dim)(arguments, result)
    if name in _RULES:
        return _RULES[name]
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return _elementwise if any(torch.Tag.pointwise in overload.tags for overload in overloads) else _unknown
