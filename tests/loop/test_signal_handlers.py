"""An exception from the script's signal handler reaches the script, wherever the signal arrives."""

import contextlib
import signal

import keras
import pytest
from models import X, Y, small_model
from support import surefit_on

from surefit.compat import hooks
from surefit.compat.switching import turn_on
from surefit.protocol.journal import Journal

pytestmark = pytest.mark.backends("jax", "tensorflow", "torch")


def time_is_up(number, frame):
    raise TimeoutError("time is up")


@pytest.fixture(autouse=True)
def handler_taken_back():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


def as_surefits(source):
    """The function `run` of `source`, as if a module of Surefit held it."""
    module = {"__name__": "surefit.part", "signal": signal, "contextlib": contextlib}
    exec(source, module)
    return module["run"]


RECOVERING = "def run(*_):\n    with contextlib.suppress({}):\n        signal.raise_signal(signal.SIGUSR1)"


@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
@pytest.mark.parametrize("is_set_first", [True, False])
def test_it_passes_code_that_recovers_from_faults(caught, is_set_first):
    epochs = []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epochs.append(epoch), on_epoch_end=as_surefits(RECOVERING.format(caught))
    )
    if is_set_first:
        signal.signal(signal.SIGUSR1, time_is_up)
    with surefit_on(1) as report:
        if not is_set_first:
            signal.signal(signal.SIGUSR1, time_is_up)
        assert signal.getsignal(signal.SIGUSR1) is time_is_up
        model = small_model()
        with pytest.raises(TimeoutError, match="time is up"):
            model.fit(X, Y, len(X), epochs=3, verbose=0, callbacks=[callback])
        model.evaluate(X, Y, len(X), verbose=0)
    assert (epochs, report.codes) == ([0], [])
    assert signal.getsignal(signal.SIGUSR1) is time_is_up


def test_a_callback_still_catches_its_own():
    caught = []

    def with_a_time_limit(epoch, logs):
        before = signal.signal(signal.SIGUSR1, time_is_up)
        try:
            signal.raise_signal(signal.SIGUSR1)
        except TimeoutError:
            caught.append(epoch)
        assert signal.signal(signal.SIGUSR1, before) is time_is_up

    with surefit_on(1):
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=with_a_time_limit)]
        small_model().fit(X, Y, len(X), epochs=2, verbose=0, callbacks=callbacks)
    assert caught == [0, 1]


def test_it_is_not_taken_for_a_part_that_fails_to_turn_on():
    journal = Journal(None, [])
    with surefit_on(1), pytest.raises(TimeoutError):
        signal.signal(signal.SIGUSR1, time_is_up)
        turn_on("a part", lambda: signal.raise_signal(signal.SIGUSR1) or hooks.install({}), journal)
    assert not journal.findings
