"""NDCG over the full catalog, and means of ratios."""

from collections.abc import Iterable

import numpy as np
import polars as pl

import kinrec

K = 10


def compute_ndcg(recommendations: pl.DataFrame, holdout: pl.DataFrame, k: int = K) -> dict[str, float]:
    """Return NDCG@k by domain, averaged over its users in `holdout`. An item unknown to the model is a miss."""
    keys = ["user", "domain", "item"]
    top_k = recommendations.filter(pl.col("rank") <= k).cast(holdout.select(keys).schema)
    dcg = (1 / (pl.col("rank") + 1).log(2)).sum()
    ideal_dcg = (1 / (pl.int_range(pl.len()) + 2).log(2)).head(k).sum()
    by_user = holdout.join(top_k, on=keys, how="left").group_by("domain", "user").agg(ndcg=dcg / ideal_dcg)
    return dict(by_user.group_by("domain").agg(pl.mean("ndcg")).sort("domain").rows())


def evaluate_model(model: kinrec.Recommender, holdout: pl.DataFrame) -> dict[str, float]:
    """Return NDCG@K on `holdout` by domain."""
    return compute_ndcg(model.recommend(holdout["user"], k=K), holdout)


def compute_geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def compute_ratio(ndcg: dict[str, float], reference_ndcg: dict[str, float]) -> float:
    """Return the geometric mean over domains of `ndcg` / `reference_ndcg`."""
    return compute_geometric_mean(ndcg[domain] / reference_ndcg[domain] for domain in reference_ndcg)
