"""Approximate retrieval from a large catalog, alone and as a stage of `auto`."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array
from synthetic_data import fit_quickly, generate_purchases

import kinrec
from kinrec.models.auto import model as auto_model
from kinrec.scoring.candidates.cluster_index import ClusterIndex
from kinrec.scoring.candidates.ials import IALSCandidates
from kinrec.scoring.default_stages import LARGE_DATA_SETTINGS
from kinrec.scoring.factors import Factors

USER_COUNT, ITEM_COUNT, COUNT = 40, 4000, 10
RNG = np.random.default_rng(0)
TOPICS = RNG.normal(size=(30, 16))


def generate_embeddings(count):
    directions = TOPICS[RNG.integers(len(TOPICS), size=count)] + 0.4 * RNG.normal(size=(count, 16))
    return (directions * RNG.lognormal(0, 0.5, (count, 1))).astype(np.float32)


FACTORS = Factors(generate_embeddings(USER_COUNT), generate_embeddings(ITEM_COUNT), np.zeros(ITEM_COUNT, np.float32))
SCORES = FACTORS.users @ FACTORS.items.T
INDEX = ClusterIndex.from_embeddings(FACTORS.items)


def select_items(seen_mask, allowed_mask=None, scan_count=300, rows=slice(None)):
    seen = csr_array(seen_mask[rows], dtype=np.float32)
    return INDEX.select_items(FACTORS, FACTORS.users[rows], seen, allowed_mask, COUNT, scan_count)


def compute_recall(items, eligible_mask):
    best_items = np.argsort(np.where(eligible_mask, -SCORES, np.inf))[:, :COUNT]
    return (best_items[:, :, None] == items[:, None]).any(axis=2).mean()


def test_a_short_scan_finds_most_of_the_best_items_in_any_batch():
    seen_mask = np.zeros(SCORES.shape, bool)
    items = select_items(seen_mask)
    assert compute_recall(items, ~seen_mask) > 0.9 > compute_recall(select_items(seen_mask, scan_count=10), ~seen_mask)
    for row in range(3):
        assert set(select_items(seen_mask, rows=[row])[0]) == set(items[row])


@pytest.mark.parametrize("seen_fraction", [0, 0.5])
def test_filtered_and_seen_items_do_not_count_as_scanned(seen_fraction):
    seen_mask, allowed_mask = np.quantile(SCORES, 1 - seen_fraction) < SCORES, np.arange(ITEM_COUNT) % 20 == 0
    assert compute_recall(select_items(seen_mask, allowed_mask), allowed_mask & ~seen_mask) == 1
    items = select_items(seen_mask)
    assert (items >= 0).all()
    assert not np.take_along_axis(seen_mask, items, axis=1).any()


def test_zero_embeddings_are_indexed():
    assert sorted(ClusterIndex.from_embeddings(np.zeros((50, 4), np.float32)).items) == list(range(50))


def test_the_index_and_settings_of_large_data_are_saved_and_follow_updates(monkeypatch, tmp_path):
    monkeypatch.setattr(auto_model, "LARGE_EMBEDDING_COUNT", 0)
    monkeypatch.setitem(LARGE_DATA_SETTINGS, IALSCandidates, {"max_exact_items": 10})
    model = fit_quickly(kinrec.load(generate_purchases("book")), "auto", folds=1, max_trees=0)
    model.save(tmp_path / "model.kinrec")
    opened = kinrec.open(tmp_path / "model.kinrec", memory_map=True)
    assert_frame_equal(opened.recommend(), model.recommend())
    assert_frame_equal(opened.recommend("red-1"), model.recommend().filter(user="red-1"))

    updated = opened.update(pl.DataFrame({"user": ["red-1", "red-2"], "item": "a new book"}))
    assert "a new book" in updated.recommend("red-3", k=30)["item"]
    for recommender, item_count in (opened, 24), (updated, 25):
        stages = recommender._snapshot.scorer.stage_set.stages_by_name
        assert sorted(stages["ials"].cluster_indexes[0].items) == list(range(item_count))
        assert (stages["knn"].scorer.config.neighbours, stages["knn"].scorer.max_row_entries) == (50, 256)
