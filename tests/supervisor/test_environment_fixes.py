"""What a run does with the doctor's advice, in the launcher and in the script's process."""

import sys
from dataclasses import replace

import jax
import keras
import pytest
from fakes.machines import write
from models import X, small_model, trained
from support import assert_same, launched_with

from surefit.backends.choice import choose_devices
from surefit.backends.tensorflow.visible_devices import keep_off_the_gpus
from surefit.cache import Cache
from surefit.doctor import cached
from surefit.doctor.builds.build import Build
from surefit.doctor.checks import Checks
from surefit.doctor.machine import Driver, Gpu
from surefit.doctor.rules import gpus
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import Software
from surefit.findings import finding
from surefit.protocol.diagnosis import Diagnosis
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings
from surefit.supervisor.environment_fixes import treat
from surefit.supervisor.plan import plan_launch

FAULT = finding("iommu-acs-breaks-p2p", "copies hang", seen="an IOMMU")


@pytest.fixture
def half_taken(monkeypatch):
    monkeypatch.setattr(
        "surefit.supervisor.environment_fixes.judge", lambda snapshot: list(gpus.preallocation(snapshot))
    )
    builds = tuple(Build(name, name, "1") for name in ("tensorflow", "jax"))
    return Snapshot(Driver(gpus=(Gpu(0, total_bytes=16 << 30, free_bytes=8 << 30),)), software=Software(builds=builds))


def test_memory_growth_is_turned_on_for_the_backend(half_taken):
    fixes = treat(half_taken, Settings(backend="tensorflow"), {})
    assert fixes.environment == {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    assert [found.action for found in fixes.findings] == ["turned memory growth on (TF_FORCE_GPU_ALLOW_GROWTH=true)"]
    chosen = replace(half_taken.software, variables={"TF_FORCE_GPU_ALLOW_GROWTH": "false"})
    assert treat(replace(half_taken, software=chosen), Settings(backend="tensorflow"), {}).findings == []


def test_advice_for_a_backend_waits_until_the_script_has_chosen_one(half_taken):
    fixes = treat(half_taken, Settings(), {})
    assert (fixes.findings, fixes.environment["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ([], "false")
    with launched_with(fixes.diagnosis) as journal:
        assert [found.summary for found in journal.findings] == ["JAX would leave no memory on GPU 0"]


def test_a_fault_in_the_doctor_costs_no_run(monkeypatch):
    monkeypatch.setattr("surefit.supervisor.environment_fixes.judge", lambda snapshot: 1 / 0)
    plan = plan_launch([sys.executable], Settings(), {}, Journal(None, []))
    assert [found.code for found in plan.findings] == ["check-crashed"]


def test_software_is_examined_again_only_once_it_has_changed(tmp_path, monkeypatch):
    site, cache = write(tmp_path / "site", {"other.py": ""}), Cache(tmp_path / "cache", Journal(None, []))

    def version():
        return cached.software(sys.executable, {"PYTHONPATH": str(site)}, cache, Checks()).packages["keras"]

    assert version() == keras.__version__
    with monkeypatch.context() as patch:
        patch.setattr("surefit.doctor.software.collect.collect_software", None)
        assert version() == keras.__version__
    write(site, {"keras-3.5.0.dist-info/METADATA": "Name: keras\nVersion: 3.5.0", "keras/__init__.py": ""})
    assert version() == "3.5.0"


@pytest.mark.parametrize(("framework", "chosen"), [("TensorFlow", ["first"]), ("JAX", ["first", "second"])])
def test_a_backend_that_needs_peer_copies_gets_one_gpu(framework, chosen):
    settings = Settings(diagnosis=Diagnosis(peer_fault=FAULT, one_gpu_on=("tensorflow",)))
    assert choose_devices(framework, "gpu", ["first", "second"], settings, Journal(None, [])) == chosen


def test_jax_sends_weights_and_batches_through_the_host():
    def work():
        keras.utils.set_random_seed(0)
        model = small_model()
        with jax.transfer_guard_device_to_device(guard):
            return trained(model), model.predict_on_batch(jax.numpy.asarray(X))

    guard = "allow"
    expected = work()
    guard = "disallow_explicit"
    with launched_with(Diagnosis(peer_fault=FAULT), cpu_devices=3) as journal:
        assert_same(work(), expected)
    assert (journal.findings, len(journal.devices)) == ([], 3)


def test_a_script_that_insists_on_a_suspect_pair_is_warned_and_runs():
    distribution = keras.distribution.DataParallel(devices=jax.devices()[:2])
    with launched_with(Diagnosis(peer_fault=FAULT, one_gpu_on=("jax",))) as journal, distribution.scope():
        trained(small_model())
    (found,) = journal.findings
    assert (found.severity, found.summary, found.fix) == (
        "warning",
        "the script chooses 2 GPUs, although copies hang",
        FAULT.fix,
    )


def test_tensorflow_is_kept_off_the_gpus_unless_the_script_gives_it_one(monkeypatch):
    context = pytest.importorskip("tensorflow.python.eager.context")
    listed = [b"/physical_device:CPU:0", b"/physical_device:GPU:0"]
    monkeypatch.setattr(context.pywrap_tfe, "TF_ListPhysicalDevices", lambda: listed)
    journal, feeder, insistent = Journal(None, []), context.Context(), context.Context()
    with keep_off_the_gpus("jax", journal):
        assert journal.findings == []
        insistent.set_visible_devices(gpu := insistent.list_physical_devices("GPU"), "GPU")
        assert (feeder.get_visible_devices("GPU"), insistent.get_visible_devices("GPU"), len(gpu)) == ([], gpu, 1)
    assert [found.code for found in journal.findings] == ["two-frameworks-preallocate"]
