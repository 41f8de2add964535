"""What only torch has to resume."""

import keras
import numpy as np
import pytest
import torch
from resuming import (
    X,
    Y,
    assert_resumes,
    interrupt,
    outcome,
    rerun,
    small_model,
    trains_anew,
)
from torch.utils import data


class Noisy(data.Dataset):
    def __init__(self):
        self.x, self.y = torch.tensor(X), torch.tensor(Y)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + torch.rand(3), self.y[row]


def own_generator():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "shuffled": lambda: data.DataLoader(Noisy(), 6, shuffle=True),
    "own-generator": lambda: data.DataLoader(Noisy(), 6, shuffle=True, generator=own_generator()),
    "subset": lambda: data.DataLoader(data.random_split(Noisy(), [20, 2])[0], 5, shuffle=True),
    "by-epoch": lambda: data.DataLoader(Noisy(), 6, sampler=data.DistributedSampler(Noisy(), 1, 0)),
    "weighted": lambda: data.DataLoader(Noisy(), 6, sampler=data.WeightedRandomSampler(Y[:, 0] ** 2, 22)),
    "list": lambda: data.DataLoader(list(zip(X, Y, strict=True)), 6, shuffle=True),
    "worker": lambda: data.DataLoader(Noisy(), 6, shuffle=True, num_workers=1),
}


def fit_on(loader, stop, **options):
    model = small_model(keras.layers.Dropout(0.3))
    history = model.fit(loader, verbose=0, callbacks=[stop], **{"epochs": 3, **options})
    return outcome(model, history), torch.rand(2).numpy()


@pytest.mark.parametrize("kind", LOADERS)
def test_a_data_loader_resumes_at_its_step(tmp_path, kind):
    def script(stop):
        return fit_on(LOADERS[kind](), stop, validation_data=LOADERS["own-generator"]())

    assert_resumes(tmp_path, script, (0, 0, 1), (0, 0, 3), (0, 1, 2))


def test_a_data_loader_resumes_in_a_pass_that_was_opened_an_epoch_earlier(tmp_path):
    def script(stop):
        validation = {"validation_data": (X, Y)}
        return fit_on(LOADERS["worker"](), stop, epochs=4, steps_per_epoch=2, **validation)

    assert_resumes(tmp_path, script, (0, 2, 0))


def test_a_data_loader_whose_order_may_differ_stops_the_run_and_the_next_trains_anew(tmp_path):
    class Drawing(data.Sampler):
        def __len__(self):
            return len(X)

        def __iter__(self):
            left = list(range(len(X)))
            while left:
                yield left.pop(torch.randint(len(left), ()))

    def script(stop):
        return fit_on(data.DataLoader(Noisy(), 6, sampler=Drawing()), stop)

    interrupt(tmp_path, script, (0, 0, 1))
    with pytest.raises(SystemExit, match="2"):
        rerun(tmp_path, script)
    assert "couldn't go on" in trains_anew(tmp_path, script)


def test_tensors_resume_as_arrays_do(tmp_path):
    assert_resumes(tmp_path, lambda stop: fit_on(torch.tensor(X), stop, y=torch.tensor(Y), batch_size=8), (0, 1, 0))


def test_a_data_loader_of_other_rows_trains_anew(tmp_path):
    def on(x):
        return lambda stop: fit_on(data.DataLoader(data.TensorDataset(torch.tensor(x), torch.tensor(Y)), 11), stop)

    rerun(tmp_path, on(X))
    assert "x.dataset: tensors" in trains_anew(tmp_path, on(X + 1))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_torch_modules_resume_with_their_buffers_and_dropout_in_any_precision(tmp_path, policy):
    def script(stop):
        module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.3))
        layers = [keras.layers.TorchModuleWrapper(module), keras.layers.Dense(4, dtype=policy)]
        optimizer = keras.optimizers.Adam(0.05)
        if policy == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
        model = small_model(*layers, optimizer=optimizer)
        history = model.fit(X, Y, 8, 3, verbose=0, callbacks=[stop])
        return outcome(model, history), [buffer.numpy() for buffer in module.buffers()]

    assert_resumes(tmp_path, script, (0, 1, 0))


def test_a_torch_optimizer_and_a_plain_tensor_that_a_step_changes_come_back(tmp_path):
    class Own(keras.Sequential):
        def train_step(self, batch):
            self.zero_grad()
            self.last = ((self(batch[0]) - batch[1]) ** 2).mean()
            self.last.backward()
            self.adam.step()
            return {"loss": self.last.detach()}

    def script(stop):
        model = Own([keras.Input((3,)), keras.layers.Dense(1)])
        model.adam = torch.optim.Adam(model.parameters())
        model.compile()
        model.fit(X, Y, 8, verbose=0, callbacks=[stop])
        return model.get_weights(), model.last.item()

    assert_resumes(tmp_path, script, (0, 0, 0))


def test_attributes_of_layers_and_regularizers_and_a_swapped_optimizer_come_back(tmp_path):
    class Gate(keras.Layer):
        def __init__(self):
            super().__init__()
            self._temperature, self.keep = 1.0, np.ones(3, "float32")

        def call(self, x):
            return x * self._temperature * keras.ops.convert_to_tensor(self.keep)

    class Anneal(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            gate, dense, _ = self.model.layers
            gate._temperature, gate.keep[epoch] = gate._temperature / 2, 0
            dense.kernel_regularizer.l2 *= 2
            dense.trainable = epoch != 0
            self.model.optimizer = keras.optimizers.SGD(0.01, momentum=0.9)

    def script(stop):
        model = small_model(Gate(), keras.layers.Dense(2, kernel_regularizer="l2"), optimizer=keras.optimizers.Adam())
        return outcome(model, model.fit(X, Y, 8, 3, verbose=0, callbacks=[Anneal(), stop]))

    assert_resumes(tmp_path, script, (0, 1, 0))
