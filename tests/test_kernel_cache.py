"""The cache of compiled kernels follows every kernel source, and recovers from corrupt files."""

import runpy
import shutil
from importlib.resources import files

import numba
import pytest

from kinrec.kernels import cache
from kinrec.kernels.runtime import compile_kernel


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the kernel sources, which `compute_source_hash` then reads."""
    for package in "kernels", "utils":
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(str(files(f"kinrec.{package}")), tmp_path / package, ignore=ignore)
    monkeypatch.setattr(cache, "files", lambda package: tmp_path / package.removeprefix("kinrec."))
    monkeypatch.setattr(cache, "compute_source_hash", cache.compute_source_hash.__wrapped__)
    return tmp_path


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Define a kernel anew, as a new process would, and return its result and whether it came from the cache.

    The kernel inlines `offset`, which stands for a constant or a subroutine of another file.
    """
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "kernel.py"
    path.write_text("def add_offset(value):\n    return value + OFFSET\n")

    def run(offset=1):
        kernel = compile_kernel(runpy.run_path(str(path), {"OFFSET": offset}, "kinrec.kernels")["add_offset"])
        return kernel(1), bool(kernel.stats.cache_hits)

    return run


def test_editing_any_kernel_source_changes_the_hash(sources):
    paths, hashes = [*(sources / "kernels").glob("*.py"), sources / "utils/arrays.py"], {cache.compute_source_hash()}
    for path in paths:
        path.write_bytes(path.read_bytes() + b"# edited\n")
        hashes.add(cache.compute_source_hash())
    assert len(hashes) == len(paths) + 1 > 10


def test_editing_another_kernel_source_recompiles_a_cached_kernel(sources, run_kernel):
    assert [run_kernel(), run_kernel()] == [(2, False), (2, True)]
    (sources / "kernels/heaps.py").write_text("NO_ITEM = -2\n")
    assert [run_kernel(offset=5), run_kernel(offset=5)] == [(6, False), (6, True)]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"garbage" * 20,
        lambda content: content[:60] + bytes(len(content) - 120) + content[-60:],
        lambda content: content.replace(b"\x7fELF", b"\x7fXXX") if b"\x7fELF" in content else content[1:],
    ],
    ids=["empty", "truncated", "garbage", "zeroed", "damaged machine code"],
)
def test_a_corrupt_index_or_data_file_is_rebuilt(suffix, corrupt, run_kernel, tmp_path):
    run_kernel()
    [path] = (tmp_path / "cache").rglob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [(2, False), (2, True)]


def test_a_data_file_of_older_source_is_rebuilt(sources, run_kernel, tmp_path):
    run_kernel()
    [path] = (tmp_path / "cache").rglob("*.nbc")
    stale_content = path.read_bytes()
    (sources / "kernels/heaps.py").write_text("NO_ITEM = -2\n")
    run_kernel(offset=5)
    path.write_bytes(stale_content)  # As if the process had been killed between writing the index and the data.
    assert run_kernel(offset=5) == (6, False)
