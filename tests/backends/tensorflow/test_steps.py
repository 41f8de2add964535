"""Where a step's operations run, with and without the script's own strategy."""

import contextlib
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_exact, assert_same, launched_with, normal, surefit_on
from tensorflow.python.eager import context

from surefit.findings import finding
from surefit.protocol.diagnosis import Diagnosis

X, Y = normal(14, 4), normal(14, 1, seed=1)


def mirrored(count=3):
    return tf.distribute.MirroredStrategy([f"/cpu:{index}" for index in range(count)])


def regressor(optimizer=None, **options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh"), layers.BatchNormalization(), layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.9), "mse", metrics=["mae"], **options)
    return model


def every_call(model):
    history = model.fit(X, Y, 6, epochs=2, validation_data=(X[:3], Y[:3]), validation_batch_size=2, verbose=0).history
    return history, model.train_on_batch(X[:5], Y[:5]), model.predict(X, 4, verbose=0), model.get_weights()


def assert_exact_under_strategy(work, findings=()):
    """`work(strategy)` gives under Surefit what `work(no strategy)` gives in stock Keras."""
    strategies = iter([tf.distribute.get_strategy(), mirrored()])
    return assert_exact(lambda: work(next(strategies)), findings=findings)


def placed_ops(action):
    """For each type of operation, the devices on which it really ran, forward and backward apart."""
    with context.collect_graphs(optimized=True) as graphs:
        action()
    placed = {}
    for node in (node for graph in graphs for node in graph.node):
        kind = node.op.removeprefix("_Mkl").removeprefix("Native").removeprefix("_Fused")
        placed.setdefault((kind, "gradient_tape" in node.name), set()).add(node.device[-5:])
    return placed


@pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: mirrored().scope()], ids=["none", "mirrored"])
def test_forward_and_backward_run_on_every_device(scope):
    with surefit_on(3) as report, scope():
        hidden = [layers.Embedding(9, 4), layers.Conv1D(4, 2), layers.BatchNormalization(), layers.GRU(3)]
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *hidden, layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy")
        placed = placed_ops(lambda: model.train_on_batch(np.ones((7, 5), "int32"), np.ones((7, 1))))
    for op in [("GatherV2", False), ("Conv2D", False), ("Conv2DBackpropFilter", True)]:
        assert placed[op] == {"CPU:0", "CPU:1", "CPU:2"}, op
    for op in [("Tanh", False), ("TanhGrad", True), ("MatMul", True)]:
        assert placed[op] == {"CPU:0", "CPU:1", "CPU:2"}, op
    assert report.codes == []


@pytest.mark.parametrize(
    "inside", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["fit in the scope", "fit after it"]
)
def test_the_scripts_own_strategy_gives_one_devices_numbers(inside):
    def work(strategy):
        with strategy.scope():
            options = {"weight_decay": 0.1, "clipnorm": 1.0, "use_ema": True, "gradient_accumulation_steps": 2}
            model = regressor(keras.optimizers.Adam(0.01, epsilon=0.01, **options), steps_per_execution=2)
        with strategy.scope() if inside else contextlib.nullcontext():
            return every_call(model)

    assert_exact_under_strategy(work)


def test_the_scripts_own_loop_finds_every_copy_current():
    strategy = mirrored()
    with surefit_on(3):
        with strategy.scope():
            model = regressor()
        model.fit(X, Y, 6, verbose=0)
        for variable in (*model.variables, *model.optimizer.variables):
            first, *others = strategy.experimental_local_results(variable.value)
            assert len(others) == 2
            assert_same(others, [first] * 2)

        @tf.function
        def replica_ids():
            return strategy.run(
                lambda: tf.distribute.get_replica_context().replica_id_in_sync_group + 0 * model(X).shape[0]
            )

        assert [int(value) for value in replica_ids().values] == [0, 1, 2]


def test_the_scripts_own_distributed_data_set():
    def work(strategy):
        data = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((X, Y)).batch(6))
        with strategy.scope():
            model = regressor()
        return model.fit(data, validation_data=data, verbose=0).history, model.get_weights()

    assert_exact_under_strategy(work)


def test_a_generator_loses_no_batch_to_the_strategy():
    def work(strategy):
        with strategy.scope():
            model = keras.Sequential([layers.Dense(3), layers.Dense(1)])
            model.compile("adam", "mse")
        model.fit(((X[at : at + 5], Y[at : at + 5]) for at in (0, 5, 10)), verbose=0)
        return model.get_weights()

    assert_exact_under_strategy(work)


class Duel(keras.Model):
    """Two networks, two optimizers that are built in the step, a gradient penalty and a target outside the tape."""

    def __init__(self):
        super().__init__()
        self.maker, self.judge = (keras.Sequential([layers.Dense(3, "tanh"), layers.Dense(n)]) for n in (4, 1))
        self.optimizers = [keras.optimizers.SGD(0.1, momentum=0.5) for _ in range(2)]
        self.built = True

    def train_step(self, x):
        target = self.judge(x)
        with tf.GradientTape(persistent=True) as tape:
            made = self.maker(x)
            with tf.GradientTape() as inner:
                inner.watch(made)
                score = self.judge(made)
            loss = tf.reduce_mean((score - target) ** 2) + tf.reduce_mean(inner.gradient(score, made) ** 2)
        for optimizer, part in zip(self.optimizers, (self.maker, self.judge), strict=True):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


def test_a_custom_train_step_is_split_and_exact():
    def work():
        model = Duel()
        model.compile(optimizer=None)
        return model.fit(X, batch_size=6, verbose=0).history, model.get_weights()

    assert_exact(work)


def test_a_custom_train_step_under_the_scripts_strategy_runs_on_its_replicas():
    class Scaled(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2) / 3
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    def work():
        with mirrored().scope():
            model = Scaled([keras.Input((4,)), layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.05))
        model.fit(X[:12], Y[:12], 6, shuffle=False, verbose=0)
        return model.get_weights()

    assert_exact(work, findings=["distribution-left-alone"])


@pytest.mark.parametrize("option", ["run_eagerly", "jit_compile"])
def test_a_step_that_is_not_an_ordinary_graph_stays_on_one_device(option):
    assert_exact(lambda: every_call(regressor(**{option: True})), findings=["step-on-one-device"])


def test_an_eager_step_under_the_scripts_strategy():
    def work(strategy):
        with strategy.scope():
            return every_call(regressor(run_eagerly=True))

    assert_exact_under_strategy(work, findings=["step-on-one-device"])


def test_a_fault_in_splitting_costs_no_run(monkeypatch):
    monkeypatch.setattr("surefit.backends.tensorflow.parallel.pieces.Split.join", lambda *_: 1 / 0)
    report = assert_exact(lambda: every_call(regressor()), findings=["step-on-one-device"])
    assert "ZeroDivisionError" in report["findings"][0]["evidence"]


def test_another_strategy_is_left_alone():
    with surefit_on(3) as report, tf.distribute.OneDeviceStrategy("/cpu:1").scope():
        model = regressor()
        assert placed_ops(lambda: model.train_on_batch(X, Y))["TanhGrad", True] == {"CPU:1"}
    assert (report.codes, report["devices"]) == (["distribution-left-alone"], ["cpu:1"])


def test_it_survives_clear_session_loading_and_other_threads_and_then_leaves(tmp_path):
    def devices_of_a_step(model):
        return placed_ops(lambda: model.train_on_batch(X, Y))["TanhGrad", True]

    earlier, seen = regressor(), []
    assert len(devices_of_a_step(earlier)) == 1
    earlier.save(tmp_path / "model.keras")
    with surefit_on(3):
        keras.backend.clear_session()
        for model in (earlier, keras.models.load_model(tmp_path / "model.keras")):
            thread = threading.Thread(target=lambda model=model: seen.append(len(devices_of_a_step(model))))
            thread.start()
            thread.join()
        assert set().union(*placed_ops(lambda: tf.function(earlier)(X)).values()) == {"CPU:0"}
    assert (seen, len(devices_of_a_step(earlier))) == ([3, 3], 1)


@pytest.mark.parametrize(("named", "codes"), [(None, []), (["/cpu:0", "/cpu:1"], ["iommu-acs-breaks-p2p"])])
def test_a_strategy_gets_a_suspect_pair_only_by_naming_it(named, codes):
    fault = finding("iommu-acs-breaks-p2p", "copies hang", seen="an IOMMU")
    diagnosis = Diagnosis(peer_fault=fault, one_gpu_on=("tensorflow",))
    with launched_with(diagnosis) as journal, tf.distribute.MirroredStrategy(named).scope():
        regressor().train_on_batch(X, Y)
    assert (len(journal.devices), [found.code for found in journal.findings]) == (1 + len(codes), codes)


def test_a_callback_finds_the_scripts_own_strategy():
    strategy, seen = mirrored(), []
    with surefit_on(3), strategy.scope():
        model = regressor()
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.distribute_strategy))
        model.fit(X, Y, verbose=0, callbacks=[callback])
    assert seen == [strategy]


def test_validation_pieces_that_may_not_join_leave_the_whole_fit_to_the_strategy():
    specs = tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, 1))
    dataset = tf.data.Dataset.from_generator(lambda: [(normal(2, 5, 4), Y[:2])] * 3, output_signature=specs)
    with surefit_on(3) as report, (strategy := mirrored()).scope():
        model = keras.Sequential([keras.Input((None, 4)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.compile("sgd", "mse")
        pieces = strategy.distribute_datasets_from_function(lambda context: dataset.repeat())
        history = model.fit(normal(12, 3, 4), Y[:12], 6, 2, 0, validation_data=pieces, validation_steps=1).history
    assert (len(history["val_loss"]), report.codes) == (2, ["distribution-left-alone"])
