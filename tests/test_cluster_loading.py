"""A sharded load equals a local one. The workers run in this process."""

import errno
from contextlib import nullcontext
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cluster_support import PicklingWorkers, assert_equal_datasets, is_mapped

import kinrec
from kinrec.data.shards import event_files, parquet, summaries

ROW_COUNT = 600


@pytest.fixture(autouse=True)
def workers(monkeypatch, tmp_path):
    workers = PicklingWorkers()
    monkeypatch.setattr("kinrec.training.cluster.connect_workers", lambda *_: nullcontext(workers))
    monkeypatch.setattr("kinrec.data.time_scale.MEDIAN_SAMPLE_SIZE", 250)
    monkeypatch.setattr("kinrec.data.blocks.BLOCK_SIZE", 200)
    monkeypatch.setattr(summaries, "USER_STRIDE", 7)
    for name, value in {"MIN_SHARD_ROWS": 250, "MIN_PIECE_ROWS": 1, "SAMPLE_SIZE": 30}.items():
        monkeypatch.setattr(parquet, name, value)
    monkeypatch.chdir(tmp_path)
    return workers


def generate_events(seed=0, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    columns = {
        "user": rng.integers(60, size=row_count),
        "item": 1000 + (80 * rng.random(row_count) ** 3).astype(int),
        "timestamp": 1_700_000_000 + 3600 * rng.integers(500, size=row_count),
        "event": rng.choice(["view", "purchase", "refund", "impression"], row_count),
        "session": rng.integers(100, size=row_count),
        "rating": rng.integers(1, 6, row_count),
        "domain": rng.choice(["books", "films", "games"], row_count, p=[0.6, 0.35, 0.05]),
    }
    return pl.DataFrame(columns)


def write_parts(directory, *frames):
    Path(directory).mkdir(parents=True)
    for index, frame in enumerate(frames):
        frame.write_parquet(f"{directory}/{index}.parquet")
    return directory


def load_both_ways(*arguments, **options):
    sharded = kinrec.load(*arguments, cluster="local", **options)
    assert_equal_datasets(sharded, kinrec.load(*arguments, **options))
    return sharded


def test_overlapping_files_with_every_role_and_missing_text_ids(workers):
    events = generate_events().with_columns(
        pl.when(pl.int_range(pl.len()) % 9 > 0)
        .then(pl.format("user {}", "user"))
        .otherwise(pl.lit("NULL"))
        .alias("user"),
        pl.format("item {}", "item").alias("item"),
        pl.format("session {}", "session").alias("session"),
    )
    directory = write_parts("events", events[:400], events.clear(), events[300:])
    data = load_both_ways(directory, event={"purchase": 1}, seen_event="purchase")
    assert all(is_mapped(events.items) and is_mapped(events.pairs.matrix.data) for events in data.events.domains)
    assert data.notes["events left out because an earlier file or the model has them"] > 80
    assert len(workers.results) == 9  # Two passes over 3 shards, and 3 ranges of users.


def test_tables_with_other_columns_and_id_types_and_a_repeated_file():
    events, pairs = generate_events(), generate_events(1).select("user", "item")
    rare_weights = pairs.with_columns(weight=pl.when(user=35).then(0.1).when(user=20).then(2).otherwise(1))
    tables = {
        "books": [
            write_parts("timed", events.select("user", "item", "timestamp", "event")),
            write_parts("untimed", pairs[:100], rare_weights[:0].drop("weight"), pairs[:100].reverse()),
            write_parts("untyped", events.select("user", "item", "timestamp").filter(pl.col("user") == 3)),
        ],
        "films": write_parts("weighted", rare_weights.with_columns(pl.col("user").cast(pl.String))),
    }
    assert is_mapped(load_both_ways(tables).events.domains[1].weights)


def test_links_and_attributes_add_ids_to_the_mapped_events():
    events = generate_events().drop("domain")
    links = pl.DataFrame({"source": [1, 2, 70], "target": [2, 3, 1]})
    items = pl.DataFrame({"item": range(990, 1070), "price": np.arange(80.0)})
    users = pl.DataFrame({"user": range(30, 100), "age": range(70)})
    data = load_both_ways(write_parts("events", events), links, items=items, user_features=users)
    assert is_mapped(data.events.domains[0].items)


def test_distinct_pairs_share_their_arrays_with_the_matrix():
    pairs = generate_events().select("user", "item", weight="rating").unique(["user", "item"], maintain_order=True)
    write_parts("events/domain=books", pairs)
    [events] = load_both_ways("events").events.domains
    assert events.pairs.matrix.indices is events.items
    assert events.pairs.matrix.data is events.weights


def test_findings_count_the_rows_and_ids_of_whole_tables():
    pairs = generate_events().select("user", "item")
    incomplete = pairs.with_columns(pl.when(pl.int_range(pl.len()) < 200).then("item"))
    padded = pairs.with_columns(pl.format("000{}", "user").alias("user"))
    days = [write_parts(f"day-{day}", generate_events(day, 10).select("user", "item")) for day in range(1, 10)]
    data = load_both_ways([write_parts("incomplete", incomplete), write_parts("padded", padded), *days])
    assert "400 of 600 rows are left out" in data.findings[0].text
    assert "zeros" in data.findings[1].text


def test_scaled_down_rating_counts_give_the_same_scale(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_RATINGS", 300)
    ratings = generate_events().select(
        "user", "item", rating=pl.when(pl.int_range(pl.len()) == 500).then(99).otherwise("rating")
    )
    assert load_both_ways(write_parts("ratings", ratings)).events.feedback_rule.get_threshold("items") == 2.5


@pytest.mark.parametrize("available_bytes", [0, 10**9])
def test_an_invalid_cell_is_reported_with_its_file_and_row(available_bytes, monkeypatch):
    monkeypatch.setattr(summaries, "get_available_memory", lambda: available_bytes)
    events = generate_events().with_columns(pl.col("rating").cast(pl.String))
    write_parts("events", events[:50], events.with_columns(events["rating"].clone().scatter(420, "five")))
    with pytest.raises(kinrec.KinrecError, match=r"^events/1.parquet, row 421, column 'rating': 'five' is not a"):
        kinrec.load("events", cluster="local")


def test_events_without_a_positive_pair_are_an_error_with_their_counts():
    write_parts("events", generate_events().select("user", "item", event=pl.lit("impression")))
    with pytest.raises(kinrec.KinrecError, match=r"none of its 600 events leaves a positive pair.* skip: 600"):
        kinrec.load("events", cluster="local")


def test_a_full_temporary_directory_is_an_error(monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(event_files.ColumnFile, "append", fail_to_write)
    with pytest.raises(kinrec.KinrecError, match="No space left on device"):
        kinrec.load(write_parts("events", generate_events()[:50]), cluster="local")


def test_the_caller_reads_what_shards_would_parse_otherwise(caplog):
    events = generate_events().select("user", "item")
    events.write_csv("events.csv")
    days = [f"{datetime(2024, 1, 1) + timedelta(days=row // 30):%d/%m/%Y}" for row in range(ROW_COUNT)]
    ambiguous_dates = write_parts("dates", events.with_columns(date=pl.Series(days)))
    for tables in "events.csv", events:
        assert not is_mapped(load_both_ways(tables).events.domains[0].items)
    assert not caplog.text
    assert not is_mapped(load_both_ways(ambiguous_dates).events.domains[0].items)
    assert "Set --dates" in caplog.text
    weights = pl.Series("weight", ["1.500"] * (ROW_COUNT - 1) + ["2,5"])
    assert not is_mapped(load_both_ways(write_parts("marks", events.with_columns(weights))).events.domains[0].items)
    assert "other formats than the first rows" in caplog.text


def test_the_caller_reads_files_that_a_worker_lacks(monkeypatch, caplog):
    def scatter_without_files(self, function, shards, piece_count):
        Path("events").rename("unmounted")
        try:
            return list(self.map(function, shards))
        finally:
            Path("unmounted").rename("events")

    monkeypatch.setattr(PicklingWorkers, "scatter", scatter_without_files)
    load_both_ways(write_parts("events", generate_events()))
    assert "A worker lacks" in caplog.text
