"""`surefit run` with a process for each of this host's devices."""

import signal

import psutil
import pytest
import torch
from nodes import TRAINING, Job, assert_as_on_one_device, listening_addresses
from support import gpu_count, run

DEVICES = ["--devices", "0,1"] if gpu_count() else ["--cpu-devices", 2]
pytestmark = pytest.mark.skipif(gpu_count() and torch.cuda.device_count() < 2, reason="it needs two GPUs")


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path, "torch")
    yield job
    job.close()


@pytest.mark.gpu_too
@pytest.mark.thorough
def test_a_killed_process_is_named_and_the_job_resumes(job):
    arguments = ["--checkpoint-dir", "saved", "--checkpoint-every", 0.001, "--restarts", 1, TRAINING]
    host = job.launch(*DEVICES, *arguments, env={"FAULT": "hold"})
    job.await_files("fault")
    assert listening_addresses([host]) == {"127.0.0.1"}
    next(process for process in host.processes() if process.environ().get("RANK") == "1").kill()

    assert host.wait() == 0
    assert host.report.finding("peer-failed")["summary"] == "rank 1 failed"
    assert (host.stdout.count("Epoch 1/4"), len(host.report["devices"])) == (1, 2)
    assert_as_on_one_device(job.folder)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.thorough)])
def test_the_processes_end_with_their_launcher(job, script, number):
    source = "import os, time; open(f\"ready-{os.environ['RANK']}\", 'w').close(); time.sleep(999)"
    host = job.launch("--backend", "torch", *DEVICES, script(source))
    job.await_files("ready-0", "ready-1")
    assert listening_addresses([host]) == {"127.0.0.1"}
    _, *descendants = host.processes()
    host.process.send_signal(number)
    assert host.wait() in (-number, 128 + number)
    assert [one for one in psutil.wait_procs(descendants, 20)[1] if one.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("choice", ["['KERAS_BACKEND'] = sys.argv[1]", "['KERAS_' + 'BACKEND'] = 'jax'"])
def test_a_script_whose_source_hides_its_backend_runs_once(script, choice):
    source = f"import os, sys; print('start'); os.environ{choice}; import keras; print(keras.backend.backend())"
    result = run(*DEVICES, script(source), "jax")
    assert (result.returncode, result.stdout) == (0, "start\njax\n"), result.stderr


def test_a_file_that_each_process_writes_is_named_and_one_that_rank_0_writes_is_not(script, tmp_path):
    source = """
        import os
        os.makedirs("out", exist_ok=True)
        open("out/scores.csv", "a").close()
        if os.environ["RANK"] == "0":
            open("out/once.csv", "a").close()
    """
    findings = run("--backend", "torch", *DEVICES, script(source), cwd=tmp_path).report["findings"]
    named = [found["summary"] for found in findings if found["code"] == "file-written-by-several-ranks"]
    assert named == ["several processes write PRIVATE0.csv"]


def test_a_script_from_a_pipe_runs_in_one_process():
    result = run("--backend", "torch", *DEVICES, "-", input="print('once')")
    assert (result.returncode, result.stdout, result.report.codes[0]) == (0, "once\n", "one-process-only")


def test_a_script_that_starts_its_own_processes_is_left_to(script):
    result = run(*DEVICES, script("def main():\n    import keras\n    dist.init_process_group()\nprint('once')"))
    assert (result.returncode, result.stdout, result.report.codes) == (0, "once\n", ["script-starts-its-own-job"])


@pytest.mark.thorough
def test_where_batches_cannot_be_shared_one_process_trains(script):
    script(
        """
        from surefit.compat import hooks, keras_common
        keras_common.MOMENTS = hooks.Target("keras.layers:BatchNormalization", "_moments_of_a_later_release")
        """,
        "moved.py",
    )
    source = """
        import moved, keras, numpy as np
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        print(len(model.fit(np.ones((8, 2)), np.ones(8), verbose=0).epoch))
    """
    result = run("--backend", "torch", *DEVICES, script(source))
    assert (result.returncode, result.stdout, len(result.report["devices"])) == (0, "1\n", 1), result.stderr
    assert result.report.codes == ["keras-hook-moved", "processes-misjudged"]
