"""A launch as one of XLA's custom calls, for JAX and for TensorFlow.

Its one attribute holds the kernel's words. Addresses and open sizes are known only at run time, so a negative word `w`
refers to buffer `~w // 8`, counting operands and then results: to its address if `~w % 8` is 0, and otherwise to the
length of axis `~w % 8 - 1`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from surefit.bridges.arguments import Counters, Result, Size, is_array

WORDS_A_BUFFER = 8


@dataclass(frozen=True)
class CustomCall:
    """The buffers and the words of one launch."""

    operands: list[Any]
    results: list[Result]
    aliases: dict[int, int]
    """Maps an operand's position to that of the result that takes its memory. XLA copies an operand still in use."""
    words: list[int]

    def position(self, array: Any) -> int:
        return next(at for at, operand in enumerate(self.operands) if operand is array)


def custom_call(fields: Sequence[Any], zeros: Callable[[int], Any]) -> CustomCall:
    """Describes a launch as a custom call. `zeros` makes that many 32-bit integers."""
    fields = [Result.like(zeros(one.count), overwrite=True) if isinstance(one, Counters) else one for one in fields]
    results = [field for field in fields if isinstance(field, Result)]
    given = [*filter(is_array, fields), *(one.overwrites for one in results if one.overwrites is not None)]
    operands = list({id(array): array for array in given}.values())
    positions = {id(buffer): at for at, buffer in enumerate([*operands, *results])}

    def word(field: Any) -> int:
        if isinstance(field, Size):
            return ~(positions[id(field.array)] * WORDS_A_BUFFER + field.axis + 1)
        return ~(positions[id(field)] * WORDS_A_BUFFER) if id(field) in positions else field or 0

    aliases = {positions[id(one.overwrites)]: at for at, one in enumerate(results) if one.overwrites is not None}
    return CustomCall(operands, results, aliases, [word(field) for field in fields])
