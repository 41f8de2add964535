"""Launches a kernel from TensorFlow: from eager code, a plain graph or a compiled one.

The launch is a StableHLO module of one custom call, which TensorFlow's own XLA compiles for each shape that it meets,
in about 10 ms. So nothing is built against TensorFlow's headers.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from surefit.bridges import xla_ffi
from surefit.bridges.arguments import Kernel, Launch, Result, Size, dtype_of
from surefit.compat import tensorflow_xla

_ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32", "bool": "i1"}
_registered: set[str] = set()


def register(kernel: Kernel) -> Launch:
    if kernel.name not in _registered:
        xla_ffi.register(tensorflow_xla.ffi_api(), kernel)
        _registered.add(kernel.name)
    return functools.partial(launch, kernel.name, "CUDA" if kernel.ordinals else "CPU")


def launch(name: str, platform: str, fields: Sequence[Any]) -> dict[Result, Any]:
    call = xla_ffi.custom_call(fields, lambda count: tf.zeros(count, tf.int32))
    shapes, dtypes = [_known(result.shape) for result in call.results], [result.dtype for result in call.results]
    with tf.device("GPU") if platform == "CUDA" else contextlib.nullcontext():  # whatever scope the script is in
        made = tensorflow_xla.call_module(_module(name, call), platform, call.operands, shapes, dtypes)
    return dict(zip(call.results, made, strict=True))


def _module(name: str, call: xla_ffi.CustomCall) -> str:
    operands = {f"%operand{at}": _type(one.shape, dtype_of(one)) for at, one in enumerate(call.operands)}
    results = [_type(result.shape, result.dtype) for result in call.results]
    ranks = [len(operand.shape) for operand in call.operands]
    attributes = {
        "api_version": "4 : i32",
        "backend_config": f"{{words = array<i64: {_listed(call.words)}>}}",
        "operand_layouts": _layouts(ranks),
        "result_layouts": _layouts([len(result.shape) for result in call.results]),
        "output_operand_aliases": f"[{_listed([_alias(*pair, len(results)) for pair in call.aliases.items()])}]",
    }
    lines, given, is_open = [], dict(operands), "?" in "".join([*operands.values(), *results])
    if is_open:  # the call then takes each result's shape too, until XLA has put in the sizes
        for at, result in enumerate(call.results):
            lines += _shape_lines(f"%shape{at}", result.shape, call, list(operands.values()))
            given[f"%shape{at}"] = f"tensor<{len(result.shape)}xi32>"
            ranks.append(1)
        shapes = list(range(len(operands), len(given)))
        attributes["indices_of_shape_operands"] = f"dense<{shapes}> : tensor<{len(shapes)}xi64>"
        attributes["operand_layouts"] = _layouts(ranks)
    parameters = _listed([f"{operand}: {kind}" for operand, kind in operands.items()])
    settings = _listed([f"{attribute} = {value}" for attribute, value in attributes.items()])
    signature = f"({_listed([*given.values()])}) -> ({_listed(results)})"
    return "\n".join(
        [
            f"module attributes {{jax.uses_shape_polymorphism = {str(is_open).lower()}}} {{",
            f"func.func public @main({parameters}) -> ({_listed(results)}) {{",
            *lines,
            f"%made:{len(results)} = stablehlo.custom_call @{name}({_listed([*given])}) {{{settings}}} : {signature}",
            f"return {_listed([f'%made#{at}' for at in range(len(results))])} : {_listed(results)}",
            "}}",
        ]
    )


def _shape_lines(name: str, shape: Sequence[int | Size], call: xla_ffi.CustomCall, types: list[str]) -> list[str]:
    lines, parts = [], [f"{name}_{axis}" for axis in range(len(shape))]
    for part, size in zip(parts, shape, strict=True):
        if isinstance(size, Size):
            at = call.position(size.array)
            measure = f"stablehlo.get_dimension_size %operand{at}, dim = {size.axis} : ({types[at]}) -> tensor<i32>"
            lines += [f"{part}_ = {measure}", f"{part} = stablehlo.reshape {part}_ : (tensor<i32>) -> tensor<1xi32>"]
        else:
            lines.append(f"{part} = stablehlo.constant dense<{size}> : tensor<1xi32>")
    signature = f"({_listed(['tensor<1xi32>'] * len(parts))}) -> tensor<{len(parts)}xi32>"
    return [*lines, f"{name} = stablehlo.concatenate {_listed(parts)}, dim = 0 : {signature}"]


def _known(shape: Sequence[Any]) -> list[int | None]:
    return [None if isinstance(size, Size) else size for size in shape]


def _type(shape: Sequence[Any], dtype: str) -> str:
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in _known(shape))}{_ELEMENTS[dtype]}>"


def _layouts(ranks: list[int]) -> str:
    """Row-major layouts for arrays of these ranks, which XLA is otherwise free not to choose."""
    return f"[{_listed([f'dense<{list(reversed(range(rank)))}> : tensor<{rank}xindex>' for rank in ranks])}]"


def _alias(operand: int, result: int, results: int) -> str:
    indices = f"output_tuple_indices = {[result] if results > 1 else []}, operand_index = {operand}"
    return f"#stablehlo.output_operand_alias<{indices}, operand_tuple_indices = []>"


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
