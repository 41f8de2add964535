"""Keras in a job of real processes, on two nodes."""

import json
import shutil

import keras
import pytest
from nodes import TRAINING, Job, assert_as_on_one_device, listening_addresses, statuses
from support import ON_JAX, ROOT

pytestmark = pytest.mark.backends("jax", "torch")

DEVICES = ["--cpu-devices", 2 if ON_JAX else 1]


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path, keras.backend.backend())
    yield job
    job.close()


@pytest.mark.parametrize("killed", [0, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.thorough("torch")
def test_a_killed_node_is_named_and_the_job_resumes_when_it_is_back(job, killed):
    arguments = [*DEVICES, "--checkpoint-dir", "saved", "--checkpoint-every", 0.001, "--restarts", 1, TRAINING]
    nodes = job.pair(*arguments, env={"FAULT": "hold"})
    job.await_files("fault")
    assert listening_addresses(nodes) == {"127.0.0.1"}
    nodes[killed].signal_all(9)
    nodes[killed].wait()
    survivor, successor = nodes[1 - killed], job.node(killed, *arguments, env={"FAULT": "hold"})

    assert statuses([survivor, successor]) == [0, 0]
    assert survivor.report.finding("peer-lost")["summary"].startswith(f"node {killed} (")
    assert survivor.report["restarts"] == successor.report["restarts"] == 1
    assert "".join(node.stdout for node in job.started).count("Epoch 1/4") == 1
    assert_as_on_one_device(job.folder)


@pytest.mark.thorough
def test_fused_layers_span_the_nodes(job):
    env = {"RECURRENT": "1", "SUREFIT_KERNELS": "always"}
    nodes = job.pair(*DEVICES, TRAINING, env=env)
    assert (statuses(nodes), [node.report.paths for node in nodes]) == ([0, 0], [["fused"]] * 2)
    assert_as_on_one_device(job.folder, env)


@pytest.mark.thorough
def test_a_stalled_process_is_named_on_both_nodes(job):
    nodes = job.pair(*DEVICES, "--stall-after", 10, TRAINING, env={"FAULT": "hold"})
    assert statuses(nodes) == [124, 124]
    for node in nodes:
        assert node.report.finding("peer-stalled")["summary"].startswith("rank 1 on node 1")
    assert "in on_train_batch_begin" in nodes[1].report["stalls"][0]["stacks"]


@pytest.mark.thorough
@pytest.mark.parametrize(("status", "code"), [(0, "peer-left"), (3, "peer-failed")])
def test_a_process_that_exits_within_a_fit_is_named_on_both_nodes(job, status, code):
    nodes = job.pair(*DEVICES, "--stall-after", 15, TRAINING, env={"FAULT": "exit", "STATUS": str(status)})
    assert statuses(nodes) == [status or (124 if ON_JAX else 1)] * 2
    for node in nodes:
        assert node.report.finding(code)["summary"].startswith("rank 1 on node 1")


@pytest.mark.thorough
def test_other_data_stops_both_nodes_for_good(job, script):
    source = "import os, keras, numpy as np\nmodel = keras.Sequential([keras.layers.Dense(1)])\n"
    source += "model.compile('sgd', 'mse'); model.fit(np.full((4, 2), float(os.environ['RANK'])), np.ones(4))"
    nodes = job.pair(*DEVICES, "--restarts", 1, script(source))
    assert statuses(nodes) == [2, 2]
    assert [node.report.codes for node in nodes] == [["peers-disagree-on-data", "restart-given-up"]] * 2


@pytest.mark.thorough
def test_a_checkpoint_of_other_data_is_passed_over_on_both_nodes(job):
    for _ in range(2):  # each job draws a seed of its own
        nodes = job.pair(*DEVICES, "--checkpoint-dir", "saved", TRAINING)
        assert statuses(nodes) == [0, 0]
    assert "fit-trains-anew" in nodes[0].report.codes
    assert [usage["rows"] is None for usage in nodes[1].report["device_usage"]][:: int(DEVICES[1])] == [True, False]
    assert_as_on_one_device(job.folder)


@pytest.mark.thorough
def test_one_process_prints_and_writes(job, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/rows.txt").write_text("rows")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "source")
    nodes = job.pair(*DEVICES, ROOT / "tests/job_output_script.py", archive)
    assert statuses(nodes) == [0, 0]
    assert [line for line in nodes[1].stdout.splitlines() if "peer ranks" not in line] == ["the script's own line"]
    assert [nodes[0].stdout.count(text) for text in ("shown_once", "Epoch 1/3", "own line")] == [1, 1, 1]

    first, second = (json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in (0, 1))
    assert {name: seen["value"] for name, seen in first.items()} == {
        name: seen["value"] for name, seen in second.items()
    }
    for name, value in {"again": [1, 2, 3], "first": 3, "second": True, "backup": [[1], True, False]}.items():
        assert first[name]["value"] == value
    assert first["fit"]["value"][3].count("\n") == 4
    assert (first["fit"]["events"], first["download"]["events"]) == (["save"] * 3, ["download"])
    assert [name for name, seen in second.items() if seen["events"]] == ["second", "private", "memory", "own backup"]
