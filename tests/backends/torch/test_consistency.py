"""A job's processes are seeded alike, and stop where they would compute different things."""

import os
import random
import threading

import forked_job
import keras
import numpy as np
import pytest
import torch
from forked_job import in_job, results_in_job
from support import assert_same, normal

from surefit.distributed.consistency import STEPS_BETWEEN_CHECKS

X, Y = normal(12, 3), normal(12, 1, seed=1)


def make_model(activation="tanh", rate=0.1):
    layers = [keras.layers.Dense(3, activation), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def fit(model=None, x=X, y=Y, **options):
    model = model or make_model()
    model.fit(x, y, **{"batch_size": 5, "verbose": 0, **options})
    return model.get_weights()


def test_a_script_without_a_seed_draws_alike_in_all():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return X[index] + np.random.default_rng().normal(size=3).astype("float32") + random.random(), Y[index]

    def work():
        draws = [random.random(), np.random.rand(), np.random.default_rng().random(), np.random.RandomState().rand()]
        draws += [np.random.default_rng().random(), float(torch.rand(()))]
        loader = torch.utils.data.DataLoader(Noisy(), 3, shuffle=True, num_workers=1)
        return draws, fit(x=X[np.random.permutation(12)], epochs=2), fit(x=loader, y=None, batch_size=None)

    (first, second), findings = results_in_job(2, work)
    assert_same(second, first, 0)
    assert len(set(first[0])) == len(first[0])
    assert not findings


def test_numbers_that_rank_0_draws_alone_are_drawn_for_all():
    def draw(number, logs):
        if forked_job.rank == 0:
            torch.rand(3), np.random.rand(), random.random(), keras.random.normal((2,))

    def work():
        keras.utils.set_random_seed(0)
        callback = keras.callbacks.LambdaCallback(on_epoch_end=draw, on_train_batch_end=draw)
        return fit(epochs=3, callbacks=[callback]), random.random(), float(keras.random.normal(()))

    assert_same(results_in_job(2, work)[0], [work()] * 2)


def test_the_scripts_own_seed_wins():
    def work():
        np.random.seed(3)
        return np.random.rand(), np.random.default_rng(3).random()

    assert results_in_job(2, work)[0] == [work()] * 2


def changed(array, index, by):
    array = array.copy()
    array[index] += by * forked_job.rank
    return array


def batches(first_different, count):
    return ((changed(X, (5, 1), 0.01 * (step >= first_different)), Y) for step in range(1, count + 1))


def with_other_weights():
    model = make_model()
    model.layers[0].bias.assign([0, 0, 0.01 * forked_job.rank])
    fit(model)


def drifting():
    model = make_model()
    nudge = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch and kernel.assign_add(forked_job.rank))
    kernel = model.layers[0].kernel
    fit(model, epochs=2, callbacks=[nudge])


def with_another_version():
    np.__version__ += "1" * forked_job.rank
    fit()


def catching_it():
    try:
        fit(y=changed(Y, 3, 1))
    except SystemExit:
        fit()


LATE = STEPS_BETWEEN_CHECKS
DIFFERENCES = {
    "version": (with_another_version, "its versions, at the start of fit", "NumPy"),
    "call": (
        lambda: make_model().train_on_batch(X, Y) if forked_job.rank else fit(),
        "its Keras call",
        "train_on_batch",
    ),
    "layer": (lambda: fit(make_model(["tanh", "relu"][forked_job.rank])), "its model", "relu in rank 1"),
    "optimizer": (lambda: fit(make_model(rate=0.1 + forked_job.rank)), "its model", "learning_rate"),
    "weights": (with_other_weights, "its weights, at the start of fit", "variable 2"),
    "weights later": (drifting, "its weights, at batch 6", "variable 1"),
    "one label": (catching_it, "its data, at the start of fit", "y: "),
    "row order": (lambda: fit(x=np.roll(X, forked_job.rank, 0)), "its data, at the start of fit", "x: "),
    "sharded": (lambda: fit(x=X[forked_job.rank :], y=Y[forked_job.rank :]), "its data", "(11, 3) in rank 1"),
    "batch size": (lambda: fit(batch_size=4 + forked_job.rank), "its data", "batch_size: 4 in rank 0, and 5"),
    "one batch": (lambda: make_model().train_on_batch(changed(X, 0, 1), Y), "at batch 1 of train_on_batch", ""),
    "last batch": (lambda: fit(x=batches(3, 3), y=None), "its data, at batch 3", "array 1 of batch 3"),
    "long epoch": (lambda: fit(x=batches(LATE, 10**6), y=None), f"at batch {LATE} of fit", f"of batch {LATE}"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_processes_that_differ_all_stop_and_say_in_what(name):
    work, summary, evidence = DIFFERENCES[name]
    for outcome in in_job(2, work):
        assert outcome.error.endswith("SystemExit: 2\n")
        (found,) = outcome.findings
        assert found["code"].startswith("peers-disagree")
        assert summary in found["summary"]
        assert evidence in found["evidence"]


def test_rounding_in_the_data_is_no_difference():
    results, findings = results_in_job(2, lambda: fit(x=np.nextafter(X, X + forked_job.rank)))
    assert_same(*results)
    assert not findings


@pytest.mark.parametrize("caller", [0, 1])
def test_a_prediction_that_one_process_makes_at_the_end_is_computed_alone(caller):
    def work():
        model = make_model()
        fit(model)
        return model.predict(X, verbose=0) if forked_job.rank == caller else model(X).detach().numpy()

    outcomes = in_job(2, work)
    assert_same(*(outcome.result for outcome in outcomes))
    assert [found["code"] for found in outcomes[caller].findings] == ["call-not-shared"]


@pytest.mark.parametrize("caller", [0, 1])
def test_the_job_goes_on_after_a_prediction_in_one_process(caller, tmp_path):
    def work():
        keras.utils.set_random_seed(0)
        model = make_model()
        if forked_job.rank == caller:
            assert_same(model.predict(X, 5, verbose=0), model(X).detach().numpy())
        loss, weights = model.evaluate(X, Y, verbose=0), fit(model)
        model.save(tmp_path / "model.keras")
        return loss, weights, keras.saving.load_model(tmp_path / "model.keras").get_weights()

    outcomes = in_job(2, work)
    assert not any(outcome.error for outcome in outcomes), outcomes[0].findings
    assert_same([outcome.result for outcome in outcomes], [work()] * 2)
    assert {found["code"] for found in outcomes[caller].findings} == {"call-not-shared"}
    assert caller or not outcomes[1].findings


@pytest.mark.parametrize("call", ["evaluate", "test_on_batch"])
def test_weights_that_one_process_loads_give_it_their_own_numbers(call):
    def work():
        keras.utils.set_random_seed(0)
        model = make_model()
        first = model.get_weights()
        fit(model, epochs=5, validation_split=0.25)
        if forked_job.rank == 0:
            model.set_weights(first)
        model.reset_metrics()
        return float(getattr(model, call)(X, Y))

    results, findings = results_in_job(2, work)
    assert_same(results[0], work())
    assert [found["code"] for found in findings] == ["call-not-shared"]


@pytest.mark.parametrize("event", ["on_epoch_begin", "on_train_batch_end", "on_epoch_end"])
def test_a_callback_that_stops_one_process_stops_all(event):
    def work(stopper=1):
        def stop(number, logs):
            model.stop_training = number == 1

        keras.utils.set_random_seed(0)
        model, callback = make_model(), keras.callbacks.LambdaCallback(**{event: stop})
        return fit(model, epochs=4, callbacks=[callback] * (forked_job.rank == stopper))

    assert_same(results_in_job(2, work)[0], [work(0)] * 2)


def test_training_does_not_go_on_without_a_process():
    assert "rank 1 has ended its script" in in_job(2, lambda: forked_job.rank or fit())[0].error


def test_a_call_from_another_thread_is_computed_alone():
    def work():
        model, results = make_model(), []
        thread = threading.Thread(target=lambda: results.append(model.predict(X + forked_job.rank, verbose=0)))
        thread.start()
        thread.join()
        assert_same(results[0], model(X + forked_job.rank).detach().numpy())
        return fit(model)

    results, findings = results_in_job(2, work)
    assert_same(*results)
    assert [found["code"] for found in findings] == ["call-not-shared"]


@pytest.mark.parametrize("races", [False, True])
def test_batches_that_threads_make_differently_are_rank_0s(races):
    class Augmented(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            rows = slice(index, 7 + races * index * forked_job.rank)
            return changed(X, 4, races * index)[rows], Y[rows]

    def work():
        keras.utils.set_random_seed(0)
        model, options = make_model(), {"verbose": 0, "shuffle": False, "validation_data": Augmented(workers=2)}
        return model.fit(Augmented(workers=2), epochs=2, **options).history, model.get_weights()

    results, findings = results_in_job(2, work)
    assert_same(results, [work()] * 2)
    assert [found["code"] for found in findings] == ["batches-from-rank-0"] * races


def test_data_that_the_script_shards_by_rank_is_never_replaced_with_rank_0s(monkeypatch):
    class Shard(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            rows = slice(forked_job.rank + 2 * index, None, 2 * int(os.environ["WORLD_SIZE"]))
            return X[rows], Y[rows]

    monkeypatch.setenv("WORLD_SIZE", "2")
    for outcome in in_job(2, lambda: make_model().fit(Shard(workers=2), verbose=0, shuffle=False)):
        (found,) = outcome.findings
        assert (found["code"], outcome.error[-14:]) == ("peers-disagree-on-data", "SystemExit: 2\n")
        assert "reads WORLD_SIZE" in found["evidence"]
