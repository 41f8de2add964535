import errno
import os
import shutil
import subprocess
import sys
import zipfile

import msgspec
import pytest
from binaries import LTO, LZ4, ZSTD, entry, fatbin, install, library, metadata, ptx, sass, tensorflow, torch, wheel

from surefit.doctor.builds.build import Build, Fatbins
from surefit.doctor.builds.elf import parse_elf
from surefit.doctor.builds.fatbin import lz4_head
from surefit.doctor.builds.read import CpuOnlyWheelError, UnreadableBuildError, installed_builds, wheel_build

AMPERE = fatbin(sass("80"))


@pytest.fixture
def read(tmp_path):
    """The one build in these files, which must read the same installed and as a wheel."""

    def read(files):
        files = files if any("METADATA" in name for name in files) else files | metadata("torch", "2.14.1")
        (build,) = installed_builds([install(tmp_path / "site", files)])
        assert wheel_build(wheel(tmp_path / "x.whl", files)) == build
        assert msgspec.json.decode(msgspec.json.encode(build), type=Build) == build
        return build

    return read


def targets(build):
    return [(fatbins.count, fatbins.sass, fatbins.ptx) for fatbins in build.fatbins]


def test_fatbins_are_counted_by_their_targets_in_any_order(read):
    usual = fatbin(sass("100"), ptx("90"), sass("75")) + fatbin(sass("75", header_size=112), sass("100"), ptx("90"))
    build = read(torch(library(fatbin(sass("103f"), sass("90a")) + usual)))
    assert targets(build) == [(2, ("75", "100"), ("90",)), (1, ("90a", "103f"), ())]


def test_constants_are_searched_and_the_linker_s_input_is_not(read):
    lookalike = fatbin(b"not an entry" * 8)
    image = library(AMPERE, rodata=b"text" + lookalike + fatbin(sass("60")) + AMPERE[:9], relocatable=fatbin(ptx("70")))
    assert targets(read(torch(image))) == [(1, ("80",), ()), (1, ("60",), ())]


def test_a_fatbin_without_kernels_is_not_counted(read):
    assert targets(read(torch(library(fatbin() + fatbin(entry(LTO, "80", b"ir")) + AMPERE)))) == [(1, ("80",), ())]


@pytest.mark.parametrize("packing", [None, LZ4, ZSTD])
@pytest.mark.parametrize("padding", [0, 100_000])
def test_the_text_of_ptx_overrules_its_header(read, packing, padding):
    (fatbins,) = read(torch(library(fatbin(ptx("90", says="90a", packing=packing, padding=padding))))).fatbins
    assert (fatbins.ptx, fatbins.ptx_isa, fatbins.has_zstd) == (("90a",), (8, 3), packing == ZSTD)
    assert padding < fatbins.ptx_bytes < padding + 64


@pytest.mark.parametrize("size", [1, 4, 30, 300, 1000])
def test_lz4_stops_anywhere(size):
    text = b"ab" * 200 + b"the end"
    block = b"\x2fab\x02\x00\xff\x7c" + b"\x70the end"
    assert lz4_head(block, range(len(block)), size) == text[:size]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_a_library_from_a_real_linker(tmp_path):
    link = "-Wl,-soname,libx.so.1,--no-as-needed,-rpath,$ORIGIN/a:/b"
    command = ["g++", "-shared", "-x", "c++", "-", link, "-o", tmp_path / "x.so"]
    subprocess.run(command, input=b'extern const char text[] = "a constant";', check=True)
    image = (tmp_path / "x.so").read_bytes()
    elf = parse_elf(image)
    assert (elf.soname, elf.search_paths[-2:]) == ("libx.so.1", ("$ORIGIN/a", "/b"))
    assert "libc.so.6" in elf.needed
    assert image.index(b"a constant") in elf.sections[".rodata"]


def test_tensorflow_1_lies_under_data_in_its_wheel(tmp_path):
    files = tensorflow(AMPERE, info="is_cuda_build = True", CUDA="10.0", CUDA_LIB="10.0", CUDNN="7")
    files = {f"tensorflow_gpu-1.14.0.data/purelib/{name}": content for name, content in files.items()}
    build = wheel_build(wheel(tmp_path / "x.whl", files | metadata("tensorflow-gpu", "1.14.0")))
    maths = [f"libcu{name}.so.10.0" for name in ("blas", "dart", "fft", "rand", "solver", "sparse")]
    libraries = tuple(sorted([*maths, "libcudnn.so.7"]))
    assert build == Build("tensorflow", "tensorflow-gpu", "1.14.0", "10.0", "7", libraries, (Fatbins(1, ("80",)),))


def test_tensorflow_2_1_lies_in_tensorflow_core(read):
    core = tensorflow(AMPERE, info="is_cuda_build = True", package="tensorflow_core", CUDA="10.1", CUDA_LIB="10")
    build = read(core | {"tensorflow/__init__.py": ""} | metadata("tensorflow", "2.1.0"))
    assert {"libcudart.so.10.1", "libcublas.so.10"} < set(build.libraries)
    assert targets(build) == [(1, ("80",), ())]


def test_a_new_tensorflow_names_each_library_s_own_version(read):
    macros = {"CUDA": "12.5.1", "CUDART": "12", "CUPTI": "12", "CURAND": "10", "CUFFT": "11", "CUDNN": "9"}
    requirement = "nvidia-cudnn-cu12<10.0,>=9.10.2.21; extra == 'and-cuda'"
    build = read(tensorflow(AMPERE, **macros) | metadata("tensorflow", "2.22.0", requirement))
    assert (build.cuda, build.cudnn) == ("12.5", "9.10")
    assert build.libraries == ("libcudart.so.12", "libcudnn.so.9", "libcufft.so.11")


def test_torch_links_its_libraries(read):
    needed = ["libcudart.so.13", "libcusparseLt.so.0", "libcuda.so.1", "libcurl.so.4", "libc10.so"]
    runpath = "$ORIGIN/../../nvidia/cu13/lib:/home/builder/lib:$ORIGIN:${ORIGIN}/..:$ORIGIN/../../_solib_local/x"
    files = torch(library(AMPERE, needed=needed, runpath=runpath, rpath="$ORIGIN/../../ignored"))
    build = read(files | {"torch/lib/libcudart.so.13": library()})
    assert (build.cuda, build.libraries) == ("13.0", ("libcudart.so.13", "libcusparseLt.so.0"))


def test_copies_of_a_library_count_once(read):
    image = library(AMPERE, soname="libtorch_cuda.so")
    assert targets(read(torch(image) | {"torch/lib/libtorch_cuda.so.2.1": image})) == [(1, ("80",), ())]


def test_jax_s_two_distributions_make_one_build(tmp_path):
    signed = fatbin(sass("80", b"Cuda compilation tools, release 12.9, V12.9.86"))
    runtime = {"jax_plugins/xla_cuda12/__init__.py": "", "jax_plugins/xla_cuda12/xla_cuda_plugin.so": library(signed)}
    kernels = {"jax_cuda12_plugin/version.py": "", "jax_cuda12_plugin/_prng.so": library(AMPERE)}
    kernels |= metadata("jax-cuda12-plugin", "0.10.2", "nvidia-cudnn-cu12<10.0,>=9.8")
    runtime |= metadata("jax-cuda12-pjrt", "0.10.2") | {"jaxlib/version.py": ""}
    (build,) = installed_builds([install(tmp_path / "a", kernels), install(tmp_path / "b", runtime)])
    assert (build.distribution, build.cuda, build.cudnn) == ("jax-cuda12-pjrt", "12.9", "9.8")
    assert {"libcudnn.so.9", "libcufft.so.11"} < set(build.libraries)
    assert targets(build) == [(2, ("80",), ())]


def test_an_old_jaxlib_has_cuda_built_in(read):
    files = {
        "jaxlib/version.py": "",
        "jaxlib/cuda/_prng.so": library(AMPERE),
        "jaxlib/xla_extension.so": library(AMPERE),
    }
    assert targets(read(files | metadata("jaxlib", "0.4.13+cuda12.cudnn89"))) == [(2, ("80",), ())]


def test_the_first_folder_wins_even_with_a_cpu_build(tmp_path):
    gpu = install(tmp_path / "gpu", torch(library(AMPERE)))
    cpu = install(tmp_path / "cpu", torch(b"never read", cuda=None) | tensorflow(b"", info="is_cuda_build = False"))
    left_behind = install(tmp_path / "left", {"torch/lib/__pycache__/x.pyc": ""})
    assert installed_builds([cpu, gpu]) == ()
    assert len(installed_builds([tmp_path / "python311.zip", left_behind, gpu, cpu])) == 1


def test_the_last_installed_distribution_names_the_files(tmp_path):
    old = metadata("tensorflow", "1.15.0")
    others = metadata("tensorflow-gpu", "1.14.0") | metadata("tensorflow-estimator", "2.0")
    install(tmp_path, tensorflow(AMPERE) | old | others)
    os.utime(tmp_path / next(iter(old)), (0, 0))
    assert [(build.distribution, build.version) for build in installed_builds([tmp_path])] == [
        ("tensorflow-gpu", "1.14.0")
    ]


@pytest.mark.parametrize(
    ("record", "version"),
    [("torch-2.1-py3.9.egg-info/PKG-INFO", "2.1"), ("torch-2.1-py3.9.egg-info", "2.1"), ("other", "unknown")],
)
def test_conda_keeps_libraries_outside_the_package(tmp_path, record, version):
    files = torch(library(needed=["libtorch_gpu.so"], rpath="$ORIGIN/../../../.."))
    site = install(tmp_path / "lib/python3.9/site-packages", files | {record: "Name: torch\nVersion: 2.1"})
    install(tmp_path / "lib", {"libtorch_gpu.so": library(AMPERE, needed=["libcudnn.so.8", "libtorch_gpu.so"])})
    (build,) = installed_builds([site])
    assert (build.version, build.libraries) == (version, ("libcudnn.so.8",))
    assert targets(build) == [(1, ("80",), ())]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>", "isn't a 64-bit Linux library"),
        (library(AMPERE)[:-1], "table of sections should end at byte"),
        (library(AMPERE[:-8]), "cut short"),
        (library(fatbin(entry(1, "90", b"\x0fxxxx", flags=LZ4, unpacked=99))), "doesn't unpack"),
        (library(fatbin(entry(1, "90", b"not zstd", flags=ZSTD, unpacked=99))), "doesn't unpack"),
    ],
    ids=["empty", "text", "truncated", "fatbin", "lz4", "zstd"],
)
def test_a_damaged_library_is_named(tmp_path, image, cause):
    files = torch(image) | metadata("torch", "2.14.1")
    with pytest.raises(
        UnreadableBuildError, match=rf"^torch/lib/libtorch_cuda.so is damaged: .*{cause}.*reinstall torch"
    ):
        installed_builds([install(tmp_path, files)])
    with pytest.raises(UnreadableBuildError, match=rf"in x.whl, torch/lib/libtorch_cuda.so .*{cause}.*download"):
        wheel_build(wheel(tmp_path / "x.whl", files))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "isn't a wheel: it has no metadata"),
        (metadata("six", "1.16"), "holds no libraries of TensorFlow, JAX or PyTorch; give a Linux wheel"),
        (metadata("torch", "2.1") | {"torch/__init__.py": "", "torch/lib/c10.dll": ""}, "no Linux libraries"),
        (metadata("torch", "2.1") | torch(bytes(1 << 25)), "claim to unpack to 33,55"),
    ],
    ids=["zip", "other", "windows", "bomb"],
)
def test_an_odd_wheel_is_explained(tmp_path, files, message):
    with pytest.raises(UnreadableBuildError, match=message):
        wheel_build(wheel(tmp_path / "x.whl", files))


def test_a_cpu_wheel_is_told_from_a_broken_one(tmp_path):
    files = tensorflow(b"", info="[('is_cuda_build', False)]") | metadata("tensorflow_cpu", "2.22.0")
    with pytest.raises(CpuOnlyWheelError, match=r"tensorflow-cpu 2.22.0 holds no code for NVIDIA GPUs.*and-cuda"):
        wheel_build(wheel(tmp_path / "x.whl", files))


def test_a_file_that_is_no_whole_wheel_is_explained(tmp_path):
    files = torch(library(AMPERE)) | metadata("torch", "2.1")
    whole = wheel(tmp_path / "whole.whl", files).read_bytes()
    install(tmp_path, {"half.whl": whole[: len(whole) // 2], "page.whl": "<html>"})
    wheel(tmp_path / "bzip2.whl", files, zipfile.ZIP_BZIP2)
    os.mkfifo(tmp_path / "pipe.whl")
    messages = {
        "half.whl": "is truncated or damaged .*download it again",
        "page.whl": "isn't a wheel: it is no zip archive",
        "bzip2.whl": "packed as no wheel is",
        "pipe.whl": "isn't a regular file",
        "missing.whl": "No such file.*check the path",
    }
    for name, message in messages.items():
        with pytest.raises(UnreadableBuildError, match=f"{name}.*{message}"):
            wheel_build(tmp_path / name)


def test_a_full_disk_is_not_blamed_on_the_wheel(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = wheel(tmp_path / "x.whl", torch(library(AMPERE)) | metadata("torch", "2.1"))
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(UnreadableBuildError, match=r"No space left.*set TMPDIR"):
        wheel_build(path)


def test_the_rules_import_no_parser():
    program = "import sys, surefit.doctor.rules.builds; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "surefit.doctor.builds.coverage" in modules
    assert not {"zstandard", "surefit.doctor.builds.elf", "surefit.doctor.builds.read"} & set(modules)
