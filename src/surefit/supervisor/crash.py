"""Says where and why a run ended badly, and whether the error is the script's own or the machine's."""

import errno
import re
import signal
import socket

from surefit.findings import Finding, finding, size
from surefit.protocol.journal import Journal, say
from surefit.protocol.report import Ending
from surefit.supervisor.monitor import FAULTS, Outcome, report_causes
from surefit.watchdog.stall import progress_fields, say_stacks

_STALLED = 124
_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_BETWEEN_ERRORS = re.compile(r"^(?:The above exception was|During handling of the above| *\+-).*\n", re.MULTILINE)
_MARGIN_OF_A_GROUP = re.compile(r"^ +\| ", re.MULTILINE)
_FRAME = re.compile(r"^  File .*\n(?:    .*\n|  \[Previous line.*\n)*", re.MULTILINE)
# These quote the script's names and paths, which may be anything.
_MISTAKE = re.compile(r"(Key|Index|Name|Attribute|Type|Import|ModuleNotFound|FileNotFound|Syntax|Assertion)Error\b")
_ERRNOS = (
    *(errno.ENOMEM, errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ETIMEDOUT, socket.EAI_AGAIN, socket.EAI_NONAME),
)
_OF_THE_MACHINE = re.compile(
    r"\b(CUDA|NCCL)\b|CUDA_ERROR|\b(cuda|nccl)\w*Error|\bCU[A-Z]+_STATUS"
    r"|RESOURCE_EXHAUSTED|INTERNAL:|UNAVAILABLE:|DEADLINE_EXCEEDED"
    r"|(ResourceExhausted|Internal|Unavailable|Aborted|DeadlineExceeded|Memory|Connect\w*|Timeout|BrokenPipe)Error"
    r"|\b(URLError|SSL(EOF)?Error|RemoteDisconnected|IncompleteRead|ContentTooShortError|ReadTimeout|socket\.timeout)\b"
    r"|HTTP Error (408|429|5\d\d)|\b5\d\d Server Error|\b429 Client Error"
    rf"|\[Errno ({'|'.join(map(str, _ERRNOS))})\]"
)


def signal_name(number: int) -> str:
    return _SIGNAL_NAMES.get(number, f"signal {number}")


def describe_status(status: int) -> str:
    return f"was ended by {signal_name(-status)}" if status < 0 else f"exited with {status}"


def ending_of(status: int, was_stopped: bool = False) -> Ending:
    if was_stopped:
        return Ending("stalled", _STALLED)
    return Ending("signal", 128 - status, signal_name(-status)) if status < 0 else Ending("exit", status)


def report_ending(outcome: Outcome, journal: Journal, rank: int | None = None) -> list[Finding]:
    """Reports a bad end, and returns its causes. `rank` is the process's, if the script ran in several."""
    who = "the script" if rank is None else f"rank {rank}"
    status, where, memory = outcome.exit.status, outcome.pulse.where(), _describe_memory(outcome)
    if not (outcome.exception if outcome.was_stopped else status):
        return []
    say(f"surefit: {who} ended {where}; {memory}")
    if -status in _ASKED_TO_END and not outcome.was_stopped:
        return []

    if outcome.was_out_of_memory:
        summary = f"the kernel killed {who} for its memory {where}"
        journal.add_event(finding("host-ram-exhausted", summary, seen=memory, severity="error"))
    elif -status in FAULTS:
        journal.add_event(finding("script-crashed", f"{who} crashed with {signal_name(-status)} {where}", seen=memory))
    if outcome.stacks:
        say_stacks(outcome.stacks)
    report_causes(causes := outcome.causes(), journal)
    journal.crashes.append(
        {
            **progress_fields(outcome.pulse),
            "stacks": outcome.stacks or outcome.exception,
            "out_of_memory": outcome.was_out_of_memory,
            "resident_bytes": outcome.resident_bytes,
            "peak_bytes": _peak_bytes(outcome),
            "available_bytes": outcome.available_bytes,
            "causes": [found.code for found in causes],
            **({} if rank is None else {"rank": rank}),
        }
    )
    return causes


def _peak_bytes(outcome: Outcome) -> int | None:
    """The peak memory. The kernel's figure leaves out a worker that the script never waited for."""
    return outcome.exit.peak_bytes and max(outcome.exit.peak_bytes, outcome.resident_bytes or 0)


def _describe_memory(outcome: Outcome) -> str:
    peak = _peak_bytes(outcome)
    amounts = {"in use": outcome.resident_bytes, "at its peak": peak, "available": outcome.available_bytes}
    return "memory: " + (", ".join(f"{size(count)} {name}" for name, count in amounts.items() if count) or "not known")


def scripts_own_error(traceback: str) -> str | None:
    """The last error's message if the script is at fault. None if it or one behind it comes from the machine."""
    messages = _messages(traceback)  # only each error's own words: a path or a line of source may hold any of the names
    if any(_OF_THE_MACHINE.search(words) and not _MISTAKE.match(words) for words in messages):
        return None
    return messages[-1] if messages else None


def last_error_message(traceback: str) -> str:
    return "".join(_messages(traceback)[-1:])


def _messages(traceback: str) -> list[str]:
    errors = _BETWEEN_ERRORS.split(_MARGIN_OF_A_GROUP.sub("", traceback))
    return [words for error in errors if (words := _FRAME.split(error)[-1].strip())]
