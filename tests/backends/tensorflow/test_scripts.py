"""Whole scripts on TensorFlow, under `surefit run` and in the benchmarks."""

import re
import sys

import pytest
from support import ROOT, capture, device_count, device_options, run


@pytest.mark.gpu_too
def test_mirrored_validation_finishes():
    result = run(*device_options(2), ROOT / "examples/mirrored_validation.py")
    assert (result.returncode, result.report.codes) == (0, []), result.stderr
    assert (result.report["backend"], len(result.report["devices"])) == ("tensorflow", device_count(2))
    first, last = map(float, re.findall(r"val_loss: (\S+)", result.stdout))
    assert last < first


def test_an_error_in_a_step_is_the_scripts_own(script):
    source = """
        import keras, numpy as np
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", lambda wanted, got: [][0])
        model.fit(np.ones((3, 2)), np.ones((3, 1)), verbose=0)
    """
    result = run("--cpu-devices", "2", script(source))
    assert (result.returncode, result.report.codes) == (1, [])
    assert "IndexError" in result.stderr
    assert "train.py" in (frames := "".join(re.findall(r'File "(.*)"', result.stderr)))
    assert str(ROOT / "src") not in frames


@pytest.mark.thorough
def test_the_benchmark_compares_surefit_with_mirrored_strategy():
    options = ["mirrored", "--models", "small-mlp", "--devices", "2", "--rounds", "1", "--steps", "2"]
    result = capture([sys.executable, ROOT / "benchmarks/fit.py", *options])
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines()[-1].startswith("small-mlp")


def test_xla_programs_are_kept_and_a_damaged_one_is_made_again(script, tmp_path):
    path = script("""
        import os, tensorflow as tf
        print(tf.function(lambda x: x * 3, jit_compile=True)(tf.constant(2)).numpy(), os.getenv("TF_XLA_FLAGS"))
    """)
    env = {"SUREFIT_CACHE_DIR": tmp_path / 'a "cache"'}
    assert run("--cpu-devices", 1, path, env=env).stdout == "6 None\n"
    (program,) = tmp_path.rglob("*.pb")
    program.write_bytes(b"damaged")
    assert run("--cpu-devices", 1, path, env=env).stdout == "6 None\n"
    assert program.read_bytes() != b"damaged"
