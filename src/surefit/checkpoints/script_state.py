"""What a fit is, and what it has done to the script: the identity and the changes of all that it can reach."""

import collections
import os
import sys
import types
from pathlib import Path
from typing import Any

import keras

from surefit.checkpoints import variables
from surefit.compat import keras_fit, keras_objects
from surefit.compat.keras_common import all_layers
from surefit.compat.script_code import find_script_code
from surefit.state import code, digests, randomness, unseeded, values
from surefit.state.reachable import Part, Reachable, Slot
from surefit.state.values import Tree

Identity = dict[str, str]

_LONGEST_PATH = 256
_DECIDE_NOTHING = ("verbose", "callbacks", "epochs")  # but for `epochs`, which `lookup` compares


class ScriptState:
    """Made before Keras touches the fit's arguments."""

    def __init__(self, model: Any, arguments: dict[str, Any], chance: unseeded.Unseeded, folder: Path) -> None:
        self._model, self._chance = model, chance
        self._reachable = reachable = Reachable(lambda: variables.ids(model), chance)
        given = arguments["callbacks"]
        self.callbacks = [one for one in keras.tree.flatten(getattr(given, "callbacks", given)) if one is not None]
        self.unseeded_generators, self.first_random = unseeded.global_generators(), randomness.save()
        self._first_entropy = chance.entropy_draws

        layers = {f"layer {number}": layer for number, layer in enumerate(all_layers(model)[1:], 1)}
        roots = {"model": model, **layers, **({"optimizer": model.optimizer} if model.optimizer else {})}
        identity = reachable.add("step", roots, keras_fit.compile_arguments(model))
        reachable.describe.is_in_data, reachable.describe.is_unseeded = True, bool(self.unseeded_generators)
        identity |= reachable.add("data", {}, {k: v for k, v in arguments.items() if k not in _DECIDE_NOTHING})
        reachable.describe.is_in_data = False
        self._has_data_code = bool(find_script_code(arguments["x"], arguments["validation_data"]))
        named = (text for part in ("step", "data") for text in reachable.texts[part] if len(text) < _LONGEST_PATH)
        paths = [*reachable.describe.paths, *([text] for text in named if os.path.exists(text))]  # noqa: PTH110
        identity |= reachable.add("callbacks", self._named(self.callbacks), {"callbacks": self._own(self.callbacks)})
        paths += [[source] for source in map(code.own_source, reachable.imports) if source]
        self.inputs = _digests_of_files(paths, folder)
        """A digest of each file or folder that the step or the data names, or that a function imports."""
        self.identity = identity | {f"{path}: {name}": text for (path, name), text in reachable.first.items()}
        self.identity |= self._start() | self._outer_settings()

        self._was_built = variables.are_built(model)
        self._unbuilt: set[int] = set()
        self._compilation = keras_fit.compilation_of(model)
        self._remade: dict[Slot, str] = {}
        """The values that a rerun's first events and first trace make again."""
        self._before_trace: dict[Slot, str] = {}
        self._traced: dict[Slot, str] | None = None
        self.draws_with_tensorflow = False

    @staticmethod
    def _own(callbacks: list[Any]) -> list[Any]:
        is_shown = keras.callbacks.ProgbarLogger
        return [one for one in callbacks if not (isinstance(one, is_shown) or values.is_a_tracker(type(one)))]

    def _named(self, callbacks: list[Any]) -> dict[str, Any]:
        counts, named = collections.Counter[str](), {}
        for callback in self._own(callbacks):
            counts[kind := type(callback).__name__] += 1
            named[f"{kind} {counts[kind]}"] = callback
        return named

    def _start(self) -> Identity:
        """The weights and the random states from which the fit starts, where the script has fixed them."""
        settings = ("backend", "epsilon", "floatx", "image_data_format", "max_epochs", "max_steps_per_epoch")
        start = {name: str(getattr(keras.config, name, str)()) for name in settings}
        for group, listed in variables.of(self._model).items():
            for number, variable in enumerate(listed if group != "metrics" else (), 1):
                array = values.copy_to_host(variable)
                is_drawn = self._chance.has_drawn(variable, array)
                start[f"{group}: variable {number}"] = f"drawn {array.shape}" if is_drawn else digests.of_table(array)
        described = randomness.described(self.first_random)
        fixed = described.keys() - self.unseeded_generators - {"torch_gpu"}
        start |= {f"the state of {name}'s generator": described[name] for name in fixed}
        if keras.backend.backend() == "tensorflow":
            from surefit.compat import tensorflow_data

            start["TensorFlow's seed"] = str(tensorflow_data.global_seed())
        return start

    def _outer_settings(self) -> Identity:
        """The values that the script's code reads from libraries, such as `sys.argv`, and the kinds of saved files."""
        named = {name: value for part in self._reachable.library_names.values() for name, value in part.items()}
        is_a_value = {
            name: not (callable(value) or isinstance(value, types.ModuleType)) for name, value in named.items()
        }
        found = {name: self._reachable.describe(named[name]) for name in named if is_a_value[name] and "." in name}
        kinds = {name: _split_path(path)[1] for name, path in self._paths().items()}
        if {"environ", "getenv"} & self._reachable.names:  # a callback's may only say when to stop, or where to log
            read = self._reachable.texts["step"] & os.environ.keys()
            found |= {f"${name}": digests.of_text(os.environ[name]) for name in read}
        return found | {f"{name}: its file": kind for name, kind in kinds.items()}

    def _paths(self) -> dict[str, str]:
        named = self._named(self.callbacks).items()
        kinds = keras_objects.PATHS.items()
        return {name: str(getattr(one, path)) for name, one in named for kind, path in kinds if isinstance(one, kind)}

    def destinations(self) -> dict[str, str]:
        """The start of the paths to which each of Keras's callbacks writes."""
        return {name: str(Path(_split_path(path)[0] + "*").absolute())[:-1] for name, path in self._paths().items()}

    @property
    def is_random(self) -> bool:
        """Whether two fits of this identity can end differently."""
        return bool(self.unseeded_generators or self._reachable.by_chance)

    @property
    def reads_epochs(self) -> bool:
        return "params" in self._reachable.names

    @property
    def open_files(self) -> list[Any]:
        return list(self._reachable.describe.files.values())

    def generators_of_data(self) -> set[str]:
        """The global generators from which the data may draw. Libraries draw from NumPy's without being named."""
        if not self._has_data_code:
            return set()
        moved = randomness.differing(self.first_random, randomness.save()) & {"numpy"}
        return self._reachable.global_generators_named("data") | moved

    def data_is_unseeded(self) -> bool:
        """Whether the script's code makes its batches from random numbers that no seed has fixed."""
        draws = self.generators_of_data() & self.unseeded_generators
        return bool(draws) or "data" in self._reachable.by_chance or self._chance.entropy_draws > self._first_entropy

    def path_of(self, owner: Any) -> str | None:
        return self._reachable.path_of(owner)

    def before_callbacks(self, callbacks: list[Any]) -> None:
        """Takes in what Keras has done by itself, and would do again: it has built the model, and added a History."""
        self.callbacks = callbacks
        if not self._was_built:
            self._reachable.add_again("step")
        self._reachable.add("callbacks", self._named(callbacks))
        self._unbuilt = {id(layer) for layer in all_layers(self._model) if not layer.built}

    def before_first_step(self) -> None:
        self._remade = self._reachable.now("step", "callbacks")

    def after_first_step(self) -> None:
        if not self._model.run_eagerly and keras.backend.backend() != "torch":  # torch.compile traces anew
            self._before_trace, self._traced = self._remade, self._reachable.now("step")
            self._remade = self._remade | self._traced

    def save(self, *parts: Part, is_finished: bool = False, all_of_it: bool = False) -> tuple[Tree, list[str]]:
        """Returns the changed values of these parts, and the names of those that can't come back."""
        saved, lost = self._reachable.save(*parts, all_of_it=all_of_it)
        # A finished fit's callbacks aren't called again, but its model is built.
        remade = (self._traced or {}) if is_finished else self._remade
        return saved, [_name(slot) for slot, text in lost.items() if remade.get(slot) != text]

    def shared_with_data(self) -> dict[Slot, str]:
        """A description of each value that both the data and other code reach."""
        return self._reachable.now("data", only=self._reachable.is_shared)

    def changed_while_shared(self, since: dict[Slot, str] | None) -> list[str]:
        """Names those that have changed, by default since the start. Reading ahead hides who changed them."""
        earlier = self._reachable.first if since is None else since
        changed = (slot for slot, text in self.shared_with_data().items() if text != earlier.get(slot))
        return [f"{_name(slot)}, which data that is read ahead shares with other code" for slot in changed]

    def has_changed(self, part: Part) -> bool:
        return bool(self._reachable.now(part).items() - self._reachable.first.items())

    def beyond_saving(self, is_finished: bool) -> list[str]:
        """What else a rerun would get wrong."""
        found = [f"what the script's code tells its {name}" for name in sorted(self._reachable.describe.searches)]
        if keras_fit.compilation_of(self._model) is not self._compilation:
            found.append("the `compile` that was called within the fit")
        if is_finished:
            return found
        if self.draws_with_tensorflow:
            found.append("the place of `tf.random` in its sequence")
        if self._traced is not None:
            drawn = self._reachable.global_generators_named("step") - self.unseeded_generators
            found += [f"the numbers that the step drew from {name} when it was traced" for name in sorted(drawn)]
            found += [f"{_name(slot)} as the step first traced it" for slot in self._stale_constants(self._traced)]
        return found

    def _stale_constants(self, traced: dict[Slot, str]) -> list[Slot]:
        """A compiled step keeps the values that it was traced with, and a rerun would trace it with later ones."""
        now, stale = self._reachable.now("step"), []
        for slot, text in traced.items():
            scope = self._reachable.scope_of(slot)
            is_own_effect = scope.is_scripts and id(scope.owner) not in self._unbuilt and slot[1][0] != "("
            has_changed = text != now.get(slot) or (is_own_effect and text != self._before_trace.get(slot))
            # TensorFlow's graph reads any variable anew, and JAX's only those of the model.
            if has_changed and not (keras.backend.backend() == "tensorflow" and _is_variables(scope.read(), slot[1])):
                stale.append(slot)
        return stale

    def restore(self, saved: Tree) -> list[str]:
        """Sets the saved values, and returns the names of those that it couldn't."""
        return list(map(_name, self._reachable.restore(saved)))


def _name(slot: Slot) -> str:
    return f"`{slot[1]}`" if slot[0] in sys.modules else f"`{slot[1]}` of {slot[0]}"


def _is_variables(named: dict[str, Any], name: str) -> bool:
    return name == "(variables)" or values.is_variable(named.get(name))


def _split_path(path: str) -> tuple[str, str]:
    """A path's free beginning, and its end from the first placeholder or the extension on."""
    start = path.index("{") if "{" in path else len(path) - len("".join(Path(path).suffixes[-2:]))
    return path[:start], path[start:]


def _digests_of_files(groups: list[list[str]], folder: Path) -> dict[str, str]:
    """A folder that holds the checkpoints or the working folder is left out: it holds the run's own output."""
    own = [Path.cwd(), folder]
    wanted = (paths for paths in groups if not any(one.is_relative_to(Path(paths[0]).resolve()) for one in own))
    return {str(Path(min(paths)).absolute()): digests.of_files(sorted(paths)) for paths in wanted}
