"""The folder in which the driver keeps the kernels that it has compiled."""

import os
from collections.abc import Mapping
from pathlib import Path


def is_writable(environment: Mapping[str, str]) -> bool | None:
    """Whether the driver can cache kernels. It makes the folder itself, so the nearest one that exists decides."""
    home = environment.get("HOME")
    named = environment.get("CUDA_CACHE_PATH") or (home and f"{home}/.nv/ComputeCache")
    if not named:
        return None
    folder = Path(named).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) and os.statvfs(nearest).f_bavail > 0
