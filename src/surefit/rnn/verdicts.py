"""Whether a layer takes a kernel, and which: measured once, cached, and the same in a whole job and a resumed run."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from surefit.cache import Cache
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import takes_kernels_always
from surefit.rnn import trials
from surefit.rnn.place import Place
from surefit.rnn.plan import Kernels, Plan
from surefit.rnn.supply import KernelSupply
from surefit.rnn.trials import Trial


class Verdict(NamedTuple):
    """The choice for one `Trial`."""

    layout: str | None
    """The layout of the plan that it takes. None keeps the stock layer."""
    remark: str = ""
    """What was measured, or why there is no kernel."""
    is_measured: bool = False


ALWAYS = Verdict("")
"""The default layout, unmeasured."""


class Peers(Protocol):
    """The other processes of a job."""

    @property
    def leads(self) -> bool: ...

    def is_sharing(self) -> bool:
        """Whether all of them are taking this step too."""

    def agree(self, note: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """What rank 0 decides from all their notes."""


@dataclass
class _Choices:
    """The choices of a run. A choice, once made, stands."""

    verdicts: dict[str, dict[str, Verdict]] = field(default_factory=dict)
    """The verdicts, by a trial's layer and then its batch."""
    uncached: list[str] = field(default_factory=list)
    """The trials for which the cache had nothing. What another run has put there since must not change this one."""


class Verdicts:
    """Finds each trial's verdict: among this run's, in the cache, or by timing."""

    NO_PLAN = "its weights don't fit on this GPU's chip"

    def __init__(self, supply: KernelSupply, cache: Cache, journal: Journal, peers: Peers | None) -> None:
        self._supply, self._cache, self._journal, self._peers = supply, cache, journal, peers
        self.is_in_a_job = peers is not None
        self._common = _Choices()
        self._own = _Choices()
        """The choices for the calls that this process makes alone in a job."""

    def save(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(vars(self._common))))

    def restore(self, saved: dict[str, Any]) -> None:
        if takes_kernels_always():
            return
        for layer, batches in saved["verdicts"].items():
            self._common.verdicts[layer] = {batch: Verdict(*verdict) for batch, verdict in batches.items()}
        self._common.uncached += [trial for trial in saved["uncached"] if trial not in self._common.uncached]

    def known(self, trial: Trial) -> Verdict | None:
        return self._record().verdicts.get(trial.layer, {}).get(trial.batch)

    def similar(self, trial: Trial) -> Verdict | None:
        """The verdict for another batch of the same layer. Inference may follow training, but not the reverse."""
        records = (self._record().verdicts, self._common.verdicts)
        others = (pair for record in records for pair in record.get(trial.layer, {}).items())
        return next((verdict for batch, verdict in others if batch.startswith("training") or not trial.trains), None)

    def get(self, trial: Trial, place: Place, devices: Any, is_worth_timing: bool, is_usual: bool) -> Verdict | None:
        """Returns the trial's verdict, or None to leave the choice open.

        `is_usual` says that most batches of the call are like this one. Others, such as an epoch's last, follow those.
        """
        record, similar = self._record(), self.similar(trial)
        if known := self.known(trial):
            return known
        name, verdict = trial.name, None
        if (is_usual or not similar) and (is_worth_timing or name not in record.uncached):
            verdict = self._from_rank_0(lambda: self._find(trial, place, devices, is_worth_timing))
            if verdict is None and name not in record.uncached:
                record.uncached.append(name)
        if verdict := verdict or similar:
            verdict = self.settled(trial, place, verdict)
        return verdict

    def settled(self, trial: Trial, place: Place, verdict: Verdict) -> Verdict:
        """Records and returns `verdict`, or one for the stock layer unless its kernel is ready in every process."""
        if known := self.known(trial):
            return known
        if verdict.layout is not None and self._is_shared():
            assert self._peers
            kernels = self.kernels(trial, place, verdict)
            if not self._peers.agree(_program_of(kernels), lambda notes: None not in notes and len({*notes}) == 1):
                reason = kernels if isinstance(kernels, str) else "another process lacks the same kernel"
                verdict = Verdict(None, reason)
        self._record().verdicts.setdefault(trial.layer, {})[trial.batch] = verdict
        return verdict

    def kernels(self, trial: Trial, place: Place, verdict: Verdict) -> Kernels | str:
        """The kernels that `verdict` names. On another machine than its own, it gets the default layout."""
        plans = self._plans(trial, place)
        if isinstance(plans, str):
            return plans
        return self._supply.get(next((plan for plan in plans if plan.layout == verdict.layout), plans[0]), place)

    def _plans(self, trial: Trial, place: Place) -> Sequence[Plan] | str:
        return self._supply.plans(trial.recurrence, place) or self.NO_PLAN

    def _is_shared(self) -> bool:
        return bool(self._peers and self._peers.is_sharing())

    def _record(self) -> _Choices:
        return self._own if self._peers and not self._is_shared() else self._common

    def _from_rank_0(self, find: Callable[[], Verdict | None]) -> Verdict | None:
        if not (self._peers and self._is_shared()):
            return find()
        agreed = self._peers.agree(find() if self._peers.leads else None, lambda notes: notes[0])
        return Verdict(*agreed) if agreed else None

    def _find(self, trial: Trial, place: Place, devices: Any, is_worth_timing: bool) -> Verdict | None:
        if isinstance(plans := self._plans(trial, place), str):
            return Verdict(None, plans)
        if takes_kernels_always():
            return ALWAYS
        key = ["verdict", trial.layer, trial.batch, plans[0].layout, *self._supply.key(place)]
        if cached := self._cache.read(key):
            return Verdict(*json.loads(cached))
        if not is_worth_timing:
            return None
        verdict = self._measure(trial, place, devices, plans)
        if verdict.is_measured:
            self._cache.write(key, json.dumps(verdict).encode())
        return verdict

    def _measure(self, trial: Trial, place: Place, devices: Any, plans: Sequence[Plan]) -> Verdict:
        supplied = [self._supply.get(plan, place) for plan in plans]
        if not (candidates := [kernels for kernels in supplied if isinstance(kernels, Kernels)]):
            return Verdict(None, str(supplied[0]))
        try:
            stock, *fused = trials.time_candidates(self._supply.framework, place, devices, trial, candidates)
        except Exception as error:
            summary, did = f"the {trial.recurrence} kernel couldn't be timed", "running its layers as stock Keras"
            fix = "if memory ran out, SUREFIT_KERNELS=always takes the kernel untimed; otherwise report this"
            self._journal.add(finding("kernel-unavailable", summary, seen=describe_error(error), did=did, fix=fix))
            return Verdict(None, "its kernel couldn't be timed")
        if stock <= (best := min(fused)):
            return Verdict(None, f"stock Keras is {best / stock:.2f} times as fast in {trial}", is_measured=True)
        layout = candidates[fused.index(best)].plan.layout
        return Verdict(layout, f"{stock / best:.2f} times as fast as stock in {trial}", is_measured=True)


def _program_of(kernels: Kernels | str) -> str | None:
    """A digest of the kernels. GPUs that differ in a limit get different plans, and XLA needs one program on all."""
    if isinstance(kernels, str):
        return None
    return hashlib.sha256(f"{kernels.plan.source()} {getattr(kernels.plan, 'group', '')}".encode()).hexdigest()
