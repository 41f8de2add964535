"""Applies the rules to a snapshot, and sorts their advice, worst first."""

from collections.abc import Callable, Iterator
from functools import partial

from surefit.doctor.advice import Advice
from surefit.doctor.checks import Checks
from surefit.doctor.rules import builds, gpus, host, libraries, peers, toolchain, versions
from surefit.doctor.snapshot import Snapshot, Unchecked
from surefit.findings import finding

Rule = Callable[[Snapshot], Iterator[Advice]]

_FOR_A_WHEEL: tuple[Rule, ...] = (*host.DRIVER_RULES, *builds.RULES)
_FOR_THE_MACHINE: tuple[Rule, ...] = (*gpus.RULES, *peers.RULES, *host.RULES)
_FOR_AN_INTERPRETER: tuple[Rule, ...] = (*libraries.RULES, *toolchain.RULES, *versions.RULES)
_SEVERITIES = ("error", "warning", "info")


def judge(snapshot: Snapshot) -> list[Advice]:
    rules = _FOR_A_WHEEL
    if snapshot.wheel:
        rules += versions.RULES
    else:
        rules += _FOR_THE_MACHINE + (_FOR_AN_INTERPRETER if snapshot.software.python else ())
    checks, advice = Checks(), list[Advice]()
    for rule in rules:
        advice += checks.attempt(f"for {rule.__name__.replace('_', ' ')}", partial(_apply, rule, snapshot), [])
    advice += map(_not_checked, (*snapshot.unchecked, *checks.unchecked))
    return sorted(advice, key=lambda one: _SEVERITIES.index(one.finding.severity))


def _apply(rule: Rule, snapshot: Snapshot) -> list[Advice]:
    return list(rule(snapshot))


def _not_checked(unchecked: Unchecked) -> Advice:
    code = "check-denied" if unchecked.status == "denied" else "check-crashed"
    return Advice(finding(code, f"couldn't check {unchecked.check}", seen=unchecked.detail))
