"""What differs between the frameworks that launch kernels. Each `*_op.py` provides all of it."""

import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from threading import Thread
from typing import Any, Protocol, TypeVar, cast

from surefit.bridges.arguments import Kernel, Launch
from surefit.rnn.place import Place
from surefit.rnn.plan import KernelCall
from surefit.rnn.recurrence import Inputs, Results

Result = TypeVar("Result")


class Framework(Protocol):
    """JAX, TensorFlow or torch, as the kernels need it."""

    NAME: str
    """Keras's name for the framework."""
    VERSION: str

    def place(self, devices: Sequence[Any]) -> Place: ...

    def register(self, kernel: Kernel) -> Launch: ...

    def is_compiling(self) -> bool:
        """Whether a compiler is reading the Python code, which must then stay as stock as it can."""

    def why_unfit(self, sequences: Any) -> str | None:
        """Why no kernel can take this input here and now."""

    def recur(self, call: KernelCall, inputs: Inputs, on_fallback: Callable[[Exception], None]) -> list[Results]:
        """Runs all steps of every direction, differentiably."""

    def keep_process_to(self, place: Place) -> None:
        """Limits the self-test's own process to the first device of `place`, and to little of its memory."""

    def computing_on(self, place: Place, exactly: bool) -> AbstractContextManager[Any]:
        """A scope that computes on the first device of `place`; `exactly` rules out TF32."""

    def with_gradients(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """Makes `function(arrays, ...)` give its results without and with a tape, and the arrays' gradients.

        They are the gradients of the sum of `result ** 2 / 2 + result`.
        """

    def one_pass(self, layer: Any, sequences: Any, mask: Any, trains: bool, jit: bool) -> Callable[[], object]:
        """Returns a function to time, which runs a Keras layer as a step would, and waits for it."""


def load_framework(name: str) -> Framework:
    return cast(Framework, importlib.import_module(f"{__package__}.{name}_op"))


def run_in_new_thread(work: Callable[[], Result]) -> Result:
    """Does `work` in a new thread, which is in none of this one's traces, tapes, modes and scopes.

    Keras numbers layers by thread too, so the names of the script's later layers stay as they would be.
    """
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=run, name="surefit-kernels", daemon=True)  # so that Ctrl-C needn't wait for it
    thread.start()
    thread.join()
    return outcome.result()
