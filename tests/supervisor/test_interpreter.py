"""What the launcher makes of the packages in the script's interpreter."""

import os
import sys
import venv

import pytest
from fakes.machines import write
from support import ROOT, capture, run

from surefit.doctor.checks import Checks
from surefit.doctor.software.collect import collect_software
from surefit.protocol.backends import backend_chosen
from surefit.supervisor.nodes.layout import guess_backend, read_script
from surefit.supervisor.plan import examine_interpreter


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("bare"))
    return str(folder / "bin/python")


def install(site, **versions):
    """Packages that fail when they are imported."""
    for name, version in versions.items():
        metadata = f"Name: {name}\nVersion: {version}"
        module = name.removesuffix("_nightly")
        write(site, {f"{name}-{version}.dist-info/METADATA": metadata, f"{module}/__init__.py": "raise SystemExit(9)"})
    return site


@pytest.mark.parametrize(
    ("installed", "variable", "config", "fallback", "backend"),
    [
        ("jax torch", "", None, "jax", "jax"),
        ("torch", "", None, "torch", "torch"),
        ("torch", "", '{"backend": "tensorflow"}', "torch", "torch"),
        ("torch", "", "[]", "torch", "torch"),
        ("jax torch", "", '{"backend": "torch"}', None, "torch"),
        ("jax", "tensorflow", None, None, "tensorflow"),
        ("jax tensorflow", "", None, None, "tensorflow"),
        ("", "", None, None, "tensorflow"),
    ],
)
def test_the_script_the_launcher_and_the_doctor_take_the_same_backend(
    bare_python, script, tmp_path, installed, variable, config, fallback, backend
):
    site = install(tmp_path / "site", keras="3.16.0", **dict.fromkeys(installed.split(), "1.0"))
    (site / "tensorflow").mkdir(exist_ok=True)  # as an uninstall may leave it
    if config:
        script(config, "keras.json")
    path = os.pathsep.join([str(site), str(ROOT / "src")])
    environment = {"KERAS_BACKEND": variable, "KERAS_HOME": str(tmp_path), "PYTHONPATH": path}
    asks = "import os; from surefit.protocol.backends import fallback_backend; print(fallback_backend(os.environ))"
    assert capture([bare_python, "-c", asks], env=environment).stdout == f"{fallback}\n"
    packages = examine_interpreter(bare_python, environment).packages
    assert guess_backend(read_script([str(script("import keras"))]), environment, packages) == backend
    assert collect_software(bare_python, environment, Checks()).backend == backend


def test_the_launcher_leaves_the_fallback_to_the_scripts_process(script, tmp_path):
    script("import sys; sys.modules['tensorflow'] = None", "site/sitecustomize.py")
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT / 'src'}", "KERAS_BACKEND": None, "KERAS_HOME": tmp_path}
    result = run("--cpu-devices", 2, script("import os; print(os.environ.get('KERAS_BACKEND'))"), env=env)
    assert (result.stdout, result.report.codes) == ("None\n", [])


def test_the_fallback_is_told_as_an_info():
    found = backend_chosen("jax")
    assert (found.code, found.severity, found.summary) == ("backend-chosen", "info", "running Keras on jax")


SAYS_ITS_RANK = "import os; print(os.environ.get('RANK'))"


def on_path(site):
    return {"PYTHONPATH": f"{site}:{ROOT / 'src'}"}


@pytest.mark.parametrize(
    ("versions", "unsupported"),
    [
        ({"keras": "3.9.2"}, "3.9.2"),
        ({"keras": "2.15.0"}, "2.15.0"),
        ({"keras_nightly": "3.9.0.dev2025"}, "3.9.0.dev2025"),
        ({"keras": "3.10.0"}, None),
        ({"keras": "4.0.0"}, None),
        ({"keras": "unknown"}, None),
        ({}, None),
    ],
)
def test_an_old_keras_is_known_by_its_metadata(bare_python, tmp_path, versions, unsupported):
    assert examine_interpreter(bare_python, on_path(install(tmp_path, **versions))).unsupported_keras() == unsupported


def test_a_checkout_of_keras_hides_an_old_one(bare_python, tmp_path):
    checkout, site = write(tmp_path / "checkout", {"keras/__init__.py": ""}), install(tmp_path / "site", keras="3.9.2")
    assert examine_interpreter(bare_python, on_path(f"{checkout}:{site}")).unsupported_keras() is None


@pytest.mark.parametrize(
    ("version", "backend", "options"),
    [("3.9.2", "torch", []), ("2.15.0", "torch", ["--python", sys.executable]), ("3.9.2", "jax", [])],
)
def test_an_old_keras_gets_one_process_and_one_device(script, tmp_path, version, backend, options):
    env = on_path(install(tmp_path / "site", keras=version))
    result = run("--backend", backend, "--cpu-devices", 2, *options, script(SAYS_ITS_RANK), env=env)
    assert (result.stdout, result.report["devices"], result.report.codes) == ("None\n", ["cpu:0"], [])
    assert f"backend {backend}, on the CPU" in result.stderr


def test_an_old_keras_is_refused_on_several_nodes(script, tmp_path):
    env = on_path(install(tmp_path / "site", keras="3.9.2"))
    nodes = "--nodes", 2, "--node-rank", 0, "--coordinator", "127.0.0.1:29400"
    result = run("--backend", "jax", *nodes, script(SAYS_ITS_RANK), env=env)
    assert (result.returncode, result.stdout, result.report.codes) == (2, "", ["several-hosts-unsupported"])
    assert "Keras 3.9.2 is installed, and Surefit needs 3.10 or later" in result.stderr
