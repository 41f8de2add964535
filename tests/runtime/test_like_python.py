"""A script can't tell `surefit run` from `python`. None of these imports a framework."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
from support import SUREFIT, capture, run

INTROSPECT = """
    import os, subprocess, sys, sibling
    print(__name__, __file__, sys.argv, sys.path, sibling.NAME, sys.stdin.read(), __spec__ is None)
    print(sorted((name, value) for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"))
    subprocess.run([sys.executable, "-c", "import sys; print('surefit' in sys.modules)"])
"""


def without_surefits_lines(text):
    text = re.sub(r"warning\[nothing-to-act-on\].*\n(  .*\n)+", "", text)
    return [line for line in text.splitlines() if not line.startswith("surefit: ")]


def assert_like_python(*arguments, **options):
    expected, actual = capture([sys.executable, *arguments], **options), run(*arguments, **options)
    assert actual.stdout == expected.stdout
    assert without_surefits_lines(actual.stderr) == expected.stderr.splitlines()
    assert actual.returncode == (expected.returncode if expected.returncode >= 0 else 128 - expected.returncode)
    return actual


@pytest.mark.parametrize("python_path", [None, "/somewhere:/else"])
@pytest.mark.parametrize("start", [["a folder/träin.py"], ["-m", "a folder.träin"]])
def test_the_script_sees_what_it_would_under_python(script, tmp_path, start, python_path):
    script(INTROSPECT, "a folder/träin.py")
    script("NAME = 'beside'", "a folder/sibling.py")
    script("NAME = 'in the working folder'", "sibling.py")
    arguments = [*start, "--devices", "9", "two words", "--help", "-m", "--", ""]
    # The driver's cache is the one thing that a healthy run would add to the environment.
    env = {"PYTHONPATH": python_path, "CUDA_CACHE_PATH": tmp_path, "CUDA_CACHE_MAXSIZE": 1 << 30}
    result = assert_like_python(*arguments, cwd=tmp_path, input="piped", env=env)
    assert "piped" in result.stdout


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(7)",
        "raise SystemExit('a message')",
        "def f():\n  raise ValueError('inner')\ntry: f()\nexcept ValueError as e: raise KeyError('outer') from e",
        "def broken(:",
        "import no_such_module",
        "import os; os._exit(3)",
        "import os, signal; os.kill(os.getpid(), signal.SIGKILL)",
        "import atexit; atexit.register(print, 'last words')",
        "import sys; sys.stderr.close(); print('still here')",
    ],
)
def test_it_ends_as_it_would_under_python(script, source):
    assert_like_python(script(source))


@pytest.mark.parametrize(
    "line",
    [
        "os.environ.setdefault('CUDA_CACHE_MAXSIZE', '7')",
        "os.environ.update({name: '7' for name in NAMES if name not in os.environ})",
        "if os.getenv('CUDA_CACHE_MAXSIZE') is None: os.environ['CUDA_CACHE_MAXSIZE'] = '7'",
        "for name in NAMES: os.environ[name] = os.environ.get(name, '7')",
    ],
)
def test_the_scripts_defaults_beat_surefits_variables(script, line):
    source = f"import os\nNAMES = ['CUDA_CACHE_MAXSIZE', 'CUDA_VISIBLE_DEVICES']\n{line}\n"
    path = script(source + "os.environ.setdefault('CUDA_CACHE_MAXSIZE', '8'); os.system('echo $CUDA_CACHE_MAXSIZE')")
    assert run("--cpu-devices", 2, path, env={"CUDA_CACHE_MAXSIZE": None}).stdout == "7\n"


def test_the_users_variables_and_options_beat_the_scripts_defaults_and_surefits_others_hold(script):
    source = """
        import os
        print(os.environ.setdefault("CUDA_CACHE_PATH", "script's"), os.environ.setdefault("KERAS_BACKEND", "torch"))
        in_jax = {"__name__": "jax", "os": os}
        print(os.getenv("CUDA_CACHE_MAXSIZE"), eval("os.environ.setdefault('CUDA_CACHE_MAXSIZE', '7') != '7'", in_jax))
    """
    result = run("--backend", "jax", script(source), env={"CUDA_CACHE_PATH": "user's", "CUDA_CACHE_MAXSIZE": None})
    assert result.stdout == f"user's jax\n{4 << 30} True\n"


def test_a_script_as_windows_saves_it(tmp_path):
    path = tmp_path / "train.py"
    path.write_bytes("print('größe')\r\nprint(2)\r\n".encode("utf-8-sig"))
    assert assert_like_python(path).stdout == "größe\n2\n"


def test_the_users_own_sitecustomize_still_runs(script, tmp_path):
    script("import sys; sys.mark = 'customised'", "site/sitecustomize.py")
    source = "import sys; print(sys.mark, sys.modules['sitecustomize'].__file__)"
    result = assert_like_python(script(source), env={"PYTHONPATH": tmp_path / "site"})
    assert "customised" in result.stdout


def test_a_crash_is_named_in_the_summary_and_the_report(script):
    result = run(
        script("import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)")
    )
    assert result.returncode == 128 + signal.SIGSEGV
    assert "ended by SIGSEGV" in result.stderr.splitlines()[-1]
    assert result.report["ended"] == {"how": "signal", "exit_code": 139, "signal": "SIGSEGV"}


COUNT_SIGNALS = """
    import os, signal, sys, time
    got = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: got.append(number))
    print("ready", os.getpid(), [os.isatty(stream) for stream in range(3)], flush=True)
    while not got:
        time.sleep(0.01)
    time.sleep(1)
    print("got", got, flush=True)
"""


def read_until(descriptor, end):
    text = b""
    while end not in text:
        assert select.select([descriptor], [], [], 60)[0], text
        text += (more := os.read(descriptor, 1))
        assert more, text
    return text.decode()


@contextlib.contextmanager
def in_a_terminal(*command):
    terminal, scripts_end = pty.openpty()
    take_terminal = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", take_terminal, *command], stdin=scripts_end) as process:
        yield process, terminal
    os.close(terminal)
    os.close(scripts_end)


def test_a_terminal_reaches_the_script_and_ctrl_c_arrives_once(script):
    with in_a_terminal(*SUREFIT, "run", script(COUNT_SIGNALS)) as (process, terminal):
        assert "[True, True, True]" in read_until(terminal, b"]")
        os.write(terminal, b"\x03")
        assert f"got [{signal.SIGINT}]" in read_until(terminal, b"]")
    assert process.returncode == 0


def test_ctrl_c_ends_the_shell_script_too_after_the_report(script):
    waits = script("import time\nprint('ready')\nwhile True: time.sleep(0.05)")
    with in_a_terminal("bash", "-c", '"$@"; exit 7', "bash", *SUREFIT, "run", waits) as (shell, terminal):
        read_until(terminal, b"ready")
        os.write(terminal, b"\x03")
        read_until(terminal, b"ended by SIGINT")
    assert shell.returncode == -signal.SIGINT


@pytest.mark.parametrize("closing", ["2>&-", "<&- >&- 2>&-"])
def test_closed_standard_descriptors(script, tmp_path, closing):
    source = "import os; os.write(1, b'out'); os.write(2, b'err'); raise SystemExit(7)"
    for options in ([], ["--checkpoint-dir", tmp_path]):
        command = ["sh", "-c", f'exec "$@" {closing}', "sh", *SUREFIT, "run", *options, script(source)]
        assert capture(command, timeout=60).returncode == 7
    assert (tmp_path / "surefit.lock").read_text() == ""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_to_the_launcher_or_its_group_arrives_once(script, send):
    with subprocess.Popen([*SUREFIT, "run", script(COUNT_SIGNALS)], stdout=subprocess.PIPE, process_group=0) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGTERM)
        assert process.stdout.readline().decode() == f"got [{signal.SIGTERM}]\n"


def test_a_killed_launcher_takes_the_script_with_it(script):
    with subprocess.Popen([*SUREFIT, "run", script(COUNT_SIGNALS)], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert select.select([process.stdout], [], [], 60)[0], "the script still holds the pipe"
        assert process.stdout.read() == b""
