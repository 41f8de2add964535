"""How much more of the host's memory this process may take."""

import re
import resource
from pathlib import Path

import psutil


def free_memory(root: Path = Path("/")) -> int:
    """The bytes left under the tightest of the host's memory, the control groups' limits and the process's own."""
    used, left = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(limit - taken)
    for group in control_groups(root):
        if (most := _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")).isdecimal():
            # A group's own figure for its use includes cached files, which it gives up when asked.
            held = re.findall(
                r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", _text(group / "memory.stat"), re.MULTILINE
            )
            left.append(int(most) - sum(map(int, held)))
    return max(0, int(min(left)))


def control_groups(root: Path) -> list[Path]:
    """This process's control group, and then those above it. A container may mount only one of them, as the top."""
    groups = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups += [root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents)]
    return groups


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
