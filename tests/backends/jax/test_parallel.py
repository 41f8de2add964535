"""Rows are really shared out, in whatever way the script sets up and uses its model."""

import concurrent.futures
import math

import jax
import keras
import pytest
from keras.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel
from models import X, Y, small_model, trained
from support import assert_exact, assert_same, device_count, needs_keras, normal, surefit_on


class Witness(keras.Layer):
    """Records among how many devices the compiler has split the rows."""

    def __init__(self):
        super().__init__()
        self.splits = set()

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        many = math.lcm(*range(1, 9))
        jax.debug.inspect_array_sharding(x, callback=lambda it: self.splits.add(many // it.shard_shape((many, 4))[0]))
        return x


@pytest.mark.gpu_too
@pytest.mark.parametrize(("devices", "rows"), [(2, 22), (3, 23), (8, 21)])
def test_every_kind_of_step_is_shared_out(devices, rows):
    with surefit_on(devices):
        model = small_model(witness := Witness())
        for call, data in [(model.fit, (X, Y)), (model.test_on_batch, (X, Y)), (model.predict, (X,))]:
            witness.splits.clear()
            call(*(array[:rows] for array in data))
            assert witness.splits == {device_count(devices)}


def test_off_parallel_leaves_one_device():
    with surefit_on(3, off="parallel") as report:
        trained(small_model(witness := Witness()), batch_size=32)
    assert (witness.splits, report["devices"]) == ({1}, ["cpu:0"])


def test_it_survives_clear_session_and_other_threads():
    def work():
        keras.backend.clear_session()
        trained(small_model(witness := Witness()), batch_size=32)
        return witness.splits

    with surefit_on(3), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert work() == pool.submit(work).result() == {3}


def test_a_model_from_before_enable_is_shared_out_and_works_after_disable():
    model = small_model(witness := Witness())
    before = model.predict_on_batch(X)
    with surefit_on(3):
        during = model.predict_on_batch(X)
        assert witness.splits == {1, 3}
    witness.splits.clear()
    assert_same([during, model.predict_on_batch(X)], [before, before])
    assert witness.splits == {1}


@pytest.mark.parametrize("built", [True, False])
def test_the_scripts_own_data_parallel_takes_any_batch(built):
    def work(*middle):
        keras.utils.set_random_seed(0)
        model = small_model(*middle, built=built)
        return model.train_on_batch(X[:7], Y[:7]), trained(model, validation_data=(X[:1], Y[:1])), model.predict(X)

    expected = work()
    with surefit_on(8) as report, DataParallel(devices=jax.devices()[2:6]).scope():
        actual = work(witness := Witness())
    assert_same(actual, expected)
    assert 4 in witness.splits
    assert (report["devices"], report.codes) == (["cpu:2", "cpu:3", "cpu:4", "cpu:5"], [])


def test_model_parallel_is_left_alone():
    layouts = LayoutMap(DeviceMesh((2, 2), ("batch", "model"), jax.devices()[:4]))
    layouts[".*dense.*kernel"] = (None, "model")

    def work():
        keras.utils.set_random_seed(0)
        with ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
            model = small_model()
            return trained(model, X[:20], Y[:20]), model.layers[0].kernel.value.sharding

    expected, stock_sharding = work()
    with surefit_on(4) as report:
        actual, sharding = work()
    assert_same(actual, expected, tolerance=0)
    assert sharding == stock_sharding
    assert "ModelParallel" in report.finding("distribution-left-alone")["evidence"]


@pytest.mark.parametrize(
    "options", [pytest.param({"run_eagerly": True}, marks=pytest.mark.thorough), {"jit_compile": False}]
)
def test_a_step_that_is_not_jitted_runs_whole_and_says_so(options):
    assert_exact(lambda: trained(small_model(**options), X[:7], Y[:7], epochs=2), findings=["batch-not-shared"])


@pytest.mark.gpu_too
def test_a_custom_train_step_sees_the_true_batch():
    class CountingRows(keras.Sequential):
        def train_step(self, state, data):
            logs, state = super().train_step(state, data)
            return {**logs, "rows": len(data[0]), "largest": data[0].max()}, state

    def work():
        model = CountingRows([keras.Input((5,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        return model.train_on_batch(X, Y, return_dict=True)

    assert_exact(work)


@pytest.mark.gpu_too
@needs_keras(3, 12)
def test_stateful_layers_carry_each_rows_state():
    def work():
        stateful = keras.layers.LSTM(3, stateful=True, use_cudnn=False)
        model = keras.Sequential([keras.Input((4, 2), batch_size=5), stateful])
        model.compile("sgd", "mse")
        results = [trained(model, normal(10, 4, 2), normal(10, 3), 5, shuffle=False), model.predict(normal(5, 4, 2))]
        stateful.reset_state()
        return results, model.predict(normal(5, 4, 2))

    assert_exact(work)


@pytest.mark.gpu_too
@needs_keras(3, 12)
def test_the_scripts_own_code_between_and_inside_calls_sees_ordinary_weights():
    def work():
        model, seen = small_model(), []

        def meddle(batch, logs):
            seen.append(callback.model.predict(X[:4], verbose=0))
            callback.model.set_weights([0.9 * weight for weight in callback.model.get_weights()])

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=meddle)
        trained(model, callbacks=[callback])
        committed = jax.device_put(X, jax.devices()[0])
        return seen, model(committed), jax.grad(lambda x: model(x).sum())(committed)

    assert_exact(work)


@pytest.mark.gpu_too
def test_models_that_share_layers_train_in_turns():
    def work():
        critic = small_model()
        whole = keras.Sequential([keras.Input((5,)), keras.layers.Dense(5), critic])
        whole.compile("sgd", "mse")
        return [model.train_on_batch(X, Y) for model in [critic, whole] * 3], whole.get_weights()

    assert_exact(work)


@pytest.mark.parametrize("steps_per_execution", [1, 400])
def test_hundreds_of_queued_steps_do_not_hang(steps_per_execution):
    x = normal(399 * 5, 5)
    with surefit_on(4):
        model = small_model(steps_per_execution=steps_per_execution)
        model.fit(x, x[:, :2], batch_size=5, verbose=0)
    assert model.optimizer.iterations.numpy() == 399


def test_a_step_that_only_works_on_one_device_moves_there():
    class Pinned(keras.layers.Identity):
        def call(self, x):
            return jax.lax.with_sharding_constraint(x, jax.sharding.SingleDeviceSharding(jax.devices()[0]))

    def work():
        keras.utils.set_random_seed(0)
        return trained(small_model(Pinned()), epochs=2)

    expected = work()
    with surefit_on(3) as report:
        assert_same(work(), expected)
    assert set(report.codes) == {"step-on-one-device"}


@pytest.mark.thorough
def test_threads_that_each_train_a_model_do_not_hang():
    x, y = normal(900, 5), normal(900, 2)
    with surefit_on(2), concurrent.futures.ThreadPoolExecutor(6) as pool:
        fits = pool.map(lambda model: trained(model, x, y, 6, epochs=2)[0], [small_model() for _ in range(6)])
        assert [len(history["loss"]) for history in fits] == [2] * 6


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, predicted: keras.ops.median(keras.ops.abs(y - predicted), axis=-1),
        lambda y, predicted: predicted.mean(0)[(y > 0).astype("uint8")],
        lambda y, predicted: predicted.mean(0).at[(y > 0).astype("uint32") << 31].get(mode="fill", fill_value=1),
    ],
    ids=["sorted", "small indices", "out of bounds"],
)
def test_a_gradient_that_scatters_by_other_indices_than_int32(loss):
    def work():
        model = small_model()
        model.compile("sgd", loss)
        jax.clear_caches()  # they hold the parts of the stock step
        return trained(model)

    assert_exact(work)


def test_such_a_scatter_that_was_traced_before_surefit_was_on_stays_on_one_device():
    loss = jax.jit(lambda y, predicted: predicted.mean(0).at[(y > 0).astype("uint8")].add(y))

    def work():
        model = small_model()
        model.compile("sgd", lambda y, predicted: loss(y, predicted))
        return trained(model)

    assert_exact(work, tolerated=["step-on-one-device"])


def test_the_padding_does_not_trip_the_scripts_search_for_nans():
    with jax.debug_nans(True):
        assert_exact(lambda: small_model().train_on_batch(jax.numpy.array(X), jax.numpy.array(Y)))
