"""What a distribution's metadata says of it."""

import re
from dataclasses import dataclass
from email.parser import HeaderParser

from packaging.utils import canonicalize_name

from surefit.doctor.builds.files import Files

_CUDNN_FLOOR = re.compile(r"nvidia[-_]cudnn[^;]{0,80}?[>=~]=\s*([0-9]{1,3}\.[0-9]{1,3})")


@dataclass(frozen=True)
class Distribution:
    """What a distribution's metadata says of it."""

    name: str
    version: str
    cudnn: str | None = None
    """The oldest cuDNN that its requirements admit."""


def find_distribution(files: Files, names: str) -> Distribution | None:
    """The distribution whose canonical name matches the pattern `names`.

    tensorflow and tensorflow-gpu overwrite each other's files, so of several the last installed is the one that counts.
    """
    candidates = [
        path
        for path in files.metadata()
        if re.fullmatch(names, canonicalize_name(re.split(r"-|\.(?:egg|dist)-info", path)[0])) and files.has(path)
    ]
    if not candidates:
        return None
    headers = HeaderParser().parsestr(files.text(max(candidates, key=files.installed_at)))
    if not (headers["Name"] and headers["Version"]):
        return None
    floors = (_CUDNN_FLOOR.match(str(requirement)) for requirement in headers.get_all("Requires-Dist", []))
    cudnn = next((floor[1] for floor in floors if floor), None)
    return Distribution(canonicalize_name(str(headers["Name"])), str(headers["Version"]), cudnn)
