"""Asks other programs, none of which may hold the doctor up."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

SECONDS = 20  # a first start from a network file system can take several


def ask(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Runs a program with a time limit. Raises OSError if it can't start, and TimeoutError if it doesn't end."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="surrogateescape",
        start_new_session=True,  # a wrapper script's own children must end with it
    ) as child:
        try:
            output, errors = child.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{command[0]} gave no answer in {SECONDS} s") from None
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)
