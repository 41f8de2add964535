"""Nested tuples, named or not, as flat lists. Keras's trees are too slow to use in each of torch's steps."""

from collections.abc import Iterable, Iterator
from typing import Any


def flatten(nested: Any) -> list[Any]:
    """Lists the leaves. None is a leaf like any other."""
    if not isinstance(nested, tuple):
        return [nested]
    leaves = []
    for part in nested:  # a call for each leaf would be a good part of a small step on torch
        if isinstance(part, tuple):
            leaves += flatten(part)
        else:
            leaves.append(part)
    return leaves


def rebuild(like: Any, leaves: Iterator[Any]) -> Any:
    """The next of `leaves`, nested as `like` is."""
    if not isinstance(like, tuple):
        return next(leaves)
    parts = [rebuild(part, leaves) if isinstance(part, tuple) else next(leaves) for part in like]
    return tuple.__new__(type(like), parts)


def present(nested: Any) -> list[Any]:
    """The leaves that aren't None."""
    return [leaf for leaf in flatten(nested) if leaf is not None]


def filled(like: Any, leaves: Iterable[Any]) -> Any:
    """Puts `leaves` where `like` has a leaf that isn't None: the reverse of `present`."""
    remaining = iter(leaves)
    return rebuild(like, (None if leaf is None else next(remaining) for leaf in flatten(like)))
