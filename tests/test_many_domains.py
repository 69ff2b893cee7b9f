"""The work of a fit grows with the data, not with the square of the number of domains."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import kinrec
from kinrec.data.interactions import InteractionMatrices


def count_query_batches(model_name, domain_count):
    """Count the calls of `take_users`, each of which reads every domain."""
    rng = np.random.default_rng(0)
    items = rng.integers(400, size=3000)
    events = pl.DataFrame({"user": rng.integers(60, size=3000), "item": items, "domain": items % domain_count})
    data = kinrec.load(events)
    with patch.object(
        InteractionMatrices, "take_users", autospec=True, side_effect=InteractionMatrices.take_users
    ) as spy:
        kinrec.fit(data, model_name, threads=1)
    return spy.call_count


@pytest.mark.parametrize("model_name", ["auto factors=4 max_trees=0", "knn"])
def test_four_times_the_domains_take_under_twice_the_query_batches(model_name):
    assert count_query_batches(model_name, 32) < 2 * count_query_batches(model_name, 8)
