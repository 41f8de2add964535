"""One checkpoint file: a zip of a JSON manifest and the raw bytes of its arrays. The zip's CRCs are the checksums."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # it teaches NumPy the names of bfloat16 and the 8-bit floats
import numpy as np
import xxhash

from surefit.protocol.checkpoints import private
from surefit.state.values import Tree

FORMAT = 2
_MANIFEST = "manifest.json"
_ARRAY = "$array"


class OtherFormatError(Exception):
    """The file is whole, and a later release wrote it."""


def write(path: Path, partial: Path, content: Tree) -> None:
    """Writes a checkpoint. `path` appears whole or not at all, even if the power fails."""
    try:
        partial.unlink(missing_ok=True)  # one that a killed run has left would keep its mode
        with open(partial, "xb", opener=private) as file:
            with zipfile.ZipFile(file, "w") as archive:
                _fill(archive, content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _fill(archive: zipfile.ZipFile, content: Tree) -> None:
    written = set()

    def add_array(array: Any) -> Tree:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        name = xxhash.xxh3_128_hexdigest(data)  # so that equal arrays, such as the best weights, are stored once
        if name not in written:
            written.add(name)
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(data)
        return {_ARRAY: name, "dtype": str(array.dtype), "shape": array.shape}

    archive.writestr(_MANIFEST, json.dumps({**content, "format": FORMAT}, default=add_array))


def read_manifest(path: Path) -> Tree:
    with zipfile.ZipFile(path) as archive:
        return dict(json.loads(archive.read(_MANIFEST)))


def read(path: Path) -> Tree:
    with zipfile.ZipFile(path) as archive:

        def load_array(fields: Tree) -> Any:
            if _ARRAY not in fields:
                return fields
            return np.frombuffer(archive.read(fields[_ARRAY]), np.dtype(fields["dtype"])).reshape(fields["shape"])

        manifest = archive.read(_MANIFEST)
        if (found := json.loads(manifest)["format"]) not in (1, FORMAT):
            raise OtherFormatError(f"it has format {found}, and this Surefit reads formats up to {FORMAT}")
        content: Tree = json.loads(manifest, object_hook=load_array)
    return content
