"""Lets one ordinary step run on variables that the script's own MirroredStrategy has copied to each device.

The step works on the first copies, and ends by passing what it wrote to the others. The strategy itself is untouched,
so the script's own `strategy.run` finds what it would after stock Keras's steps.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from surefit.compat import tensorflow_distribute as distribute
from surefit.compat.hooks import Function, Hook, Target

_written: ContextVar[dict[int, Any] | None] = ContextVar("surefit_written_variables", default=None)


@contextlib.contextmanager
def _recording_writes(written: dict[int, Any] | None) -> Iterator[None]:
    token = _written.set(written)
    try:
        yield
    finally:
        _written.reset(token)


@contextlib.contextmanager
def as_one_device(strategy: Any) -> Iterator[None]:
    def create_mirrored(next_creator: Function, **options: Any) -> Any:
        # Within a trace, the other copies' initializers can't be lifted out of the graph that made the first one.
        eagerly = tf.init_scope if callable(options.get("initial_value")) else contextlib.nullcontext
        with eagerly(), _recording_writes(None), distribute.scope_of(strategy):
            return next_creator(**options)

    written: dict[int, Any] = {}
    with contextlib.ExitStack() as scopes:
        if strategy:
            scopes.enter_context(strategy.scope())
            scopes.enter_context(tf.variable_creator_scope(create_mirrored))
        with distribute.scope_of(None), _recording_writes(written):
            yield
    for variable in written.values():
        _sync_copies(variable)


def _sync_copies(variable: Any) -> None:
    first, *others = distribute.copies(variable)
    is_synced_on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    is_a_sum_of_copies = is_synced_on_read and variable.aggregation == tf.VariableAggregation.SUM
    for other in () if is_a_sum_of_copies else others:
        other.assign(first)


def _hook_write(original: Function) -> Function:
    def write(variable: Any, *arguments: Any, **keywords: Any) -> Any:
        if (written := _written.get()) is not None:
            written[id(variable)] = variable
        return original(variable, *arguments, **keywords)

    return write


def _hook_update(original: Function) -> Function:
    """Updates only the first copy. An optimizer keeps the strategy that it was made under, and would update each."""

    def update(extended: Any, variable: Any, *arguments: Any, **keywords: Any) -> Any:
        if (written := _written.get()) is not None:
            extended, written[id(variable)] = distribute.default_strategy().extended, variable
        return original(extended, variable, *arguments, **keywords)

    return update


def _hook_colocate(original: Function) -> Function:
    """Gives an optimizer that is built during a step mirrored variables, like the ones that it updates."""

    @contextlib.contextmanager
    def in_its_scope(extended: Any, variable: Any) -> Iterator[None]:
        with distribute.scope_of(distribute.strategy_of(extended)), original(extended, variable):
            yield

    def colocate(extended: Any, variable: Any) -> Any:
        is_ours = _written.get() is not None and extended is not distribute.default_strategy().extended
        return (in_its_scope if is_ours else original)(extended, variable)

    return colocate


HOOKS: dict[Target, Hook] = {
    distribute.FIRST_COPY_ONLY: lambda original: lambda: _written.get() is not None or original(),
    distribute.UPDATE: _hook_update,
    distribute.COLOCATE: _hook_colocate,
    **dict.fromkeys(distribute.WRITES, _hook_write),
}
