"""The causes that Surefit knows. Their text is in causes/, one file a topic."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from surefit.findings.finding import Finding, Severity

_HEADER = re.compile(r'^\["?([a-z0-9.-]+)"?\]$', re.MULTILINE)


@dataclass(frozen=True)
class Cause:
    """One entry of the catalogue: a known cause of trouble, and its fix."""

    topic: str
    """The name of the file that holds it."""
    severity: Severity
    meaning: str
    """What happens."""
    fix: str
    title: str = ""
    """The cause in one line, for a finding that has no more exact summary."""
    confirm: str = ""
    """How users can tell that this is their cause."""
    sources: Sequence[str] = ()
    retired: bool = False
    """Whether only an earlier release gives this finding. It stays here for `explain`, which reads old logs."""

    @property
    def headline(self) -> str:
        return self.title or self.meaning.partition(". ")[0].removesuffix(".")

    @property
    def harmless(self) -> bool:
        return self.topic == "harmless"


class _Catalogue(Mapping[str, Cause]):
    """The causes by code. A file is parsed when one of its causes is first needed, since every run starts here."""

    @cached_property
    def _files(self) -> dict[str, Path]:
        paths = sorted(Path(__file__).with_name("causes").glob("*.toml"))
        return {code: path for path in paths for code in _HEADER.findall(path.read_text(encoding="utf-8"))}

    def __getitem__(self, code: str) -> Cause:
        return _causes_in(self._files[code])[code]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


@cache
def _causes_in(path: Path) -> dict[str, Cause]:
    import rtoml

    entries = rtoml.loads(path.read_text(encoding="utf-8"))
    return {code: Cause(topic=path.stem, **entry) for code, entry in entries.items()}


CATALOGUE: Mapping[str, Cause] = _Catalogue()


def finding(
    code: str, summary: str, *, seen: str, did: str = "", fix: str = "", severity: Severity | None = None
) -> Finding:
    """A finding of a catalogued cause; `fix` and `severity` replace the catalogue's where the caller knows better."""
    cause = CATALOGUE[code]
    return Finding(code, severity or cause.severity, summary, seen, fix or cause.fix, did)
