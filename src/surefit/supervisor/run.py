"""One `surefit run`, from the plan to the report."""

import contextlib
import dataclasses
import functools
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from surefit.findings import RefusalError, plain
from surefit.protocol import checkpoints
from surefit.protocol.journal import Journal, say
from surefit.protocol.report import Ending, check_report_path, summarise, write_report
from surefit.protocol.settings import Settings
from surefit.supervisor.attempt import Attempt
from surefit.supervisor.crash import ending_of, report_ending
from surefit.supervisor.nodes.layout import KEPT_TO_ONE_PROCESS, NodeLayout, choose_shape, mend_shape
from surefit.supervisor.nodes.place import Place
from surefit.supervisor.plan import LaunchPlan, plan_launch
from surefit.supervisor.restarts import Failure, Restarts, Result
from surefit.supervisor.signals import SignalRelay
from surefit.supervisor.traces import Traces

_WRONG_USAGE = 2
_STDIN, _STDERR = 0, 2


def supervise(arguments: Sequence[str], settings: Settings, place: Place, report: str | None) -> int:
    """Run `python ARGUMENTS` under Surefit, and return the status to exit with."""
    _fill_standard_descriptors()
    journal = Journal(settings.backend, [])
    report_path = None
    try:
        report_path = None if report is None else check_report_path(report)
        folder = None if place.node else settings.checkpoint_dir  # only rank 0 writes there
        with checkpoints.claim(Path(folder)) if folder else contextlib.nullcontext():
            ending = _run(arguments, settings, place, journal)
    except RefusalError as refusal:
        journal.add(refusal.finding)
        ending = Ending("refused", _WRONG_USAGE)
    if report_path:
        write_report(journal, ending, report_path)
    if ending.how != "refused":
        summarise(journal, ending)
    if ending.signal == "SIGINT" and _has_the_terminal():
        # A shell goes on with its loop unless the command died of the Ctrl-C. It shows 130 either way.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return ending.exit_code or 0


def _fill_standard_descriptors() -> None:
    """Where one is closed, the next file opened would take its number, and get the script's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _has_the_terminal() -> bool:
    try:
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    except OSError:
        return False


def _run(arguments: Sequence[str], settings: Settings, place: Place, journal: Journal) -> Ending:
    signals, restarts = SignalRelay(), Restarts(settings.restarts, settings.checkpoint_dir, journal)
    result = None
    while result is None or restarts.goes_on(result, lambda: signals.asked_to_end):
        with tempfile.TemporaryDirectory(prefix="surefit-", ignore_cleanup_errors=True) as folder:
            traces = Traces(Path(folder))
            own = dataclasses.replace(
                settings,
                launched_at=time.monotonic(),
                events_file=str(traces.events),
                pulse_file=str(traces.pulse_file),
            )
            try:
                plan = plan_launch(arguments, own, os.environ, journal, restarts.advice)
                shape = choose_shape(arguments, plan, place, journal)
                in_job = shape and _run_job(plan, shape, traces, journal, signals, restarts)
            except RefusalError as refusal:
                if result is None:
                    raise
                journal.add(refusal.finding)  # the script has run, and so the run ends as that did
                break
            result = in_job or _run_alone(plan, traces, journal, signals, restarts)
    return result.ending


def _run_job(
    plan: LaunchPlan, shape: NodeLayout, traces: Traces, journal: Journal, signals: SignalRelay, restarts: Restarts
) -> Result | None:
    from surefit.supervisor.nodes.attempt import JobAttempt  # most runs have one process, and should start at once

    announce = functools.partial(_announce, plan, journal)
    result = None
    for folder in (traces.folder, traces.folder / "again"):
        folder.mkdir(exist_ok=True)
        result = JobAttempt(plan, shape, folder, journal, signals, restarts).run(announce)
        if not (mended := mend_shape(shape, journal)):
            break
        say("surefit: starting the script again, in the processes that it needs")
        if (shape := mended).processes == 1:
            return None
    journal.replay(traces.events)  # of warming the driver's cache
    _tell_diagnosis(plan, journal)
    return result


def _run_alone(plan: LaunchPlan, traces: Traces, journal: Journal, signals: SignalRelay, restarts: Restarts) -> Result:
    if any(found.code in KEPT_TO_ONE_PROCESS for found in journal.findings):
        plan = plan.with_settings(dataclasses.replace(plan.settings, is_kept_to_one_process=True))
    _announce(plan, journal, plan.environment.get("KERAS_BACKEND") or None, plan.settings.expected_devices())
    outcome = Attempt(plan, traces, journal).run(signals)
    _tell_diagnosis(plan, journal)
    status, was_stopped, causes = outcome.exit.status, outcome.was_stopped, report_ending(outcome, journal)
    if not (status or was_stopped):
        return Result(ending_of(status))
    waited_for = journal.stalls[-1]["waiting_for"] if was_stopped else None
    failure = Failure(status, was_stopped, waited_for, outcome.exception, outcome.pulse.epoch, causes)
    return Result(ending_of(status, was_stopped), True, restarts.objection(failure))


def _announce(plan: LaunchPlan, journal: Journal, backend: str | None, devices: list[str]) -> None:
    journal.backend, journal.devices = backend, devices
    journal.announce()
    for found in plan.findings:
        journal.add(found)
    for name, findings in plan.settings.diagnosis.by_backend.items():
        if actions := [found.action for found in findings if found.action]:
            say(plain(f"surefit: in case the script uses {name}: {'; '.join(actions)}"))


def _tell_diagnosis(plan: LaunchPlan, journal: Journal) -> None:
    """In case Keras never loaded."""
    for backend, findings in plan.settings.diagnosis.by_backend.items():
        for found in findings if journal.backend in (None, backend) else ():
            journal.add(found)
