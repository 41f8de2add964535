"""What the fits of one process share."""

from dataclasses import dataclass, field

from surefit.checkpoints.distributed import DistributedCheckpoints
from surefit.checkpoints.last_step import LastStep
from surefit.checkpoints.store import CheckpointStore
from surefit.checkpoints.termination import Termination
from surefit.protocol.journal import Journal
from surefit.rnn.feature import FusedRnnLayers


@dataclass
class Script:
    """The state of checkpointing in one process."""

    store: CheckpointStore
    journal: Journal
    fused_layers: FusedRnnLayers
    seconds_between: float
    job: DistributedCheckpoints | None = None
    """The link to the other processes, or None where the script runs in one."""
    last_step: LastStep | None = None
    termination: Termination = field(default_factory=Termination)
    fits: int = 0
    raised: list[int] = field(default_factory=list)
    """The fits that ended in an exception, which the script caught."""
    has_resumed: bool = False

    @property
    def leads(self) -> bool:
        return self.job is None or self.job.member.leads

    @property
    def devices(self) -> int:
        return self.job.member.size if self.job else len(self.journal.devices)

    def is_ending(self) -> bool:
        """Whether SIGTERM takes its course before the step that is about to begin."""
        return self.last_step.is_reached() if self.last_step else self.termination.is_asked

    def end(self) -> None:
        self.store.wait()
        if self.last_step:
            self.last_step.leave_together()
        self.termination.proceed()
