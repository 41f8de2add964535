"""An error inside a call reaches the script as it is, and leaves the weights usable."""

import signal
import traceback

import keras
import numpy as np
import pytest
from models import X, Y, small_model, trained
from support import assert_same, surefit_on

pytestmark = pytest.mark.gpu_too

WRONG = X[:, :3]
WRONG_CALLS = {
    "fit": lambda model: model.fit(WRONG, Y, verbose=0),
    "evaluate": lambda model: model.evaluate(WRONG, Y, verbose=0),
    "predict": lambda model: model.predict(WRONG, verbose=0),
    "train_on_batch": lambda model: model.train_on_batch(WRONG, Y),
    "predict_on_batch": lambda model: model.predict_on_batch(WRONG),
}


@pytest.mark.parametrize("devices", [1, 3])
def test_a_wrong_shape_changes_nothing(devices):
    with surefit_on(devices) as report:
        model = small_model(optimizer="adam")
        model.train_on_batch(X, Y)
        before = model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]
        for call in WRONG_CALLS.values():
            with pytest.raises(ValueError, match="shape"):
                call(model)
            assert_same((model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]), before, 0)
        assert np.isfinite(model.train_on_batch(X, Y)).all()
    assert report.codes == []


def test_a_bad_batch_keeps_the_steps_before_it():
    def weights_after(*batches):
        keras.utils.set_random_seed(0)
        model = small_model()
        try:
            model.fit(iter(batch for batch in batches), steps_per_epoch=len(batches), verbose=0)
        except ValueError:
            return model.get_weights(), "failed"
        return model.get_weights(), "finished"

    expected, _ = weights_after(*[(X, Y)] * 3)
    with surefit_on(3):
        actual, outcome = weights_after(*[(X, Y)] * 3, (WRONG, Y))
    assert outcome == "failed"
    assert_same(actual, expected)


@pytest.mark.parametrize("hook", ["on_predict_batch_begin", "on_predict_batch_end"])
def test_a_callback_that_raises_in_predict(hook):
    callback = keras.callbacks.Callback()
    setattr(callback, hook, lambda batch, logs=None: 1 / (batch - 1))
    with surefit_on(3):
        model = small_model()
        before = model.get_weights()
        with pytest.raises(ZeroDivisionError) as caught:
            model.predict(X, batch_size=10, callbacks=[callback], verbose=0)
        assert_same(model.get_weights(), before, 0)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert not [frame for frame in frames if "/src/surefit/" in frame.filename]


def test_ctrl_c_during_a_step_waits_for_the_new_weights(monkeypatch):
    from surefit.compat import keras_jax

    def interrupt_before_the_handover(model, state):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        keras_jax.update_state(model, state)

    def arm(batch, logs):
        if batch == 1:
            monkeypatch.setattr(keras_jax, "update_state", interrupt_before_the_handover)

    keras.utils.set_random_seed(0)
    _, expected = trained(small_model(), X[:15], Y[:15], batch_size=5, shuffle=False)
    handler = signal.getsignal(signal.SIGINT)
    with surefit_on(3):
        keras.utils.set_random_seed(0)
        model = small_model()
        with pytest.raises(KeyboardInterrupt):
            trained(
                model, batch_size=5, shuffle=False, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=arm)]
            )
    assert_same(model.get_weights(), expected)
    assert signal.getsignal(signal.SIGINT) is handler
