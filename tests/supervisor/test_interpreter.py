"""What the launcher makes of the packages in the script's interpreter."""

import os
import venv

import pytest
from fakes.machines import write
from support import ROOT, capture, run

from surefit.doctor.checks import Checks
from surefit.doctor.software.collect import collect_software
from surefit.protocol.backends import backend_chosen
from surefit.supervisor.interpreter import examine_interpreter
from surefit.supervisor.nodes.layout import guess_backend
from surefit.supervisor.nodes.script import read_script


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
