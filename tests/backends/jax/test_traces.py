"""The script's Python is traced as often as under `python`, with the same shapes and in the same order."""

import jax
import keras
import numpy as np
import pytest
from models import X, Y, small_model, trained
from support import assert_exact, surefit_on


class Drawing(keras.Layer):
    """Notes the rows of each trace, and draws a constant in it."""

    def __init__(self, then=lambda x: x):
        super().__init__()
        self.rows, self.then = np.array([]), then

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.rows = np.append(self.rows, x.shape[0] if isinstance(x.shape[0], int) else -1)
        return self.then(x + np.random.rand())


def pinned(x):
    return jax.lax.with_sharding_constraint(x, jax.sharding.SingleDeviceSharding(jax.devices()[0]))


def calling_back(x):
    jax.debug.callback(lambda rows: None, x)
    return x


@pytest.mark.parametrize(
    ("then", "findings"),
    [
        (lambda x: x, []),
        (lambda x: pinned(x) if x.shape[0] == 3 else x, ["step-on-one-device"]),
        (calling_back, ["step-on-one-device"]),
    ],
    ids=["fused and padded", "the last batch needs one device", "host callback"],
)
def test_a_fit_on_several_devices(monkeypatch, then, findings):
    def work():
        model = small_model(drawing := Drawing(then))
        return trained(model, batch_size=5, epochs=2), drawing.rows, np.random.rand()

    monkeypatch.setenv("SUREFIT_FUSE_STEPS", "4")
    assert_exact(work, 3, findings, tolerated=["steps-not-fused"])


def test_an_eager_step_with_the_scripts_code_stays_on_one_device():
    with surefit_on(3) as report:
        small_model(Drawing(), run_eagerly=True).predict_on_batch(X)
    assert (report.codes, len(report["devices"])) == (["step-on-one-device"], 1)


def test_the_scripts_own_error_is_not_tried_again():
    def work():
        model = small_model(drawing := Drawing(lambda x: [x][x.shape[0] == 3]))
        with pytest.raises(IndexError):
            trained(model)
        return model.get_weights(), drawing.rows

    assert_exact(work)


class Recurring(Drawing):
    def __init__(self, use):
        super().__init__(lambda x: use(self.inner, x[..., None]))
        self.inner = keras.layers.GRU(4)
        self.inner.build((None, 4, 1))


USES = {
    "second derivative": lambda inner, x: jax.grad(lambda x: jax.jit(lambda x: inner(x))(x).sum())(x)[..., 0],
    "forward mode": lambda inner, x: jax.jvp(inner, (x,), (x,))[1],
}


@pytest.mark.parametrize("use", [pytest.param("second derivative", marks=pytest.mark.thorough), "forward mode"])
def test_a_layer_that_can_not_use_its_kernel_costs_no_trace(kernels, use):
    def work():
        model = small_model(drawing := Recurring(USES[use]))
        return model.train_on_batch(X, Y), drawing.rows

    assert_exact(work, findings=["kernel-step-failed"])


def test_the_scripts_own_error_is_not_blamed_on_a_kernel(kernels):
    def work():
        model = small_model(drawing := Recurring(lambda inner, x: inner(x) @ x[0].T))
        with pytest.raises(TypeError, match="contracting"):
            model.predict_on_batch(X)
        return drawing.rows

    assert assert_exact(work, 1).paths == ["fused"]


def test_the_steps_of_one_call_read_and_trace_in_turn():
    def work():
        batches = ((X[:rows] + np.random.rand(), Y[:rows]) for rows in [4, 4, 4, 4, 4])
        return trained(small_model(Drawing(), steps_per_execution=4), batches, None, None)

    assert_exact(work)


def test_a_generator_may_refill_its_array():
    def work():
        def batches():
            x = np.empty((6, 5), "float32")
            for start in range(16):
                x[:] = X[start : start + 6]
                yield x if refills and start > 1 else x.copy(), Y[:6]

        refills = next(runs)
        return trained(small_model(), batches(), None, None)

    runs = iter([False, True])  # stock may use the array in place, if it happens to be aligned
    assert_exact(work)
