"""How a JAX process leaves its job in the middle of a call."""

import atexit
import contextlib
import os
import sys
from typing import Any

from surefit.distributed.barriers import await_leaving, leave
from surefit.distributed.store import store_of
from surefit.loop.call import Call
from surefit.loop.feature import Feature, Proceed
from surefit.protocol.job import Member

_SECONDS_TO_LINGER = 3.0


class JaxJobExit(Feature):
    """Ends a process that has left a call by exiting. JAX would wait at its exit for the others, which never come."""

    name = "leaving the job"

    def __init__(self, member: Member) -> None:
        self._member = member

    def around(self, proceed: Proceed, call: Call) -> Any:
        atexit.unregister(self._exit_now)  # the script has caught the last exit
        try:
            return proceed(call)
        except SystemExit as leaving:
            if leaving.code:
                atexit.register(self._exit_now, leaving.code if isinstance(leaving.code, int) else 1)
            raise

    def _exit_now(self, status: int) -> None:
        member = self._member
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        try:
            leave(store_of(member), member)
            if member.leads:  # the store goes with it, and the others may have yet to read why all must stop
                await_leaving(store_of(member), member, _SECONDS_TO_LINGER)
        finally:
            os._exit(status)
