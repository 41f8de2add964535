"""Finds the causes that a log shows, most likely first."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, get_args

from surefit.findings.catalogue import CATALOGUE, finding
from surefit.findings.finding import Finding, Severity, plain
from surefit.findings.logs.scanning import Quote, Scan, scan
from surefit.findings.logs.signature import (
    Reading,
    Signature,
    clues,
    device_patterns,
    later_patterns,
    patterns,
    signatures,
)

_MOST_LINES = 5
_WORST_FIRST = get_args(Severity)
_PCI_BUS = re.compile(r"([0-9a-f]{2}):(?:0x)?00(?:\.0)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Unexplained:
    """Lines that show trouble, but too vaguely to name its cause."""

    summary: str
    evidence: str
    fits: Sequence[str]


@dataclass(frozen=True)
class Explanation:
    """What a log shows: its known causes, and the trouble that has none."""

    findings: Sequence[Finding]
    unexplained: Sequence[Unexplained]
    lines: int
    undecodable: float
    """The share of the log's beginning that isn't text."""


@dataclass(frozen=True)
class _Match:
    """A signature that occurs in the log, and what it means there."""

    reading: Reading
    quotes: Sequence[Quote]
    """The signature's own lines, and then those of the clues that settled its reading."""

    def severity(self, code: str) -> Severity:
        return self.reading.severity or CATALOGUE[code].severity


def explain_log(log: BinaryIO) -> Explanation:
    """Finds the causes in `log`, which it reads to its end in constant memory."""
    found = scan(log, patterns(), many=device_patterns(), last=later_patterns())
    matches = _matches(found)
    named = _named(matches)
    findings, quoted = [], set[int]()
    for code in sorted(named, key=lambda code: _rank(code, named[code])):
        support = [match for match in matches if code in (*match.reading.causes, *match.reading.also)]
        quotes = [quote for match in (named[code], *support) for quote in match.quotes]
        quoted.update(quote.line for quote in quotes)
        summary = _summary(code, named[code].reading)
        findings.append(finding(code, summary, seen=_evidence(quotes), severity=named[code].severity(code)))

    unexplained = []
    for match in sorted(matches, key=_vagueness):  # the catch-all gets what is left
        if quotes := [quote for quote in match.quotes if not match.reading.causes and quote.line not in quoted]:
            quoted.update(quote.line for quote in quotes)
            unexplained.append(Unexplained(match.reading.note, _evidence(quotes), match.reading.also))
    return Explanation(findings, unexplained, found.lines, found.undecodable)


def _matches(found: Scan) -> list[_Match]:
    matches = []
    for signature in signatures():
        quotes = sorted(_distinct(found, signature))
        for bus in dict.fromkeys(_bus(signature, quote) for quote in quotes):
            match = _match(found, signature, [quote for quote in quotes if _bus(signature, quote) == bus])
            if match.reading.causes or match.reading.note:
                matches.append(match)
    return matches


def _match(found: Scan, signature: Signature, quotes: Sequence[Quote]) -> _Match:
    bus = _bus(signature, quotes[0])
    known = {
        name: quote
        for name, pattern in clues().items()
        for quote in reversed(found.quotes.get(pattern, ()))  # so that the first is kept
        if _bus(signature, quote) == bus
    }
    latest = max(quote.offset for pattern in signature.patterns for quote in found.quotes.get(pattern, ()))
    later = {name for name, pattern in clues().items() if found.last.get(pattern, -1) > latest}
    reading = next(
        reading
        for reading in signature.readings
        if known.keys() >= set(reading.when) and known.keys().isdisjoint(reading.unless) and later >= set(reading.then)
    )
    return _Match(reading, [*quotes, *(known[name] for name in reading.when if reading.causes)])


def _bus(signature: Signature, quote: Quote) -> str | None:
    """The PCI bus in the address that a match ends with, where the signature tells devices apart."""
    address = _PCI_BUS.search(quote.matched) if signature.per_device else None
    return address[1].lower() if address else None


def _distinct(found: Scan, signature: Signature) -> Iterable[Quote]:
    """A signature's quotes without repeats, such as each rank's copy of one message."""
    first: dict[str, Quote] = {}
    for pattern in signature.patterns:
        for quote in found.quotes.get(pattern, ()):
            first.setdefault(quote.matched, quote)
    return first.values()


def _named(matches: Sequence[_Match]) -> dict[str, _Match]:
    """The causes to report, each with the match that names it most exactly."""
    roots = [match for match in matches if match.reading.causes]
    for match in list(roots):
        if any(other.reading.causes[0] in match.reading.also for other in roots):  # a mere consequence
            roots.remove(match)
    roots.sort(key=lambda match: (len(match.reading.causes), _severity_rank(match.reading.causes[0], match)))
    named: dict[str, _Match] = {}
    for match in roots:
        if named.keys().isdisjoint(match.reading.causes):  # otherwise a more exact line has settled this one
            named.update(dict.fromkeys(match.reading.causes, match))
    return named


def _vagueness(match: _Match) -> tuple[bool, bool]:
    return not match.reading.when, not match.reading.also


def _severity_rank(code: str, match: _Match) -> int:
    return _WORST_FIRST.index(match.severity(code))


def _rank(code: str, match: _Match) -> tuple[int, ...]:
    """A cause's sort key. Of equally severe and certain causes, the first in the log may have led to the others."""
    rivals, offset = match.reading.causes, match.quotes[0].offset
    return CATALOGUE[code].harmless, _severity_rank(code, match), len(rivals) > 1, offset, rivals.index(code)


def _summary(code: str, reading: Reading) -> str:
    cause = CATALOGUE[code]
    summary = reading.summary or cause.headline
    if rivals := [rival for rival in reading.causes if rival != code]:
        return f"perhaps {summary} (the log fits several causes: also {', '.join(rivals)})"
    return f"harmless: {summary}" if cause.harmless else summary


def _evidence(quotes: Iterable[Quote]) -> str:
    """Formats quotes, one a line. The first are the most telling, so those are kept."""
    kept: list[Quote] = []
    for quote in quotes:
        if not any(other.line == quote.line and quote.matched in other.text for other in kept):
            kept.append(quote)
    return "\n".join(f"line {quote.line}: {plain(quote.text)}" for quote in sorted(kept[:_MOST_LINES]))
