"""The start of a process that `surefit run` launched. The bootstrap calls it."""

import os
import sys
from types import TracebackType

from surefit.loop.tracebacks import hide_own_frames
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.runtime.session import Session


def start(settings_json: str) -> None:
    settings = Settings.from_json(settings_json)
    # The launcher has announced this much, and the journal speaks again only if the run turns out otherwise.
    backend = settings.member.backend if settings.member else os.environ.get("KERAS_BACKEND") or None
    journal = Journal(backend, settings.devices_for(backend), settings.events_file)
    if settings.member:
        journal.speak_through_launcher()
    journal.started = settings.launched_at or journal.started
    session = Session(settings, journal)
    print_exception = sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        cause = session.explain(error)
        hide_own_frames(error)
        print_exception(kind, error, error.__traceback__)
        if cause:
            journal.add(cause)

    sys.excepthook = on_uncaught
    session.start()
