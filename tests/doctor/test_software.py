"""The software collectors, on environments and library trees that the tests make."""

import subprocess
import sys
import tempfile
import venv
from dataclasses import replace
from pathlib import Path

import binaries
import msgspec
import pytest
from binaries import fatbin, install, library, metadata, sass

from surefit.doctor.checks import Checks
from surefit.doctor.machine import Driver, Gpu
from surefit.doctor.rules import libraries, toolchain, versions
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software import collect, surroundings
from surefit.doctor.software.facts import VARIABLES, Software

CODE = fatbin(sass("80"))
WHEELS = "$ORIGIN/../nvidia/cuda_runtime/lib:${ORIGIN}/../nvidia/cudnn/lib"
CUDART, CUDNN = "libcudart.so.12", "libcudnn.so.9"
LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"


class Machine:
    """An empty system with one virtual environment."""

    def __init__(self, folder):
        self.root, self.prefix = folder / "root", folder / "env"
        venv.create(self.prefix, symlinks=True)
        (self.site,) = self.prefix.glob("lib/python*/site-packages")
        self.environment = {"HOME": str(folder)}
        self.checks = Checks()

    def collect(self, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        return collect.collect_software(str(self.prefix / "bin/python"), environment, self.checks, self.root)

    def tensorflow(self, version="2.18.0", *requirements, asker=None, **macros):
        files = binaries.tensorflow(CODE, **(macros or {"CUDA": "12.5.1", "CUDART": "12", "CUDNN": "9"}))
        files["tensorflow/libtensorflow_framework.so.2"] = asker or library(runpath=WHEELS)
        install(self.site, files | metadata("tensorflow", version, *requirements))

    def jax(self, start_up=""):
        files = {
            "jax_plugins/xla_cuda12/__init__.py": start_up,
            "jax_plugins/xla_cuda12/xla_cuda_plugin.so": library(CODE),
        }
        install(self.site, files | metadata("jax-cuda12-pjrt", "0.10.2"))

    def wheel(self, name, version, path, content=None):
        content = content or library()
        (info,) = files = metadata(name, version)
        record = f"nvidia/{path},sha256=0,{len(content)}\n"
        install(self.site, files | {f"nvidia/{path}": content, info.replace("METADATA", "RECORD"): record})
        return self.site / "nvidia" / path

    def cache(self, *paths):
        lines = "".join(f"\t{path.name} (libc6,x86-64) => {path}\n" for path in paths)
        program(self.root / "sbin/ldconfig", f"echo '{len(paths)} libs found in cache\n{lines}'")
        install(self.root, {"etc/ld.so.cache": lines})


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path)
    yield made
    assert made.checks.unchecked == []


def program(path, commands):
    install(path.parent, {path.name: f"#!/bin/sh\n{commands}\n"})
    path.chmod(0o755)
    return path


def ptxas(toolkit, version):
    return program(toolkit / "bin/ptxas", f"echo 'Cuda compilation tools, release {version[:4]}, V{version}'")


def linked(folder, soname, version, content=None):
    """As toolkits and conda lay a library out."""
    name = f"{soname.partition('.so')[0]}.so.{version}"
    install(folder, {name: content or library()})
    (folder / soname).symlink_to(name)
    return folder / soname


def compiled(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/made.so", *options]
        subprocess.run(command, input=source.encode(), check=True)
        return Path(folder, "made.so").read_bytes()


def named(software, soname):
    (found,) = [one for one in software.libraries if one.soname == soname]
    return found


def advice(software, capability=(8, 6)):
    snapshot = Snapshot(Driver(gpus=(Gpu(0, capability=capability),)), software=software)
    return {
        one.finding.code: one for rule in libraries.RULES + toolchain.RULES + versions.RULES for one in rule(snapshot)
    }


def stamps(software):
    return [path.stat().st_mtime_ns if path.exists() else None for path in map(Path, software.consulted)]


def test_a_healthy_install_gets_no_finding_and_survives_being_stored(machine):
    machine.tensorflow("2.18.0", 'nvidia-cudnn-cu12>=9.3; extra == "and-cuda"')
    machine.wheel("nvidia-cuda-runtime-cu12", "12.5.82", f"cuda_runtime/lib/{CUDART}")
    machine.wheel("nvidia-cudnn-cu12", "9.3.0.75", f"cudnn/lib/{CUDNN}")
    ptxas(install(machine.site / "nvidia/cuda_nvcc", {LIBDEVICE: ""}), "12.5.82")
    install(machine.site, metadata("keras", "3.16.0") | metadata("numpy", "2.0"))

    software = machine.collect()

    assert advice(software) == {}
    assert software.python == sys.version.split()[0]
    assert list(software.packages) == ["keras", "nvidia-cuda-runtime-cu12", "nvidia-cudnn-cu12", "tensorflow"]
    assert (named(software, CUDART).loaded.package, named(software, CUDART).loaded.version) == (
        "nvidia-cuda-runtime-cu12",
        "12.5.82",
    )
    assert msgspec.json.decode(msgspec.json.encode(software), type=Software) == software


def test_a_conda_install_of_tensorflow_2_4_beside_cuda_11_2_on_an_rtx_3080(machine, monkeypatch):
    macros = {"CUDA": "11.0", "CUDART": "11.0", "CUSOLVER": "10", "CUDNN": "8"}
    machine.tensorflow("2.4.1", asker=library(rpath="$ORIGIN/"), **macros)
    for soname, version in {
        "cudart.so.11.0": "11.2.146",
        "cusolver.so.11": "11.1.0.135",
        "cudnn.so.8": "8.1.0",
    }.items():
        linked(machine.prefix / "lib", f"lib{soname}", version)
    records = {"conda-meta/cudatoolkit-11.2.1-h8204236_8.json": "", "conda-meta/cudnn-8.1.0.77-h90431f1_0.json": ""}
    install(machine.prefix, records | {"bin/conda-python": library(rpath="$ORIGIN/../lib")})
    inspect, executable = collect.inspect_interpreter, machine.prefix / "bin/conda-python"
    monkeypatch.setattr(collect, "inspect_interpreter", lambda *given: replace(inspect(*given), executable=executable))

    found = {code: one.finding for code, one in advice(machine.collect()).items() if one.finding.severity != "info"}

    assert set(found) == {"tf-2.4-ampere-gru-hang", "cuda-libs-not-found"}
    assert "upgrade TensorFlow to 2.6 or later" in found["tf-2.4-ampere-gru-hang"].fix
    assert "cudatoolkit 11.2.1, cudnn 8.1.0.77" in found["tf-2.4-ampere-gru-hang"].evidence
    assert found["cuda-libs-not-found"].evidence == (
        "the loader finds no libcusolver.so.10; of other releases there is libcusolver.so.11"
    )


@pytest.mark.parametrize(
    ("tags", "on_path", "source"),
    [("disable", True, "RPATH"), ("enable", True, "LD_LIBRARY_PATH"), ("enable", False, "RUNPATH")],
)
def test_the_file_that_is_named_is_the_one_that_the_real_loader_takes(machine, tmp_path, tags, on_path, source):
    opener = "#include <dlfcn.h>\nint open_it(const char *name) { return dlopen(name, RTLD_NOW) != 0; }"
    machine.tensorflow(asker=compiled(opener, f"-Wl,--{tags}-new-dtags,-rpath,{WHEELS}", "-ldl"))
    machine.wheel("nvidia-cuda-runtime-cu12", "12.5.82", f"cuda_runtime/lib/{CUDART}", content := compiled(""))
    install(tmp_path / "wrong-class", {CUDART: b"\x7fELF\x01" + content[5:]})
    install(tmp_path / "toolkit", {CUDART: content})
    search_path = f"{tmp_path}/absent:{tmp_path}/wrong-class" + f":{tmp_path}/toolkit" * on_path
    load = f"import ctypes, sys; ctypes.CDLL(sys.argv[1]).open_it(b'{CUDART}'); print(open('/proc/self/maps').read())"
    command = [sys.executable, "-S", "-c", load, machine.site / "tensorflow/libtensorflow_framework.so.2"]
    maps = subprocess.check_output(command, env={"LD_LIBRARY_PATH": search_path}, text=True)

    loaded = named(machine.collect(LD_LIBRARY_PATH=search_path), CUDART).loaded

    assert {word for word in maps.split() if word.endswith(CUDART)} == {loaded.path}
    assert loaded.source == source


def test_the_system_is_searched_last_by_its_cache_and_then_its_own_folders(machine, tmp_path):
    machine.tensorflow()
    install(machine.root / "usr/lib", {CUDART: library(), CUDNN: library()})
    machine.cache(cached := linked(tmp_path / "opt", CUDART, "12.1.105"))
    software = machine.collect()
    assert (named(software, CUDART).loaded.path, named(software, CUDART).loaded.version) == (str(cached), "12.1.105")
    assert named(software, CUDNN).loaded.path == str(machine.root / "usr/lib" / CUDNN)


def test_the_remedy_for_wheels_that_the_framework_does_not_search_makes_them_load(machine):
    machine.tensorflow("2.16.1", asker=library(runpath="$ORIGIN"))
    machine.wheel(
        "nvidia-cuda-runtime-cu12", "12.3", f"cuda_runtime/lib/{CUDART}", library(needed=["libnvJitLink.so.12"])
    )
    machine.wheel("nvidia-nvjitlink-cu12", "12.3", "nvjitlink/lib/libnvJitLink.so.12")
    machine.wheel("nvidia-cudnn-cu12", "9.0", f"cudnn/lib/{CUDNN}")
    remedy = advice(machine.collect())["cuda-libs-not-found"].remedy
    assert "cuda-libs-not-found" not in advice(machine.collect(**remedy.search_paths))


def test_preloading_protects_a_library_and_not_what_it_needs(machine, tmp_path):
    machine.jax('_load("cusparse", ["libcusparse.so.12"])')
    cusparse = library(needed=["libnvJitLink.so.12", "libc.so.6"], runpath="$ORIGIN/../../nvjitlink/lib")
    machine.wheel("nvidia-cusparse-cu12", "12.5.10", "cusparse/lib/libcusparse.so.12", cusparse)
    machine.wheel("nvidia-nvjitlink-cu12", "12.9.86", "nvjitlink/lib/libnvJitLink.so.12")
    for soname in ("libcusparse.so.12", "libnvJitLink.so.12"):
        linked(tmp_path / "old", soname, "12.1.105")
    seen = advice(machine.collect(LD_LIBRARY_PATH=tmp_path / "old"))["ld-library-path-shadows-wheels"].finding.evidence
    assert seen == f"{tmp_path}/old/libnvJitLink.so.12 (12.1.105) before the wheel's 12.9.86"


def test_a_wheel_that_is_itself_on_the_search_path_hides_nothing(machine):
    machine.tensorflow()
    path = machine.wheel("nvidia-cuda-runtime-cu12", "12.5.82", f"cuda_runtime/lib/{CUDART}")
    assert named(machine.collect(LD_LIBRARY_PATH=path.parent), CUDART).spare is None


@pytest.mark.parametrize(
    ("soname", "source", "version"),
    [
        (CUDNN, "long cudnnGetVersion() { return 91002; }", "9.10.2"),
        (CUDNN, "long cudnnGetVersion() { return 8901; }", "8.9.1"),
        (CUDNN, "long cudnnGetVersion() { __builtin_trap(); }", "1.2.3"),
        ("libnccl.so.2", "int ncclGetVersion(int *code) { *code = 22501; return 0; }", "2.25.1"),
        ("libnccl.so.2", "int ncclGetVersion(int *code) { *code = 2708; return 0; }", "2.7.8"),
    ],
)
def test_a_library_is_believed_before_its_metadata(machine, soname, source, version):
    machine.tensorflow()
    machine.wheel("nvidia-cudnn-cu12", "1.2.3", f"cudnn/lib/{soname}", compiled(source))
    assert named(machine.collect(), soname).loaded.version == version


def test_a_file_of_two_wheels_belongs_to_the_one_installed_last(machine):
    machine.tensorflow()
    for cuda, other in (("12", "13"), ("13", "12")):
        machine.wheel(f"nvidia-cudnn-cu{other}", "9.9", f"cudnn/lib/{CUDNN}", library(rodata=bytes(8 * int(other))))
        machine.wheel(f"nvidia-cudnn-cu{cuda}", "9.9", f"cudnn/lib/{CUDNN}", library(rodata=bytes(8 * int(cuda))))
        assert named(machine.collect(), CUDNN).loaded.package == f"nvidia-cudnn-cu{cuda}"


def test_requirements_are_compared_with_what_is_installed(machine):
    wanted = ["nvidia-cudnn-cu12<10,>=9.8; extra == 'cuda'", "nvidia_nccl_cu12==2.21.*", "nvidia-cublas-cu12", "numpy"]
    install(machine.site, metadata("jax-cuda12-plugin", "0.6", *wanted) | metadata("nvidia-cudnn-cu12", "9.1.0.70"))
    install(machine.site, metadata("nvidia-nccl-cu12", "2.21.5"))
    assert [(one.framework, one.package, one.oldest, one.is_met) for one in machine.collect().requirements] == [
        ("jax", "nvidia-cudnn-cu12", "9.8", False),
        ("jax", "nvidia-nccl-cu12", "2.21", True),
        ("jax", "nvidia-cublas-cu12", None, None),
    ]


def test_the_first_whole_package_on_the_path_counts(machine, tmp_path):
    install(machine.site, metadata("keras", "3.1.0") | metadata("torch", "2.0") | {"jax-0.4.dist-info/RECORD": ""})
    install(tmp_path / "first", {"Keras-2.3.1-py3.6.egg-info": "Name: Keras\nVersion: 2.3.1\n"})
    assert machine.collect(PYTHONPATH=tmp_path / "first").packages == {"keras": "2.3.1", "torch": "2.0"}


def test_wsl_keeps_the_driver_where_only_its_cache_may_look(machine):
    folder = install(machine.root / "usr/lib/wsl/lib", {"libcuda.so.1": library(), "libcuda.so": library()})
    machine.cache(folder / "libcuda.so.1")
    software = machine.collect()
    assert named(software, "libcuda.so.1").loaded.source == "system"
    assert named(software, "libcuda.so").loaded is None
    assert named(software, "libcuda.so").spare.path == str(folder / "libcuda.so")


@pytest.mark.parametrize(
    ("version", "flagged", "expected"),
    [("2.4.1", False, "12.1.1"), ("2.10.1", True, "12.2.2"), ("2.18.0", False, "12.2.2"), ("2.18.0", True, "12.3.3")],
)
def test_each_tensorflow_finds_ptxas_in_its_own_order(machine, tmp_path, version, flagged, expected):
    machine.tensorflow(version)
    ptxas(machine.root / "usr/local/cuda", "12.1.1")
    ptxas(tmp_path / "on-path", "12.2.2")
    ptxas(tmp_path / "a folder", "12.3.3")
    program(tmp_path / "broken/ptxas", "exit 1")
    flags = f"--xla_dump_to=x --xla_gpu_cuda_data_dir='{tmp_path}/a folder'" * flagged
    (found,) = machine.collect(PATH=f"{tmp_path}/broken:{tmp_path}/on-path/bin", XLA_FLAGS=flags).toolchains
    assert found.ptxas.version == expected


def test_a_new_xla_passes_over_a_ptxas_before_11_8(machine, tmp_path):
    machine.tensorflow()
    ptxas(tmp_path, "11.5.119")
    ptxas(machine.site / "nvidia/cuda_nvcc", "12.5.82")
    assert machine.collect(PATH=tmp_path / "bin").toolchains[0].ptxas.version == "12.5.82"


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_the_remedies_for_a_toolkit_that_xla_does_not_search_make_it_found(machine, tmp_path, framework):
    getattr(machine, framework)()
    ptxas(install(machine.root / "usr/local/cuda-12.9", {LIBDEVICE: ""}), "12.9.86")
    ptxas(machine.root / "usr/local/cuda-13.0", "13.0.88")
    ptxas(tmp_path, "12.1.66")
    for code, path in {"libdevice-not-found": "", "ptxas-missing": "", "ptxas-too-old": tmp_path / "bin"}.items():
        remedy = advice(machine.collect(PATH=path), (12, 0))[code].remedy
        changes = remedy.variables | remedy.search_paths
        assert "cuda-12.9" in "".join(changes.values())
        assert code not in advice(machine.collect(**{"PATH": path} | changes), (12, 0))


@pytest.mark.parametrize(
    ("keras", "config", "variables", "backend"),
    [
        ("3.6.0", None, {}, "tensorflow"),
        ("3.6.0", '{"backend": "jax"}', {"KERAS_BACKEND": ""}, "jax"),
        ("3.6.0", '{"backend": "jax"}', {"KERAS_BACKEND": "torch"}, "torch"),
        ("3.6.0", '{"backend": "jax"}', {"KERAS_HOME": "~/elsewhere"}, "numpy"),
        ("3.6.0", '{"backend": ', {}, "tensorflow"),
        ("2.15.0", '{"backend": "jax"}', {}, "tensorflow"),
    ],
)
def test_the_backend_is_the_one_that_keras_would_choose(machine, tmp_path, keras, config, variables, backend):
    install(machine.site, metadata("keras", keras) | metadata("tensorflow-cpu", "2.15.0"))
    install(
        tmp_path, {"elsewhere/keras.json": '{"backend": "numpy"}'} | ({".keras/keras.json": config} if config else {})
    )
    assert machine.collect(**variables).backend == backend


def test_only_listed_variables_are_kept_and_any_bytes_can_be_stored(machine):
    software = machine.collect(CUDA_VISIBLE_DEVICES="0", CUDA_TOKEN="secret", LD_LIBRARY_PATH="/caf\udce9")
    assert software.variables == {"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": "/caf?"}
    assert b"secret" not in msgspec.json.encode(software)


def test_every_variable_that_is_read_is_watched(machine):
    class Noting(dict):
        def get(self, name, default=None):
            read.add(name)
            return super().get(name, default)

    read = set()
    machine.tensorflow()
    machine.jax()
    install(machine.site, metadata("keras", "3.16.0"))
    collect.collect_software(str(machine.prefix / "bin/python"), Noting(machine.environment), Checks(), machine.root)
    assert {"KERAS_HOME", "CUDA_ROOT"} < read <= set(VARIABLES)


@pytest.mark.parametrize(
    "path",
    [
        ".keras/keras.json",
        "on-path/ptxas",
        f"libraries/{CUDNN}",
        "root/etc/ld.so.cache",
        f"root/usr/local/cuda/{LIBDEVICE}",
        f"root/usr/local/cuda-12.5/lib64/{CUDNN}",
        f".local/lib/python3.{sys.version_info.minor}/site-packages/keras.py",
    ],
)
def test_a_file_that_would_change_the_result_is_watched_before_it_exists(machine, tmp_path, path):
    machine.tensorflow()
    install(machine.site, metadata("keras", "3.16.0"))
    software = machine.collect(PATH=tmp_path / "on-path", LD_LIBRARY_PATH=f"{tmp_path}/libraries:")
    before = stamps(software)
    install(tmp_path, {"notes.txt": ""})
    assert stamps(software) == before
    install(tmp_path, {path: ""})
    assert stamps(software) != before


def test_unreadable_builds_stop_nothing_else_and_are_not_taken_for_cpu_builds(machine):
    machine.tensorflow(asker=library()[:100])
    software = machine.collect()
    assert machine.checks.unchecked.pop().check == "the frameworks' builds"
    assert (software.packages, software.backend) == ({"tensorflow": "2.18.0"}, "tensorflow")
    assert advice(software) == {}


def test_a_tool_that_hangs_is_reported_and_stops_nothing_else(machine, tmp_path, monkeypatch):
    machine.tensorflow()
    program(tmp_path / "bin/ptxas", "/bin/sleep 600")
    interpreter = collect.inspect_interpreter(str(machine.prefix / "bin/python"), {})
    monkeypatch.setattr(collect, "inspect_interpreter", lambda *_: interpreter)
    monkeypatch.setattr(surroundings, "SECONDS", 0.1)
    software = machine.collect(PATH=tmp_path / "bin")
    assert "ptxas gave no answer" in machine.checks.unchecked.pop().detail
    assert software.libraries and not software.toolchains


def test_an_interpreter_may_talk_at_its_start(machine):
    install(machine.site, {"greeting.pth": "import sys; sys.stdout.buffer.write(b'\\xff hello')\n"})
    assert machine.collect().python


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        (None, "can't run .*No such file"),
        ("echo 'unknown option' >&2; exit 2", r"didn't answer as Python does \(unknown option\)"),
        ("echo 42", r"didn't answer as Python does \(exit status 0\)"),
        ('printf \'\\ninterpreter facts: ((2, 7, 18), "", "", [], None)\\n\'', "is Python 2.7.18"),
    ],
)
def test_what_is_no_recent_python_is_refused(tmp_path, commands, message):
    if commands:
        program(tmp_path / "python", commands)
    with pytest.raises(ValueError, match=message):
        collect.collect_software(str(tmp_path / "python"), {}, Checks())
