"""The limits on the host's memory."""

import os
import re
import resource
from pathlib import Path

from surefit.doctor.hardware import read_text
from surefit.watchdog.free_memory import control_groups

_NO_LIMIT = 1 << 60  # the first version of control groups spells that as a huge number


def shared_memory(root: Path) -> int | None:
    if not (folder := root / "dev/shm").exists():
        return None
    space = os.statvfs(folder)
    return space.f_blocks * space.f_frsize or None  # a tmpfs with no limit has no size


def installed_memory(root: Path) -> int | None:
    match = re.search(r"MemTotal:\s*(\d+) kB", read_text(root / "proc/meminfo"))
    return int(match[1]) * 1024 if match else None


def memory_limit(root: Path) -> int | None:
    limits = [
        read_text(group / name) for group in control_groups(root) for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((int(limit) for limit in limits if limit.isdecimal() and int(limit) < _NO_LIMIT), default=None)


def oom_kills(root: Path) -> int | None:
    files = (group / name for group in control_groups(root) for name in ("memory.events", "memory.oom_control"))
    matches = (re.search(r"^oom_kill (\d+)", read_text(file), re.MULTILINE) for file in files)
    return next((int(match[1]) for match in matches if match), None)


def all_oom_kills(root: Path) -> int:
    match = re.search(r"^oom_kill (\d+)", read_text(root / "proc/vmstat"), re.MULTILINE)
    return int(match[1]) if match else 0


def address_space_limit() -> int | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit
