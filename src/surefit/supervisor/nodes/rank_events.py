"""Takes in the events of a host's processes as they come, and says each of their lines once."""

import collections
import contextlib
import json
from pathlib import Path
from typing import Any

from surefit.findings import Finding
from surefit.protocol.journal import Journal, say

_FROM_EVERY_PROCESS = ("finding", "layer", "platform")


class RankEventReader:
    def __init__(self, files: list[Path], journal: Journal) -> None:
        self._files, self._journal = files, journal
        self._read = [0] * len(files)
        self._said = collections.Counter[str]()
        self._heard = [collections.Counter[str]() for _ in files]
        self.findings: list[list[Finding]] = [[] for _ in files]
        """Each process's own."""

    def catch_up(self) -> None:
        for position, path in enumerate(self._files):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._read[position])
                whole = file.read().rpartition(b"\n")
                self._read[position] += len(whole[0] + whole[1])
                for line in whole[0].splitlines():
                    with contextlib.suppress(json.JSONDecodeError):  # a full disk can leave half a line
                        self._take_in(position, *json.loads(line))

    def _take_in(self, position: int, kind: str, fields: dict[str, Any]) -> None:
        if kind == "finding":
            self.findings[position].append(Finding(**fields))
        if kind == "said":
            # A finding's details may hold a process's own timings. What a process says twice is said twice.
            heading = fields["text"].partition("\n")[0]
            self._heard[position][heading] += 1
            if self._heard[position][heading] > self._said[heading]:
                self._said[heading] += 1
                say(fields["text"])
        elif position == 0 or kind in _FROM_EVERY_PROCESS:
            self._journal.apply(kind, fields)
