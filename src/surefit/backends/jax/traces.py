"""Traces that are run again without running the script's Python again, which could then find other values."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from surefit.compat.hooks import Function


def portable_jit(function: Function) -> Function:
    """A function from the arguments of `function` to its trace for them. JAX caches it as it does under `python`.

    The devices are left out of the arguments' types. So a trace fails only as it would on one, and can be run on any.
    """

    def own(*arguments: Any) -> Any:  # JAX keeps the traces with the function, and these are to be new
        return function(*arguments)

    own.__name__ = getattr(function, "__name__", "step")
    jitted = jax.jit(own)
    return lambda *arguments: jitted.trace(*jax.tree.map(_without_devices, arguments))


def _without_devices(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=jax.typeof(array).weak_type)


def replay(traced: Any, *arguments: Any) -> Any:
    """What the traced function gives for `arguments`."""
    results = jaxpr_as_fun(traced.jaxpr)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


def calls_python(traced: Any) -> bool:
    """Whether the program has a host callback, such as `jax.pure_callback`, `io_callback` or `jax.debug.callback`."""
    return any(equation.primitive.name.endswith("callback") for equation in _equations(traced.jaxpr, set()))


def scatters_by_other_than_int32(traced: Any) -> bool:
    """Whether a scatter has missed `batches.hook_scatter`, as one has that JAX traced before Surefit was on."""
    scatters = (one for one in _equations(traced.jaxpr, set()) if one.primitive.name.startswith("scatter"))
    return any(scatter.invars[1].aval.dtype != "int32" for scatter in scatters)


def _equations(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(jaxpr))
    for equation in jaxpr.eqns:
        yield equation
        for parameter in equation.params.values():
            for part in parameter if isinstance(parameter, tuple | list) else (parameter,):
                if hasattr(part, "eqns") and id(part) not in seen:
                    yield from _equations(part, seen)
