"""BatchNormalization treats rows apart once it has the whole batch's moments, which follow from the pieces' own."""

from collections.abc import Callable
from typing import Any


def merge_moments(counts: Any, means: Any, variances: Any, add_up: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Returns the whole batch's mean and variance. Given those, BatchNormalization treats rows apart.

    Each operand has one entry a piece along its first axis, which `add_up` sums. All counts may be zero.
    """
    shares = counts / (add_up(counts) + 1e-30)
    mean = add_up(shares * means)
    deviations = means - mean
    return mean, add_up(shares * (variances + deviations * deviations))
