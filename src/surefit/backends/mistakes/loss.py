"""Notices the first loss that isn't finite, in training and in evaluation, and says what is true of its batch.

A training step then spoils the weights, and on JAX a loss is known only some steps later. So each batch is held until
its loss is known, and the weights are copied to the host now and then.
"""

import collections
import math
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from surefit.backends.mistakes import layers
from surefit.backends.mistakes.batches import declared, given_arrays, is_finite, is_numeric, on_host, size_of
from surefit.backends.mistakes.labels import Labels
from surefit.compat import keras_fit
from surefit.findings import CATALOGUE, describe_error, finding, plural
from surefit.loop.call import Call, FusedLogs
from surefit.protocol.journal import Journal

_MOST_STEPS_HELD, _MOST_VALUES_HELD = 16, 1 << 20
_MOST_WEIGHTS, _SHARE_OF_TIME = 1 << 25, 0.002
_FIXES = {
    "data": "fill in or drop those values",
    "layer": "look there for a log, root, power or division of values that it can't take, or an index out of range",
    "growth": "lower the learning rate, set `clipnorm` or scale the data; if the loss was small, a gradient was NaN",
}


class Steps(NamedTuple):
    """What one call of a step function has taken."""

    last: int
    """The number of its last step, from 1."""
    logs: Any
    batches: list[Any]


@dataclass
class _History:
    """A model's training so far."""

    steps: int = 0
    """Its steps before this epoch or call."""
    weights: layers.Weights = field(default_factory=list)
    copied_after: int = 0
    next_copy: float = 0.0
    next_check: float = 0.0
    last_finite_loss: float | None = None


class LossCheck:
    """Watches the losses of all calls, until one isn't finite."""

    def __init__(self, labels: Labels, journal: Journal) -> None:
        self._labels, self._journal = labels, journal
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._phases = {"train", "test"}

    def watches(self, phase: str) -> bool:
        return phase in self._phases

    def history_of(self, model: Any) -> _History:
        return self._histories.get(model) or self._histories.setdefault(model, _History())

    def copy_weights(self, model: Any, steps: int = 0) -> None:
        """Copies them, `steps` into an epoch, unless that would take a noticeable share of the time or the memory."""
        history, started = self.history_of(model), time.monotonic()
        if not self.watches("train") or started < history.next_copy or not (weights := _weights_now(model)):
            return
        if is_finite([value for _, value in weights]):
            history.weights, history.copied_after = weights, history.steps + steps
        history.next_copy = started + (time.monotonic() - started) / _SHARE_OF_TIME

    def check_weights(self, call: Call) -> None:
        """Names weights that are NaN under a finite loss, as when a ReLU turns their outputs into 0."""
        history, started = self.history_of(call.model), time.monotonic()
        if not self.watches("train") or started < history.next_check:
            return
        weights = [(one, value) for one, value in _weights_now(call.model) if one.trainable and is_numeric(value)]
        spoilt = [variable.path for variable, value in weights if np.isnan(value).any()]
        history.next_check = started + (time.monotonic() - started) / _SHARE_OF_TIME
        if spoilt:
            history.next_check = math.inf
            summary = f"{spoilt[0]} holds NaN after epoch {call.epoch + 1}, though the loss is finite"
            values = list(_not_finite(call.model, on_host(given_arrays(call)), "the data"))
            count = f"there is NaN in {len(spoilt)} of {plural(len(weights), 'trainable variable')}"
            seen = "\n".join([count, *values])
            self._journal.add(finding("weights-not-finite", summary, seen=seen, fix=_FIXES["data"] if values else ""))

    def check(self, call: Call, held: collections.deque[Steps], waits: bool) -> None:
        """Drops the steps that have finished. Keras logs a running mean, so the newest loss tells of them all."""
        finished = []
        while held and (waits or _is_ready(held[0].logs)):
            finished.append(held.popleft())
        if not finished or not self.watches(call.phase):
            return
        if math.isfinite(newest := _loss(finished[-1].logs)):
            self._note_finite(call, newest)
            return
        self._phases -= {call.phase, "test"}  # weights that training has spoilt would spoil any evaluation
        for steps in finished:
            if not math.isfinite(loss := _loss(steps.logs)):
                self._report(call, steps, loss)
                break
            self._note_finite(call, loss)

    def _note_finite(self, call: Call, loss: float) -> None:
        if call.phase == "train":
            self.history_of(call.model).last_finite_loss = loss

    def _report(self, call: Call, steps: Steps, loss: float) -> None:
        index, number = 0, steps.last
        if isinstance(steps.logs, FusedLogs):
            index = int(steps.logs.finite_steps)
            number = steps.logs.steps_before + index + 1
        if call.phase == "train":
            summary = f"the loss is {loss} at step {number}" + (f" of epoch {call.epoch + 1}" if call.has_loop else "")
        elif call.is_validation and call.parent:
            summary = f"the validation loss is {loss} at step {number}, after epoch {call.parent.epoch + 1}"
        else:
            summary = f"the loss of `{call.method}` is {loss}" + (f" at step {number}" if call.has_loop else "")
        batch = steps.batches[index] if index < len(steps.batches) else None
        steps_before = number - 1 + (self.history_of(call.model).steps if call.has_loop else 0)
        seen, fix = self._explain(call, batch, steps_before)
        self._journal.add(finding("loss-not-finite", summary, seen="\n".join(seen), fix=fix))

    def _explain(self, call: Call, batch: Any, steps_before: int) -> tuple[list[str], str]:
        data, where = (given_arrays(call), "the data") if batch is None else (batch, "that batch")
        data = on_host(data)
        # On JAX such a label adds nothing to the loss.
        if (label := self._labels.check(call, data, where, has_failed=True)) and keras.backend.backend() != "jax":
            return [label], CATALOGUE["label-out-of-range"].fix
        if values := list(_not_finite(call.model, data, where)):
            return values, _FIXES["data"]
        if batch is None or not all(leaf is None or isinstance(leaf, np.ndarray) for leaf in keras.tree.flatten(data)):
            return ["it is this run's first such loss, and its batch can't be looked at"], ""
        try:
            seen, fix = self._explain_by_layers(call, data, steps_before)
        except Exception as error:
            seen, fix = [f"the layers can't be looked at: {describe_error(error)}"], ""
        return ["all values in that batch are finite", *seen], fix

    def _explain_by_layers(self, call: Call, batch: Any, steps_before: int) -> tuple[list[str], str]:
        history, seen = self.history_of(call.model), []
        if reason := layers.why_not_callable(call.model, call.phase == "train"):
            return [f"the layers can't be looked at: {reason}"], ""
        if call.phase == "test":  # it changes no weight
            origin = (now := _weights_now(call.model)) and layers.find_origin(call, batch, now)
            if origin and origin.is_in_weights:
                return [f"{origin.words}, whose weights aren't finite"], _FIXES["growth"]
            return ([origin.words], _FIXES["layer"]) if origin else ([], "")
        if has_copy := bool(history.weights) and (age := steps_before - history.copied_after) >= 0:
            weights = f"with the weights of {plural(age, 'step')} earlier" if age else "with that step's weights"
            if origin := layers.find_origin(call, batch, history.weights):
                return [f"{weights}, {origin.words}"], _FIXES["layer"]
            seen.append(f"{weights}, every layer's output is finite")
        if history.last_finite_loss is not None:
            seen.append(f"the last finite loss that was logged is {history.last_finite_loss:.3g}")
        if (now := _weights_now(call.model)) and (origin := layers.find_origin(call, batch, now)):
            spoilt = ", whose weights no longer are" if origin.is_in_weights else ""
            seen.append(f"with the weights as they are now, {origin.words}{spoilt}")
        return seen, _FIXES["growth"] if has_copy and age else ""


def steps_to_hold(batch: Any) -> int:
    """After how many steps their losses are read, and their batches freed."""
    return min(_MOST_STEPS_HELD, _MOST_VALUES_HELD // max(1, size_of(batch)))


def _weights_now(model: Any) -> layers.Weights:
    """A copy of all that a call of the model reads. Empty if it is large, or reading it may wait for other hosts."""
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    if not keras_fit.has_local_weights(model) or sum(math.prod(one.shape) for one in variables) > _MOST_WEIGHTS:
        return []
    values = on_host(keras_fit.values_now(model, variables))
    if not all(isinstance(value, np.ndarray) for value in values):
        return []
    return [(variable, value.copy()) for variable, value in zip(variables, values, strict=True)]


def _not_finite(model: Any, data: Any, where: str) -> Iterator[str]:
    """A line for each array in `data` that has a NaN or an infinity."""
    inputs = declared(model, "inputs")
    parts = zip(("input", "target", "sample weight"), keras.utils.unpack_x_y_sample_weight(data), strict=True)
    for kind, part in parts:
        leaves = keras.tree.flatten_with_path(part)
        for position, (path, leaf) in enumerate(leaves):
            if not is_numeric(leaf) or not (is_bad := ~np.isfinite(leaf)).any():
                continue
            name = "/".join(map(str, path))
            if kind == "input" and not isinstance(part, dict) and len(inputs) == len(leaves):
                name = name if inputs[position].name.startswith("keras_tensor") else inputs[position].name
            first = np.unravel_index(is_bad.argmax(), leaf.shape)
            value, count = "NaN" if np.isnan(leaf[first]) else "infinity", plural(int(is_bad.sum()), "such value")
            array = f"the {kind} {name}".strip()
            yield f"in {where}, {array} has {value} at {[int(index) for index in first]}, and {count} in all"


def _is_ready(logs: Any) -> bool:
    try:
        return bool(getattr(logs.get("loss") if isinstance(logs, dict) else None, "is_ready", lambda: True)())
    except RuntimeError:  # the step has failed, and Keras hears of that itself
        return True


def _loss(logs: Any) -> float:
    loss = logs.get("loss") if isinstance(logs, dict) else logs[0] if isinstance(logs, list) and logs else logs
    loss = loss if isinstance(loss, float) else on_host(loss)
    return float(np.sum(loss)) if isinstance(loss, float) or is_numeric(loss) else 0.0
