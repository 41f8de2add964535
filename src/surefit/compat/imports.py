"""Runs code around the script's own imports. Scripts configure a framework before they import it, so we never do."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[ModuleType], AbstractContextManager[None]]


class ImportWatcher:
    """Enters `around[name](module)` each time that module's body runs: `keras.config.set_backend` runs it again."""

    def __init__(self, around: Mapping[str, Around]) -> None:
        self._around = around

    def start(self) -> None:
        for name, around in self._around.items():
            if sys.modules.get(name):
                with around(sys.modules[name]):
                    pass
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._around:
            return None
        # Only later finders: an earlier one that wraps loaders as we do has already passed the question on.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader, self._around[name])  # type: ignore[assignment]
                return spec
        return None


class _WatchedLoader:
    def __init__(self, loader: Any, around: Around) -> None:
        self._loader = loader
        self._around = around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        with self._around(module):
            self._loader.exec_module(module)
