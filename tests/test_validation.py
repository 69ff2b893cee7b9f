from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from synthetic_data import build_table, generate_purchases

import kinrec
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import TRAIN, VALID, drop_unusable_timestamps, split_holdout
from kinrec.scoring import Factors, FactorScorer
from kinrec.training.metrics import compute_ndcg
from kinrec.training.validation import ValidationSet
from kinrec.utils.arrays import compute_hit_mask, count_row_entries

START_TIME = 1_700_000_000


def generate_events(seed):
    """Return 600 events in two domains, with distinct, increasing timestamps and many repeated pairs."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "domain": rng.choice(["books", "films"], 600),
            "user": rng.integers(10, 40, 600),
            "item": rng.integers(100, 112, 600),
            "weight": rng.integers(1, 9, 600),
            "timestamp": START_TIME + np.arange(600),
        }
    )


def list_entries(dataset, matrices):
    """Return {(domain, user id, item id): weight} for one matrix per domain."""
    return {
        (name, dataset.users.ids[int(user)], domain.items.ids[int(item)]): weight
        for (name, domain), matrix in zip(dataset.domains.items(), matrices, strict=True)
        for (user, item), weight in matrix.todok().items()
    }


def sum_weights(events):
    return {
        tuple(pair): weight for *pair, weight in events.group_by("domain", "user", "item").agg(pl.sum("weight")).rows()
    }


@given(seed=st.integers(0, 2**32), fraction=st.floats(0.05, 0.95), max_users=st.integers(1, 40))
def test_random_holdout_partitions_entries_and_leaves_every_user_one(seed, fraction, max_users):
    rng = np.random.default_rng(seed)
    matrix = csr_array((rng.integers(1, 9, (30, 12)) * (rng.random((30, 12)) < 0.2)).astype(np.float32))
    train, [holdout] = split_holdout(InteractionMatrices((matrix,)), max_users, rng, fraction=fraction)
    assert (train.domains[0] + holdout != matrix).nnz == 0
    assert train.domains[0].nnz + holdout.nnz == matrix.nnz
    assert np.array_equal(count_row_entries(train.domains[0]) > 0, count_row_entries(matrix) > 0)
    assert (count_row_entries(holdout) > 0).sum() == min(max_users, (count_row_entries(matrix) > 1).sum())


def test_random_holdout_keeps_repeated_pair_on_one_side():
    events = generate_events(0).drop("timestamp")
    dataset = kinrec.load(events)
    train, holdouts = split_holdout(dataset.interactions, 30, np.random.default_rng(0))
    train_entries, holdout_entries = list_entries(dataset, train.domains), list_entries(dataset, holdouts)
    assert holdout_entries
    assert not train_entries.keys() & holdout_entries.keys()
    assert train_entries | holdout_entries == sum_weights(events)


@pytest.mark.parametrize(("fold", "start", "end"), [(0, 540, 600), (1, 510, 570), (3, 450, 510)])
def test_time_holdout_cuts_events_before_merging_pairs(fold, start, end):
    events = generate_events(fold)
    dataset = kinrec.load(events)
    train, holdouts = split_holdout(dataset.interactions, 5, np.random.default_rng(0), fold)
    expected_train = sum_weights(events[:start])
    assert list_entries(dataset, train.domains) == expected_train
    assert max(times.max() for times in train.timestamps.values()) == START_TIME + start - 1
    assert list_entries(dataset, holdouts).keys() == sum_weights(events[start:end]).keys() - expected_train.keys()


def test_validation_sees_only_earlier_low_ratings_and_targets_none():
    history = [(user, f"item-{(user + offset) % 50}", 5) for user in range(60) for offset in range(26)]
    earlier = [(user, "disliked-early", 1) for user in range(60)] + [
        ("fan", "disliked-early", 5),
        ("fan", "disliked-late", 5),
    ]
    later = [
        (user, item, rating)
        for user in range(60)
        for item, rating in (("new", 5), ("disliked-early", 5), ("disliked-late", 1))
    ]
    rows = [(str(user), item, rating) for user, item, rating in history + earlier + later]
    events = build_table(rows, ("user", "item", "rating")).with_columns(timestamp=START_TIME + pl.int_range(pl.len()))
    dataset = kinrec.load(events)
    validation = ValidationSet.from_interactions(dataset.interactions, seed=0, threads=1)
    item_ids = dataset.domains["items"].items.text
    seen_ids = set(item_ids.gather(validation.queries[0].seen.indices))
    assert set(item_ids.gather(validation.holdouts[0].indices)) == {"new"}
    assert ("disliked-early" in seen_ids, "disliked-late" in seen_ids) == (True, False)


@pytest.mark.parametrize(("latest_item", "keeps_timestamps"), [("new", True), ("item-0", False)])
def test_timestamps_are_unusable_if_latest_events_are_all_repeats(latest_item, keeps_timestamps):
    items = [*(f"item-{index}" for index in range(9)), latest_item]
    rows = [(user, item, START_TIME + day * 86400) for day, item in enumerate(items) for user in range(60)]
    interactions = kinrec.load(build_table(rows, ("user", "item", "timestamp"))).interactions
    assert bool(drop_unusable_timestamps(interactions).timestamps) == keeps_timestamps


@pytest.mark.parametrize(("method", "has_timestamps"), [("time", True), ("random", False), ("leave-one-out", False)])
def test_models_get_timestamps_only_from_a_time_split(method, has_timestamps):
    purchases = generate_purchases("book")
    dataset = kinrec.load(purchases.with_columns(timestamp=START_TIME + np.random.default_rng(0).permutation(400)))
    assert bool(kinrec.Split.of(dataset, method).get_interactions(TRAIN, VALID).timestamps) == has_timestamps


def test_sampled_validation_equals_full_ranking_when_every_item_is_sampled():
    validation = ValidationSet.from_interactions(kinrec.load(generate_purchases("book")).interactions, 0, 1)
    item_scores = np.random.default_rng(0).permutation(24).astype(np.float32)
    scorer = FactorScorer((Factors.from_item_scores(item_scores),))
    expected = validation.compute_user_ndcg(scorer)
    assert replace(validation, negatives=24).compute_user_ndcg(scorer) == pytest.approx(expected)
    assert replace(validation, negatives=3).evaluate_ndcg(scorer) > expected.mean() + 0.1


def test_ndcg_matches_worked_example():
    relevant = csr_array(np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1]]))
    hit_mask = compute_hit_mask(np.array([[0, 1], [0, 1], [0, -1]]), relevant)
    # Row 0 has more relevant items than k, row 1 has one of two at position 2, and the padding of row 2 is no hit.
    expected = [1, 0.63093 / 1.63093, 0]
    assert compute_ndcg(hit_mask, count_row_entries(relevant), 2) == pytest.approx(expected, abs=1e-5)
