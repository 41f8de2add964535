"""What the three backends' features have in common."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from surefit.distributed.consistency import ConsistencyCheck
from surefit.loop.feature import Feature
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.rnn.feature import FusedRnnLayers
from surefit.step_fusion.runner import Runner


class BackendFeature(Feature):
    """Puts Surefit's own step functions into Keras's trainer. The loops of the calls stay Keras's."""

    name = "Surefit's steps"
    sharing: Sequence[Feature] = ()
    """The features that share out batches among devices. `--off parallel` leaves them out."""
    runners: type[Runner] | None = None
    """What takes its steps for step fusion. None where steps aren't fused."""

    def __init__(
        self, settings: Settings, journal: Journal, kernels: FusedRnnLayers, consistency: ConsistencyCheck | None
    ) -> None:
        self._settings, self._journal, self._kernels, self._consistency = settings, journal, kernels, consistency
        self.set_up()

    def set_up(self) -> None:
        """Makes the subclass's own state, and its `sharing`."""
        raise NotImplementedError


class Sharing(Feature):
    """Hooks with which a backend shares out batches. They may be off while its other features run."""

    shares_batches = True

    def __init__(self, name: str, install: Callable[[], ExitStack], backend: Feature) -> None:
        self.name, self._install, self.requires = name, install, [backend]

    def install(self) -> ExitStack:
        return self._install()
