"""Real launchers, as the nodes of one job on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
from support import ROOT, Report, assert_same, capture

TRAINING = ROOT / "tests/job_training_script.py"

# The later modules copy these limits when they are imported.
IMPATIENT = """
from surefit.supervisor.nodes import peers
peers.LOST_SECONDS, peers.DOUBTFUL_SECONDS = 6.0, 3.0
from surefit.supervisor.nodes import rendezvous
rendezvous.LEAST_ARRIVAL_SECONDS = 6.0
"""


class Node:
    def __init__(self, folder, name, arguments, env, prelude):
        self._files = {kind: folder / f"{name}.{kind}" for kind in ("out", "err", "json")}
        launcher = [sys.executable, "-c", prelude + "import surefit.cli; surefit.cli.main()"]
        command = [*launcher, "run", "--report", self._files["json"], *arguments]
        with self._files["out"].open("w") as out, self._files["err"].open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=out, stderr=err, cwd=folder, env={**os.environ, **env}
            )

    @property
    def stdout(self):
        return self._files["out"].read_text()

    @property
    def stderr(self):
        return self._files["err"].read_text()

    @property
    def report(self):
        return Report(json.loads(self._files["json"].read_text()))

    def wait(self):
        return self.process.wait(200)

    def processes(self):
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def signal_all(self, number):
        """As when the host itself freezes or fails."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Job:
    def __init__(self, folder, backend):
        self.folder, self.backend, self.started = folder, backend, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def launch(self, *arguments, env=None, prelude=""):
        self.started.append(Node(self.folder, f"node-{len(self.started)}", arguments, env or {}, prelude))
        return self.started[-1]

    def node(self, rank, *arguments, nodes=2, **options):
        cluster = ["--nodes", nodes, "--node-rank", rank, "--coordinator", f"127.0.0.1:{self.port}"]
        return self.launch("--backend", self.backend, *cluster, *arguments, **options)

    def pair(self, *arguments, **options):
        return [self.node(rank, *arguments, **options) for rank in (0, 1)]

    def await_files(self, *names):
        deadline = time.monotonic() + 200
        while not all((self.folder / name).exists() for name in names):
            assert time.monotonic() < deadline, names
            assert any(node.process.poll() is None for node in self.started), "every node has ended"
            time.sleep(0.05)

    def close(self):
        for node in self.started:
            if node.process.poll() is None:
                node.signal_all(9)
            node.wait()
            print(node.stderr)  # pytest shows it if the test has failed


def statuses(nodes):
    return [node.wait() for node in nodes]


def assert_as_on_one_device(folder, env=None):
    """Of two processes that have run TRAINING."""
    alone = capture([sys.executable, TRAINING], env, cwd=folder)
    assert alone.returncode == 0, alone.stderr
    results = []
    for rank in ("alone", 0, 1):
        with np.load(folder / f"result-{rank}.npz") as saved:
            results.append(dict(saved))
    assert_same(results[1:], results[:1] * 2, 1e-4)


def listening_addresses(nodes):
    sockets = [one for node in nodes for process in node.processes() for one in process.net_connections()]
    return {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == psutil.CONN_LISTEN}
