"""What happened in a run: said on stderr as it happens, and kept for the report."""

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from surefit.findings import Finding, plain, render
from surefit.protocol.settings import describe_devices

_SECONDS_BETWEEN_TIMINGS = 1.0  # `train_on_batch` is called too often to write an event each time
_PARTS = ("start_up", "compiling", "waiting_for_data", "stepping")


@dataclass(frozen=True)
class LayerPath:
    """Whether a recurrent layer runs fused or as stock Keras, and why."""

    model: str
    layer: str
    path: Literal["fused", "stock"]
    reason: str


_hand_to_launcher: Callable[[str], bool] | None = None


def say(text: str) -> None:
    if _hand_to_launcher and _hand_to_launcher(text):
        return
    # A script may close or drop its stderr, and that must not end its run.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            print(text, file=sys.stderr, flush=True)


class Journal:
    """Records a run's events. The script's process appends each to `events_file`, so that they outlive a crash."""

    def __init__(self, backend: str | None, devices: list[str], events_file: str | None = None) -> None:
        self.backend = backend
        self.devices = devices
        self.findings: list[Finding] = []
        self.layers: dict[tuple[str, str], LayerPath] = {}
        self.calls: dict[str, dict[str, float]] = {}
        self._spent: dict[float, dict[str, float]] = {}
        """Seconds by what they went to, for each start of the script, keyed by its time."""
        self.seconds_on_kernels = 0.0
        """Seconds spent compiling, testing and timing kernels, which a step's later compiles don't repeat."""
        self.stalls: list[dict[str, Any]] = []
        self.crashes: list[dict[str, Any]] = []
        self.restarts = 0
        self.started = time.monotonic()
        self._events_file = events_file
        self._timings_sent = 0.0
        self._process = os.getpid()

    def speak_through_launcher(self) -> None:
        """Hands all that this process would `say` to the launcher, which says it once for a host's processes."""
        global _hand_to_launcher
        _hand_to_launcher = lambda text: self._append("said", {"text": text})  # noqa: E731

    def announce(self) -> None:
        if self.devices:
            say(f"surefit: backend {self.backend or 'as the script chooses'}, on {describe_devices(self.devices)}")

    def running_on(self, backend: str, devices: list[str]) -> None:
        if (backend, devices) != (self.backend, self.devices):
            self._record("platform", {"backend": backend, "devices": devices})
            self.announce()

    def add(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.add_event(finding)

    def add_event(self, finding: Finding) -> None:
        """Records and shows a finding even if it is known, since it has happened anew."""
        self._record("finding", dataclasses.asdict(finding))
        say(render(finding))

    def add_layer(self, layer: LayerPath) -> None:
        self._record("layer", dataclasses.asdict(layer))
        say(plain(f"surefit: {layer.model}/{layer.layer}: {layer.path} ({layer.reason})"))

    def add_call(self, method: str, seconds: float) -> None:
        total = self.calls.setdefault(method, {"count": 0, "seconds": 0.0})
        total["count"] += 1
        total["seconds"] += seconds
        if total["count"] == 1 or time.monotonic() - self._timings_sent > _SECONDS_BETWEEN_TIMINGS:
            self.send_timings()

    def end_start_up(self) -> None:
        if self.started not in self._spent:
            self._spent[self.started] = {**dict.fromkeys(_PARTS, 0.0), "start_up": time.monotonic() - self.started}
            self.send_timings()

    def add_time(self, parts: dict[str, float]) -> None:
        for part, seconds in parts.items():
            self._spent[self.started][part] += seconds
        if time.monotonic() - self._timings_sent > _SECONDS_BETWEEN_TIMINGS:
            self.send_timings()

    def split_time(self, total: float) -> dict[str, float]:
        """Seconds by what they went to. Empty if no model was called."""
        parts = {part: sum(spent[part] for spent in self._spent.values()) for part in _PARTS}
        return {**parts, "other": max(0.0, total - sum(parts.values()))} if self._spent else {}

    def send_timings(self) -> None:
        self._timings_sent = time.monotonic()
        self._record("calls", self.calls)
        if self.started in self._spent:
            self._record("spent", {"started": self.started, "parts": self._spent[self.started]})

    def replay(self, events_file: Path) -> None:
        """Takes in, silently, what another process recorded."""
        for line in events_file.read_text(encoding="ascii").splitlines() if events_file.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):  # a killed process can leave half a line
                self.apply(*json.loads(line))

    def _record(self, kind: str, fields: dict[str, Any]) -> None:
        self.apply(kind, fields)
        self._append(kind, fields)

    def _append(self, kind: str, fields: dict[str, Any]) -> bool:
        if self._events_file is None or os.getpid() != self._process:
            return False
        try:
            with Path(self._events_file).open("a", encoding="ascii") as file:
                file.write(json.dumps([kind, fields]) + "\n")
        except OSError as error:
            self._events_file = None
            say(f"surefit: the summary and the report will miss what follows: {error}")
        return self._events_file is not None

    def apply(self, kind: str, fields: dict[str, Any]) -> None:
        match kind:
            case "platform":
                self.backend, self.devices = fields["backend"], fields["devices"]
            case "finding" if Finding(**fields) not in self.findings:
                self.findings.append(Finding(**fields))
            case "layer":
                self.layers[fields["model"], fields["layer"]] = LayerPath(**fields)
            case "calls":
                self.calls = fields
            case "spent":
                self._spent[fields["started"]] = fields["parts"]
