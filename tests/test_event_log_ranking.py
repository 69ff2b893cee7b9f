"""`auto` on timed event logs: rolling folds, repeats, sessions, event types and updates."""

from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kinrec
from kinrec.data.event_log import DomainEvents
from kinrec.models.auto.rolling_folds import RollingFolds
from kinrec.scoring.sequences.event_sequences import Clock, EventSequences

START_TIME, DAY = 1_700_000_000, 86_400
USER_COUNT, CATEGORY_COUNT, CATEGORY_SIZE, DAY_COUNT = 400, 20, 15, 100
END_TIME = START_TIME + DAY * (DAY_COUNT + 1)


def get_staple(user):
    """The item that `user` buys in most of their sessions."""
    return CATEGORY_COUNT * CATEGORY_SIZE + user % 40


def get_successor(item):
    return item - item % CATEGORY_SIZE + (item + 1) % CATEGORY_SIZE


@cache
def generate_events():
    """A session browses one category, usually to each item's successor. Only every fifth item is ever purchased."""
    rng, rows = np.random.default_rng(0), []
    for user in np.repeat(np.arange(USER_COUNT), 6):
        time = START_TIME + int(rng.integers(DAY * DAY_COUNT))
        category = user % CATEGORY_COUNT if rng.random() < 0.5 else rng.integers(CATEGORY_COUNT)
        item = category * CATEGORY_SIZE + rng.integers(CATEGORY_SIZE)
        if rng.random() < 0.7:
            rows.append((user, get_staple(user), time - 60, "purchase"))
        for position in range(4):
            rows.append((user, item, time + 60 * position, "view" if item % 5 else "purchase"))
            item = get_successor(item) if rng.random() < 0.8 else category * CATEGORY_SIZE + rng.integers(CATEGORY_SIZE)
    return pl.DataFrame(rows, ["user", "item", "timestamp", "event"], orient="row")


def fit(events, **options):
    return kinrec.fit(kinrec.load(events, **options), factors=8, folds=2, max_trees=30, candidates=48)


@pytest.fixture(scope="module")
def model():
    return fit(generate_events())


def build_clicks(users, items):
    """Return a view of each of `items`, of shape (users, clicks), a minute apart and after the log."""
    times = END_TIME + 60 * np.indices(items.shape)[1].ravel()
    return pl.DataFrame({"user": np.repeat(users, items.shape[1]), "item": items.ravel(), "timestamp": times})


def test_the_summary_reports_the_cutoffs_and_candidate_recall(model):
    for text in "2 rolling cutoffs", "candidate recall", "repeats:", "source: transitions", "source: trend":
        assert text in model.summary()


def test_a_repeat_is_ranked_among_new_items_on_one_scale(model):
    lists = model.recommend(k=5, keep_seen=True)
    assert lists.filter(rank=1).select((pl.col("item") == get_staple(pl.col("user"))).mean()).item() > 0.85
    new_rows = lists.join(generate_events(), on=["user", "item"], how="anti")
    assert len(new_rows) > 0.2 * len(lists)
    assert len(new_rows.join(model.recommend(k=5), on=["user", "item", "score"])) == len(new_rows)
    np.testing.assert_allclose(model.score(lists)["score"], lists["score"], atol=1e-4)


def test_filters_apply_to_repeats_and_every_history_item_is_retrieved(model):
    history = generate_events().filter(user=3)["item"].unique().sort()
    assert model.recommend(3, k=1000, keep_seen=True, only=history)["item"].sort().equals(history)
    assert get_staple(3) not in model.recommend(3, keep_seen=True, exclude=[get_staple(3)])["item"]
    all_items = model.recommend(3, k=1000, keep_seen=True)["item"]
    assert len(all_items) == all_items.n_unique() == generate_events()["item"].n_unique()


@pytest.mark.parametrize("first_user", [0, 1000], ids=["known users", "unknown users"])
def test_the_order_of_fresh_events_decides_the_next_item(model, first_user):
    users = first_user + np.arange(100)
    firsts = (users + 7) % CATEGORY_COUNT * CATEGORY_SIZE
    for items in np.column_stack([firsts, firsts + 7]), np.column_stack([firsts + 7, firsts]):
        lists = model.recommend(users, k=1, history=build_clicks(users, items))
        assert np.mean(lists["item"].to_numpy() == get_successor(items[:, 1])) > 0.65


def test_a_list_is_the_same_alone_in_a_batch_and_after_saving(model, tmp_path):
    clicks = build_clicks(np.arange(5), np.arange(10).reshape(5, 2) * 20)
    model.save(tmp_path / "model.kinrec")
    lists = kinrec.open(tmp_path / "model.kinrec").recommend(history=clicks, keep_seen=True)
    for user in 2, 300:
        assert_frame_equal(
            model.recommend(user, history=clicks, keep_seen=True), lists.filter(user=user), check_exact=True
        )


def test_explain_names_the_latest_click(model):
    clicks = build_clicks([0], np.array([[100]]))
    reasons = model.explain(0, items=[get_successor(100)], history=clicks)
    assert reasons["reason"][0] == 100


def test_the_event_objective_favors_purchased_items(model):
    def compute_purchasable_fraction(model):
        return (model.recommend(k=3)["item"] % 5 == 0).mean()

    assert compute_purchasable_fraction(fit(generate_events(), event={"purchase": 1})) > 0.8
    assert compute_purchasable_fraction(model) < 0.5


def test_an_update_teaches_a_new_transition(model):
    users, new_item = 2000 + np.arange(80), 999
    updated = model.update(build_clicks(users, np.tile([20, new_item], (80, 1))))
    clicks = build_clicks([5000], np.array([[20]])).with_columns(pl.col("timestamp") + 600)
    assert new_item in updated.recommend(5000, k=2, history=clicks)["item"]


def test_users_who_have_the_whole_catalog_get_their_most_frequent_item():
    events = generate_events().with_columns(item=(pl.int_range(pl.len()) % 10 == 0).cast(int) ^ pl.col("user") % 2)
    lists = fit(events.filter(pl.col("user") < 200)).recommend(k=1, keep_seen=True)
    assert (lists["item"] == lists["user"] % 2).mean() > 0.95


def test_sequences_omit_unlisted_items_which_no_item_graph_has():
    dislike = pl.DataFrame({"user": 0, "item": 777, "timestamp": START_TIME, "event": "dislike"})
    events = kinrec.load(dislike.vstack(generate_events()[:50].cast(dislike.schema))).interactions.event_log.domains[0]
    sequences = EventSequences.from_events(replace(events, unlisted_ids_json=None), Clock(1, 1, 0))
    assert len(sequences) == len(events) - 1
    assert sequences.items.max() < events.item_count


def test_folds_hold_only_the_past_and_label_only_the_future():
    interactions = kinrec.load(generate_events()).interactions
    folds = RollingFolds.from_interactions(interactions, interactions, 2)
    for window, fold in zip(folds.windows, folds.generate_folds(np.random.default_rng(0), 1), strict=True):
        assert fold.train.event_log.domains[0].latest_time == window.cutoff
        [events], [period_query] = interactions.event_log.domains, fold.known_user_queries
        in_window = interactions.filter_events([(events.times > window.cutoff) & (events.times <= window.end)])
        targets = period_query.relevant_items + period_query.repeated_items
        assert (targets.sign() - in_window.domains[0][period_query.query.users].sign()).nnz == 0
        for labeled_query in fold.fresh_queries:
            histories = labeled_query.query.fresh_interactions
            assert histories.domains[0].multiply(labeled_query.relevant_items).nnz == 0
            assert window.cutoff < histories.event_log.domains[0].latest_time <= window.end


@pytest.mark.parametrize("timestamp", [pl.lit(5), (pl.col("timestamp") > START_TIME + DAY).cast(int)])
def test_coarse_times_give_no_rolling_folds(timestamp):
    events = generate_events().with_columns(timestamp=timestamp)
    interactions = kinrec.load(events).interactions
    assert RollingFolds.from_interactions(interactions, interactions, None) is None


def test_sessions_end_at_a_pause_unless_their_ids_say_otherwise():
    columns = {"users": np.array([0, 0, 0, 0, 1]), "items": np.arange(5), "times": np.array([50.0, 0, 1, 1, 1])}
    events, clock = DomainEvents.from_columns(columns, 2, 5), Clock(period=10, session_timeout=5, current_time=40)
    sequences = EventSequences.from_events(events, clock)
    assert sequences.step_ages.tolist() == [0, 2, 1, 1, 0]
    assert sequences.session_ages.tolist() == [0, 1, 1, 1, 0]
    assert sequences.ages.tolist() == pytest.approx([0, 5, 4.9, 4.9, 3.9])
    with_ids = replace(events, sessions=np.array([2, 1, 2, 2, 2], np.uint32))
    assert EventSequences.from_events(with_ids, clock).session_ages.tolist() == [0, 1, 0, 0, 0]
