"""`similar` with item attributes."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array

import kinrec

GROUP_COUNT, GROUP_SIZE = 6, 10


@pytest.fixture(scope="module")
def model():
    """Each user has three items of one category. `color` is unrelated, and each category's last item has no events."""
    rng, numbers = np.random.default_rng(0), np.arange(GROUP_COUNT * GROUP_SIZE)
    events = [
        (user, int(user % GROUP_COUNT * GROUP_SIZE + offset))
        for user in range(120)
        for offset in rng.choice(GROUP_SIZE - 1, 3, replace=False)
    ]
    items = pl.DataFrame(
        {"item": numbers, "category": numbers // GROUP_SIZE, "color": rng.integers(2, size=len(numbers))}
    )
    return kinrec.fit(kinrec.load(events, items=items), "popular")


def test_item_without_events_is_queried_and_found_by_the_attribute_that_predicts_behavior(model):
    neighbors = model.similar(9, k=9)
    assert sorted(neighbors["item"]) == list(range(9))
    assert set(neighbors["basis"]) == {"content"}
    neighbors = model.similar(0, k=9)
    assert sorted(neighbors["item"]) == list(range(1, 10))
    assert neighbors["basis"][[0, -1]].to_list() == ["shared-users", "content"]


def test_added_item_has_neighbors_at_once(model):
    updated = model.update(items=[{"item": 100, "category": 2}])
    assert set(updated.similar(100, k=10)["item"]) == set(range(20, 30))
    assert 100 in updated.similar(29, k=10)["item"]


def test_list_is_full_sorted_and_independent_of_the_batch_and_of_k(model):
    lists = model.similar(k=100)
    assert len(lists) == 60 * 59
    assert lists.select((pl.col("score").diff().over("source") <= 0).all()).item()
    assert set(lists["basis"]) == {"shared-users", "content", "popular"}
    assert_frame_equal(model.similar(13, k=20), lists.filter(source=13).head(20), check_exact=True)


def test_excluded_items_are_replaced_by_the_next_ones(model):
    similarity, arguments = model._context.item_similarity, (0, np.array([0, 5]), 0, np.ones(60, bool))
    neighbors = similarity.find_similar_items(*arguments, 12, 1)[0]
    excluded = csr_array((np.ones(4), ([0, 0, 1, 1], neighbors[:, :2].ravel())), shape=(2, 60))
    assert (similarity.find_similar_items(*arguments, 10, 1, excluded=excluded)[0] == neighbors[:, 2:]).all()
