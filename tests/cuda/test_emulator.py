"""The emulator stands in for a GPU, so it must show the faults that a GPU would."""

import numpy as np
import pytest

from surefit.bridges.arguments import KernelError
from surefit.cuda.device import Group, Link
from surefit.cuda.emulator import Emulator

THREADS, BLOCKS, GROUPS = 64, 2, 2
OPEN = "if (thread == 0) open_mailbox(mailbox); cluster_sync();"
POST = "if (thread == 0) post(!blockIdx.x, slot, {10.f + blockIdx.x}, mailbox);"
AWAIT = "if (thread == 0) await_delivery(mailbox, {}, 0); __syncthreads(); value = slot->x;"
MEET = "__syncthreads(); if (thread == 0) meet(arguments.counters + blockIdx.y, {}); __syncthreads();"
BODIES = {
    "exchange": "shared[thread] = value; __syncthreads(); value = shared[63 - thread];",
    "no_barrier": "shared[thread] = value; value = shared[63 - thread];",
    "uneven_barrier": "if (thread < 32) __syncthreads();",
    "overrun": "shared[thread + 1] = value;",
    "posts": OPEN + POST + AWAIT.format(16),
    "unopened": POST,
    "miscounted": OPEN + POST + AWAIT.format(32),
    "unawaited": OPEN + POST + "__syncthreads(); value = slot->x; cluster_sync();",
    "meets": MEET.format(2) + "value = arguments.counters[blockIdx.y];",
    "stood_up": MEET.format(3),
}
KERNEL = """
extern "C" __global__ void {name}(Arguments arguments) {{
  float* shared = (float*)shared_memory();
  Mailbox* mailbox = (Mailbox*)shared_memory();
  float4* slot = shared_memory() + 1;
  const int thread = threadIdx.x;
  float value = thread;
  {body}
  arguments.results[(blockIdx.y * 2 + blockIdx.x) * 64 + thread] = value;
}}"""


@pytest.fixture(scope="module")
def launch():
    emulator, kernels = Emulator(), "".join(KERNEL.format(name=name, body=body) for name, body in BODIES.items())
    image = emulator.compile("struct Arguments { float* results; unsigned* counters; };" + kernels, BODIES)

    def launch(name, link=Link.ALONE, at_once=GROUPS, more_words=()):
        results, counters = np.zeros((GROUPS, BLOCKS, THREADS), "float32"), np.zeros(GROUPS, "uint32")
        launcher = emulator.load(image, name, Group(THREADS, 4 * THREADS, BLOCKS, link, at_once))
        launcher(GROUPS, [results.ctypes.data, counters.ctypes.data, *more_words], 0)
        return results

    return launch


def test_threads_and_blocks_exchange_values(launch):
    assert (launch("exchange") == np.arange(THREADS)[::-1]).all()
    assert (launch("posts", Link.CLUSTER) == np.array([[11], [10]])).all()
    assert (launch("meets", Link.COOPERATIVE) == BLOCKS).all()


def test_a_missing_barrier_shows_in_either_direction(launch):
    stale = np.isnan(launch("no_barrier"))[0]
    assert stale[0, :32].all()
    assert stale[1, 32:].all()


def test_a_missing_wait_for_another_block_shows_in_either_direction(launch):
    assert np.isnan(launch("unawaited", Link.CLUSTER)).all(axis=2).any(axis=0).all()


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("uneven_barrier", {}, "not reached by every thread"),
        ("overrun", {}, "write beyond"),
        ("exchange", {"more_words": [0]}, "size of the kernel's parameter"),
        ("unopened", {"link": Link.CLUSTER}, "mailbox that isn't open"),
        ("miscounted", {"link": Link.CLUSTER}, "forever"),
        ("stood_up", {"link": Link.COOPERATIVE}, "forever"),
        ("meets", {}, "doesn't keep resident"),
        ("meets", {"link": Link.COOPERATIVE, "at_once": 1}, "1 can be resident"),
    ],
)
def test_undefined_behaviour_is_an_error(launch, name, options, said):
    with pytest.raises(KernelError, match=said):
        launch(name, **options)
