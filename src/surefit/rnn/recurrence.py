"""A recurrence described without Keras: what the kernels and the reference both compute."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefit.rnn.tuples import filled, flatten, rebuild

ACTIVATIONS = (
    *("tanh", "sigmoid", "hard_sigmoid", "softsign", "linear"),
    *("relu", "relu6", "leaky_relu", "elu", "selu", "softplus", "silu", "gelu"),
)
DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Cell:
    """What the launcher must know of a cell in kernels/cells.h."""

    title: str
    gates: int
    states: int
    last_product_is_apart: bool = False
    """Whether the last gate's recurrent product has its own bias and gradient."""
    last_gate_is_late: bool = False
    """Whether the last gate multiplies something that the other gates make, in place of the state."""

    @property
    def has_extra(self) -> bool:
        return self.last_product_is_apart or self.last_gate_is_late


CELLS = {
    "simple": Cell("SimpleRNN", gates=1, states=1),
    "gru": Cell("GRU", gates=3, states=1, last_product_is_apart=True),
    "gru_reset_before": Cell("GRU", gates=3, states=1, last_gate_is_late=True),
    "lstm": Cell("LSTM", gates=4, states=2),
}


@dataclass(frozen=True)
class Recurrence:
    """A cell and the options that a kernel may be specialised on. Rows, steps, direction and mask come at run time."""

    cell: str
    units: int
    activation: str = "tanh"
    recurrent_activation: str = "sigmoid"
    dtype: str = "float32"
    recurrent_dropout: bool = False
    zero_is_positive: bool = True
    """Which slope leaky_relu has at zero. JAX and torch differ, and unmasked padding lands exactly there."""

    def __str__(self) -> str:
        remarks = {
            "reset_after=False": CELLS[self.cell].last_gate_is_late,
            self.activation: self.activation != Recurrence.activation,
            f"{self.recurrent_activation} gates": self.recurrent_activation != Recurrence.recurrent_activation,
            self.dtype: self.dtype != Recurrence.dtype,
            "recurrent dropout": self.recurrent_dropout,
        }
        details = [str(self.units), *(remark for remark, applies in remarks.items() if applies)]
        return f"{CELLS[self.cell].title}({', '.join(details)})"


class Operands(NamedTuple):
    """One direction's arrays. All of them, and the sequences, have the recurrence's dtype."""

    kernel: Any
    """[F, G * H]"""
    bias: Any
    """[G * H], or None."""
    recurrent_kernel: Any
    """[H, G * H]"""
    recurrent_bias: Any
    """[G * H], in a cell whose last product is apart, or None."""
    input_dropout: Any
    """[B, 1 or G, F]: what all gates, or each, multiply the input by, or None."""
    state_dropout: Any
    """[B, G, H]: what each gate multiplies the state by, or None."""
    initial: tuple[Any, ...]
    """[B, H] for each state."""

    @property
    def weights(self) -> tuple[Any, ...]:
        """The arrays that have no rows."""
        return self[:4]

    def without_weights(self) -> "Operands":
        return self._replace(kernel=None, bias=None, recurrent_kernel=None, recurrent_bias=None)


class Inputs(NamedTuple):
    """The arrays that one launch reads."""

    sequences: Any
    """[B, T, F]"""
    mask: Any
    """[B, T], true where a step counts, or None."""
    directions: tuple[Operands, ...]

    def map(self, on_rows: Callable[[Any], Any], on_weight: Callable[[Any], Any] = lambda weight: weight) -> "Inputs":
        """Returns the inputs with `on_rows` applied to each array that has rows, and `on_weight` to each weight."""

        def each(function: Callable[[Any], Any], arrays: tuple[Any, ...]) -> Any:
            return rebuild(arrays, (None if array is None else function(array) for array in flatten(arrays)))

        sequences, mask = each(on_rows, (self.sequences, self.mask))
        parts = [(*each(on_weight, own.weights), *each(on_rows, own[len(own.weights) :])) for own in self.directions]
        return Inputs(sequences, mask, tuple(Operands(*own) for own in parts))

    def differentiable(self) -> "Inputs":
        """Returns the inputs with None for the masks, as the gradients have it."""
        directions = (own._replace(input_dropout=None, state_dropout=None) for own in self.directions)
        return Inputs(self.sequences, None, tuple(directions))

    def with_arrays(self, arrays: Iterable[Any]) -> "Inputs":
        """Returns the inputs with `arrays` in place of those that are `differentiable`."""
        pairs = zip(flatten(filled(self.differentiable(), arrays)), flatten(self), strict=True)
        replaced: Inputs = rebuild(self, (old if new is None else new for new, old in pairs))
        return replaced


class Results(NamedTuple):
    """One direction's results."""

    outputs: Any
    """[B, T, H] in time order, or None if not asked for. A masked step repeats the state."""
    final: tuple[Any, ...]
