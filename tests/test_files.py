"""Atomic writes, file permissions, and tensor files."""

import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

from kinrec.utils import files
from kinrec.utils.errors import KinrecError, ModelFileError
from kinrec.utils.tensor_files import read_tensor_file, write_tensor_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX permissions and symbolic links")

ARRAYS = {
    "mask": np.array([True, False, True]),
    "bytes": np.arange(5, dtype=np.uint8),
    "halves": np.arange(3, dtype=np.float16),
    "embeddings": np.arange(6, dtype=np.float32).reshape(2, 3),
    "indices": np.arange(3, dtype=np.int64),
    "empty": np.empty((0, 4), np.float64),
    "scalar": np.array(7, np.int32),
}


@pytest.fixture(autouse=True)
def _permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_tensors(path):
    write_tensor_file(path, "test", {"version": 1}, ARRAYS)


def write_directory(path):
    with files.create_directory_atomically(path) as directory:
        (directory / "part").write_text("rows")


def test_new_files_and_directories_are_private(tmp_path):
    files.write_text(tmp_path / "text", "rows")
    write_tensors(tmp_path / "tensors")
    write_directory(tmp_path / "parts")
    files.make_directory(tmp_path / "export")
    modes = {path.name: get_mode(path) for path in tmp_path.rglob("*")}
    assert modes == {"text": 0o600, "tensors": 0o600, "part": 0o600, "parts": 0o700, "export": 0o700}


@pytest.mark.parametrize(("create", "write"), [(Path.touch, write_tensors), (Path.mkdir, write_directory)])
def test_replacement_keeps_mode_and_owner(tmp_path, create, write):
    create(path := tmp_path / "output")
    path.chmod(0o750)
    os.utime(path, (0, 0))
    owner = (1234, 5678) if os.geteuid() == 0 else (path.stat().st_uid, path.stat().st_gid)
    os.chown(path, *owner)
    write(path)
    assert (get_mode(path), path.stat().st_uid, path.stat().st_gid) == (0o750, *owner)
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("write", [write_tensors, write_directory])
def test_output_and_then_its_directory_are_synced(tmp_path, write, monkeypatch):
    path, syncs = tmp_path / "output", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.append((os.fstat(descriptor).st_ino, path.exists())))
    write(path)
    assert syncs[-2:] == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("name", ["loop", "loop/output"])
@pytest.mark.parametrize(
    "write", [files.check_writable, files.check_new_directory, files.make_directory, write_tensors, write_directory]
)
def test_symbolic_link_loop_raises_kinrec_error(tmp_path, write, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(KinrecError, match=r"Cannot write .*symbolic links"):
        write(tmp_path / name)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_library_error_on_full_disk_names_the_full_disk(tmp_path):
    def fail_like_polars():
        with files.replace_atomically(tmp_path / "lists.parquet") as temporary_path:
            temporary_path.with_name("probe").symlink_to("/dev/full")
            raise RuntimeError("Invalid thrift: transport error")

    with pytest.raises(KinrecError, match=r"lists\.parquet: No space left on device"):
        fail_like_polars()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("memory_map", [False, True])
def test_tensors_round_trip_as_writable_aligned_arrays(tmp_path, memory_map):
    write_tensors(path := tmp_path / "tensors")
    contents = path.read_bytes()
    manifest, tensors = read_tensor_file(path, "test", "model", 1, memory_map=memory_map)
    assert (manifest, tensors.keys()) == ({"version": 1}, ARRAYS.keys())
    for name, array in tensors.items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
        assert array.flags.carray  # Aligned, writable and C-contiguous.
        array[...] = 0
    assert path.read_bytes() == contents


def test_mapped_tensors_share_one_mapping_and_survive_replacement(tmp_path):
    write_tensors(path := tmp_path / "tensors")
    _, tensors = read_tensor_file(path, "test", "model", 1, memory_map=True)
    files.write_text(path, "replaced")
    assert len({id(array.base.base.obj) for array in tensors.values()}) == 1
    np.testing.assert_array_equal(tensors["embeddings"], ARRAYS["embeddings"])


@pytest.mark.parametrize("memory_map", [False, True])
def test_truncated_or_corrupted_tensor_file_is_rejected(tmp_path, memory_map):
    write_tensors(path := tmp_path / "tensors")
    contents = path.read_bytes()
    for offset in range(0, len(contents), 7):
        for damaged in contents[:offset], contents[:offset] + bytes([contents[offset] ^ 0x80]) + contents[offset + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ModelFileError, match="damaged"):
                read_tensor_file(path, "test", "model", 1, memory_map=memory_map)
