"""Measures what checkpoints cost. It exits with 1 if a target is missed.

overhead  A short fit with `--checkpoint-dir`, beside the same without. keras-hub and MLflow are loaded if installed.
identity  The time and memory that the identity of large arrays takes, and how they grow.
sweep     The last fits of a sweep of 1,000, beside its first.
"""

import argparse
import contextlib
import importlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time


def model_and_data():
    import keras
    import numpy as np

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((20,)), *(keras.layers.Dense(64, "relu") for _ in range(8)), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    x = np.random.rand(3200, 20).astype("float32")
    return model, x, x[:, :1]


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def serve_overhead():
    for name in ("keras_hub", "mlflow"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    model, x, y = model_and_data()
    return statistics.median([timed(lambda: model.fit(x, y, epochs=3, verbose=0)) for _ in range(16)][1:])


def serve_identity():
    import numpy as np

    model, x, y = model_and_data()
    model.fit(x, y, verbose=0)
    found = []
    for rows in (2_500_000, 25_000_000):  # 200 MB and 2 GB
        x, y = np.ones((rows, 20), "float32"), np.ones((rows, 1), "float32")
        before = peak_megabytes()
        found.append([timed(lambda x=x, y=y: model.fit(x, y, epochs=0, verbose=0)), peak_megabytes() - before])
    return found


def serve_sweep():
    model, x, y = model_and_data()
    found = [[timed(lambda: model.fit(x[:32], y[:32], verbose=0)), peak_megabytes()] for _ in range(1000)]
    return [[statistics.median(seconds for seconds, _ in part), part[-1][1]] for part in (found[10:50], found[-40:])]


def measured(name, has_checkpoints=True):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--backend", "jax", "--off", "fusion", *(["--checkpoint-dir", folder] if has_checkpoints else [])]
        command = [sys.executable, "-m", "surefit", "run", *options, __file__, name, "--serve"]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])


def overhead():
    without, seconds = measured("overhead", has_checkpoints=False), measured("overhead")
    print(f"a fit: {without:.3f} s, and {seconds:.3f} s with checkpoints; the target is within 3% and 0.2 s")
    return seconds <= 1.03 * without + 0.2


def identity():
    pairs = zip(measured("identity"), measured("identity", has_checkpoints=False), strict=True)
    (small, _), (large, grown) = ([own - peer for own, peer in zip(*pair, strict=True)] for pair in pairs)
    print(f"2 GB: {large:.2f} s and {grown:.0f} MB, {large / small:.1f} times 200 MB's; targets: 1 s, no copy, 11")
    return large < 1 and grown < 100 and large <= 11 * small


def sweep():
    (early, first_memory), (late, memory) = measured("sweep")
    print(f"fits 11 to 50: {early:.3f} s, {first_memory:.0f} MB; fits 961 to 1,000: {late:.3f} s, {memory:.0f} MB")
    return late <= 1.25 * early and memory <= 1.1 * first_memory


def main():
    parts = {
        "overhead": (overhead, serve_overhead),
        "identity": (identity, serve_identity),
        "sweep": (sweep, serve_sweep),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        print(json.dumps(parts[options.part][1]()))
    else:
        sys.exit(not parts[options.part][0]())


if __name__ == "__main__":
    main()
