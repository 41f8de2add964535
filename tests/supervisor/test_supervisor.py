"""Real faults in real scripts that import no framework: crashes, stalls, restarts and orphans."""

import errno
import json
import os
import signal
import subprocess
import sys
import traceback
import urllib.error
import venv

import psutil
import pytest
from support import SUREFIT, capture, run

from surefit.doctor.machine import Driver, Gpu
from surefit.protocol.journal import Journal
from surefit.supervisor.crash import scripts_own_error
from surefit.supervisor.restarts import Restarts

SEGFAULT = (
    "import ctypes, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\ndef load(): ctypes.string_at(0)\n"
)
MANY_THREADS = (
    "import ctypes, threading, time\n"
    "for _ in range(110): threading.Thread(target=time.sleep, args=[999], daemon=True).start()\n"
)
COUNTS_STARTS = """
import os, pathlib
with open("starts", "a") as file:
    file.write("x")
starts = len(pathlib.Path("starts").read_text())
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("bare"))
    return folder / "bin/python"


def test_a_segfault_gives_the_stack_the_memory_and_the_causes_in_the_output(script):
    source = SEGFAULT + "import sys; print('NVRM: GPU has fallen off the bus.', file=sys.stderr); load()"
    result = run(script(source))
    (crash,) = result.report["crashes"]
    assert (result.returncode, result.report.codes) == (139, ["script-crashed", "gpu-fell-off-bus"])
    assert (crash["phase"], crash["causes"], crash["peak_bytes"] > 1 << 20) == ("start-up", ["gpu-fell-off-bus"], True)
    assert 'train.py", line 3 in load' in crash["stacks"]
    assert 'train.py", line 3 in load' in result.stderr


def test_an_exception_is_explained_even_if_the_script_has_redirected_stderr(script):
    source = (
        "import io, sys; sys.stderr = io.StringIO(); raise RuntimeError('libdevice not found at ./libdevice.10.bc')"
    )
    result = run(script(source))
    assert (result.returncode, result.report.codes) == (1, ["libdevice-not-found"])
    assert result.report["crashes"][0]["stacks"].startswith("Traceback")


@pytest.mark.parametrize(("kills", "codes"), [(1, ["host-ram-exhausted"]), (0, [])])
def test_the_out_of_memory_killer_is_told_from_another(script, kills, codes):
    launcher = (
        f"from surefit.supervisor import monitor; monitor._oom_kills = iter([0, {kills}]).__next__; import surefit.cli"
    )
    result = capture(
        [sys.executable, "-c", launcher + "; surefit.cli.main()", "run", script("import os; os.kill(os.getpid(), 9)")]
    )
    assert (result.returncode, "host-ram-exhausted" in result.stderr) == (137, bool(codes))


def test_an_interpreter_without_surefit_gets_stacks_and_crash_reports(script, bare_python):
    options = {"env": {"PYTHONPATH": None}}
    crashed = run("--python", bare_python, script(SEGFAULT + "load()"), **options)
    assert (crashed.returncode, crashed.report.codes) == (139, ["interpreter-without-surefit", "script-crashed"])
    holds_the_gil = script(MANY_THREADS + "def wait():\n  while True: ctypes.PyDLL(None).sleep(99)\nwait()")
    stalled = run("--python", bare_python, "--stall-after", "0.5", "--on-stall", "stop", holds_the_gil, **options)
    assert (stalled.returncode, stalled.report["ended"]["how"]) == (124, "stalled")
    assert "line 4 in wait" in stalled.report["stalls"][0]["stacks"]


def test_a_script_that_runs_gives_its_stacks_without_a_signal(script):
    """faulthandler's signal can crash a thread that runs Python code. Here it would end the script."""
    source = MANY_THREADS + (
        "import faulthandler, signal\n"
        "faulthandler.unregister(signal.SIGRTMIN + 9); signal.signal(signal.SIGRTMIN + 9, lambda *_: exit(9))\n"
        "def wait():\n  while True: time.sleep(0.2)\nwait()"
    )
    result = run("--stall-after", "1", "--on-stall", "stop", script(source))
    assert result.report["stalls"][0]["stacks"].splitlines()[-2].endswith("line 6 in wait")


def test_stacks_are_kept_for_the_out_of_memory_killer(script, tmp_path):
    launcher = (
        "from surefit.supervisor import monitor; monitor._oom_kills = iter([0, 1]).__next__; monitor._NEARLY_FULL = 0;"
        "import surefit.cli; surefit.cli.main()"
    )
    source = """
        import os, pathlib, time
        def fill():
            while not any("in fill" in one.read_text() for one in pathlib.Path().glob("surefit-*/answer.txt")):
                time.sleep(0.1)
            os.kill(os.getpid(), 9)
        fill()
    """
    command = [sys.executable, "-c", launcher, "run", script(source)]
    assert " in fill\n" in capture(command, env={"TMPDIR": tmp_path}, cwd=tmp_path, timeout=60).stderr


@pytest.mark.parametrize(("ending", "stacks"), [("raise KeyError('mine')", "KeyError: 'mine'"), ("os.abort()", "")])
def test_a_workers_crash_is_not_the_scripts(script, ending, stacks):
    source = "import faulthandler, os\nif not os.fork(): load()\nos.wait(); faulthandler.disable()\n" + ending
    (crash,) = run(script(SEGFAULT + source)).report["crashes"]
    assert crash["stacks"].strip().rpartition("\n")[2] == stacks


def test_memory_that_forks_share_counts_once(script, tmp_path):
    launcher = (
        "from surefit.supervisor import monitor; poll = monitor.ProcessMonitor.poll; monitor._POLL_SECONDS = 0.1;"
        "monitor.ProcessMonitor.poll = lambda *given: (poll(*given), open('polls', 'a').write('x'))[0];"
        "import surefit.cli; surefit.cli.main()"
    )
    source = """
        import os, time
        held = b"x" * (64 << 20)
        for _ in range(3):
            os.fork() or time.sleep(999)
        open("polls", "w").close()
        while os.path.getsize("polls") < 2:
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    capture([sys.executable, "-c", launcher, "run", "--report", "r.json", script(source)], cwd=tmp_path)
    (crash,) = json.loads((tmp_path / "r.json").read_text())["crashes"]
    assert crash["resident_bytes"] <= crash["peak_bytes"] < 192 << 20


@pytest.mark.parametrize("hook", ["", "sys.excepthook = print\n"])
def test_a_hang_after_an_uncaught_error_is_a_stall(script, tmp_path, hook):
    launcher = "import surefit.cli, surefit.watchdog.stall_detector as one; one.LEAST_SECONDS = 1; surefit.cli.main()"
    source = "threading.Thread(target=time.sleep, args=[999]).start()\nraise [MemoryError, KeyError][starts - 1]"
    path = script(COUNTS_STARTS + "import sys, threading, time\n" + hook + source)
    result = capture([sys.executable, "-c", launcher, "run", "--restarts", "9", path], cwd=tmp_path, timeout=60)
    assert (result.returncode, result.stderr.count("since the script raised an error")) == (124, 2)
    assert "the error is the script's own: KeyError" in result.stderr


@pytest.mark.parametrize("options", [[], ["--restarts", "1", "--on-stall", "report"]])
def test_a_stall_is_only_reported_unless_asked(script, options):
    command = [*SUREFIT, "run", "--stall-after", "0.3", *options, script("import sys; sys.stdin.read()")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("run-stalled" in line for line in process.stderr)
        process.stdin.close()
        assert ("stopping" in process.stderr.read(), process.wait()) == (False, 0)


def test_a_script_that_ignores_sigterm_is_still_stopped(script):
    source = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(999)"
    assert run("--stall-after", "0.3", "--on-stall", "stop", script(source)).returncode == 124


@pytest.mark.parametrize(
    ("source", "status", "starts", "reason"),
    [
        (SEGFAULT + "if starts < 2: load()", 0, 2, None),
        ("import time; time.sleep(999 * (starts < 2))", 0, 2, None),
        ("if starts < 2: raise RuntimeError('NCCL failure')", 0, 2, None),
        ("import sys; sys.excepthook = print\nif starts < 2: raise RuntimeError('NCCL failure')", 0, 2, None),
        (SEGFAULT + "load()", 139, 3, "2 restarts in a row made no progress"),
        ("CUDA = {}['size']", 1, 1, "the error is the script's own: KeyError: 'size'"),
        ("raise SystemExit(3)", 3, 1, "the script itself exited with 3"),
        (
            "if 'TF_FORCE_GPU_ALLOW_GROWTH' not in os.environ:"
            "  exit('Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR')",
            0,
            2,
            None,
        ),
    ],
)
def test_restarts(script, tmp_path, source, status, starts, reason):
    arguments = "--restarts", "9", "--stall-after", "1", script(COUNTS_STARTS + source)
    result = run(*arguments, cwd=tmp_path, env={"TF_FORCE_GPU_ALLOW_GROWTH": None})
    assert (result.returncode, len((tmp_path / "starts").read_text())) == (status, starts), result.stderr
    assert result.report.get("restarts", 0) == starts - 1
    assert [found["evidence"] for found in result.report["findings"] if found["code"] == "restart-given-up"] == (
        [reason] if reason else []
    )


def raised(error, cause=None):
    try:
        raise error from cause  # the traceback quotes this line, and so CUDA and NCCL
    except Exception:
        return error


@pytest.mark.parametrize(
    ("error", "is_own"),
    [
        (urllib.error.URLError("no route"), False),
        (urllib.error.HTTPError("url", 503, "Service Unavailable", None, None), False),
        (urllib.error.HTTPError("url", 404, "Not Found", None, None), True),
        (OSError(errno.ENETUNREACH, "Network is unreachable"), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (OSError(errno.ENOENT, "No such file or directory", "CUDA/data"), True),
        (raised(KeyError("fold 3"), raised(RuntimeError("CUDA_ERROR_LAUNCH_FAILED"))), False),
        (raised(RuntimeError("fold 3"), raised(KeyError("CUDA"))), True),
        (ExceptionGroup("folds", [raised(MemoryError()), raised(ValueError())]), False),
        (ExceptionGroup("folds", [raised(ValueError())]), True),
        (KeyError("CUDA_HOME"), True),
        (RuntimeError("set NCCL_DEBUG"), True),
    ],
    ids=repr,
)
def test_whose_error_it_is(error, is_own):
    assert bool(scripts_own_error("".join(traceback.format_exception(raised(error, error.__cause__))))) == is_own


def test_a_restart_names_no_checkpoint_when_there_is_none(script, tmp_path):
    result = run("--restarts", "1", "--checkpoint-dir", tmp_path, script("raise MemoryError"))
    assert "restart 1 of 1, from the beginning, as there is no checkpoint yet" in result.stderr


def test_a_restart_waits_for_the_gpus_memory(monkeypatch):
    free = [8 << 30, 1 << 30, 1 << 30, 8 << 30, 0]
    monkeypatch.setattr(
        "surefit.doctor.hardware.nvml.collect_driver", lambda: Driver(gpus=(Gpu(0, free_bytes=free.pop(0)),))
    )
    Restarts(1, None, Journal(None, []))._await_gpu_memory(lambda: False)
    assert free == [0]


HAS_CHILDREN = """
    import os, subprocess, sys, time
    daemon = subprocess.check_output("sleep 999 >/dev/null & echo $!", shell=True, start_new_session=True, env={})
    print(os.getpid(), subprocess.Popen(["sleep", "999"]).pid, int(daemon), flush=True)
    sys.stdin.read()
"""


def kill_namesakes(process):
    launcher = psutil.Process(process.pid)
    name, command = launcher.name(), launcher.cmdline()
    for one in [*(one for one in launcher.children() if one.name() == name or one.cmdline() == command), launcher]:
        one.kill()


@pytest.mark.parametrize(
    ("end", "status", "spared"),
    [
        (lambda process: process.stdin.close(), 0, [1, 2]),
        (lambda process: process.kill(), -9, []),
        (lambda process: os.killpg(process.pid, signal.SIGKILL), -9, []),
        (lambda process: process.terminate(), 143, [2]),
        (lambda process: os.killpg(process.pid, signal.SIGINT), 130, [2]),
        (kill_namesakes, -9, []),
    ],
    ids=["the script ends", "SIGKILL", "SIGKILL to the group", "SIGTERM", "Ctrl-C", "SIGKILL by name"],
)
def test_what_outlives_the_launcher_and_that_nothing_restarts(script, tmp_path, end, status, spared):
    command, pipes = (
        [*SUREFIT, "run", "--restarts", "3", script(HAS_CHILDREN)],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    with subprocess.Popen(command, process_group=0, env={**os.environ, "TMPDIR": str(tmp_path)}, **pipes) as process:
        family = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        assert len(list(tmp_path.glob("surefit-*"))) == 1
        end(process)
        assert process.wait(60) == status
        for position in spared:
            assert family[position].status() != psutil.STATUS_ZOMBIE
            family[position].kill()
        assert process.stdout.read() == b""
    assert (len(family), psutil.wait_procs(family, 60)[1]) == (3, [])
    assert not list(tmp_path.glob("surefit-*"))


def test_a_killed_guardian_leaves_no_orphans_and_spares_the_launchers_other_children(script):
    command = ["sh", "-c", 'sleep 999 >/dev/null & echo $!; exec "$@"', "sh", *SUREFIT, "run", script(HAS_CHILDREN)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        stranger = psutil.Process(int(process.stdout.readline()))
        family = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        family[0].parent().kill()
        assert process.wait(60) == 137
    assert [one.is_running() for one in family] == [False] * 3
    assert stranger.status() != psutil.STATUS_ZOMBIE
    stranger.kill()


UPLOADS = """
    import subprocess, sys
    # It writes to the stderr that it has inherited, without a pause, and for longer than the launcher lives.
    subprocess.Popen("until [ -e gone ]; do echo . >&2 || exit; sleep 0.05; done; echo uploaded >&2", shell=True)
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise KeyError", 1)])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_what_a_script_leaves_running_outlives_its_exit(script, tmp_path, ending, status, is_terminal):
    source, sink = os.openpty() if is_terminal else os.pipe()
    command = [*SUREFIT, "run", "--restarts", "1", script(f"{UPLOADS}    {ending}")]
    try:
        assert subprocess.run(command, stderr=sink, cwd=tmp_path, timeout=60).returncode == status
    finally:
        (tmp_path / "gone").touch()
        os.close(sink)
    with os.fdopen(source, "rb") as lines:
        assert any(line.strip() == b"uploaded" for line in lines)


def test_a_restart_ends_the_workers_that_the_failed_start_has_left(script, tmp_path):
    source = """
import psutil, subprocess
if starts == 1:
    pathlib.Path("worker").write_text(str(subprocess.Popen(["sleep", "999"]).pid))
    raise MemoryError
assert psutil.Process(int(pathlib.Path("worker").read_text())).status() == psutil.STATUS_ZOMBIE
"""
    result = run("--restarts", "1", script(COUNTS_STARTS + source), cwd=tmp_path, timeout=60)
    assert (result.returncode, "ended 1 leftover" in result.stderr) == (0, True), result.stderr


def test_stderr_is_relayed_whole_and_unchanged(script):
    content = bytes(range(256)) * 8192
    source = "import sys; sys.stderr.buffer.write(bytes(range(256)) * 8192)"
    assert content in subprocess.run([*SUREFIT, "run", script(source)], capture_output=True, check=True).stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--python", "no-such-python"], "interpreter-unusable"),
        (["--python", "/bin/true"], "interpreter-unusable"),
        (["--stall-after", "0"], "above 0"),
        (["--stall-after", "nan"], "above 0"),
        (["--stall-after", "5", "--off", "watchdog"], "no stall is noticed"),
        (["--checkpoint-every", "5"], "--checkpoint-dir"),
        (["--restarts", "-1"], "range"),
        (["--restarts", "1", "-"], "can't read '-' again"),
        (["--restarts", "1", "/dev/stdin"], "can't read '/dev/stdin' again"),
    ],
)
def test_bad_input(script, options, said):
    result = capture([*SUREFIT, "run", *options, script("print('started')")], input="")
    assert (result.returncode, result.stdout, said in result.stderr) == (2, "", True)
