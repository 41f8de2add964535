"""Says which axes each operation treats position by position.

An operation is described as einsum would: a label for each axis of each operand and of the results. An axis passes
through when its label is in the results. None labels an axis that the operation acts along, and stands for an operand
that has no such axes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

Labels = Sequence[Hashable]
Description = tuple[Sequence[Labels | None], Labels]
"""The labels of the operands and of the results. Operands that are left off the end have none."""

DESCRIPTIONS: dict[str, Callable[[Any], Description]] = {}

SHAPE_OPERANDS = {"Reshape": 1, "BroadcastTo": 1, "Slice": 2, "Conv2DBackpropInput": 0, "Conv3DBackpropInputV2": 0}
"""The position of the operand that states the result's shape, and so its number of rows."""

_ELEMENTWISE = """
    Identity StopGradient Snapshot Cast ZerosLike OnesLike Select SelectV2 ClipByValue
    Add AddV2 AddN Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum SquaredDifference Atan2
    Neg Abs Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Xlogy Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh
    Erf Erfc Floor Ceil Round Rint IsNan IsInf IsFinite Sigmoid Relu Relu6 LeakyRelu Elu Selu Softplus Softsign
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot Bucketize
    TanhGrad SigmoidGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SqrtGrad RsqrtGrad
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


class UnprovenError(Exception):
    """A rule doesn't apply to these operands."""


def require(condition: object) -> None:
    if not condition:
        raise UnprovenError


def constant(tensor: Any, partial: bool = False) -> Any:
    """A tensor's static value as Python numbers. With `partial`, elements that aren't known are None."""
    value = tf.get_static_value(tensor, partial=partial)
    require(value is not None)
    return value.tolist() if hasattr(value, "tolist") else value


def rank(tensor: Any) -> int:
    require(tensor.shape.rank is not None)
    return int(tensor.shape.rank)


def _describes(op_types: str) -> Callable[[Callable[[Any], Description]], Callable[[Any], Description]]:
    def register(function: Callable[[Any], Description]) -> Callable[[Any], Description]:
        DESCRIPTIONS.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def _all_but(tensor: Any, axes: int | list[int]) -> list[int | None]:
    size = rank(tensor)
    acted_on = {axis % size for axis in ([axes] if isinstance(axes, int) else axes)}
    return [None if axis in acted_on else axis for axis in range(size)]


def _passing(labels: Labels) -> list[Hashable]:
    return [label for label in labels if label is not None]


def _with_new_axis(labels: Labels, axis: int) -> list[Hashable]:
    at = axis % (len(labels) + 1)
    return [*labels[:at], None, *labels[at:]]


@_describes(" ".join(ELEMENTWISE))
def _elementwise(op: Any) -> Description:
    require(op.type != "Select" or rank(op.inputs[0]) in (0, rank(op.inputs[1])))  # it aligns a vector on the left
    return [range(-rank(operand), 0) for operand in op.inputs], range(-rank(op.outputs[0]), 0)


@_describes("BroadcastTo")
def _broadcast_to(op: Any) -> Description:
    return [range(-rank(op.inputs[0]), 0)], range(-rank(op.outputs[0]), 0)


@_describes("EnsureShape")
def _ensure_shape(op: Any) -> Description:
    """It checks each piece alike, and so can't check a size that is cut."""
    sizes = tf.TensorShape(op.get_attr("shape")).with_rank(rank(op.inputs[0]))
    return [labels := [None if size is not None else axis for axis, size in enumerate(sizes)]], labels


@_describes("""
    Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D LRN
    ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea ScaleAndTranslate
    DepthToSpace SpaceToDepth ExtractImagePatches
""")
def _on_images(op: Any) -> Description:
    if "pool" in op.type.lower():
        require(op.get_attr("ksize")[0] == op.get_attr("strides")[0] == 1)
    return [["rows"]], ["rows"]


@_describes("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: Any) -> Description:
    return [None, None, ["rows"]], ["rows"]


@_describes("ImageProjectiveTransformV3")
def _transform_images(op: Any) -> Description:
    return [["rows"], ["rows"]], ["rows"]


@_describes("BiasAdd")
def _bias_add(op: Any) -> Description:
    labels = _all_but(op.inputs[0], 1 if op.get_attr("data_format") == b"NCHW" else -1)
    return [labels], labels


@_describes("Softmax LogSoftmax TopKV2 RGBToHSV HSVToRGB")
def _along_last_axis(op: Any) -> Description:
    return [labels := _all_but(op.inputs[0], -1)], labels


@_describes("MatrixBandPart")
def _on_matrices(op: Any) -> Description:
    return [labels := _all_but(op.inputs[0], [-2, -1])], labels


@_describes("Cumsum Cumprod ReverseV2")
def _along_axis(op: Any) -> Description:
    return [labels := _all_but(op.inputs[0], constant(op.inputs[1]))], labels


@_describes("Sum Mean Max Min Prod All Any ArgMax ArgMin")
def _reduction(op: Any) -> Description:
    labels = _all_but(op.inputs[0], constant(op.inputs[1]))
    return [labels], labels if not op.type.startswith("Arg") and op.get_attr("keep_dims") else _passing(labels)


@_describes("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _product(op: Any) -> Description:
    def labels(tensor: Any, last_two: str, transposed: bool = False) -> Labels:
        return [*range(2 - rank(tensor), 0), *(last_two[::-1] if transposed else last_two)]

    flags = map(op.get_attr, ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    return list(map(labels, op.inputs, ("ij", "jk"), flags)), labels(op.outputs[0], "ik")


@_describes("Einsum")
def _einsum(op: Any) -> Description:
    def labels(tensor: Any, letters: str) -> Labels:
        before, _, after = letters.partition("...")
        return [*before, *range(len(before) + len(after) - rank(tensor), 0), *after]

    operands, result = op.get_attr("equation").decode().split("->")
    return list(map(labels, op.inputs, operands.split(","))), labels(op.outputs[0], result)


@_describes("Transpose")
def _transpose(op: Any) -> Description:
    size = rank(op.inputs[0])
    return [range(size)], [axis % size for axis in constant(op.inputs[1])]


@_describes("ExpandDims")
def _expand_dims(op: Any) -> Description:
    labels = range(rank(op.inputs[0]))
    return [labels], _with_new_axis(labels, constant(op.inputs[1]))


@_describes("OneHot")
def _one_hot(op: Any) -> Description:
    labels = range(rank(op.inputs[0]))
    return [labels], _with_new_axis(labels, op.get_attr("axis"))


@_describes("Pack")
def _pack(op: Any) -> Description:
    labels = range(rank(op.inputs[0]))
    return [labels] * len(op.inputs), _with_new_axis(labels, op.get_attr("axis"))


@_describes("Squeeze Unpack")
def _drop_axes(op: Any) -> Description:
    axes = op.get_attr("axis" if op.type == "Unpack" else "squeeze_dims")
    require(axes != [])  # with none named, a piece of one row would lose that axis too
    return [labels := _all_but(op.inputs[0], axes)], _passing(labels)


@_describes("ConcatV2")
def _concatenate(op: Any) -> Description:
    labels = _all_but(op.inputs[0], constant(op.inputs[-1]))
    return [labels] * (len(op.inputs) - 1), labels


@_describes("Split")
def _split(op: Any) -> Description:
    return [None, labels := _all_but(op.inputs[1], constant(op.inputs[0]))], labels


@_describes("SplitV")
def _split_unevenly(op: Any) -> Description:
    return [labels := _all_but(op.inputs[0], constant(op.inputs[2]))], labels


@_describes("Pad PadV2 MirrorPad")
def _pad(op: Any) -> Description:
    return [labels := [None if any(pads) else axis for axis, pads in enumerate(constant(op.inputs[1]))]], labels


@_describes("Tile")
def _tile(op: Any) -> Description:
    repeats = constant(op.inputs[1], partial=True)
    return [labels := [axis if count == 1 else None for axis, count in enumerate(repeats)]], labels


@_describes("Slice")
def _slice(op: Any) -> Description:
    starts, sizes = (constant(operand, partial=True) for operand in op.inputs[1:])
    spans = zip(starts, sizes, op.inputs[0].shape.with_rank(len(starts)), strict=True)
    is_kept = (start == 0 and size in (-1, length or -1) for start, size, length in spans)
    return [labels := [axis if kept else None for axis, kept in enumerate(is_kept)]], labels


@_describes("StridedSlice")
def _strided_slice(op: Any) -> Description:
    strides = constant(op.inputs[3], partial=True)
    masks = {name: op.get_attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    entries = [{name for name, bits in masks.items() if bits >> index & 1} for index in range(len(strides))]
    unnamed = rank(op.inputs[0]) - sum(not entry & {"ellipsis", "new_axis"} for entry in entries)
    if not masks["ellipsis"]:
        entries, strides = [*entries, {"ellipsis"}], [*strides, 1]

    operand: list[int | None] = []
    result: list[int | None] = []
    for entry, stride in zip(entries, strides, strict=True):
        if "ellipsis" in entry:
            kept = range(len(operand), len(operand) + unnamed)
            operand, result = [*operand, *kept], [*result, *kept]
        elif "new_axis" in entry:
            result.append(None)
        else:
            operand.append(len(operand) if entry == {"begin", "end"} and stride == 1 else None)
            if "shrink_axis" not in entry:
                result.append(operand[-1])
    return [operand], result


@_describes("GatherV2")
def _gather(op: Any) -> Description:
    shared, indices = op.get_attr("batch_dims"), range(rank(op.inputs[1]))
    require(shared >= 0)
    axis = constant(op.inputs[2]) % rank(op.inputs[0])
    table = [index if index < shared else f"table {index}" for index in range(rank(op.inputs[0]))]
    return [table, indices], [*table[:axis], *indices[shared:], *table[axis + 1 :]]
