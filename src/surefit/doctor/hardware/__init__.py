"""Collectors for the GPUs and their host. None of them starts CUDA."""

from pathlib import Path


def read_text(path: Path) -> str:
    """The text of one of the kernel's files. One that doesn't exist is a feature that this kernel lacks, and empty."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""
