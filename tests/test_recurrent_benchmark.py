"""The recurrent benchmark's sides compute the same thing, and its verdicts follow from its measures."""

import dataclasses
import functools
from xml.etree import ElementTree

import layer
import plot
import pytest
import recurrent
from contest import Measure, Side, contest
from support import ON_JAX

import surefit

pytestmark = [pytest.mark.backends("jax", "torch"), pytest.mark.usefixtures("unproven_kernels")]
once = pytest.mark.skipif(not ON_JAX, reason="it needs no backend")


@pytest.mark.gpu_too
@pytest.mark.parametrize("cell", recurrent.CELLS)
def test_the_kernels_agree_with_torchs_layers(cell):
    torch = pytest.importorskip("torch")
    one = layer.Layer(cell, 16, steps=3, rows=2, passes=1)
    try:
        peer, ours = layer.torchs_own(one), (layer.fused_on_jax if ON_JAX else layer.fused_on_torch)(one)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ours.value == pytest.approx(peer.value, rel=1e-5)


@pytest.mark.skipif(ON_JAX, reason="it is the same there, and slower")
def test_a_fit_reports_its_loss_and_its_path():
    one = layer.Layer("lstm", 16, steps=3, rows=2)
    try:
        stock, ours = (recurrent.fitting(one, 2, with_surefit) for with_surefit in (False, True))
    finally:
        surefit.disable()
    assert (ours.path, ours.value) == ("fused", pytest.approx(stock.value, rel=1e-5))


@once
def test_a_side_that_fails_gives_its_error():
    assert "ValueError" in contest({"broken": Side("jax", functools.partial(int, "no number"))}, turns=1)["broken"]


def ratios_when(**changes):
    """Surefit takes a quarter of the time of every peer but stock torch, which takes twice that of the others."""
    results = {}
    for work, sides in recurrent.contests(recurrent.FULL, ("jax", "torch")):
        scale = 10 if isinstance(work, tuple) else 1
        seconds = {"cudnn": 4, "stock jax": 4, "stock torch": 8}
        results[work] = {name: Measure(scale * seconds.get(name, 1), 1.0, scale * 100) for name in sides}
    relu = results["relu-lstm50"]
    relu["surefit jax"] = dataclasses.replace(relu["surefit jax"], **changes)
    return {ratio.work: ratio for ratio in recurrent.compare(recurrent.FULL, results)}


@once
@pytest.mark.parametrize(
    ("changes", "work", "said"),
    [
        ({}, "LSTM(256) on jax, to cuDNN", "4.00  >= 2: met"),
        ({}, "GRU(1024) on torch, to stock", "8.00  >= 0.971: met"),
        ({}, "GRU(256) on torch at 10 x the steps, memory", "10.00  <= 11: met"),
        ({}, "fit relu-lstm50 on torch, to stock jax", "4.00  >= 8: MISSED"),
        ({"seconds": 2**-9}, "fit on jax, geometric mean", "8.00  >= 3: met"),
        ({"peak_bytes": 101}, "fit relu-lstm50 on jax, memory to stock's", "1.01  <= 1: MISSED"),
        ({"value": 1.01}, "fit relu-lstm50 on jax, to stock jax", "FAILED  the results differ"),
        ({"value": float("nan")}, "fit on jax, geometric mean", "FAILED"),
    ],
)
def test_each_ratio_is_judged_against_its_target(changes, work, said):
    assert said in str(ratios_when(**changes)[work])


@once
def test_the_plot_names_each_bar_and_its_figure():
    picture = ElementTree.fromstring(plot.draw("A & B", [plot.Bar("fast", 9.0, 8), plot.Bar("slow", 0.3, None)]))
    assert {"A & B", "fast", "9.00", "slow", "0.30"} <= {element.text for element in picture}
