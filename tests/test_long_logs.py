"""What only long inputs reach: blocks, batches, encoded text, the training window and the cheaper large model."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import rankdata

import kinrec
from kinrec.data import blocks
from kinrec.data.encoded_text import ENCODED_TEXT, encode_text
from kinrec.data.event_window import select_latest_events
from kinrec.data.readers import binary
from kinrec.models.auto import cost_reduction
from kinrec.models.auto import model as auto_model
from kinrec.models.auto.rolling_folds import RollingFolds
from kinrec.scoring.time_decay import compute_ages
from kinrec.utils.serialization import serialize

START_TIME, CLUSTER_COUNT = 1_700_000_000, 8
SMALL_FIT = {"factors": 8, "folds": 1, "max_trees": 0, "progress": False}


def generate_events(count, seed=0):
    """A user's items have the user's remainder by CLUSTER_COUNT."""
    rng = np.random.default_rng(seed)
    users = rng.integers(count // 12, size=count)
    items = users % CLUSTER_COUNT + CLUSTER_COUNT * rng.integers(25, size=count)
    return pl.DataFrame({"user": users, "item": items, "timestamp": START_TIME + 600 * np.arange(count)})


def compute_cluster_precision(recommendations):
    return (recommendations["user"] % CLUSTER_COUNT == recommendations["item"] % CLUSTER_COUNT).mean()


def get_max_row_entries(model):
    return model.snapshot.scorer.stage_set.stages_by_name["knn"].scorer.max_row_entries


def test_blocks_and_batches_do_not_change_a_dataset(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    events = generate_events(3000).with_columns(
        user=pl.format(" user {}", "user"),
        item=pl.when(pl.col("item") > 2).then(pl.col("item").cast(pl.String)),
        timestamp=pl.from_epoch(pl.col("timestamp") // 40_000 * 40_000).cast(pl.String),
        event=pl.Series(rng.choice(["view", "purchase", "remove_from_cart", "impression"], 3000)),
        session=pl.Series(rng.choice(["a", "b", "NULL"], 3000)),
    )
    events[:2000].write_parquet(tmp_path / "first.parquet")
    events[1500:].write_parquet(tmp_path / "second.parquet")
    expected = kinrec.load(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 64)
    monkeypatch.setattr(binary, "BATCH_ROWS", 700)
    actual = kinrec.load(tmp_path)
    assert actual.summary() == expected.summary()
    assert len(actual.events) == events["item"].count()
    np.testing.assert_equal(serialize(actual.interactions), serialize(expected.interactions))


def test_an_error_in_a_later_batch_names_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "BATCH_ROWS", 2)
    table = pl.DataFrame({"user": [*"abab"], "item": [*"xyzx"], "date": [*["2024-01-31"] * 3, "never"]})
    table.write_parquet(tmp_path / "log.parquet")
    with pytest.raises(kinrec.KinrecError, match="row 4, column 'date': 'never'"):
        kinrec.load(tmp_path / "log.parquet")


def test_colliding_hashes_do_not_merge_ids(monkeypatch):
    column = pl.Series(["a", "b", None, "a", "c", "b"])
    monkeypatch.setattr(pl.Series, "hash", lambda self: pl.zeros(len(self), pl.UInt64, eager=True))
    assert encode_text(column).dtype == ENCODED_TEXT
    assert encode_text(column).to_list() == column.to_list()


@pytest.mark.parametrize("scale", [1, 1e-7, 1e12])
def test_ages_are_the_fractions_of_later_times(scale):
    times = START_TIME + scale * np.random.default_rng(0).integers(3000, size=5000).astype(float)
    times[:3] = -np.inf, -1e18, -np.inf
    np.testing.assert_array_equal(compute_ages(times), 1 - rankdata(times, "max") / len(times))


def test_the_window_cuts_only_the_largest_timed_domain():
    tables = {"large": generate_events(3000), "small": generate_events(400), "untimed": generate_events(2000)[:, :2]}
    interactions = kinrec.load(tables).interactions
    large, small, untimed = select_latest_events(interactions, 1400).event_log.domains
    assert (len(large), len(small), len(untimed)) == (pytest.approx(1000, abs=1), 400, 2000)
    assert large.times.max() == tables["large"]["timestamp"].max()
    assert select_latest_events(interactions, 3400) is interactions


def test_the_folds_of_a_window_have_whole_histories_up_to_the_cutoff():
    events = generate_events(12_000)
    data = kinrec.load(events)
    folds = RollingFolds.from_interactions(select_latest_events(data.interactions, 6000), data.interactions, 1)
    [fold] = folds.generate_folds(np.random.default_rng(0), threads=1)
    query = fold.known_user_queries[0].query
    is_history = pl.col("user").is_in(data.users.ids[query.users].implode()) & (
        pl.col("timestamp") <= folds.windows[0].cutoff
    )
    assert len(query.fresh_interactions.event_log) == len(events.filter(is_history)) > 0
    assert len(fold.train.event_log) < 6000


def test_a_windowed_model_uses_whole_histories(tmp_path):
    events = generate_events(12_000)
    old_users = list(range(16))
    events = events.filter((pl.col("user") > max(old_users)) | (pl.int_range(pl.len()) < 5000))
    model = kinrec.fit(kinrec.load(events), max_events=6000, **SMALL_FIT)
    assert f"of {len(events):,} events" in model.summary()
    recommendations = model.recommend(old_users)
    assert compute_cluster_precision(recommendations) > 0.9
    assert recommendations.join(events, on=["user", "item"]).is_empty()

    model.save(tmp_path / "model.kinrec")
    assert_frame_equal(kinrec.open(tmp_path / "model.kinrec").recommend(old_users), recommendations)
    new_event = recommendations[:1].select("user", "item", timestamp=events["timestamp"].max() + 1)
    updated = model.update(new_event).recommend(old_users)
    assert compute_cluster_precision(updated) > 0.9
    assert updated.join(pl.concat([events, new_event], how="vertical_relaxed"), on=["user", "item"]).is_empty()


def test_a_large_model_is_reduced_only_as_far_as_validation_allows(monkeypatch):
    monkeypatch.setattr(auto_model, "LARGE_EMBEDDING_COUNT", 0)
    monkeypatch.setattr(cost_reduction, "MIN_QUERY_COUNT", 100)
    data, settings = kinrec.load(generate_events(4000)[:, :2]), {"folds": 1, "max_trees": 0, "progress": False}
    monkeypatch.setattr(cost_reduction, "MAX_NDCG_LOSS", 0.1)
    model = kinrec.fit(data, **settings)
    assert model.training.chosen["factors"] == 128
    assert auto_model.REDUCED_COST_NOTE in model.summary()
    assert get_max_row_entries(model) == 64
    assert compute_cluster_precision(model.recommend()) > 0.9
    monkeypatch.setattr(cost_reduction, "MAX_NDCG_LOSS", -0.5)
    assert get_max_row_entries(kinrec.fit(data, factors=8, **settings)) == 256
