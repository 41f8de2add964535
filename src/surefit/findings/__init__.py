"""The one vocabulary in which every part of Surefit tells the user something."""

from surefit.findings.catalogue import CATALOGUE, finding
from surefit.findings.finding import Finding, RefusalError, Severity, describe_error, plain, plural, render, size

__all__ = [
    "CATALOGUE",
    "Finding",
    "RefusalError",
    "Severity",
    "describe_error",
    "finding",
    "plain",
    "plural",
    "render",
    "size",
]
