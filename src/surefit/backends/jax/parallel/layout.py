"""Which devices a step runs on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from surefit.backends.choice import choose_devices, warn_if_suspect
from surefit.compat.jax_arrays import uncommitted_view
from surefit.findings import describe_error, finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings


@dataclass(frozen=True)
class Layout:
    """A mesh on which state is replicated and rows are shared out."""

    mesh: Mesh
    axis: str
    """The axis of the mesh along which rows are shared out."""
    is_scripts_own: bool = False
    through_host: bool = False
    """Whether to copy by way of the host. NCCL's switch for peer copies doesn't cover JAX's own."""

    def put(self, arrays: Any, sharding: NamedSharding) -> Any:
        arrays = jax.device_get(arrays) if self.through_host else arrays
        if not self.spans_hosts:
            return jax.device_put(arrays, sharding)
        return jax.tree.map(lambda array: _take_own_part(array, sharding), arrays)

    @functools.cached_property
    def spans_hosts(self) -> bool:
        return bool(self.mesh.is_multi_process)

    @property
    def of_results(self) -> tuple[NamedSharding | None, NamedSharding]:
        """The shardings of a step's outputs, which every host must have whole, and its state."""
        return self.replicated if self.spans_hosts else None, self.replicated

    @functools.cached_property
    def shares(self) -> int:
        return int(self.mesh.shape[self.axis])

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def by_rows(self, axis: int = 0) -> NamedSharding:
        """The sharding that shares out rows. They are on axis 1 when the batches of several steps are stacked."""
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.axis))


def _take_own_part(whole: Any, sharding: NamedSharding) -> jax.Array:
    """This host's part of `whole`. `device_put` would send each array to all other hosts, to compare it."""
    whole = whole if isinstance(whole, jax.Array) else np.asarray(whole)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


@dataclass(frozen=True)
class Placement:
    """The devices of a step."""

    devices: tuple[Any, ...]
    layout: Layout | None = None
    """How arrays lie on them, or None to leave that to Keras."""


class Placer:
    """Chooses the devices, at the start of each call, since a script can set its own distribution at any time."""

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings = settings
        self._journal = journal
        self._through_host = settings.diagnosis.peer_fault is not None
        self.is_on = False

    def place(self, state: Any, spans_hosts: Callable[[], bool], must_stay_on_one: Callable[[], bool]) -> Placement:
        placement = self._choose(jax.tree.leaves(state), spans_hosts)
        if one_device_for(placement) and must_stay_on_one():
            placement = Placement((default_device(),))
        local = [device for device in placement.devices if device.process_index == jax.process_index()]
        warn_if_suspect("jax", len(local), self._settings, self._journal)
        if not self._settings.member:  # a job's devices are known, and JAX's numbers for them have gaps
            self._journal.running_on("jax", [f"{device.platform}:{device.id}" for device in placement.devices])
        return placement

    def _choose(self, arrays: list[Any], spans_hosts: Callable[[], bool]) -> Placement:
        distribution = keras.distribution.distribution()
        obstacle = _scripts_own_arrangement(distribution, arrays)
        if jax.process_count() > 1 and not self._settings.member:
            obstacle = obstacle or f"it runs {jax.process_count()} JAX processes"
        if obstacle or not self.is_on:
            if obstacle and self.is_on and (distribution or self._own.layout or jax.process_count() > 1):
                did = "leaving the placement of data and weights to the script and stock Keras"
                summary = "the script arranges its devices itself"
                self._journal.add(finding("distribution-left-alone", summary, seen=obstacle, did=did))
            return Placement(_stock_devices(distribution, arrays))
        if distribution is None:
            return self._on_all_hosts if spans_hosts() else self._own
        mesh = distribution.device_mesh.backend_mesh
        layout = Layout(mesh, distribution.batch_dim_name, is_scripts_own=True, through_host=self._through_host)
        return Placement(tuple(mesh.devices.flat), layout)

    @functools.cached_property
    def _own(self) -> Placement:
        devices = self._chosen_devices()
        if devices == jax.local_devices()[:1]:
            return Placement(tuple(devices))
        layout = Layout(Mesh(np.array(devices), ("rows",)), "rows", through_host=self._through_host)
        try:  # it is private to JAX, and the weights could not come home without it
            uncommitted_view(jax.device_put(np.float32(0), layout.replicated))
        except Exception as error:
            summary, did = f"can't use several devices with JAX {jax.__version__}", "running on one device"
            self._journal.add(finding("internal-error", summary, seen=describe_error(error), did=did))
            return Placement((default_device(),))
        return Placement(tuple(devices), layout)

    @functools.cached_property
    def _on_all_hosts(self) -> Placement:
        """The placement on every host. The launcher has checked that each has as many devices."""
        count = len(self._own.devices)
        devices = [device for host in range(jax.process_count()) for device in jax.local_devices(host)[:count]]
        layout = Layout(Mesh(np.array(devices), ("rows",)), "rows", through_host=self._through_host)
        return Placement(tuple(devices), layout)

    def _chosen_devices(self) -> list[Any]:
        present, cpu_chosen = list(jax.local_devices()), _option("jax_platforms") == "cpu"
        return choose_devices("JAX", present[0].platform, present, self._settings, self._journal, cpu_chosen)


def one_device_for(placement: Placement) -> Placement | None:
    """Where a step can go that fails on `placement`, if Surefit chose that."""
    first_here = next(device for device in placement.devices if device.process_index == jax.process_index())
    can_leave = placement.layout and not placement.layout.is_scripts_own and first_here == default_device()
    return Placement((first_here,)) if can_leave else None


def _scripts_own_arrangement(distribution: Any, arrays: list[Any]) -> str | None:
    if distribution is not None and type(distribution) is not keras.distribution.DataParallel:
        return f"its distribution is a {type(distribution).__name__}"
    if distribution is None and (device := _option("jax_default_device")) is not None:
        return f"it set the default device to {device}"
    if any(isinstance(array, jax.Array) and not array.is_fully_replicated for array in arrays):
        return "some of the model's variables are sharded"
    return None


def _stock_devices(distribution: Any, arrays: list[Any]) -> tuple[Any, ...]:
    if distribution is not None:
        return tuple(distribution.device_mesh.backend_mesh.devices.flat)
    held = {device for array in arrays if getattr(array, "committed", False) for device in array.devices()}
    return tuple(sorted(held, key=lambda device: device.id)) or (default_device(),)


def default_device() -> Any:
    chosen = _option("jax_default_device")
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _option(name: str) -> Any:
    return getattr(jax.config, name)  # JAX adds these at run time, where a type checker can't see them
