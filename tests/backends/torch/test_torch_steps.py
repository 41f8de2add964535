"""Fused layers inside the steps of Keras's torch backend, and the ways back to the stock layer."""

import contextlib

import keras
import numpy as np
import pytest
import torch
from keras.layers import GRU, LSTM, Bidirectional, Dense
from models import trained
from support import assert_exact, assert_same, gpu_count, normal, run, surefit_on

from surefit.bridges import torch_launch

pytestmark = [pytest.mark.gpu_too, pytest.mark.usefixtures("unproven_kernels")]

X, Y = normal(11, 4, 3), normal(11, 1, seed=1)
DEVICE_TYPE = "cuda" if gpu_count() else "cpu"


def model_of(*layers, batch_size=None, **options):
    model = keras.Sequential([keras.Input(X.shape[1:], batch_size), *layers, Dense(1)], name="net")
    model.compile("sgd", "mse", **options)
    return model


def paths_when_exact(work, findings=()):
    return assert_exact(work, devices=1, findings=findings).paths


@pytest.fixture
def launches(monkeypatch):
    """For each launch, the shapes of what it wrote."""
    written, launch = [], torch_launch.launch

    def recording(*given):
        made = launch(*given)
        written.append([result.shape for result in made])
        return made

    monkeypatch.setattr(torch_launch, "launch", recording)
    return written


def test_a_masked_text_model_with_dropout_trains_as_stock_does(capsys):
    tokens = (abs(normal(11, 6)) * 2).astype("int32")

    def work():
        first = Bidirectional(LSTM(16, return_sequences=True, dropout=0.2, recurrent_dropout=0.2))
        model = keras.Sequential([keras.layers.Embedding(9, 3, mask_zero=True), first, GRU(17), Dense(1)])
        model.compile("sgd", "mse")
        return trained(model, tokens, Y, batch_size=4, epochs=2, validation_data=(tokens[:1], Y[:1]))

    assert paths_when_exact(work) == ["fused"] * 3
    assert capsys.readouterr().err.count(": fused (") == 3


def test_a_stateful_layer_carries_its_state_between_batches():
    def work():
        model = model_of(Bidirectional(GRU(17, stateful=True)), batch_size=5)
        return trained(model, X[:10], Y[:10], batch_size=5, shuffle=False), model.predict(X[:10], 5, verbose=0)

    assert paths_when_exact(work) == ["fused"] * 2


def test_both_directions_are_one_launch_and_inference_saves_nothing(launches):
    with surefit_on(1):
        model_of(Bidirectional(GRU(17))).predict_on_batch(X)
    assert launches == [[(11, 17)] * 2]


def test_nothing_is_fused_outside_keras_steps_or_after_disable(launches):
    with surefit_on(1):
        model = model_of(GRU(17))
        model.predict_on_batch(X)
        model(X)
    model.predict_on_batch(X)
    assert len(launches) == 1


def test_autocast_does_not_reach_a_kernel():
    layer = GRU(17)
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def gradients(context):
        with surefit_on(1) as report, context:
            model.train_on_batch(X, normal(11, 17))
        assert report.paths == ["fused"]
        return layer.cell.recurrent_kernel.value.grad.cpu().numpy().copy()

    assert_same(gradients(torch.autocast(DEVICE_TYPE, torch.bfloat16)), gradients(contextlib.nullcontext()))


class Around(keras.Layer):
    def __init__(self, use):
        super().__init__()
        self.inner, self.use = GRU(3, return_sequences=True), use

    def build(self, shape):
        self.inner.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.use(self.inner, x) if torch.is_grad_enabled() else x


def with_input_gradient(layer, x):
    """The layer is used twice, so its weights are also behind its second input."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad(layer(layer(x)).square().sum(), x, create_graph=True)[0]


def with_tangent(layer, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(layer(torch.autograd.forward_ad.make_dual(x, x + 1))).tangent


def twice_back(layer, x):
    y = layer(x)
    return y + torch.autograd.grad(y.sum(), layer.cell.bias.value, retain_graph=True)[0].mean()


def checkpointed(layer, x):
    return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("use", "path", "findings"),
    [
        (with_input_gradient, "stock", ["kernel-step-failed"]),
        (with_tangent, "stock", ["kernel-step-failed"]),
        (checkpointed, "stock", ["rnn-not-fused"]),
        (twice_back, "fused", []),
    ],
)
def test_other_uses_of_autograd_get_stocks_numbers(use, path, findings):
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN has no second derivative either
        assert paths_when_exact(lambda: trained(model_of(Around(use)), X, Y, batch_size=6), findings) == [path]


@pytest.mark.parametrize("working", [0, 1, 2], ids=["the first forward", "the first backward", "a later step"])
def test_a_launch_that_fails_costs_nothing_but_speed(monkeypatch, working):
    launch, turns = torch_launch.launch, iter(range(working))
    monkeypatch.setattr(
        torch_launch, "launch", lambda *given: launch(*given) if next(turns, None) is not None else 1 / 0
    )

    def work():
        return trained(model_of(Bidirectional(LSTM(16, recurrent_dropout=0.3))), X, Y, batch_size=4)

    assert paths_when_exact(work, ["kernel-step-failed"]) == ["stock"] * 2


def test_the_scripts_own_error_is_not_blamed_on_a_kernel():
    model = keras.Sequential([GRU(17)])
    model.build((None, 4, 3))
    with surefit_on(1) as report, pytest.raises(Exception, match=r"shape|size"):
        model.predict_on_batch(np.zeros((2, 4, 5), "float32"))
    assert report.codes == []


@pytest.mark.parametrize(
    ("options", "off", "reason"), [({}, "kernels", "kernels are off"), ({"jit_compile": True}, (), "torch.compile")]
)
def test_a_step_that_stays_stock_says_why(monkeypatch, options, off, reason):
    compile_step = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step: compile_step(step, backend="eager", disable=True))
    with surefit_on(1, off=off) as report:
        model_of(GRU(17), **options).predict_on_batch(X)
    assert (report.paths, report.codes) == (["stock"], [])
    assert reason in report["layers"][0]["reason"]


@pytest.mark.skipif(gpu_count() > 0, reason="it needs virtual devices")
def test_several_devices_are_not_used_and_the_run_says_so():
    with surefit_on(2) as report:
        model_of(GRU(17)).predict_on_batch(X)
    assert (report.paths, report.codes, len(report["devices"])) == (["fused"], ["backend-not-accelerated"], 1)


@pytest.mark.skipif(gpu_count() > 0, reason="only the CPU's kernels use threads")
def test_a_forked_worker_does_not_wait_for_threads_that_a_kernel_started(script):
    source = """
        import multiprocessing, os, sys
        sys.modules["tensorflow"] = None
        import keras, numpy as np, torch
        torch.set_num_threads(2)
        model = keras.Sequential([keras.layers.GRU(17)])
        model.predict_on_batch(np.ones((64, 50, 3)))
        forks = multiprocessing.get_context("fork")
        worker = forks.Process(target=lambda: torch.ones(1 << 22).exp().sum(), daemon=True)
        worker.start()
        worker.join(60)
        model.predict_on_batch(np.ones((64, 50, 3)))
        print(worker.exitcode)
    """
    result = run(script(source))
    assert (result.stdout, result.report.paths) == ("0\n", ["fused"]), result.stderr
