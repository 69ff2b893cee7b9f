import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from synthetic_data import build_table, generate_follows, generate_purchases

import kinrec
from kinrec.data.dataset import KEY_COLUMNS
from kinrec.data.splits import TRAIN, UNUSED, VALID
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.split import SPLIT_METHODS
from kinrec.evaluation.tasks import REPEAT_NOTE

PURCHASES = pl.concat(
    generate_purchases(domain, seed=len(domain)).with_columns(domain=pl.lit(domain)) for domain in ("book", "movie")
)
TIMED_PURCHASES = PURCHASES.with_columns(timestamp=np.random.default_rng(0).permutation(len(PURCHASES)))
SHOP = kinrec.load(TIMED_PURCHASES, generate_follows())
START_TIME = 1_700_000_000


def get_partition_pairs(split):
    frames = split.get_partition_frame(TRAIN), split.get_partition_frame(VALID), split.test
    return [frame.select(KEY_COLUMNS).cast(pl.String) for frame in frames]


def generate_events(seed, event_count=1000):
    """Return events with distinct, increasing timestamps, in which most pairs repeat."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "domain": rng.choice(["book", "movie"], event_count),
            "user": [f"u{index}" for index in rng.integers(20, size=event_count)],
            "item": [f"i{index}" for index in rng.integers(20, size=event_count)],
            "weight": rng.integers(1, 9, event_count).astype(float),
            "timestamp": START_TIME + np.arange(event_count, dtype=float),
        }
    )


def assert_same_rows(actual, expected):
    assert_frame_equal(actual, expected, check_row_order=False, check_dtypes=False)


@given(st.sampled_from(["random", "leave-one-out", "cold-users"]), st.integers(0, 2**32))
def test_repeated_pair_stays_in_one_partition_unless_split_is_by_time(method, seed):
    repeats = TIMED_PURCHASES[::3].with_columns(pl.col("timestamp") + 1000)
    train, valid, test = get_partition_pairs(
        kinrec.Split.of(kinrec.load(pl.concat([TIMED_PURCHASES, repeats])), method, seed)
    )
    assert sorted(pl.concat([train, valid, test]).rows()) == sorted(PURCHASES.select(KEY_COLUMNS).rows())
    assert len(valid) == len(test) == (160 if method == "leave-one-out" else 80)


@pytest.mark.parametrize(
    ("method", "expected_test_items"),
    [("random", [5, 9, 27]), ("leave-one-out", [2, 4, 7, 10, 14, 16, 18, 21, 26, 28]), ("cold-users", [21, 22, 23])],
)
def test_seed_gives_the_split_of_the_published_results(method, expected_test_items):
    pairs = build_table([(user, 3 * user + offset) for user in range(10) for offset in range(3)])
    assert sorted(kinrec.Split.of(kinrec.load(pairs), method, seed=1).test["item"].cast(int)) == expected_test_items


def test_leave_one_out_keeps_a_training_item_for_every_user():
    pairs = build_table([("one", "a"), ("two", "a"), ("two", "b"), *(("four", item) for item in "abcd")])
    partitions = get_partition_pairs(kinrec.Split.of(kinrec.load(pairs), "leave-one-out"))
    expected_users = [["four", "four", "one", "two"], ["four"], ["four", "two"]]
    assert [sorted(partition["user"]) for partition in partitions] == expected_users


def test_time_split_uses_the_same_cutoffs_in_every_domain():
    train, valid, test = (
        TIMED_PURCHASES.join(pairs, on=KEY_COLUMNS)["timestamp"]
        for pairs in get_partition_pairs(kinrec.Split.of(SHOP, "time"))
    )
    assert (train.max(), valid.min(), valid.max(), test.min()) == (639, 640, 719, 720)


@pytest.mark.parametrize("is_predefined", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_chronological_split_cuts_events_before_merging_pairs(seed, is_predefined):
    events = generate_events(seed)
    train, valid, test = events[:800], events[800:900], events[900:]
    split = kinrec.Split.given(train, valid, test) if is_predefined else kinrec.Split.of(kinrec.load(events), "time")
    for partitions, past in ((TRAIN,), train), ((TRAIN, VALID), events[:900]):
        expected = past.group_by(KEY_COLUMNS).agg(pl.sum("weight"), pl.max("timestamp"))
        assert_same_rows(split.get_partition_frame(*partitions), expected)
        interactions = split.get_interactions(*partitions)
        assert sum(matrix.sum() for matrix in interactions.domains) == past["weight"].sum()
        assert max(times.max() for times in interactions.timestamps.values()) == past["timestamp"].max()
    test_pairs = test.select(KEY_COLUMNS).unique()
    assert_same_rows(split.test, test_pairs.join(events[:900], on=KEY_COLUMNS, how="anti"))
    assert split.notes[REPEAT_NOTE] == len(test_pairs) - len(split.test) > 0


def test_validation_targets_of_time_split_exclude_repeats():
    events = generate_events(0, 4000).with_columns(user=pl.format("u{}", pl.int_range(pl.len()) % 200))
    validation = kinrec.Split.of(kinrec.load(events), "time").build_validation_set(threads=1)
    expected = events[3200:3600].unique(KEY_COLUMNS).join(events[:3200], on=KEY_COLUMNS, how="anti")
    assert sum(holdout.nnz for holdout in validation.holdouts) == len(expected)


@pytest.mark.parametrize(
    ("day_sizes", "expected_days"),
    [
        ([50, 50, 50], [{0}, {1}, {2}]),
        ([50, 50], [{0}, set(), {1}]),
        ([10, 10, 10, 300], [{0, 1}, {2}, {3}]),
        ([50, 90, 10], [{0}, {1}, {2}]),
        ([140, 10], [{0}, set(), {1}]),
    ],
)
def test_time_split_with_tied_timestamps_tests_on_the_last_day(day_sizes, expected_days):
    days = np.repeat(np.arange(len(day_sizes)), day_sizes)
    events = pl.DataFrame({"user": np.arange(len(days)) % 7, "item": np.arange(len(days))})
    split = kinrec.Split.of(kinrec.load(events.with_columns(timestamp=START_TIME + 86400 * days)), "time")
    assert [set(days[pairs["item"].cast(int)]) for pairs in get_partition_pairs(split)] == expected_days


def test_time_split_trains_on_events_without_a_timestamp():
    undated = pl.DataFrame({"domain": "book", "user": "u0", "item": "undated", "weight": 1.0})
    split = kinrec.Split.of(kinrec.load(pl.concat([generate_events(0), undated], how="diagonal")), "time")
    assert "undated" in split.get_partition_frame(TRAIN)["item"]


@pytest.mark.parametrize("is_predefined", [False, True])
def test_low_ratings_are_never_targets_and_are_seen_only_before_the_cutoff(is_predefined):
    train = [(f"u{index}", item, 5) for index, item in enumerate("abcde" * 8)]
    train[-2:] = [("ana", "a", 1), ("ana", "b", 5)]
    valid = [(f"v{index}", "a", 5) for index in range(5)]
    test = [("ana", "a", 5), ("ana", "b", 1), ("ana", "c", 1), ("ana", "d", 5), ("u0", "e", 2)]
    events = build_table(train + valid + test, ("user", "item", "rating"))
    events = events.with_columns(timestamp=START_TIME + pl.int_range(pl.len()))
    if is_predefined:
        split = kinrec.Split.given(events[:40], events[40:45], events[45:])
    else:
        split = kinrec.Split.of(kinrec.load(events), "time")
    assert split.test.select("user", "item").rows() == [("ana", "d")]
    assert sorted(split.seen_pairs.filter(user="ana")["item"]) == ["a", "b"]
    assert split.get_partition_frame(TRAIN).filter(user="ana")["item"].to_list() == ["b"]  # Its 1 star comes later.


@pytest.mark.parametrize("method", ["random", "leave-one-out", "cold-users"])
def test_low_ratings_do_not_change_the_test_set(method):
    liked = PURCHASES.with_columns(rating=5)
    disliked = liked.with_columns(pl.col("item").str.replace("red", "blue"), rating=1).join(
        liked, on=KEY_COLUMNS, how="anti"
    )
    split = kinrec.Split.of(kinrec.load(pl.concat([liked, disliked])), method)
    assert_frame_equal(split.test, kinrec.Split.of(kinrec.load(PURCHASES), method).test)
    seen_fraction = len(split.seen_pairs.join(disliked, on=KEY_COLUMNS)) / len(disliked)
    assert seen_fraction == pytest.approx(1 if method == "leave-one-out" else 0.9, abs=0.08)
    if method == "cold-users":
        assert split.seen_pairs.join(split.test, on=["domain", "user"]).is_empty()


def test_cold_users_keep_their_other_domains_and_links():
    split = kinrec.Split.of(SHOP, "cold-users")
    interactions = split.get_partition_frame(TRAIN, VALID)
    assert split.test.join(interactions, on=["domain", "user"]).is_empty()
    assert len(split.test.join(interactions, on="user"))
    assert split.dataset.get_link_frame().equals(SHOP.get_link_frame())


def test_ids_that_occur_only_in_the_test_set_are_not_in_the_vocabulary():
    split = kinrec.Split.of(kinrec.load(build_table([(user, user) for user in range(100)])))
    assert len(split.dataset.users) == len(split.dataset.domains["items"].items) == 90
    assert split.get_partition_frame(TRAIN).select(pl.col("user") == pl.col("item")).to_series().all()


def test_predefined_pair_is_a_target_only_in_its_earliest_partition():
    users = range(60)
    train, valid, test = (
        build_table([(user, item) for user in users for item in items]) for items in ("a", "ab", "bc")
    )
    split = kinrec.Split.given(train, valid, test.cast(pl.String))
    validation = split.build_validation_set(threads=1)
    assert validation.train.domains[0].sum(axis=0).tolist() == [60, 0]
    assert validation.holdouts[0].sum(axis=0).tolist() == [0, 60]
    assert set(split.test["item"]) == {"c"}
    assert split.notes == {REPEAT_NOTE: 60}


def test_fingerprint_depends_on_data_and_split_but_not_on_row_order():
    def compute_fingerprint(events=TIMED_PURCHASES, links=None, seed=0):
        return kinrec.Split.of(kinrec.load(events, links), seed=seed).fingerprint

    repeats = pl.concat([PURCHASES.with_columns(weight=weight) for weight in (1, 2)])
    assert compute_fingerprint() == compute_fingerprint(TIMED_PURCHASES.reverse())
    assert compute_fingerprint(repeats) == compute_fingerprint(repeats.reverse())
    other_fingerprints = {
        compute_fingerprint(seed=1),
        compute_fingerprint(TIMED_PURCHASES[1:]),
        compute_fingerprint(links=generate_follows()),
        compute_fingerprint(TIMED_PURCHASES.with_columns(weight=2)),
        compute_fingerprint(TIMED_PURCHASES.with_columns(pl.col("timestamp") + 1)),
        compute_fingerprint(TIMED_PURCHASES.with_columns(pl.col("item") + "x")),
    }
    assert len({compute_fingerprint(), *other_fingerprints}) == 7


def test_domain_subsamples_are_nested_and_affect_only_its_training_set():
    split = kinrec.Split.of(SHOP)
    smaller, larger = (split.subsample_domain("book", fraction) for fraction in (0.2, 0.6))
    smaller_train, larger_train = smaller.get_partition_frame(TRAIN), larger.get_partition_frame(TRAIN)
    assert smaller_train.join(larger_train, on=KEY_COLUMNS, how="anti").is_empty()
    assert smaller.get_interactions(TRAIN).domains[0].nnz == pytest.approx(64, abs=20)
    assert set(smaller.get_partition_frame(UNUSED)["domain"]) == {"book"}
    assert smaller.get_partition_frame(VALID).equals(split.get_partition_frame(VALID))


@pytest.mark.parametrize("method", SPLIT_METHODS)
@pytest.mark.parametrize("negative_count", [7, 1000])
def test_sampled_negatives_are_distinct_unseen_items(method, negative_count):
    protocol = EvaluationProtocol(kinrec.Split.of(SHOP, method), 10, negative_count)
    negatives = protocol.candidates.join(protocol.test, on=KEY_COLUMNS, how="anti")
    assert len(negatives) + len(protocol.test) == protocol.candidates.n_unique()
    assert negatives.join(PURCHASES, on=KEY_COLUMNS).is_empty()
    assert set(negatives.group_by("domain", "user").len()["len"]) == {min(negative_count, 24 - 5)}


@pytest.mark.parametrize(
    ("create_split", "message"),
    [
        (lambda: kinrec.Split.of(kinrec.load(PURCHASES), "time"), "needs timestamps in every domain"),
        (lambda: kinrec.Split.of(kinrec.load(PURCHASES.with_columns(timestamp=START_TIME)), "time"), "two distinct"),
        (lambda: kinrec.Split.of(SHOP, "temporal"), "split 'temporal'"),
        (lambda: kinrec.Split.of(PURCHASES), "the result of kinrec.load"),
        (lambda: kinrec.Split.given(PURCHASES, test={"toys": generate_purchases("toy")}), "training domain"),
        (lambda: kinrec.Split.given(PURCHASES, {"toys": generate_purchases("toy")}), "in the domain 'toys'"),
        (lambda: kinrec.compare(kinrec.Split.given(PURCHASES)), "empty test set"),
        (lambda: kinrec.compare(kinrec.Split.given(PURCHASES, test=PURCHASES)), "already seen the item: 800"),
    ],
)
def test_invalid_split_raises_with_cause(create_split, message):
    with pytest.raises(kinrec.KinrecError, match=message):
        create_split()
