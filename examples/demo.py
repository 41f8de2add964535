"""Shows on this machine what `surefit run` changes in two ordinary scripts, and what it doesn't.

weather.py gets faster. digits.py runs on several devices, and ends with the numbers of one.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TOLERANCE, LOSS_TOLERANCE = 1e-4, 2e-3
# A GPU's default precision for matrix products, TF32, rounds far more coarsely than the comparison.
ENVIRONMENT = {**os.environ, "JAX_DEFAULT_MATMUL_PRECISION": "highest", "TF_CPP_MIN_LOG_LEVEL": "2"}


def has_gpu() -> bool:
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip() == "gpu"


def train(script: str, options: list[str] | None, **variables: str) -> dict[str, np.ndarray]:
    """With plain Python if `options` is None, and otherwise under Surefit."""
    launcher = [] if options is None else ["-m", "surefit", "run", *options]
    print("\n==", *(launcher[1:] or ["python"]), script, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.npz")
        command = [sys.executable, *launcher, Path(__file__).with_name(script), results]
        subprocess.run(command, env=ENVIRONMENT | variables, check=True)
        return dict(np.load(results))


def main() -> int:
    on_gpu = has_gpu()
    stock = train("weather.py", None)
    # On a GPU, so short a fit wouldn't repay the first use of a kernel.
    fused = train("weather.py", ["--devices", "0"], SUREFIT_KERNELS="always") if on_gpu else train("weather.py", [])
    expected = train("digits.py", None)
    actual = train("digits.py", [] if on_gpu else ["--cpu-devices", "3"])

    print(f"\n== weather.py\n{'':<12}{'python':>10}{'surefit':>10}{'speed-up':>10}")
    for title, name, unit in (("a step, ms", "step", 1e3), ("the fit, s", "fit", 1)):
        print(f"{title:<12}{unit * stock[name]:>10.1f}{unit * fused[name]:>10.1f}{stock[name] / fused[name]:>10.1f}")
    print(f"{'last loss':<12}{stock['loss']:>10.5f}{fused['loss']:>10.5f}")
    print("A first run's fit includes compiling and timing the kernels.")

    print("\n== digits.py: relative difference from one device")
    errors = {name: np.linalg.norm(actual[name] - want) / np.linalg.norm(want) for name, want in expected.items()}
    for name, error in errors.items():
        print(f"{name:<12}{error:.1e}")
    agree = (
        all(error < TOLERANCE for error in errors.values()) and abs(fused["loss"] / stock["loss"] - 1) < LOSS_TOLERANCE
    )
    print("The results are python's, to rounding." if agree else "The results DIFFER from python's.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
