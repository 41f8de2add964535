"""How many steps each model takes, and so whether timing its kernels will be repaid.

Steps are counted and not clocked, so every process of a job, and a resumed run, comes to time a layer at the same step.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import keras

from surefit.compat import keras_fit, keras_loop
from surefit.compat.hooks import Function, Hook, Target
from surefit.rnn import retracing
from surefit.rnn.place import Place
from surefit.rnn.recurrence import CELLS
from surefit.rnn.trials import Trial

# These only size a run, to within a factor of a few. Which path is faster is measured.
_SECONDS_WORTH_TIMING = {"cpu": 3.5, "gpu": 45.0}  # in stock layers: a little more than a first use costs
_SECONDS_A_TIME_STEP = {"jax": 40e-6, "tensorflow": 150e-6, "torch": 300e-6, "cudnn": 10e-6}  # in training
_FLOPS = {"cpu": 50e9, "gpu": 5e12}
_TRAINING_IN_FORWARD_PASSES = 3


def steps_worth_timing(trial: Trial, place: Place, path: str, layers: int) -> float:
    """After how many steps a model of so many such layers has repaid its first use. `path` is a backend or `cudnn`."""
    units, platform = trial.recurrence.units, "cpu" if place.platform == "cpu" else "gpu"
    flops = 2 * trial.rows * (trial.features + units) * CELLS[trial.recurrence.cell].gates * units
    forward = _SECONDS_A_TIME_STEP[path] / _TRAINING_IN_FORWARD_PASSES + flops / _FLOPS[platform]
    a_step = layers * trial.steps * forward * (_TRAINING_IN_FORWARD_PASSES if trial.trains else 1)
    return _SECONDS_WORTH_TIMING[platform] / a_step


@dataclass
class Workload:
    """The steps of one model's train, test or predict function."""

    earlier: int = 0
    """Taken before this epoch or call."""
    taken: int = 0
    """Taken in it."""
    least: float = 0
    most: float = 0
    """How many more there will be than `earlier`, by the end of the call."""
    is_first_step: bool = True
    """Of a call. Its batch is taken for the usual one."""
    is_resumed: bool = False
    """Whether the coming call had its first step in an earlier run."""
    waiting: dict[Trial, Callable[[], bool]] = field(default_factory=dict)
    """The layers that a trace left stock with their choice open. Each function says whether it can be made now."""
    traced: object = None
    """The model's fingerprint after the step that left them so."""

    _kept_stock: set[str] = field(default_factory=set)
    """The trials that the present trace leaves stock for good. A resumed run, which traces anew, does so too."""
    _compiled: Callable[[], object] = lambda: None
    """A weak reference to what `compile` had made by then."""

    def keep_stock(self, model: Any, trials: Iterable[Trial | str]) -> None:
        if (compiled := keras_fit.compilation_of(model)) is not self._compiled():
            self._kept_stock, self._compiled = set(), weakref.ref(compiled)
        self._kept_stock.update(trial if isinstance(trial, str) else trial.name for trial in trials)

    def kept_stock(self, model: Any) -> set[str]:
        return self._kept_stock if self._compiled() is keras_fit.compilation_of(model) else set()

    def was_kept_stock(self, model: Any, trial: Trial) -> bool:
        return bool(self._kept_stock) and trial.name in self.kept_stock(model)

    def steps(self, can_switch_later: bool) -> float:
        """Those to reckon with. A step that keeps its first path has to be judged by all that may come."""
        return self.earlier + max(self.taken, self.least if can_switch_later else self.most)

    def begin(self, least: float, most: float) -> None:
        self.earlier, self.taken, self.least, self.most = self.earlier + self.taken, 0, least, most


class Workloads:
    """Counts steps, and has Keras trace a step anew once its open choices can be made."""

    def __init__(self) -> None:
        self._all: weakref.WeakKeyDictionary[Any, dict[str, Workload]] = weakref.WeakKeyDictionary()

    def of(self, model: Any, phase: str) -> Workload:
        if model not in self._all:
            self._all[model] = {name: Workload() for name in keras_loop.PHASES.values()}
        return self._all[model][phase]

    def save(self, model: Any, is_finished: bool) -> dict[str, Any]:
        """Without the steps of an unfinished epoch, which its resumption counts again."""
        train, steps = (
            self.of(model, "train"),
            {phase: one.earlier + one.taken for phase, one in self._all[model].items()},
        )
        if not is_finished:
            steps["train"] = train.earlier
        return {
            "steps": steps,
            "is_under_way": not (is_finished or train.is_first_step),
            "kept_stock": {phase: sorted(one.kept_stock(model)) for phase, one in self._all[model].items()},
        }

    def restore(self, model: Any, saved: dict[str, Any]) -> None:
        self.of(model, "train").is_resumed = saved["is_under_way"]
        for phase, steps in saved["steps"].items():
            self.of(model, phase).earlier, self.of(model, phase).taken = steps, 0
            self.of(model, phase).keep_stock(model, saved["kept_stock"][phase])

    def hooks(self) -> dict[Target, Hook]:
        replacements: dict[Target, Hook] = {keras_loop.EPOCH_BEGIN: self._hook_epoch_begin}
        replacements |= {edge: self._hook_call_begin for edge in keras_loop.CALL_EDGES if edge.name.endswith("begin")}
        replacements |= dict.fromkeys(keras_loop.STEP_ENDS, self._hook_step_end)
        replacements |= {
            Target("keras:Model", f"{name}_on_batch"): self._hook_on_batch for name in keras_loop.PHASES.values()
        }
        return replacements

    def _hook_call_begin(self, original: Function) -> Function:
        phase = original.__name__.split("_")[1]

        def on_begin(callbacks: Any, logs: Any = None) -> Any:
            if (model := keras_loop.model_of(callbacks)) is not None:
                workload, steps = self.of(model, phase), (callbacks.params or {}).get("steps")
                workload.is_first_step, workload.is_resumed = not workload.is_resumed, False
                if phase != "train":
                    is_validation = keras_loop.is_validating(model, callbacks)  # its parameters are then the fit's
                    workload.begin(*((0, 0) if is_validation else (steps or 0, steps or math.inf)))
                    self._reconsider(model, phase, workload)
            return original(callbacks, logs)

        return on_begin

    def _hook_epoch_begin(self, original: Function) -> Function:
        def on_epoch_begin(callbacks: Any, epoch: int, logs: Any = None) -> Any:
            if (model := keras_loop.model_of(callbacks)) is not None and (params := callbacks.params):
                workload, steps, epochs = (
                    self.of(model, "train"),
                    params.get("steps"),
                    (params.get("epochs") or 0) - epoch,
                )
                stoppers = [one for one in callbacks.callbacks if isinstance(one, keras.callbacks.EarlyStopping)]
                sure_epochs = min([epochs, *(stopper.patience + 1 for stopper in stoppers)])
                workload.begin((steps or 0) * sure_epochs, steps * epochs if steps else math.inf)
                self._reconsider(model, "train", workload)
            return original(callbacks, epoch, logs)

        return on_epoch_begin

    def _hook_step_end(self, original: Function) -> Function:
        phase = original.__name__.split("_")[1]

        def on_batch_end(callbacks: Any, batch: int, logs: Any = None) -> Any:
            if (model := keras_loop.model_of(callbacks)) is not None:
                self._after_step(model, phase, self.of(model, phase), batch + 1)
            return original(callbacks, batch, logs)

        return on_batch_end

    def _hook_on_batch(self, original: Function) -> Function:
        phase = original.__name__.partition("_")[0]

        def on_batch(model: Any, *arguments: Any, **keywords: Any) -> Any:
            workload = self.of(model, phase)
            workload.begin(1, math.inf if phase == "train" else 1)  # nobody trains on a single batch
            workload.is_first_step = True
            result = original(model, *arguments, **keywords)
            self._after_step(model, phase, workload, 1)
            return result

        return on_batch

    def _after_step(self, model: Any, phase: str, workload: Workload, taken: int) -> None:
        workload.taken, workload.is_first_step = taken, False
        if workload.waiting:
            if workload.traced is None:  # only now has the step built all that it uses
                workload.traced = retracing.fingerprint(model, phase) or False
            self._reconsider(model, phase, workload)

    def _reconsider(self, model: Any, phase: str, workload: Workload) -> None:
        if not any([is_ready() for is_ready in workload.waiting.values()]):  # noqa: C419  # each may time its layer
            return
        traced, waiting, workload.traced, workload.waiting = workload.traced, workload.waiting, None, {}
        if traced and traced == retracing.fingerprint(model, phase):
            getattr(model, f"make_{phase}_function")(force=True)
        else:
            workload.keep_stock(model, waiting)
