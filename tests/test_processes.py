"""Thread counts follow the process's limits, and on macOS LightGBM stays out of a process that can load PyTorch."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import loky
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kinrec
from kinrec import KinrecError
from kinrec.data.sources.synthetic import generate_shop
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.utils import processes


@pytest.fixture
def large_host(monkeypatch):
    """A container with a quota of 4 CPUs, on a host with 64."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 4)
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    monkeypatch.setattr(processes, "get_cpu_quota", processes.get_cpu_quota.__wrapped__)
    for name in "OMP_NUM_THREADS", "POLARS_MAX_THREADS":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("value", "expected"), [(None, 4), ("2", 2), (" 3,1", 3), ("16", 4), ("", 4), ("0", 4), ("-1", 4), ("many", 4)]
)
def test_the_default_thread_count_follows_the_quota_and_omp_num_threads(large_host, monkeypatch, value, expected):
    if value is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert resolve_thread_count(None) == expected


@pytest.mark.parametrize("polars_threads", [1, 64])
def test_polars_max_threads_does_not_change_the_default_thread_count(large_host, monkeypatch, polars_threads):
    monkeypatch.setenv("POLARS_MAX_THREADS", str(polars_threads))
    monkeypatch.setattr(pl, "thread_pool_size", lambda: polars_threads)
    assert resolve_thread_count(None) == 4


def test_an_explicit_thread_count_is_limited_only_by_the_cpus(large_host, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [resolve_thread_count(threads) for threads in (1, 8, 100)] == [1, 8, 64]
    with pytest.raises(KinrecError, match="threads must be"):
        resolve_thread_count(0)


@pytest.mark.parametrize(
    ("platform", "has_torch", "expected"), [("darwin", True, True), ("darwin", False, False), ("linux", True, False)]
)
def test_the_openmp_conflict_needs_macos_and_an_installed_torch(monkeypatch, platform, has_torch, expected):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(processes, "find_spec", lambda name: object() if has_torch else None)
    assert processes.has_openmp_conflict() == expected


def test_without_a_conflict_the_function_runs_in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "has_openmp_conflict", lambda: False)
    assert processes.run_isolated_from_torch(os.getpid) == os.getpid()


UNGUARDED_SCRIPT = """
import sys, types
from kinrec.utils import processes

sys.modules["torch"] = types.ModuleType("torch")
processes.has_openmp_conflict = lambda: True

def list_libraries():
    sys.modules["lightgbm"] = types.ModuleType("lightgbm")
    return sorted({"torch", "lightgbm"} & set(sys.modules))

print(processes.run_isolated_from_torch(list_libraries), "lightgbm" in sys.modules)
"""


def test_the_subprocess_neither_inherits_torch_nor_reruns_an_unguarded_script(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("['lightgbm'] False\n", "")


def test_errors_propagate_and_a_killed_subprocess_is_replaced(monkeypatch):
    monkeypatch.setattr(processes, "has_openmp_conflict", lambda: True)
    process_id = processes.run_isolated_from_torch(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        processes.run_isolated_from_torch(int, "text")
    assert processes.run_isolated_from_torch(os.getpid) == process_id != os.getpid()
    with pytest.raises(KinrecError, match="was terminated"):
        processes.run_isolated_from_torch(signal.raise_signal, signal.SIGTERM)
    assert processes.run_isolated_from_torch(os.getpid) not in (process_id, os.getpid())


def test_on_macos_auto_trains_the_same_trees_without_importing_lightgbm(monkeypatch):
    shop = generate_shop(1500)
    data, settings = kinrec.load(shop.purchases.filter(domain="books")), {"factors": 8, "folds": 1, "max_trees": 5}
    expected = kinrec.fit(data, "auto", **settings).recommend(k=3)

    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform="darwin", modules=sys.modules))
    monkeypatch.setitem(sys.modules, "lightgbm", None)  # Importing it in this process now raises ImportError.
    assert_frame_equal(kinrec.fit(data, "auto", **settings).recommend(k=3), expected, check_exact=True)
    assert processes.run_isolated_from_torch(lambda: {"torch", "lightgbm"} & set(sys.modules)) == {"lightgbm"}
