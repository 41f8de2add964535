"""The wait of a job's other processes until rank 0 has found that the script can run as a job.

It isn't in `store.py`, where the watchdog takes a wait for one in a collective: rank 0 is in the script's own code.
"""

import os
import signal
import time

from surefit.protocol.job import Member

_POLL_SECONDS = 0.02


def wait_at_gate(member: Member) -> None:
    """Returns once the gate is open. If rank 0 closes it, the launcher ends this process."""
    try:
        while not member.leads and (gate := member.gate) and gate.decision() != "open":
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:  # Python may still be starting, and would call that a fatal error
        os._exit(128 + signal.SIGINT)


def open_gate(member: Member) -> None:
    if member.leads and member.gate:
        member.gate.decide("open")
