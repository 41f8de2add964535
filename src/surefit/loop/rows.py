"""How a backend tells the summary how many rows each device has computed."""

import itertools
from collections.abc import Sequence
from typing import Any

from surefit.loop.call import current_call


def rows_in(batch: Any) -> int:
    """The first size of the batch's first array that has one. A batch of scalars is one row."""
    waiting = [batch]
    while waiting:  # Keras's `flatten` would take much of a small step's time
        part = waiting.pop()
        if isinstance(part, list | tuple | dict):
            waiting += reversed(part.values() if isinstance(part, dict) else part)
        elif len(getattr(part, "shape", ())):
            return int(part.shape[0] or 0)
    return 1


def count_rows(rows: Sequence[int], steps: int = 1) -> None:
    """Adds `steps` steps, in each of which this process's devices, in their order, have computed that many `rows`."""
    if call := current_call():
        call.rows = [old + new * steps for old, new in itertools.zip_longest(call.rows, rows, fillvalue=0)]


def keep_share(own: int, whole: int) -> None:
    """Says that of the present step's rows, this process computes only `own` of every `whole`."""
    if call := current_call():
        call.share = own / whole
