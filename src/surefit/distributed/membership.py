"""All that a session adds when its process is one of a job's."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from surefit.compat import hooks
from surefit.compat.hooks import Function
from surefit.compat.imports import ImportWatcher
from surefit.distributed import joining, seeding
from surefit.distributed.barriers import leave
from surefit.distributed.store import store_of
from surefit.findings import finding
from surefit.protocol.job import Member
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.runtime.calls import TurnOn

if TYPE_CHECKING:
    from surefit.distributed.consistency import ConsistencyCheck


class Membership:
    def __init__(self, member: Member, settings: Settings, journal: Journal, turn_on: TurnOn) -> None:
        self._member, self._settings, self._journal, self._turn_on = member, settings, journal, turn_on

    def start(self) -> None:
        """Nothing here is undone: a forked data worker must draw as its counterparts do."""
        after: dict[str, Callable[[ModuleType], object]] = {
            name: functools.partial(self._seed, seeder) for name, seeder in seeding.seeders(self._member.seed).items()
        }
        if self._member.backend == "jax":
            after["jax"] = functools.partial(joining.join_jax, member=self._member)
        ImportWatcher({name: functools.partial(_afterwards, action) for name, action in after.items()}).start()

    def _seed(self, seeder: seeding.Seeder, module: ModuleType) -> None:
        self._turn_on(f"one seed for {module.__name__}", lambda: seeder(module) and None)

    def take_place(self, backend: str) -> None:
        joining.take_place(backend, self._member, self._settings, self._journal, self._turn_on)

    @functools.cached_property
    def consistency(self) -> "ConsistencyCheck":
        from surefit.distributed.consistency import ConsistencyCheck

        return ConsistencyCheck(self._member, functools.partial(store_of, self._member), self._journal)

    def attach(self) -> None:
        """Around the hooks of the engine and the checkpoints."""
        from surefit.distributed import output

        self._turn_on("sharing out batches", self._install)
        output.attach(self._member, self._journal, self._turn_on)

    def _install(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.consistency.install())
            say_goodbye = functools.partial(leave, store_of(self._member), self._member)
            atexit.register(say_goodbye)  # it runs before JAX's own, which waits for the other processes
            undo.callback(atexit.unregister, say_goodbye)
            if self._member.backend == "jax":
                undo.enter_context(joining.exit_without_waiting(self._member))
            undo.enter_context(self._replace_data_parallel())
            return undo.pop_all()

    def _replace_data_parallel(self) -> contextlib.ExitStack:
        """In several processes, Keras's own would give each other rows, or refuse the data."""
        import keras

        from surefit.compat import keras_common, keras_output

        def hook(original: Function) -> Function:
            def set_distribution(value: Any) -> None:
                if type(value) is keras.distribution.DataParallel:
                    did, value = "sharing out each batch among all of the job's devices", None
                    summary, seen = "leaving out the script's distribution", "it sets a DataParallel"
                    self._journal.add(finding("distribution-replaced", summary, seen=seen, did=did))
                original(value)

            return set_distribution

        return hooks.install(dict.fromkeys(keras_output.under_all_names(keras_common.SET_DISTRIBUTION), hook))


@contextlib.contextmanager
def _afterwards(action: Callable[[ModuleType], object], module: ModuleType) -> Iterator[None]:
    yield
    action(module)
