"""Tracks the attributes of a callback, data set or sampler through a fit.

Those that the fit changes are state, and are saved. The rest are the script's own doing, and a rerun makes them again.
"""

import math
from collections.abc import Callable
from typing import Any

import keras

from surefit.state import values
from surefit.state.values import MISSING, Encoder, Tree

_DATA_TAGS = ("array", "tensor", "table", "sequence", "mapping", "object ")
_MOST_BYTES_OF_DATA = 1 << 30


class Attributes:
    """Finds, saves and restores the attributes of one object that have changed since this was made."""

    def __init__(self, owner: Any, model: Any, tracked: Callable[[Any], dict[str, Any]] = vars) -> None:
        self.owner = owner
        self._skipped = (owner, model)
        self._tracked = tracked
        self._fingerprints = {name: values.fingerprint(value, self._skipped) for name, value in self._now().items()}
        self._first_objects = self._now()
        self.changed: set[str] = set()
        self._opaque: set[str] = set()

    def _now(self) -> dict[str, Any]:
        return dict(self._tracked(self.owner))

    def note_changes(self) -> None:
        """Notes what has changed. An attribute stays state even if it returns to its first value."""
        for name, value in self._now().items():
            if self._first_objects.get(name, MISSING) is not value:
                self._first_objects.pop(name, None)
            if name not in self.changed:
                found = values.fingerprint(value, self._skipped)
                if name not in self._fingerprints or found.text != self._fingerprints[name].text:
                    self.changed.add(name)
                if not found.is_whole:
                    self._opaque.add(name)

    def save(self) -> Tree:
        self.note_changes()
        saved, lost = {}, set(self._opaque)
        # A callback's arrays are results, such as the best weights. A data set's may be all of the data.
        most_bytes = math.inf if isinstance(self.owner, keras.callbacks.Callback) else _MOST_BYTES_OF_DATA
        for name, value in self._now().items():
            if name in self.changed:
                places = self._fingerprints[name].places if name in self._first_objects else None
                encoder = Encoder(self._skipped, first_places=places, most_bytes=most_bytes)
                try:
                    saved[name] = encoder.encode(value)
                except Exception:  # the script's objects can fail in any way
                    lost.add(name)
                if not encoder.is_whole:
                    lost.add(name)
        return {"attributes": saved, "lost": sorted(lost)}

    def restore(self, saved: Tree) -> list[str]:
        """Sets the saved attributes, and returns the names of those that it couldn't."""
        lost = set(saved["lost"])
        for name, encoded in saved["attributes"].items():
            self.changed.add(name)
            current = vars(self.owner).get(name, MISSING)
            try:
                vars(self.owner)[name] = values.decode(encoded, current)
            except Exception:
                lost.add(name)
        return [f"{type(self.owner).__name__}.{name}" for name in sorted(lost)]

    def first_data(self) -> dict[str, str]:
        """Digests of the arrays and collections that the fit began with."""
        return {name: found.text for name, found in self._fingerprints.items() if found.text.startswith(_DATA_TAGS)}

    def unchanged_data(self) -> dict[str, str]:
        return {name: found for name, found in self.first_data().items() if name not in self.changed}
