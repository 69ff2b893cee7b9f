"""Where the workers of a query get their model and put their results. They run in this process."""

import shutil
import stat
from contextlib import nullcontext

import polars as pl
import pytest
from cluster_support import PicklingWorkers
from fitted_models import BOOKS, get_fitted_model
from polars.testing import assert_frame_equal

import kinrec
from kinrec.data.output import stage_part, write_parts


@pytest.fixture
def workers(monkeypatch, tmp_path):
    workers = PicklingWorkers()
    monkeypatch.setattr("kinrec.api.queries.distribution.connect_workers", lambda *_: nullcontext(workers))
    monkeypatch.chdir(tmp_path)
    get_fitted_model("ials").save("model")
    return workers


def count_model_copies(workers):
    return sum(b"ModelSnapshot" in function for function in workers.functions)


def test_workers_map_the_model_file_and_write_private_parts(workers, tmp_path):
    titles = {"books": BOOKS.select("item", title=pl.col("item").str.to_uppercase()).unique()}
    model, options = kinrec.open("model").with_titles(titles), {"history": {"books": BOOKS.head(3)}, "k": 3}
    batches = model.stream(cluster="local", **options)
    batches.write("lists")
    assert_frame_equal(pl.read_parquet("lists"), model.recommend(**options), check_exact=True)
    assert (count_model_copies(workers), list(batches)) == (0, [])
    assert [isinstance(result, pl.DataFrame) for result in workers.results] == [False] * 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("lists/*")} == {0o600}
    assert stat.S_IMODE((tmp_path / "lists").stat().st_mode) == 0o700
    assert not list(tmp_path.glob("*.tmp"))


def test_an_updated_model_is_sent_to_the_workers(workers):
    model = kinrec.open("model").update(forget=["red-0"])
    assert_frame_equal(model.recommend(cluster="local"), model.recommend(), check_exact=True)
    assert count_model_copies(workers) == 1


def test_a_model_file_that_is_replaced_mid_query_changes_no_list(workers):
    batches = kinrec.open("model", memory_map=True).stream(cluster="local")
    first_frame = next(batches)
    get_fitted_model("popular").save("model")
    batches.write("lists")
    expected = get_fitted_model("ials").recommend()
    assert_frame_equal(pl.concat([first_frame, pl.read_parquet("lists")]), expected, check_exact=True)
    assert count_model_copies(workers) == 1


def test_a_mapped_file_that_is_overwritten_is_an_error(workers, tmp_path):
    batches = kinrec.open("model", memory_map=True).stream(cluster="local")
    get_fitted_model("popular").save("other")
    shutil.copyfile("other", "model")
    with pytest.raises(kinrec.KinrecError, match="overwritten in place"):
        batches.write("lists")
    assert not (tmp_path / "lists").exists()


def test_each_part_is_written_once_whether_it_is_staged_twice_or_not_at_all(tmp_path):
    def generate_parts(staging_directory):
        stage_part(staging_directory, BOOKS[:10])
        yield stage_part(staging_directory, BOOKS[:10])
        yield stage_part(tmp_path / "unmounted", BOOKS[10:])

    write_parts(generate_parts, tmp_path / "lists")
    assert_frame_equal(pl.read_parquet(tmp_path / "lists"), BOOKS)
    assert list(tmp_path.iterdir()) == [tmp_path / "lists"]
