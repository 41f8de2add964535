"""Writes the files that are made to be shared, a report and a snapshot, without private paths, names or tokens."""

import contextlib
import json
import os
import pwd
import re
import socket
import urllib.parse
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_HIDDEN = "REDACTED"
_FREE_TEXT = {"action", "detail", "error", "evidence", "fix", "layer", "model", "reason", "stacks", "summary", "wheel"}
"""The fields that may quote anything. Another holds a path only as its whole value, and else a word of Surefit's."""

_SECRET = r"token|secret|passw(?:or)?d|passphrase|credential|cookie|signature|authorization|webhook"
_SECRET_VARIABLE = re.compile(rf"{_SECRET}|(?:^|_)(?:(?:api)?key|pass|auth|dsn|pat|pw)s?(?:_|$)|_pwd", re.IGNORECASE)
_PUBLIC_VARIABLE = re.compile(r"(?:CUDA|CUDNN|NCCL|NV|NVIDIA|TF|XLA|JAX|KERAS|TORCH|LC)_|LANG|TERM|\w*VERSION")
_LOOKS_RANDOM = re.compile(r"(?![/~.])(?:(?=\D*\d)(?=.*[A-Za-z])\S{8,}|\S{16,})")
_SHORTEST_SECRET, _TELLING_START = 4, 8
_QUOTED_OR_BARE = r"""(?:(?P<quote>["'])(?:(?!(?P=quote)).)*(?P=quote)|[^\s"'&,;)}]+)"""
_CREDENTIALS = [
    re.compile(r"(?P<kept>\b(?:Bearer|Basic|Token) )(?=[a-z]*[A-Z0-9_])[\w.~+/=-]{8,}"),
    re.compile(r"""(?P<kept>[?&][\w.%\[\]-]{1,64}=)[^\s"'&<>]+"""),
    re.compile(
        rf"""(?P<kept>(?:{_SECRET}|(?:api|access|private)[_-]?key)\w{{0,16}}["']?\]?(?: ?= ?|: ?)(?:Bearer |Basic )?"""
        rf"""|--[\w-]{{0,16}}(?:{_SECRET}|key)(?:[ =]|["'], )){_QUOTED_OR_BARE}""",
        re.IGNORECASE,
    ),
    re.compile(r"(?P<kept>\b)(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w.-]{16,}"),
]

_IN_A_NAME = r"""[^\s/:;,"'`()\[\]<>=?]"""
_SPACED_NAME = rf"{_IN_A_NAME}++(?: {_IN_A_NAME}++){{0,3}}"
_LOCATION = re.compile(
    r"""\b(?P<scheme>[a-zA-Z][a-zA-Z0-9+]{0,31})://[^\s"'`<>]*"""
    r"""|(?<=["'])(?:~|\.\.?)?/[^"'\n]+(?=["'])"""
    rf"|(?<![\w/.~-])(?:~\w*|\.\.?)?/(?:{_SPACED_NAME}/+)*{_IN_A_NAME}++/?"
    rf"|(?<![^\s\"'`(=])(?P<relative>{_IN_A_NAME}++(?:/{_IN_A_NAME}++)+)"
)
_SYSTEM_PATH = re.compile(
    r"/(?:usr(?:/local)?/(?:s?bin|lib(?:32|64)?|include|share|cuda[\d.-]*|nvidia)|s?bin|lib(?:32|64)?|proc|sys"
    r"|opt/(?:cuda[\d.-]*|nvidia))(?:/.*)?|/dev/[\w-]+|/etc/(?:nccl\.conf|ld\.so.*|hosts)|~/\.nv/ComputeCache"
    r"|/(?:job|device|physical_device|replica|cpu|gpu|CPU|GPU)(?::.*)?|/\d+|/(?:tmp|usr|dev)?/?"
)
_INSTALLED = re.compile(r"/(?:lib(?:64)?/python3[\d.]*t?|(?:site|dist)-packages|surefit(?=/\w+/[\w/]+\.py$))(?:/|$)")
_USUAL_NAME = re.compile(
    r"s?bin|lib(?:32|64|device)?|nvvm|include|extras|CUPTI|targets|\w+-linux(?:-gnu)?|cuda[\d.-]*|ptxas|python[\d.]*|"
    r"|[\w.+-]+\.(?:py|pyx|so(?:\.\d+)*|bc|cc|cpp|cu|h)"
)
_EXTENSION = re.compile(r"(?<=[^/])\.[A-Za-z]\w{0,7}$")
_MAC_ADDRESS = re.compile(r"(?<=\b(?:en|wl|ww)x)[0-9a-f]{12}")  # udev names USB adapters after theirs

_USER_VARIABLES = ("LOGNAME", "USER", "LNAME", "USERNAME", "SUDO_USER", "DOAS_USER")
_USER_ID_VARIABLES = ("SUDO_UID", "PKEXEC_UID")
# These name nobody, and are words of the texts too.
_COMMON_NAMES = {"root", "user", "localhost", "nvidia", "cuda", "gpu", "cpu", "keras", "jax", "torch", "tensorflow"}


def write_shareable(
    path: Path, document: Any, variables: Iterable[tuple[str, str]] = (), public: Collection[str] = ()
) -> None:
    """Writes `document` as JSON, redacted. Patterns can miss a secret, so a new file is also the owner's alone."""
    text = json.dumps(Redactor(variables, public).fields(document), indent=2) + "\n"
    with open(path, "w", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


class Redactor:
    """Replaces what is private in one document. Stand-ins are numbered, so what was equal or different stays so.

    `variables` are secret besides this process's own. The texts in `public` are left as they are.
    """

    def __init__(self, variables: Iterable[tuple[str, str]] = (), public: Collection[str] = ()) -> None:
        variables = [*os.environ.items(), *variables]
        self._public, self._numbers = public, dict[str, dict[str, int]]()
        secrets = _secrets_in(variables)
        # An error's text may have been cut short in the middle of one.
        starts = _any_of(secret[:_TELLING_START] for secret in secrets if len(secret) > 2 * _TELLING_START)
        self._secrets = re.compile(rf"{_any_of(secrets).pattern}|(?:{starts.pattern})\S*(?:\.\.\.|$)", re.MULTILINE)
        self._names = _private_names()
        self._name_pattern = re.compile(rf"(?<![A-Za-z])(?:{_any_of(self._names).pattern})(?![a-z])")
        paths = [part for _, value in variables for part in value.split(os.pathsep)]
        with contextlib.suppress(OSError):
            paths.append(str(Path.cwd()))
        self._spaced_paths = _any_of(path for path in paths if path.startswith("/") and " " in path)

    def fields(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self.fields(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.fields(item, key) for item in value]
        if not isinstance(value, str) or value in self._public:
            return value
        # NCCL_SOCKET_IFNAME must still match the interface that it matched.
        value = _MAC_ADDRESS.sub(lambda match: self._stand_in("MAC", match[0]), value)
        if key in _FREE_TEXT:
            return self._text(value)
        if key.endswith(("PATH", "HOME", "ROOT")) or (key == "path" and "/" in value):
            return self._without_words(os.pathsep.join(map(self._path, value.split(os.pathsep))))
        return self._text(value) if "/" in value else value

    def _text(self, text: str) -> str:
        text = self._secrets.sub(_HIDDEN, text)
        text = self._spaced_paths.sub(lambda match: match[0].replace(" ", "\0"), text)  # so that none ends at a space
        text = _LOCATION.sub(self._location, text).replace("\0", " ")
        for pattern in _CREDENTIALS:
            text = pattern.sub(rf"\g<kept>{_HIDDEN}", text)
        return self._without_words(text)

    def _without_words(self, text: str) -> str:
        return self._name_pattern.sub(lambda match: self._names[match[0]], self._secrets.sub(_HIDDEN, text))

    def _location(self, match: re.Match[str]) -> str:
        whole = match[0].replace("\0", " ")
        path = whole.rstrip(".,;)")
        if scheme := match["scheme"]:
            # A token can be the user, or part of the path or the query. Beyond the web, the host is a bucket's name.
            site = re.fullmatch(r"(?:[^/?#]*@)?([\w.-]+(?::\d+)?)([/?#].*)?", path.partition("://")[2])
            is_a_site = scheme.lower() in ("http", "https")
            rest = site[1] + (f"/{_HIDDEN}" if site[2] else "") if site and is_a_site else _HIDDEN
            return f"{scheme}://{rest}{whole[len(path) :]}"
        if match["relative"] and (not _EXTENSION.search(path) or _USUAL_NAME.fullmatch(path.rpartition("/")[2])):
            return whole  # a layer's name, a rate, or a framework's source file
        return os.pathsep.join(self._path(one) for one in re.split(":(?=/)", path)) + whole[len(path) :]

    def _path(self, path: str) -> str:
        """`path` with a stand-in for all but its end: the place in an installation, or a name such as `lib64`."""
        if _SYSTEM_PATH.fullmatch(path) and "/.." not in path:
            return path
        if installed := _INSTALLED.search(path):
            private, end = path[: installed.start()], path[installed.start() :]
        else:
            names = path.split("/")
            while names and _USUAL_NAME.fullmatch(names[-1]):
                names.pop()
            private = "/".join(names)
            end = path[len(private) :] or "".join(_EXTENSION.findall(private))
        if not private:
            return path
        return ("/" if path.startswith("/") else "") + self._stand_in("PRIVATE", private) + end

    def _stand_in(self, kind: str, text: str) -> str:
        numbers = self._numbers.setdefault(kind, {})
        return f"{kind}{numbers.setdefault(text, len(numbers))}"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)")


def _secrets_in(variables: Iterable[tuple[str, str]]) -> set[str]:
    """The values that are secret by their name or their looks, each as a text may spell it."""
    secrets = set[str]()
    for name, value in variables:
        if _SECRET_VARIABLE.search(name) and value.lower() not in ("true", "false", "none"):
            secrets.update([value, *value.splitlines()])
        elif not _PUBLIC_VARIABLE.match(name) and _LOOKS_RANDOM.fullmatch(value) and "://" not in value:
            secrets.add(value)
        secrets.update(re.findall(r"://[^/:@\s]*:([^@\s]+)@", value))  # a URL's password
    spellings = (str.strip, urllib.parse.quote_plus, urllib.parse.quote, lambda text: repr(text)[1:-1])
    secrets = {one.encode(errors="replace").decode() for one in secrets if len(one.strip()) >= _SHORTEST_SECRET}
    return {spell(secret) for secret in secrets for spell in spellings}


def _private_names() -> dict[str, str]:
    """The host's and users' names, with stand-ins. Under sudo, texts still name the user who ran it."""
    host = socket.gethostname()
    users = [os.environ.get(name, "") for name in _USER_VARIABLES]
    for user_id in (str(os.getuid()), *(os.environ.get(name, "") for name in _USER_ID_VARIABLES)):
        with contextlib.suppress(KeyError, ValueError):  # a container's user may have no name
            users.append(pwd.getpwuid(int(user_id)).pw_name)
    names = dict.fromkeys([host, host.partition(".")[0]], "HOST") | dict.fromkeys(users, "USER")
    return {name: stand_in for name, stand_in in names.items() if name and name not in _COMMON_NAMES}
