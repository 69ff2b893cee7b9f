"""Inputs above a limit and jobs too large for memory are rejected. Hub users and large user counts are not."""

import gzip

import numpy as np
import polars as pl
import psutil
import pytest
import xlsxwriter
from fitted_models import list_models_with_setting
from synthetic_data import build_table, fit_quickly, generate_follows, generate_purchases, write_file

import kinrec
from kinrec import KinrecError
from kinrec.api.queries.batches import BATCH_ROWS
from kinrec.data.readers import files
from kinrec.utils import cgroups
from kinrec.utils.limits import get_available_memory

V1_MOUNT, V2_MOUNT = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.fixture
def simulate_cgroup(tmp_path, monkeypatch):
    """Return a function that writes the files in which Linux describes a process's cgroup."""

    def write_cgroup_files(membership, mount_root, mount_type, cgroup_files):
        (proc_directory := tmp_path / "proc").mkdir()
        (proc_directory / "cgroup").write_text(f"7:cpu:/other\n{membership}\n")
        (proc_directory / "mountinfo").write_text(f"40 36 0:36 {mount_root} {tmp_path / 'cgroup'} rw - {mount_type}\n")
        for name, contents in cgroup_files.items():
            (path := tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{contents}\n")
        monkeypatch.setattr(cgroups, "PROC_DIRECTORY", proc_directory)

    return write_cgroup_files


@pytest.fixture
def small_container(simulate_cgroup):
    """Leave 200 MB of memory available."""
    simulate_cgroup("0::/", "/", V2_MOUNT, {"memory.max": psutil.Process().memory_info().rss + 200_000_000})


@pytest.fixture(scope="module")
def large_dataset():
    """100,000 users, each with two of 200,000 items."""
    interactions = pl.DataFrame({"user": np.arange(200_000) // 2, "item": np.arange(200_000)})
    return kinrec.load(interactions, build_table([(0, 1)], ("source", "target")))


@pytest.mark.parametrize(
    ("membership", "mount_root", "mount_type", "cgroup_files"),
    [
        ("0::/a/b", "/", V2_MOUNT, {"a/b/memory.max": 900, "a/b/memory.stat": "anon 300\nshmem 100\nfile 400"}),
        ("0::/a/b", "/", V2_MOUNT, {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.stat": "anon 400"}),
        ("4:memory:/a/b", "/", V1_MOUNT, {"a/memory.limit_in_bytes": 900, "a/memory.stat": "total_rss 400"}),
        ("4:memory:/a/b", "/a", V1_MOUNT, {"b/memory.limit_in_bytes": 900, "b/memory.stat": "total_rss 400"}),
        ("4:memory:/a/b", "/a/b", V1_MOUNT, {"memory.stat": "hierarchical_memory_limit 900\ntotal_rss 400"}),
    ],
    ids=["v2-own", "v2-ancestor", "v1-ancestor", "v1-nested-in-container", "v1-outside-container"],
)
def test_available_memory_honors_nested_cgroup_limits(
    simulate_cgroup, membership, mount_root, mount_type, cgroup_files
):
    simulate_cgroup(membership, mount_root, mount_type, cgroup_files)
    assert get_available_memory() == 500


@pytest.mark.parametrize("variant", ["daso preset=paper batch_size=100000", "cal candidates=0 batch_size=100000"])
def test_oversized_fit_is_rejected_with_memory_estimate(large_dataset, variant):
    with pytest.raises(
        KinrecError, match=r"100,000 users and 200,000 items needs about 4\d\d\.\d GB of memory.*batch_size"
    ):
        kinrec.fit(large_dataset, variant)


@pytest.mark.parametrize(
    ("model_name", "setting"),
    [(model_name, setting) for setting in ("dim", "factors") for model_name in list_models_with_setting(setting)],
)
def test_memory_estimate_includes_embeddings(large_dataset, model_name, setting, small_container):
    with pytest.raises(KinrecError, match="GB of memory"):
        kinrec.fit(large_dataset, model_name, **{setting: 4096})


@pytest.mark.parametrize("variant", ["daso preset=paper", "cal preset=paper"])
def test_paper_preset_is_rejected_on_oversized_catalog(large_dataset, variant, small_container):
    with pytest.raises(KinrecError, match="GB of memory"):
        kinrec.compare(large_dataset, [variant], k=1)


def test_dimension_above_limit_is_rejected():
    with pytest.raises(KinrecError, match="4096"):
        kinrec.DASO(dim=10**9)


def test_huge_k_is_rejected_for_all_users_but_allowed_for_one(large_dataset):
    model = kinrec.fit(large_dataset, "popular")
    with pytest.raises(KinrecError, match=r"20,000,000,000 rows, about 1,280\.0 GB"):
        model.stream(k=10**12)
    assert len(model.recommend(0, k=10**12)) == 199_998
    with pytest.raises(KinrecError, match="GB of memory"):
        kinrec.compare(large_dataset, ["popular"], k=10**9)


def test_stream_works_when_one_data_frame_exceeds_memory(large_dataset, small_container):
    model = kinrec.fit(large_dataset, "popular")
    with pytest.raises(KinrecError, match=r"5,000,000 rows needs about 0\.32 GB.*stream"):
        model.recommend(k=50)
    batch_sizes = [len(batch) for batch in model.stream(k=50)]
    assert sum(batch_sizes) == 5_000_000
    assert max(batch_sizes) <= BATCH_ROWS + 50


def test_compressed_file_is_rejected_before_full_decompression(tmp_path, small_container, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 10**7)
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"a,x\n" * 10**6) * 2500)
    with pytest.raises(KinrecError, match=r"rows\.csv\.gz needs about"):
        kinrec.load(tmp_path / "rows.csv.gz")


def test_files_too_large_for_memory_are_rejected_before_reading(tmp_path, small_container):
    with (tmp_path / "rows.csv").open("wb") as file:
        file.truncate(10**10)
    pl.select(user=pl.repeat(1, 10**7, dtype=pl.Int8), item=True).write_parquet(tmp_path / "rows.parquet")
    for name in "rows.csv", "rows.parquet":
        with pytest.raises(KinrecError, match=f"{name} needs about"):
            kinrec.load(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\na," + "x" * 10_001, "row 2, column 'item'.*10,000 bytes"),
        ("user,item" + ",x" * 10_000 + "\na,b", "10,002 .*, but the limit is 10,000"),
        ("user,item,domain\n" + "".join(f"a,x,{index}\n" for index in range(1001)), "1,001 domains.*--column domain="),
    ],
    ids=["id", "columns", "domains"],
)
def test_input_above_documented_limit_is_rejected(tmp_path, text, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(write_file(tmp_path, text))


@pytest.mark.parametrize("model_name", ["auto", "ials", "knn", "daso", "cal"])
def test_user_with_100_000_interactions_gets_recommendations(model_name):
    """Work that is quadratic in the length of a history would take 10^10 steps."""
    bot_interactions = pl.select(user=pl.lit("bot"), item=pl.int_range(100_000).cast(pl.String))
    neural_settings = {"epochs": 1, "ials": {"alpha": 5, "regularization": 5, "link_weight": 1}}
    dataset = kinrec.load([generate_purchases("book"), bot_interactions], generate_follows())
    model = fit_quickly(dataset, model_name, **neural_settings if model_name in ("daso", "cal") else {})
    recommendations = model.recommend(["bot", "red-0"], k=3)
    assert recommendations["item"].str.contains("book").to_list() == [True] * 6


def test_user_with_million_followers_and_the_followers_get_recommendations():
    followers = pl.select(source=pl.int_range(10**6).cast(pl.String), target=pl.lit("red-0"))
    dataset = kinrec.load(generate_purchases("book"), pl.concat([generate_follows(), followers]))
    recommendations = kinrec.fit(dataset, factors=4, folds=1).recommend(["red-0", "999999"], k=3)
    assert recommendations["basis"].to_list() == ["history"] * 3 + ["friends"] * 3
    assert recommendations["item"].str.starts_with("red").all()


def test_workbook_with_distant_cell_is_rejected_unless_the_cell_is_empty(tmp_path):
    for name, value in ("formatted", None), ("filled", "stray"):
        with xlsxwriter.Workbook(tmp_path / f"{name}.xlsx") as workbook:
            worksheet = workbook.add_worksheet()
            worksheet.write_column(0, 0, ["user", "ana"])
            worksheet.write_column(0, 1, ["item", "dune"])
            worksheet.write("XFD1048576", value, workbook.add_format({"bold": True}))
    assert len(kinrec.load(tmp_path / "formatted.xlsx").users) == 1
    with pytest.raises(KinrecError, match=r"filled\.xlsx.*549\.8 GB"):
        kinrec.load(tmp_path / "filled.xlsx")
