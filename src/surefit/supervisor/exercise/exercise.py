"""Runs a matrix product and a convolution, which loads the usual kernels: `python exercise.py FRAMEWORK gpu|cpu`.

It runs in the script's interpreter, so it is in syntax that Python 3.6 reads, and alone in its folder, which is on the
path.
"""

import importlib
import sys
from typing import Any


def tensorflow(tf: Any, device: str) -> None:
    v1 = getattr(tf.compat, "v1", tf)
    options = v1.ConfigProto(gpu_options=v1.GPUOptions(allow_growth=True))
    with v1.Graph().as_default(), v1.device(f"/{device}:0"), v1.Session(config=options) as session:
        x = v1.random_uniform([4, 4, 4, 4])
        session.run(v1.reduce_sum(v1.nn.conv2d(v1.matmul(x, x), x, [1, 1, 1, 1], "SAME")))


def jax(jax: Any, device: str) -> None:
    x = jax.device_put(jax.numpy.ones([4, 4, 4, 4]), jax.devices(device)[0])
    float(jax.lax.conv(x @ x, x, (1, 1), "SAME").sum())


def torch(torch: Any, device: str) -> None:
    x = torch.rand(4, 4, 4, 4, device="cuda" if device == "gpu" else device)
    float(torch.nn.functional.conv2d(x @ x, x).sum())


if __name__ == "__main__":
    globals()[sys.argv[1]](importlib.import_module(sys.argv[1]), sys.argv[2])
