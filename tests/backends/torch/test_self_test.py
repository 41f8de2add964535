"""The self-test passes sound GPU kernels and catches faulty ones. It is the same on the other backends, and slower."""

import importlib

import keras
import pytest
from gpus import H100, RTX_3090
from support import gpu_count, normal, surefit_on

from surefit.cuda.emulator import Emulator
from surefit.rnn import self_test, supply
from surefit.rnn.gpu_plan import gpu_plans
from surefit.rnn.place import Place
from surefit.rnn.plan import KERNEL_NAMES
from surefit.rnn.recurrence import Recurrence


def passes(recurrence, card, old="", new=""):
    plan = gpu_plans(recurrence, card)[0]
    assert old in plan.source()
    image = Emulator().compile(plan.source().replace(old, new), KERNEL_NAMES)
    return self_test.largest_error("torch", Place("emulator"), plan, image) <= supply.TOLERANCES[recurrence.dtype]


@pytest.mark.parametrize(
    "recurrence",
    [
        Recurrence("gru", 1),
        Recurrence("gru", 4, "selu", dtype="bfloat16"),
        Recurrence("lstm", 128, "relu", "hard_sigmoid", "bfloat16"),
        Recurrence("gru_reset_before", 130, dtype="float16", recurrent_dropout=True),
    ],
    ids=str,
)
def test_a_sound_kernel_passes(recurrence):
    assert passes(recurrence, H100)


@pytest.mark.parametrize(
    ("card", "old", "new"),
    [
        (H100, "d_state[0] *= update.value;", "d_state[0] *= update.value * 1.001f;"),
        (H100, "if (d.outputs) *", "if (d.outputs && walk.left > 1) *"),
        (H100, "finished % INBOXES * INBOX_CHUNKS", "0"),
        (RTX_3090, "blockIdx.y * 2 + finished % 2", "blockIdx.y * 2"),
    ],
    ids=["a slightly wrong gradient", "an unwritten result", "an inbox reused too early", "a box reused too early"],
)
def test_a_faulty_kernel_fails(card, old, new):
    assert not passes(Recurrence("gru", 130), card, old, new)


@pytest.mark.gpu_too
@pytest.mark.parametrize("obstacle", [None, "the GPU admits only one process"])
def test_a_kernel_proves_itself_in_a_child_if_one_can_use_the_gpu(obstacle, kernels, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("SUREFIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SUREFIT_EMULATE_KERNELS", "1")
    if obstacle:
        for device in (Emulator, *([importlib.import_module("surefit.cuda.gpu").Gpus] if gpu_count() else [])):
            monkeypatch.setattr(device, "why_no_second_process", lambda _: obstacle)
    monkeypatch.delattr(supply, "_test_in_child" if obstacle else "_test_here")
    with surefit_on(1) as report:
        keras.Sequential([keras.layers.LSTM(5)]).predict_on_batch(normal(3, 5, 2))
    assert (report.paths, report.codes) == (["fused"], [])
    said = capsys.readouterr().err
    assert "testing the LSTM(5) kernel" in said
    assert (f"own process, since {obstacle}" in said) == bool(obstacle)
