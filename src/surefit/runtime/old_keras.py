"""What is left for a Keras that is too old: the script runs as under `python`, and is told so."""

from typing import Any

from packaging.version import Version

from surefit.findings import finding
from surefit.loop.call import Call
from surefit.loop.feature import Feature, Proceed
from surefit.protocol.backends import OLDEST_KERAS
from surefit.protocol.journal import Journal


def features_for_old_keras(version: str, backend: str, journal: Journal) -> list[Feature]:
    summary = "can't turn on data parallelism, fused layers, step fusion, checkpoints or the watchdog's view of steps"
    seen = f"this is Keras {version}, and Surefit needs {'.'.join(map(str, OLDEST_KERAS))} or later"
    journal.add(finding("keras-hook-moved", summary, seen=seen, did="running the script as `python` would"))
    return [StrategyWarning(version, journal)] if backend == "tensorflow" else []


class StrategyWarning(Feature):
    """Warns of the wrong numbers that such a Keras gives under the script's own TensorFlow strategy."""

    name = "the warning about strategies"

    def __init__(self, version: str, journal: Journal) -> None:
        self._version, self._journal = version, journal

    def around(self, proceed: Proceed, call: Call) -> Any:
        from surefit.compat.keras_tensorflow import scripts_strategy

        if strategy := scripts_strategy(call.model):
            code, fault = (
                ("keras-pre-3.7-mirrored-wrong-results", "gives wrong results")
                if Version(self._version).release < (3, 7)
                else ("keras-3.7-3.9-mirrored-nan", "can give a NaN loss")
            )
            summary = f"Keras {self._version} {fault} under a strategy"
            self._journal.add(finding(code, summary, seen=f"the script uses a {type(strategy).__name__}"))
        return proceed(call)
