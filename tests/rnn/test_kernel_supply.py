"""A kernel is cached, proves itself before use, and otherwise gives way to the stock layer by name."""

import importlib.util
import time

import keras
import psutil
import pytest
from support import assert_same, gpu_count, normal, surefit_on

from surefit.bridges.arguments import KernelError
from surefit.cpu import processor
from surefit.cuda.emulator import Emulator
from surefit.rnn import cpu_plan, gpu_plan, supply
from surefit.rnn.place import Place

pytestmark = [pytest.mark.gpu_too, pytest.mark.usefixtures("kernels")]
on_the_cpu = pytest.mark.skipif(gpu_count() > 0, reason="a GPU needs no C++ compiler")

X = normal(3, 5, 2)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def predict(**options):
    """The report of a run that gave the stock layer's numbers."""
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.SimpleRNN(5)])
    expected = model(X)
    with surefit_on(1, **options) as report:
        assert_same(model.predict_on_batch(X), expected)
    return report


def edit_source(monkeypatch, old, new):
    plans = gpu_plan if gpu_count() else cpu_plan
    source = plans.source_of
    monkeypatch.setattr(plans, "source_of", lambda *given, **more: source(*given, **more).replace(old, new))


def test_a_kernel_is_compiled_and_tested_once_and_again_when_its_files_are_damaged(cache, monkeypatch):
    tests, test = [], supply._test_in_child
    monkeypatch.setattr(supply, "_test_in_child", lambda *given: tests.append(given) or test(*given))

    def files_and_whether_tested():
        tests.clear()
        assert predict().paths == ["fused"]
        files = {path: path.stat().st_ino for path in cache.glob("kernels-*/*")}
        return files, bool(tests)

    first, tested = files_and_whether_tested()
    assert (len(first), tested) == (2, True)
    assert files_and_whether_tested() == (first, False)
    for path in first:
        path.write_bytes(path.read_bytes()[:-1])
    monkeypatch.setattr(supply, "_test_in_child", lambda *_: b"0.5")
    assert "a relative error of 0.5" in predict().finding("kernel-self-test-failed")["evidence"]


def test_a_kernel_that_crashes_is_never_used(monkeypatch, cache):
    edit_source(monkeypatch, *(("if (d.saved.sums) {", "{") if gpu_count() else ("if (!saved.sums) continue;", "")))
    report = predict()
    assert (report.paths, report.codes) == (["stock"], ["kernel-self-test-failed"])
    assert "exited with" in report.finding("kernel-self-test-failed")["evidence"]


def test_a_self_test_that_does_not_finish_is_stopped(monkeypatch, cache):
    monkeypatch.setattr(supply, "_SELF_TEST_SECONDS", 0.01)
    assert "was stopped" in predict().finding("kernel-self-test-failed")["evidence"]


def test_a_kernel_that_does_not_compile(monkeypatch, cache):
    edit_source(monkeypatch, "using Cell", "no C++")
    report = predict()
    assert (report.paths, report.codes) == (["stock"], ["kernel-unavailable"])


def test_a_device_that_can_not_be_opened(monkeypatch):
    monkeypatch.setattr(Place, "open", lambda _: __import__("a_missing_package"))
    report = predict()
    assert (report.paths, report.codes) == (["stock"], ["kernel-unavailable"])


@on_the_cpu
def test_a_launch_that_fails(monkeypatch, gpu_kernels):
    def fail(*_):
        raise KernelError("no room")

    monkeypatch.setattr(Emulator, "load", lambda *_: fail)
    monkeypatch.setattr(gpu_plan, "name_for", lambda image, name, *_: f"failing_{name}")
    report = predict()
    assert (report.paths, report.codes) == (["stock"], ["kernel-step-failed"])
    assert "Surefit's kernel launch failed" in report.finding("kernel-step-failed")["evidence"]


@on_the_cpu
def test_with_no_compiler_the_finding_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *_: None)
    report = predict()
    assert (report.paths, report.codes) == (["stock"], ["kernel-unavailable"])
    assert "`compiler` extra" in report.finding("kernel-unavailable")["fix"]


@on_the_cpu
@pytest.mark.parametrize(
    ("body", "code", "seen"),
    [
        ("echo no licence >&2; exit 3", "kernel-unavailable", "exited with 3: no licence"),
        ("sleep 999 & echo $! > {folder}/child; wait", "kernel-unavailable", "was stopped after"),
        ("true", "kernel-unavailable", "kernels.so"),
        ("echo no library > kernels.so", "kernel-self-test-failed", "OSError"),
    ],
    ids=["fails", "hangs", "writes nothing", "writes nonsense"],
)
def test_a_bad_compiler_ends_no_run(monkeypatch, tmp_path, cache, body, code, seen):
    (compiler := tmp_path / "c++").write_text(f"#!/bin/sh\n{body.format(folder=tmp_path)}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(processor, "_COMPILE_SECONDS", 1)
    report = predict()
    assert (report.paths, report.codes) == (["stock"], [code])
    assert seen in report.finding(code)["evidence"]
    for child in (int(path.read_text()) for path in tmp_path.glob("child")):
        while psutil.pid_exists(child) and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


@on_the_cpu
def test_a_processor_of_another_kind_does_not_get_this_ones_code(cache, monkeypatch):
    assert predict().paths == ["fused"]
    own = set(cache.glob("kernels-*/*"))
    monkeypatch.setattr(processor, "processor_kind", lambda: "flags: fpu sse2")
    assert predict().paths == ["fused"]
    assert len(set(cache.glob("kernels-*/*")) - own) == len(own) == 2


def test_an_unwritable_cache_costs_only_a_warning(cache, unproven_kernels):
    cache.write_text("a file where the folder should be")
    report = predict()
    assert (report.paths, set(report.codes)) == (["fused"], {"cache-not-writable"})


def test_off_cache_writes_nothing(cache, unproven_kernels):
    assert predict(off="cache").paths == ["fused"]
    assert not cache.exists()
