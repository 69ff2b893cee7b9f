"""Synthetic power-law data of any size, with latent clusters: one table, or three domains and a social graph."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

DOMAINS = ("books", "movies", "music")
INTERACTIONS_PER_USER, INTERACTIONS_PER_ITEM = 10, 50
CLUSTER_COUNT, MAX_TEST_COUNT = 100, 10_000
#: The probabilities that a column is drawn from the user's primary cluster, their secondary cluster, or all columns.
MIXTURE_WEIGHTS = (0.55, 0.25, 0.2)


class PairSampler:
    """Users with two clusters each, and a power-law activity."""

    def __init__(self, user_count: int, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.user_clusters = self.rng.integers(CLUSTER_COUNT, size=(user_count, 2))
        # As the target of an edge, a user is then in their primary cluster.
        self.user_clusters[:, 0] = np.arange(user_count) % CLUSTER_COUNT
        self.activity = np.minimum(1 + self.rng.pareto(1.6, user_count), 500)

    def sample_pairs(self, pair_count: int, column_count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return user and column indices. Column c is in cluster c % CLUSTER_COUNT, and popularity is a power law."""
        rng, activity = self.rng, self.activity
        users = np.repeat(np.arange(len(activity)), rng.poisson(1.25 * pair_count * activity / activity.sum()))
        components, quantiles = rng.choice(3, len(users), p=MIXTURE_WEIGHTS), rng.random(len(users)) ** 3
        cluster_ranks = (quantiles * (column_count // CLUSTER_COUNT)).astype(int)
        cluster_columns = self.user_clusters[users, components % 2] + CLUSTER_COUNT * cluster_ranks
        columns = np.where(components < 2, cluster_columns, (quantiles * column_count).astype(int))
        return np.divmod(rng.permutation(np.unique(users * column_count + columns))[:pair_count], column_count)


def generate_table(row_count: int, user_count: int, item_count: int) -> pl.DataFrame:
    """Return distinct pairs of `user` and `item`, in random order."""
    return pl.DataFrame(PairSampler(user_count).sample_pairs(row_count, item_count), ["user", "item"], orient="col")


def generate_benchmark(directory: Path, interaction_count: int, seed: int = 0) -> None:
    """Write train, test and links.parquet. Train and links have `interaction_count` rows, and no pair is repeated."""
    user_count, item_count = interaction_count // INTERACTIONS_PER_USER, interaction_count // INTERACTIONS_PER_ITEM
    sampler = PairSampler(user_count, seed)
    directory.mkdir(parents=True, exist_ok=True)
    test_count = min(MAX_TEST_COUNT, interaction_count // 10)
    users, items = sampler.sample_pairs(interaction_count + test_count, item_count)
    domains = pl.Series(DOMAINS).gather(items // CLUSTER_COUNT % len(DOMAINS))
    interactions = pl.DataFrame({"user": users, "item": items, "domain": domains})
    interactions[:test_count].write_parquet(directory / "test.parquet")
    interactions[test_count:].write_parquet(directory / "train.parquet")
    edges = pl.DataFrame(sampler.sample_pairs(interaction_count, user_count), ["source", "target"], orient="col")
    edges.write_parquet(directory / "links.parquet")
