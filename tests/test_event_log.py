"""The event log, its views, and its time scale."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table, generate_purchases

import kinrec
from kinrec.utils.serialization import serialize

START_TIME = 1_700_000_000
TIMED_COLUMNS = "user", "item", "timestamp"


def generate_events(row_count=600):
    """Many events share their pair and their time."""
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "user": rng.integers(12, size=row_count),
            "item": 100 + rng.geometric(0.15, size=row_count),
            "event": rng.choice(["view", "purchase", "refund", "dislike"], row_count, p=[0.5, 0.3, 0.1, 0.1]),
            "quantity": rng.integers(1, 4, row_count),
            "timestamp": START_TIME + rng.integers(20, size=row_count),
            "session": rng.choice(["s1", "s2", "s3"], row_count),
        }
    )


def assert_same_arrays(actual, expected):
    actual_arrays, expected_arrays = serialize(actual)[1], serialize(expected)[1]
    assert actual_arrays.keys() == expected_arrays.keys()
    for name, array in expected_arrays.items():
        np.testing.assert_array_equal(actual_arrays[name], array, name)


def test_saved_model_keeps_every_event_with_its_columns(tmp_path):
    rows = generate_events()
    kinrec.fit(kinrec.load(rows), "popular").save(tmp_path / "model")
    snapshot = kinrec.open(tmp_path / "model")._snapshot
    [events] = snapshot.events.domains
    item_ids = pl.concat([snapshot.items["items"].text, events.unlisted_ids]).cast(pl.Int64)
    stored = pl.DataFrame(
        {
            "user": snapshot.users.ids.gather(events.users),
            "item": item_ids.gather(events.items),
            "event": np.array(snapshot.events.type_names)[events.types],
            "quantity": events.weights,
            "timestamp": events.times,
            "session": events.sessions,
        }
    )
    assert_frame_equal(stored.drop("session"), rows.drop("session"), check_row_order=False, check_dtypes=False)
    assert sorted(stored["session"].unique_counts()) == sorted(rows["session"].unique_counts())


@pytest.mark.parametrize("dropped_columns", [[], ["timestamp"], ["timestamp", "event", "session"]])
def test_row_order_does_not_change_the_log(dropped_columns):
    rows = generate_events().drop(dropped_columns)
    assert_same_arrays(
        kinrec.load(rows.sample(fraction=1, shuffle=True, seed=1)).interactions, kinrec.load(rows).interactions
    )


def test_log_of_distinct_pairs_adds_no_arrays_to_the_matrices():
    interactions = kinrec.load(generate_purchases("book").with_columns(timestamp=pl.int_range(pl.len()))).interactions
    sizes = [
        sum(array.nbytes for array in serialize(root)[1].values())
        for root in (interactions, replace(interactions, events=None))
    ]
    assert sizes[0] == sizes[1]


def test_as_of_equals_loading_only_the_earlier_events():
    rows, cutoff = generate_events(), START_TIME + 9
    data, expected = kinrec.load(rows), kinrec.load(rows.filter(pl.col("timestamp") <= cutoff))
    assert_frame_equal(replace(data, events=data.events.as_of(cutoff)).to_frame(), expected.to_frame())
    assert data.interactions.as_of(cutoff).domains[0].sum() == expected.interactions.domains[0].sum()
    filtered = data.filter_events({"items": data.events.domains[0].times <= cutoff})
    assert_same_arrays(filtered.events.domains, expected.events.domains)


def test_chronological_updates_give_the_log_of_one_load():
    rows = generate_events().with_columns(pl.col("quantity").cast(pl.Float64))
    is_early = pl.col("timestamp") < START_TIME + 8
    updated = kinrec.fit(kinrec.load(rows.filter(is_early)), "popular").update(rows.filter(~is_early))
    assert_same_arrays(updated._snapshot.events.domains, kinrec.load(rows).events.domains)


def test_format_1_model_has_one_event_per_pair_and_ignores_events_that_it_has_merged():
    model = kinrec.open(Path(__file__).with_name("released") / "format-1" / "knn-timed.kinrec")
    interactions = model._snapshot.interactions
    for events, matrix in zip(model._snapshot.events.domains, interactions.domains, strict=True):
        assert np.count_nonzero(events.feedback > 0) == matrix.nnz
    history = model.history("u90")
    earlier_rows = history.with_columns(pl.col("timestamp") - 60, weight=1)
    assert_frame_equal(model.update(earlier_rows).history("u90"), history)


def test_times_of_an_update_are_converted_to_the_scale_of_the_fit():
    rows = build_table(
        [("a", "x", 1000), ("a", "y", START_TIME * 1000), ("b", "y", START_TIME * 1000 + 1000)], TIMED_COLUMNS
    )
    model = kinrec.fit(kinrec.load(rows), "popular")
    for timestamp in (START_TIME + 5) * 1000, START_TIME + 5, "2024-01-01":
        assert model.update(build_table([("a", "z", timestamp)], TIMED_COLUMNS)).history("a")["item"].to_list() == list(
            "zyx"
        )
    with pytest.raises(kinrec.KinrecError, match="ordinal times such as 17"):
        model.update(build_table([("a", "z", 17)], TIMED_COLUMNS))


@pytest.mark.parametrize(("has_time_column", "expected_order"), [(True, "yxz"), (False, "zyx")])
def test_missing_times_follow_one_rule_in_load_and_update(has_time_column, expected_order):
    rows = build_table([("a", "x", START_TIME), ("a", "y", START_TIME + 1), ("b", "x", START_TIME + 2)], TIMED_COLUMNS)
    undated = pl.DataFrame([("a", "z", None)], rows.schema, orient="row").drop([] if has_time_column else "timestamp")
    loaded = kinrec.fit(kinrec.load([rows, undated]), "popular").history("a")
    assert_frame_equal(kinrec.fit(kinrec.load(rows), "popular").update(undated).history("a"), loaded)
    assert "".join(loaded["item"]) == expected_order


def test_update_with_times_for_a_model_without_them_warns_and_counts_once(caplog):
    model, rows = (
        kinrec.fit(kinrec.load(build_table([("a", "x")])), "popular"),
        build_table([("b", "x", START_TIME)], TIMED_COLUMNS),
    )
    assert model.update(rows).update(rows).history("b")["weight"].to_list() == [1]
    assert "fitted without times" in caplog.text
