"""The calls to the CUDA driver, through the real bindings and a stand-in for libcuda."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import capture

SETUP = """
from surefit.cuda.device import Group, Link
from surefit.cuda.gpu import Gpus
IMAGE = b"\\177ELF"
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "fakes/launching_driver.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return lambda code: capture([sys.executable, "-c", SETUP + code], env={"LD_LIBRARY_PATH": folder})


def test_a_kernel_that_needs_more_shared_memory_launches_on_each_gpu(with_driver):
    result = with_driver("""
gpus = Gpus([1, 0])
print(gpus.ordinals, gpus.identity, tuple(vars(gpus.limits).values()), "sm_86" in gpus.compiler, flush=True)
launch = gpus.load(IMAGE, "backward", Group(512, 90_000))
for stream in (1, 2, 0):
    launch(5, [7, 0xFFFF_0000_0000_0010], stream)
""")
    assert result.stdout.splitlines() == [
        "(1, 0) Fake GPU with CUDA driver 13000 (86, 40, 65536, 101376, True, ()) True",
        *(f"backward<<<(1, 5, 1), (512, 1, 1), 90000>>>(7, ffff000000000010) on {gpu}" for gpu in (0, 1, 1)),
    ], result.stderr


def test_blocks_that_wait_for_each_other_are_launched_to_be_resident_together(with_driver):
    result = with_driver("""
gpus = Gpus([2])
print(gpus.limits.clusters, flush=True)
for link in (Link.CLUSTER, Link.COOPERATIVE):
    gpus.load(IMAGE, "f", Group(64, 0, 16, link, at_once=2))(2, [1, 2], 3)
""")
    assert result.stdout.splitlines() == [
        "((2, 20), (4, 10), (8, 4), (16, 2))",
        "f<<<(16, 2, 1), (64, 1, 1), 0>>>(1, 2) on 2, in clusters of (16, 1, 1)",
        "f<<<(16, 2, 1), (64, 1, 1), 0>>>(1, 2) on 2, cooperative",
    ], result.stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Gpus([3])", "cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"),
        ("Gpus([0, 2])", "the GPUs are of different kinds (sm_86, sm_90); choose with --devices"),
        ("Gpus([0]).load(b'text', 'f', Group(32, 0))", "cuLibraryLoadData failed with CUDA_ERROR_INVALID_IMAGE"),
        ("Gpus([0]).load(IMAGE, 'f', Group(2048, 0))", "1 x 2048 threads with 0 bytes a block must be resident"),
        ("Gpus([0]).load(IMAGE, 'f', Group(32, 0, 16, Link.COOPERATIVE, 3))", "48 x 32 threads with 0 bytes"),
        ("Gpus([2]).load(IMAGE, 'f', Group(2048, 0, 4, Link.CLUSTER))", "4 x 2048 threads with 0 bytes"),
        ("Gpus([0]).load(IMAGE, 'f', Group(32, 90_000))(1, [0, 0], 2)", "cuLaunchKernelEx failed with"),
    ],
)
def test_a_failure_is_an_error_that_names_it(with_driver, code, message):
    assert f"KernelError: {message}" in with_driver(code).stderr


def test_a_kernel_loaded_for_other_gpus_does_not_replace_the_first(with_driver):
    result = with_driver("""
from surefit.rnn.gpu_plan import Recurrence, gpu_plans
plan = gpu_plans(Recurrence("gru", 8), Gpus([0]).limits)[0]
print(len({plan.load(Gpus(ordinals), IMAGE, "f").name for ordinals in ([0, 1], [0], [0])}))
""")
    assert result.stdout == "2\n", result.stderr


def test_the_driver_tells_where_the_self_tests_process_would_find_no_room(with_driver):
    result = with_driver("print(*(Gpus([ordinal]).why_no_second_process() for ordinal in range(3)), sep='\\n')")
    reasons = ["None", "the GPU admits only one process", "only 300 MiB of the GPU's memory is free"]
    assert result.stdout.splitlines() == reasons, result.stderr
