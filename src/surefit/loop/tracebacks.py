"""Keeps Surefit's frames out of the script's tracebacks."""

import os
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, TracebackType

OWN_FILES = str(Path(__file__).parent.parent) + os.sep


def chain(error: BaseException) -> Iterator[BaseException]:
    """`error` and the errors behind it."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def is_own_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OWN_FILES)


def without_own_frames(start: TracebackType | None) -> TracebackType | None:
    kept = []
    while start is not None:
        if not is_own_frame(start.tb_frame):
            kept.append(start)
        start = start.tb_next
    rebuilt = None
    for entry in reversed(kept):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return rebuilt


def hide_own_frames(error: BaseException) -> None:
    for link in chain(error):
        link.__traceback__ = without_own_frames(link.__traceback__)
