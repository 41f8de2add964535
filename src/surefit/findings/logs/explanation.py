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
_GRAVEST_FIRST = get_args(Severity)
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
class _Sighting:
    """A signature that occurs in the log, and what it means there."""

    reading: Reading
    quotes: Sequence[Quote]
    """The signature's own lines, and then those of the clues that settled its reading."""

    def severity(self, code: str) -> Severity:
        return self.reading.severity or CATALOGUE[code].severity


def explain_log(log: BinaryIO) -> Explanation:
    """Finds the causes in `log`, which it reads to its end in constant memory."""
    found = scan(log, patterns(), many=device_patterns(), last=later_patterns())
    sightings = _sightings(found)
    named = _named(sightings)
    findings, quoted = [], set[int]()
    for code in sorted(named, key=lambda code: _rank(code, named[code])):
        support = [seen for seen in sightings if code in (*seen.reading.causes, *seen.reading.also)]
        quotes = [quote for seen in (named[code], *support) for quote in seen.quotes]
        quoted.update(quote.line for quote in quotes)
        summary = _summary(code, named[code].reading)
        findings.append(finding(code, summary, seen=_evidence(quotes), severity=named[code].severity(code)))

    unexplained = []
    for seen in sorted(sightings, key=_vagueness):  # the catch-all gets what is left
        if quotes := [quote for quote in seen.quotes if not seen.reading.causes and quote.line not in quoted]:
            quoted.update(quote.line for quote in quotes)
            unexplained.append(Unexplained(seen.reading.note, _evidence(quotes), seen.reading.also))
    return Explanation(findings, unexplained, found.lines, found.undecodable)


def _sightings(found: Scan) -> list[_Sighting]:
    sightings = []
    for signature in signatures():
        quotes = sorted(_distinct(found, signature))
        for bus in dict.fromkeys(_bus(signature, quote) for quote in quotes):
            seen = _sighting(found, signature, [quote for quote in quotes if _bus(signature, quote) == bus])
            if seen.reading.causes or seen.reading.note:
                sightings.append(seen)
    return sightings


def _sighting(found: Scan, signature: Signature, quotes: Sequence[Quote]) -> _Sighting:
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
    return _Sighting(reading, [*quotes, *(known[name] for name in reading.when if reading.causes)])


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


def _named(sightings: Sequence[_Sighting]) -> dict[str, _Sighting]:
    """The causes to report, each with the sighting that names it most exactly."""
    roots = [seen for seen in sightings if seen.reading.causes]
    for seen in list(roots):
        if any(other.reading.causes[0] in seen.reading.also for other in roots):  # a mere consequence
            roots.remove(seen)
    roots.sort(key=lambda seen: (len(seen.reading.causes), _gravity(seen.reading.causes[0], seen)))
    named: dict[str, _Sighting] = {}
    for seen in roots:
        if named.keys().isdisjoint(seen.reading.causes):  # otherwise a more exact line has settled this one
            named.update(dict.fromkeys(seen.reading.causes, seen))
    return named


def _vagueness(seen: _Sighting) -> tuple[bool, bool]:
    return not seen.reading.when, not seen.reading.also


def _gravity(code: str, seen: _Sighting) -> int:
    return _GRAVEST_FIRST.index(seen.severity(code))


def _rank(code: str, seen: _Sighting) -> tuple[int, ...]:
    """A cause's sort key. Of equally severe and certain causes, the first in the log may have led to the others."""
    rivals = seen.reading.causes
    return CATALOGUE[code].harmless, _gravity(code, seen), len(rivals) > 1, seen.quotes[0].offset, rivals.index(code)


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
