"""The kernels compile for real GPUs and fit their registers. This needs no GPU."""

import re

import pytest
from gpus import CARDS

from surefit.bridges.arguments import KernelError
from surefit.cuda import nvrtc
from surefit.rnn.gpu_plan import gpu_plans
from surefit.rnn.plan import KERNEL_NAMES
from surefit.rnn.recurrence import Recurrence

MOST_SPILLED_BYTES = 128  # a few registers. Weights that fell out of them would be a kilobyte.


@pytest.mark.parametrize(
    ("architecture", "recurrence"),
    [
        ("sm_75", Recurrence("lstm", 128)),
        ("sm_80", Recurrence("lstm", 512, recurrent_dropout=True)),
        ("sm_86", Recurrence("gru_reset_before", 256, "gelu", "hard_sigmoid", "float16")),
        ("sm_90", Recurrence("gru", 128)),
        ("sm_90", Recurrence("lstm", 512)),
        ("sm_120", Recurrence("simple", 300, "selu", dtype="bfloat16")),
    ],
    ids=str,
)
def test_the_kernels_compile_and_their_registers_fit(architecture, recurrence):
    plan = gpu_plans(recurrence, CARDS[architecture])[0]
    cubin, log = nvrtc.compile_cubin(plan.source(), architecture, ["--ptxas-options=-v"])
    assert cubin.startswith(b"\x7fELF")
    assert sorted(re.findall(rf"entry function '(\w+)' for '{architecture}'", log)) == sorted(KERNEL_NAMES)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= MOST_SPILLED_BYTES
    assert "warning" not in log


def test_a_compile_error_carries_the_compilers_words():
    with pytest.raises(KernelError, match=r"can't compile for sm_86.*undefined_thing"):
        nvrtc.compile_cubin("__global__ void f() { undefined_thing(); }", "sm_86")
