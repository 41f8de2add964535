"""Saves and loads a snapshot as a file for a bug report, without names. docs/doctor.md describes the format."""

import contextlib
import json
import os
import pwd
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from surefit.doctor.snapshot import Snapshot

SCHEMA = 1
LARGEST_BYTES = 8 << 20
_MOST_DIGITS = len(str(1 << 64))

_USER_VARIABLES = ("LOGNAME", "USER", "LNAME", "USERNAME", "SUDO_USER", "DOAS_USER")
_USER_ID_VARIABLES = ("SUDO_UID", "PKEXEC_UID")
_FREE_TEXT = ("detail", "error", "wheel")
_LONGEST_WORD_BY_CHANCE = 3
_HOME_FOLDER = r"(?<=/home/)[^/:\s'\"]+|(?<=/Users/)[^/:'\"]+"
# These are the same on every machine, even where the user is called nvidia.
_PUBLIC_NAME = (
    r"/(?:site|dist)-packages/(?:nvidia|tensorflow|tensorrt|jax|torch|triton|keras)[^:\s'\"]*"
    r"|(?<![^:\s'\"])/(?:usr/lib|usr/local/cuda|opt/cuda|dev/nvidia)[^:\s'\"]*"
    r"|\blib(?:nv|cu|nccl)[\w-]*\.so|\b(?:CUDA|NVML)_ERROR_\w+"
)
_MAC_ADDRESS = re.compile(r"(?<=\b(?:en|wl|ww)x)[0-9a-f]{12}")  # udev names USB adapters after theirs


def save(snapshot: Snapshot, path: Path) -> None:
    fields = without_names(msgspec.to_builtins(snapshot))
    path.write_text(json.dumps({"schema": SCHEMA, "snapshot": fields}, indent=1) + "\n", encoding="ascii")


def load(path: Path) -> Snapshot:
    """Reads a saved snapshot. Raises ValueError, with the cause and the fix, if `path` holds none."""
    fix = "make one with `surefit doctor --save FILE`"
    with path.open("rb") as file:
        content = file.read(LARGEST_BYTES + 1)
    if len(content) > LARGEST_BYTES:
        raise ValueError(f"{path} is larger than any snapshot ({LARGEST_BYTES >> 20} MiB); {fix}")
    try:
        document = json.loads(content, parse_int=_integer)
        schema = msgspec.convert(document, _Header).schema
        if schema == SCHEMA:
            return msgspec.convert(document, _Document).snapshot
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"{path} is not a whole snapshot ({error}); {fix}") from None
    raise ValueError(f"{path} has format {schema}, and this Surefit reads format {SCHEMA}; upgrade Surefit")


def _integer(digits: str) -> int:
    """Parses an integer of at most 64 bits, as the driver and the kernel count. Far larger ones overflow arithmetic."""
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"it holds a number of {len(digits)} digits")
    return int(digits)


class _Header(msgspec.Struct):
    """The part of the file that every format has."""

    schema: int


class _Document(_Header):
    snapshot: Snapshot


def without_names(fields: Any) -> Any:
    """A snapshot's fields without what identifies a person or a machine."""
    names, addresses = _private_names(), dict[str, str]()
    words = (
        re.escape(name) if len(name) > _LONGEST_WORD_BY_CHANCE else rf"(?<![a-z]){re.escape(name)}(?![a-z])"
        for name in sorted(names, key=len, reverse=True)
    )
    # In one pass, so that a user called host doesn't rewrite a stand-in.
    pattern = re.compile("|".join([f"(?P<public>{_PUBLIC_NAME})", _HOME_FOLDER, *(f"(?i:{word})" for word in words)]))

    def clean(text: str, is_free_text: bool) -> str:
        # Numbered, because NCCL_SOCKET_IFNAME must still match the interface that it matched.
        text = _MAC_ADDRESS.sub(lambda match: addresses.setdefault(match[0], f"MAC{len(addresses)}"), text)
        if not is_free_text and "/" not in text:  # a user called jax must not rename a backend
            return text
        return pattern.sub(lambda match: match["public"] or names.get(match[0].lower(), "USER"), text)

    return _with_each_text(fields, clean)


def _private_names() -> dict[str, str]:
    """The host's and users' names in lower case, with stand-ins. Under sudo, paths still name the user who ran it."""
    host = socket.gethostname()
    users = [os.environ.get(name, "") for name in _USER_VARIABLES]
    users.append(Path(os.environ.get("HOME", "")).name)
    for user_id in (str(os.getuid()), *(os.environ.get(name, "") for name in _USER_ID_VARIABLES)):
        with contextlib.suppress(KeyError, ValueError):  # a container's user may have no name
            account = pwd.getpwuid(int(user_id))
            users += [account.pw_name, Path(account.pw_dir).name]
    names = dict.fromkeys([host, host.partition(".")[0]], "HOST") | dict.fromkeys(users, "USER")
    return {name.lower(): stand_in for name, stand_in in names.items() if name}


def _with_each_text(value: Any, clean: Callable[[str, bool], str], is_free_text: bool = False) -> Any:
    if isinstance(value, dict):
        return {clean(key, False): _with_each_text(item, clean, key in _FREE_TEXT) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_each_text(item, clean) for item in value]
    return clean(value, is_free_text) if isinstance(value, str) else value
