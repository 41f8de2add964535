"""Says where and why a run ended badly."""

import signal

from surefit.doctor.rules.words import size
from surefit.findings import Finding, finding, plural
from surefit.protocol.journal import Journal, say
from surefit.protocol.report import Ending
from surefit.supervisor.watched import FAULTS, Outcome, tell_causes
from surefit.watchdog.stall import place, say_stacks

_STALLED = 124
_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


def signal_name(number: int) -> str:
    return _SIGNAL_NAMES.get(number, f"signal {number}")


def describe_status(status: int) -> str:
    return f"was ended by {signal_name(-status)}" if status < 0 else f"exited with {status}"


def ending_of(status: int, was_stopped: bool = False) -> Ending:
    if was_stopped:
        return Ending("stalled", _STALLED)
    return Ending("signal", 128 - status, signal_name(-status)) if status < 0 else Ending("exit", status)


def report_leftovers(count: int) -> None:
    if count:
        say(f"surefit: ended {plural(count, 'leftover')} of the script's processes")


def report_ending(outcome: Outcome, journal: Journal, rank: int | None = None) -> list[Finding]:
    """Returns the causes that were found. `rank` is the process's, if the script ran in several."""
    who = "the script" if rank is None else f"rank {rank}"
    status, where, memory = outcome.exit.status, outcome.pulse.where(), _describe_memory(outcome)
    report_leftovers(outcome.exit.leftovers)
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
    tell_causes(causes := outcome.causes(), journal)
    journal.crashes.append(
        {
            **place(outcome.pulse),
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
    """The kernel's figure leaves out a worker that the script never waited for."""
    return outcome.exit.peak_bytes and max(outcome.exit.peak_bytes, outcome.resident_bytes or 0)


def _describe_memory(outcome: Outcome) -> str:
    amounts = {
        "in use": outcome.resident_bytes,
        "at its peak": _peak_bytes(outcome),
        "available": outcome.available_bytes,
    }
    return "memory: " + (", ".join(f"{size(count)} {name}" for name, count in amounts.items() if count) or "not known")
