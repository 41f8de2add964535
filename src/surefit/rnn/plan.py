"""What a device's kernels offer the frameworks: one layer, forward and backward, on the rows of one device.

cpu_plan.py and gpu_plan.py each provide a `Plan`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from surefit.bridges.arguments import Kernel, Launch, check_dtypes
from surefit.rnn.recurrence import Inputs, Recurrence, Results
from surefit.rnn.tuples import flatten, rebuild

KERNEL_NAMES = ("forward", "backward")


class Wanted(NamedTuple):
    """Which gradients are needed, besides those of the initial states."""

    sequences: bool = True
    weights: bool = True


class Plan(Protocol):
    """How a recurrence is laid out on a device. `xp` is the framework's counterpart of NumPy."""

    @property
    def recurrence(self) -> Recurrence: ...

    @property
    def layout(self) -> str:
        """The name that tells it from the device's other plans for this recurrence, such as "on 4 threads"."""

    def source(self) -> str: ...

    def load(self, device: Any, image: bytes, name: str) -> Kernel: ...

    def for_self_test(self) -> tuple["Plan", int, int]:
        """A plan with the same source, and the rows and steps that take it through all its cases."""

    def forward(self, xp: Any, call: "KernelCall", inputs: Inputs, save: bool) -> tuple[list[Results], Any]:
        """Each direction's results, and nested arrays for `backward` whose first axis is as long as the batch."""

    def backward(
        self, xp: Any, call: "KernelCall", inputs: Inputs, saved: Any, d_results: Sequence[Results], wanted: Wanted
    ) -> Inputs:
        """The gradients of `inputs`. None stands for zeros, here and in `d_results`."""


@dataclass(frozen=True)
class Kernels:
    """A plan whose kernels are loaded, and registered with the framework."""

    plan: Plan
    forward: Launch
    backward: Launch


@dataclass(frozen=True)
class KernelCall:
    """The static part of one launch."""

    kernels: Kernels
    go_backwards: tuple[bool, ...]
    """Whether each of one or two directions runs backwards."""
    return_sequences: bool
    rows: Any = None
    """JAX's sharding of the rows, if there are several devices."""
    may_overwrite: bool = False
    """Whether `backward` may overwrite what was saved, because the framework copies it if it is still needed."""
    may_be_differentiated: bool = True
    """Whether a gradient is expected, which TensorFlow can't tell. An unexpected one repeats the forward pass."""


def source_of(recurrence: Recurrence, files: Sequence[str], **constants: object) -> str:
    """The files of kernels/, after the constants that they use."""
    constants |= {
        "CELL": recurrence.cell,
        "ACTIVATION": recurrence.activation,
        "RECURRENT_ACTIVATION": recurrence.recurrent_activation,
        "ZERO_IS_POSITIVE": int(recurrence.zero_is_positive),
    }
    for prefix, name in (("", recurrence.activation), ("GATE_", recurrence.recurrent_activation)):
        # Half precision would round a value near 1 so coarsely that little of its slope is left.
        keeps_value = name in ("tanh", "sigmoid") and recurrence.dtype == "float32"
        constants[f"{prefix}KEEPS_VALUE"] = int(keeps_value)
        constants[f"{prefix}FROM_KEPT"] = f"{'from_value' if keeps_value else 'activations'}::{name}"
    texts = [(Path(__file__).with_name("kernels") / name).read_text(encoding="utf-8") for name in files]
    return "\n".join([*(f"#define {name} {value}" for name, value in constants.items()), *texts])


def run_launch(launch: Launch, dtype: str, fields: tuple[Any, ...], wanted: Any) -> Any:
    """Launches with the nested `fields`, and gives `wanted` with an array in place of each of their `Result`s."""
    flat = flatten(fields)
    check_dtypes(flat, dtype)
    made = launch(flat)
    return rebuild(wanted, (made.get(result) for result in flatten(wanted)))
