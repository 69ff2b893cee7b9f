"""Arrays and a JSON manifest in one safetensors file, with a checksum. Reading one never executes code."""

import json
import mmap
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from kinrec.utils.arrays import Tensors
from kinrec.utils.errors import KinrecError, ModelFileError
from kinrec.utils.files import replace_atomically

#: A safetensors file starts with the length of its JSON header, as a little-endian integer of this size.
HEADER_LENGTH_BYTES = 8
#: NumPy's dtype for each safetensors dtype.
DTYPES = {"BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)
}


def write_tensor_file(path: Path, metadata_key: str, manifest: dict[str, Any], arrays: Tensors) -> None:
    """Write `arrays` atomically, with `manifest` in the header under `metadata_key`, which identifies the file type."""
    manifest_json = json.dumps(manifest)
    tensors = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    tensors["checksum"] = _compute_checksum_tensor(manifest_json, tensors)
    with replace_atomically(path) as temporary_path:
        try:
            safetensors.numpy.save_file(tensors, temporary_path, {metadata_key: manifest_json})
        except safetensors.SafetensorError as error:
            raise KinrecError(f"Cannot write {path}: {str(error).rpartition('error: ')[2]}.") from error


def read_tensor_file(
    path: Path, metadata_key: str, file_type: str, max_version: int, *, memory_map: bool = False
) -> tuple[dict[str, Any], Tensors]:
    """Return the manifest and the arrays of a file, after verifying its checksum.

    Args:
        metadata_key: The header key of the manifest.
        file_type: What error messages call the file, such as "model".
        max_version: The highest `version` of the manifest that the caller can read.
        memory_map: Return writable, aligned views of one copy-on-write mapping, whose pages processes share. The file
            may then be replaced by a rename, but overwriting it in place changes the arrays or kills the process with
            SIGBUS. Windows cannot replace a mapped file at all, so there the arrays are always read into memory.
    """
    read_file = _map_file if memory_map and sys.platform != "win32" else _read_file
    try:
        manifest_json, tensors = read_file(path, metadata_key)
        manifest = json.loads(manifest_json)
        is_newer = manifest["version"] > max_version
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not a kinrec {file_type}, or it is damaged.") from error
    if is_newer:
        raise ModelFileError(
            f"{path} was saved by a newer kinrec, in format {manifest['version']}. "
            f"This version reads up to format {max_version}: upgrade kinrec."
        )
    if not np.array_equal(tensors.pop("checksum", ()), _compute_checksum_tensor(manifest_json, tensors)):
        raise ModelFileError(f"{path} is damaged: its checksum does not match. Copy it again, or fit again.")
    return manifest, tensors


def has_metadata_key(path: Path, metadata_key: str) -> bool:
    try:
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            return metadata_key in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def compute_checksum(text: str, tensors: Tensors) -> int:
    """Return the CRC-32 of `text` and of the name, dtype, shape and contents of each tensor."""
    checksum = zlib.crc32(text.encode())
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(array.ravel().data, zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum))
    return checksum


def _compute_checksum_tensor(manifest_json: str, tensors: Tensors) -> NDArray[np.uint32]:
    return np.array([compute_checksum(manifest_json, tensors)], np.uint32)


def _read_file(path: Path, metadata_key: str) -> tuple[str, Tensors]:
    """Return the manifest's JSON and copies of the tensors. Those of a dtype that NumPy lacks are omitted."""
    path.open("rb").close()  # safetensors does not report why a file cannot be opened.
    # With the default backend, a file that is truncated during the read would kill the process.
    with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
        manifest_json = file.metadata()[metadata_key]
        names = [name for name in file.offset_keys() if file.get_slice(name).get_dtype() in DTYPES]
        return manifest_json, {name: file.get_tensor(name) for name in names}


def _map_file(path: Path, metadata_key: str) -> tuple[str, Tensors]:
    """Like `_read_file`, but with views of a mapping. safetensors' own NumPy API always copies."""
    with path.open("rb") as file:
        contents = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    header_end = HEADER_LENGTH_BYTES + int.from_bytes(contents[:HEADER_LENGTH_BYTES].tobytes(), "little")
    if header_end > len(contents):
        raise ValueError("The header length exceeds the file size.")
    header = json.loads(contents[HEADER_LENGTH_BYTES:header_end].tobytes())
    manifest_json, tensors = header.pop("__metadata__")[metadata_key], {}
    for name, entry in header.items():
        if entry["dtype"] in DTYPES:
            # Not a view of one array of the whole file: SciPy copies a view that is much smaller than its base.
            view = np.frombuffer(contents[header_end:][slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
            tensors[name] = np.require(view.reshape(entry["shape"]), requirements="A")
    return manifest_json, tensors
