"""The peer: `implicit`'s ALS and BM25 nearest neighbors, tuned on valid and refitted on train + valid."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender
from scipy.sparse import csr_matrix, hstack
from threadpoolctl import threadpool_limits

import kinrec
from benchmarks.support.datasets import Benchmark
from benchmarks.support.metrics import K, compute_ndcg
from kinrec.data.ids import UNKNOWN_INDEX

#: (regularization, alpha) pairs.
ALS_GRID = ((10, 2), (30, 3), (30, 10), (100, 10), (100, 30), (300, 40), (200, 80), (700, 100))
#: The peer is tuned on all validation users, but its time includes the recommendations of only this many.
TIMED_USER_COUNT = 3000

#: Returns an unfitted `implicit` model.
ModelFactory = Callable[[], Any]


def create_als(regularization: float, alpha: float) -> AlternatingLeastSquares:
    return AlternatingLeastSquares(128, regularization, alpha, iterations=12, random_state=0)


@contextmanager
def configure_implicit() -> Iterator[None]:
    """Limit BLAS to one thread, as `implicit` recommends, and suppress warnings."""
    with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore"):
        yield


def stack_matrices(dataset: kinrec.Dataset) -> csr_matrix:
    """Return the domains stacked horizontally."""
    return csr_matrix(hstack(dataset.interactions.domains))


def fit_implicit(create_model: ModelFactory, matrix: csr_matrix) -> Any:
    model = create_model()
    model.fit(matrix, show_progress=False)
    return model


def run_peer(benchmark: Benchmark, k: int = K) -> tuple[pl.DataFrame, float]:
    """Return the top `k` items of the test users, and the seconds for tuning, the refit and those recommendations."""
    train, valid = kinrec.load(benchmark.read_table("train")), benchmark.read_table("valid")
    validation_users = valid["user"].unique().sort().shuffle(seed=0)
    factories: list[ModelFactory] = [partial(create_als, *params) for params in ALS_GRID]
    if len(train.domains) == 1:
        factories.append(partial(BM25Recommender, K=200))
    untimed_durations = []

    def compute_validation_ndcg(create_model: ModelFactory) -> float:
        model = fit_implicit(create_model, stack_matrices(train))
        frames = [_recommend_items(model, train, validation_users[:TIMED_USER_COUNT], K)]
        start_time = time.perf_counter()
        if len(validation_users) > TIMED_USER_COUNT:
            frames.append(_recommend_items(model, train, validation_users[TIMED_USER_COUNT:], K))
        untimed_durations.append(time.perf_counter() - start_time)
        return float(np.mean([*compute_ndcg(pl.concat(frames), valid).values()]))

    with configure_implicit():
        start_time, dataset = time.perf_counter(), kinrec.load(benchmark.read_table("train", "valid"))
        model = fit_implicit(max(factories, key=compute_validation_ndcg), stack_matrices(dataset))
        recommendations = _recommend_items(model, dataset, benchmark.read_table("test")["user"], k)
        return recommendations, time.perf_counter() - start_time - sum(untimed_durations)


def _recommend_items(model: Any, dataset: kinrec.Dataset, user_ids: pl.Series, k: int) -> pl.DataFrame:
    """Return `user, item, rank, domain` for those `user_ids` that are in `dataset`."""
    matrix, domains = stack_matrices(dataset), dataset.domains
    user_indices = np.setdiff1d(dataset.users.get_indices(user_ids), [UNKNOWN_INDEX])
    column_domains = np.repeat(list(domains), [len(domain.items) for domain in domains.values()])
    item_ids = pl.concat(domain.items.ids for domain in domains.values())
    frames = []
    for name in domains:
        other_columns = np.flatnonzero(column_domains != name) if len(domains) > 1 else None
        columns, _ = model.recommend(user_indices, matrix[user_indices], N=k, filter_items=other_columns)
        rows, positions = np.nonzero(columns >= 0)
        users, items = dataset.users.ids[user_indices[rows]], item_ids[columns[rows, positions]]
        frame = pl.DataFrame({"user": users, "item": items, "rank": positions + 1})
        frames.append(frame.with_columns(domain=pl.lit(name)))
    return pl.concat(frames).unique(["user", "domain", "item"], keep="first")
