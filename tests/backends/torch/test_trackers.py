"""In a job, experiment trackers log from rank 0 alone. Small stand-ins have the trackers' names."""

import importlib

import keras
import pytest
from forked_job import results_in_job
from support import normal

MLFLOW_CLIENT = """
    import os

    class MlflowClient:
        def __init__(self, path):
            self.path = path

        def create_run(self):
            with open(self.path, "a") as store:
                print(os.getpid(), file=store)
            return os.getpid()
"""
WANDB = """
    import types, keras

    def init(mode="online"):
        return types.SimpleNamespace(mode=mode)

    class WandbMetricsLogger(keras.callbacks.Callback):
        epochs = 0

        def on_epoch_end(self, epoch, logs=None):
            self.epochs += 1
"""


@pytest.fixture(autouse=True)
def trackers(script, tmp_path, monkeypatch):
    for name, source in {"mlflow/__init__": "", "mlflow/tracking/client": MLFLOW_CLIENT, "wandb": WANDB}.items():
        script(source, f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path)


def test_mlflow_makes_one_run_and_every_process_gets_it(tmp_path):
    def work():
        return importlib.import_module("mlflow.tracking.client").MlflowClient(tmp_path / "runs").create_run()

    runs, _ = results_in_job(2, work)
    assert runs == [int((tmp_path / "runs").read_text())] * 2


def test_wandb_and_its_callback_are_off_in_the_other_processes():
    def work():
        wandb = importlib.import_module("wandb")
        run, logger, model = wandb.init(), wandb.WandbMetricsLogger(), keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(normal(4, 2), normal(4, 1), epochs=2, callbacks=[logger], verbose=0)
        return run.mode, logger.epochs

    assert results_in_job(2, work)[0] == [("online", 2), ("disabled", 0)]
