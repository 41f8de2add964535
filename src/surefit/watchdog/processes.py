"""Measures what a process and its descendants are doing."""

import contextlib
import os
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Usage:
    """The resources that a process and its descendants use: totals since the start, but for the memory."""

    cpu_seconds: float = 0.0
    page_faults: int = 0
    """The page faults of the process alone. Starting any program makes hundreds."""
    bytes_read: int = 0
    bytes_written: int = 0
    resident_bytes: int = 0
    """The memory of all. What forks share counts for each."""
    largest_bytes: int = 0
    is_paused: bool = False


def usage(pid: int) -> Usage:
    cpu, faults, read, written, resident, is_paused = 0.0, 0, 0, 0, [0], False
    for process in tree(pid):
        with contextlib.suppress(psutil.Error, OSError), process.oneshot():
            is_paused |= process.pid == pid and process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            cpu += sum(process.cpu_times()[:4])
            resident.append(process.memory_info().rss)
            faults += _page_faults(pid) if process.pid == pid else 0
            counters = process.io_counters()
            read, written = read + counters.read_chars, written + counters.write_chars
    return Usage(cpu, faults, read, written, sum(resident), max(resident), is_paused)


def tree(pid: int) -> list[psutil.Process]:
    """The process, and then its descendants."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def living_descendants() -> list[psutil.Process]:
    """This process's descendants, less those that have ended and wait to be reaped."""
    living = []
    for process in tree(os.getpid())[1:]:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(process)
    return living


def _page_faults(pid: int) -> int:
    """The process's page faults, which psutil doesn't read on Linux."""
    with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[7]) + int(fields[9])
