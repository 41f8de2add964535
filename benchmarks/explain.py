"""Time and peak memory of `surefit explain` on large logs, beside a release's on the same log. It needs git's history.

python benchmarks/explain.py [--megabytes 1000] [--release COMMIT] [LOG_KIND ...]
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from surefit.findings.logs.scanning import scan
from surefit.findings.logs.signature import patterns, signatures

LAST_WORDS = "NVRM: Xid (PCI:0000:21:00): 79, GPU has fallen off the bus.\n"
SAMPLES = [sample for signature in signatures() for reading in signature.readings for sample in reading.samples]
ROOT, FIRST_RELEASE, TARGET = Path(__file__).parents[1], "c256b13", 1.5


def progress(end):
    bar = "\x1b[32m━━━━━━━━\x1b[0m\x1b[37m━━━━━━━━━━━━\x1b[0m \x1b[1m9s\x1b[0m"
    return "".join(f"\x1b[1m{n}/9999\x1b[0m {bar} 4ms/step - loss: {random.random():.4f}{end}" for n in range(9999))


def near_misses():
    """Beginnings of messages in random order, which keep the most patterns half matched."""
    found = scan(io.BytesIO("\n".join(SAMPLES).encode()), patterns())
    messages = random.choices([quote.matched for quotes in found.quotes.values() for quote in quotes], k=500_000)
    return "".join(message[: random.randrange(len(message))] + random.choice("    \n") for message in messages)


# Each gives a piece that is repeated to fill the file, and the file's encoding.
LOGS = {
    "progress-bars": lambda: (progress("\n"), "utf-8"),
    "one-line": lambda: (progress("\b" * 60 + "\r"), "utf-8"),
    "every-line-matches": lambda: ("\n".join(SAMPLES) + "\n", "utf-8"),
    "near-misses": lambda: (near_misses(), "utf-8"),
    "only-colour-codes": lambda: ("\x1b[0m" * 100_000, "utf-8"),
    "invalid-bytes": lambda: (random.randbytes(1_000_000).decode("latin-1"), "latin-1"),
    "utf-16": lambda: (progress("\r\n"), "utf-16"),
}


def write_log(path, kind, size):
    random.seed(0)
    piece, encoding = LOGS[kind]()
    with path.open("w", encoding=encoding, newline="") as log:
        while log.tell() < size:
            log.write(piece)
        log.write(LAST_WORDS)


def measure(source, log):
    """Wall seconds, CPU seconds and peak megabytes of the `explain` in the folder `source`."""
    command, started = [sys.executable, "-m", "surefit", "explain", "--json", log], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "PYTHONPATH": str(source)}) as child:
        output = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    assert "gpu-fell-off-bus" in [found["code"] for found in json.loads(output)["findings"]], "missed the last line"
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder, "src")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(LOGS), metavar="LOG_KIND", help=", ".join(LOGS))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--release", default=FIRST_RELEASE, metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=3, help="of which each side's fastest counts")
    options = parser.parse_args()
    print(f"| log | wall s | CPU s | peak MB | the release's wall s | ratio, at most {TARGET} |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        sources, path = (ROOT / "src", unpack(options.release, folder)), Path(folder, "train.log")
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sources], check=True)
        for kind in options.kinds:
            with ProcessPoolExecutor(1) as writer:  # a child's peak memory starts from its parent's, so stay small
                writer.submit(write_log, path, kind, options.megabytes * 10**6).result()
            rounds = [[measure(source, path) for source in sources] for _ in range(options.rounds)]
            (wall, cpu, peak), (peer, _, _) = map(min, zip(*rounds, strict=True))
            print(f"| {kind} | {wall:.2f} | {cpu:.2f} | {peak:.0f} | {peer:.2f} | {wall / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
