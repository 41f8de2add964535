"""Whatever its bytes, a build gives a sound result or a clear error, in little memory."""

import random
import tracemalloc
import zipfile
from collections import Counter

import msgspec
import pytest
import zstandard
from binaries import LZ4, PTX, ZSTD, entry, fatbin, install, library, metadata, ptx, sass, torch, wheel

from surefit.doctor.builds.build import Build
from surefit.doctor.builds.read import UnreadableBuildError, installed_builds, wheel_build
from surefit.doctor.rules.builds import RULES
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import Software

CASES = 300
MOST_BYTES = 4 << 20
CODE = fatbin(sass("75"), ptx("80", packing=LZ4, padding=300)) + fatbin(ptx("90a", packing=ZSTD), ptx("70"))
IMAGE = library(CODE, rodata=CODE, needed=["libcudart.so.13"], runpath="$ORIGIN/../../nvidia", soname="libx.so")
FILES = torch(IMAGE) | metadata("torch", "2.14.1", "nvidia-cudnn-cu13==9.24.0.43")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, width = rng.randrange(len(data) + 1), rng.choice([2, 4, 8])
        match rng.choice(["flip", "flip", "size", "size", "size", "cut", "splice"]):
            case "flip":
                data[at : at + 1] = rng.randbytes(1)
            case "size":
                most = 256**width - 1
                at -= at % width
                data[at : at + width] = rng.choice([0, 1, most, most // 2, most // 2 + 1]).to_bytes(width, "little")
            case "cut":
                del data[at:]
            case "splice":
                data[at:at] = data[rng.randrange(len(data) + 1) :][:100]
    return bytes(data)


def outcome(read):
    tracemalloc.start()
    try:
        builds = read()
    except UnreadableBuildError as error:
        assert "; " in str(error), "it gives no fix"
        return "refused"
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < MOST_BYTES
    # A snapshot that holds it must load again, and the rules must cope.
    assert msgspec.json.decode(msgspec.json.encode(builds), type=tuple[Build, ...]) == builds
    snapshot = Snapshot(software=Software(builds=builds), assumed_capability=(8, 6))
    assert all(advice.finding.fix for rule in RULES for advice in rule(snapshot))
    return "read"


def test_a_mutated_library(tmp_path):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(CASES):
        install(tmp_path, torch(mutated(IMAGE, rng)))
        outcomes[outcome(lambda: installed_builds([tmp_path]))] += 1
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 10


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_mutated_wheel(tmp_path, compression):
    rng, outcomes = random.Random(1), Counter()
    path = wheel(tmp_path / "x.whl", FILES, compression)
    whole = path.read_bytes()
    for _ in range(CASES):
        path.write_bytes(mutated(whole, rng))
        outcomes[outcome(lambda: (wheel_build(path),))] += 1
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 40


def test_mutated_declarations(tmp_path):
    rng, outcomes = random.Random(2), Counter()
    for _ in range(CASES):
        files = {name: mutated(text.encode(), rng) if isinstance(text, str) else text for name, text in FILES.items()}
        wheel(tmp_path / "x.whl", files)
        outcomes[outcome(lambda: (wheel_build(tmp_path / "x.whl"),))] += 1
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 10


def zstd_bomb():
    packer = zstandard.ZstdCompressor(level=1).compressobj()
    return b"".join(packer.compress(bytes(1 << 20)) for _ in range(100)) + packer.flush()


def lz4_bomb():
    return b"\x1fx\x01\x00" + b"\xff" * 400_000 + b"\x00"


@pytest.mark.parametrize(("packing", "bomb"), [(ZSTD, zstd_bomb), (LZ4, lz4_bomb)])
def test_a_bomb_in_a_fatbin_is_not_set_off(tmp_path, packing, bomb):
    install(tmp_path, torch(library(fatbin(entry(PTX, "80", bomb(), flags=packing, unpacked=1 << 60)))))
    assert outcome(lambda: installed_builds([tmp_path])) == "read"


def test_a_large_library_is_not_held_in_memory(tmp_path):
    files = FILES | torch(library(CODE, rodata=bytes(3 * MOST_BYTES)))
    wheel(tmp_path / "x.whl", files)
    assert outcome(lambda: (wheel_build(tmp_path / "x.whl"),)) == "read"
