"""How well `similar --kind together` predicts held-out baskets, beside cosine and lift.

A basket is the purchases of one order, session or, without either, timestamp.
Each item of a held-out basket is a query whose targets are the other items, and each basket has the same weight.
"""

import argparse
import time

import numpy as np
import polars as pl
from scipy.sparse import csr_array

import kinrec
from benchmarks.support.datasets import get_log
from benchmarks.support.metrics import K
from benchmarks.support.results import print_header, print_row

LOG_NAMES = ("online-retail", "rees46-electronics", "ta-feng")
#: A baseline's minimum co-occurrence count. The first is plain, and the best on the held-out baskets is tuned.
MIN_COUNTS = (1, 3, 10, 30)
#: By name, the exponent of the candidate's basket count that divides its co-occurrence count.
BASELINE_EXPONENTS = {"cosine": 0.5, "lift": 1.0}


def list_basket_items(events: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct rows of `basket, item`."""
    purchases = events.filter(event="purchase") if "event" in events.columns else events
    key = next(name for name in ("basket", "session", "timestamp") if name in events.columns)
    return purchases.select("item", basket=pl.struct("user", key).rank("dense") - 1).unique()


def compute_ndcg(neighbors: pl.DataFrame, holdout: pl.DataFrame) -> float:
    """Return NDCG@K of `neighbors`, a frame of `source, item, rank`. A query without a list scores 0."""
    queries = holdout.select("basket", source="item", size=pl.len().over("basket")).filter(pl.col("size") > 1)
    hits = queries.join(neighbors, "source").join(holdout, ["basket", "item"], how="semi")
    discounts, sizes = 1 / np.log2(np.arange(K) + 2), hits["size"].to_numpy()
    gains = discounts[hits["rank"].to_numpy() - 1] / np.cumsum(discounts)[np.minimum(sizes - 1, K) - 1]
    return float((gains / sizes).sum() / queries["basket"].n_unique())


def evaluate_baselines(train: pl.DataFrame, holdout: pl.DataFrame) -> dict[str, tuple[float, float]]:
    """Return the plain and the tuned NDCG of each baseline."""
    item_ids = train["item"].unique().sort()
    indices = train["basket"].to_numpy(), item_ids.search_sorted(train["item"]).to_numpy()
    matrix = csr_array((np.ones(len(train), np.float32), indices))
    counts, basket_counts = (matrix.T @ matrix).tocoo(), matrix.sum(axis=0)
    pairs = pl.DataFrame(
        {"source": counts.row, "item": counts.col, "count": counts.data, "n": basket_counts[counts.col]}
    )
    pairs = pairs.filter(pl.col("source") != pl.col("item"))
    ndcg = {}
    for name, exponent in BASELINE_EXPONENTS.items():
        ordered = pairs.sort(pl.col("count") / pl.col("n") ** exponent, "count", "item", descending=True)
        values = []
        for min_count in MIN_COUNTS:
            ranked = ordered.filter(pl.col("count") >= min_count).with_columns(
                rank=pl.int_range(1, pl.len() + 1).over("source")
            )
            source, item, rank = ranked.filter(pl.col("rank") <= K)["source", "item", "rank"]
            neighbors = pl.DataFrame({"source": item_ids[source], "item": item_ids[item], "rank": rank})
            values.append(compute_ndcg(neighbors, holdout))
        ndcg[name] = values[0], max(values)
    return ndcg


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--valid", action="store_true", help="fit on train, and hold out valid instead of test")
    parser.add_argument("--log", action="append", choices=LOG_NAMES)


def run_suite(arguments: argparse.Namespace) -> None:
    print_header("Log", "Cosine", "Lift", "`together`", "× plain", "× tuned", "First query, CPU s", "One item, CPU ms")
    for name in arguments.log or LOG_NAMES:
        train, holdout_events = get_log(name).read_split(arguments.valid)
        holdout = list_basket_items(holdout_events)
        baselines = evaluate_baselines(list_basket_items(train), holdout)
        model = kinrec.fit(kinrec.load(train), "popular")  # Complements do not depend on the model.
        seconds = []
        for item in train["item"].sample(101, seed=0):
            start_time = time.process_time()
            model.similar(item, k=K, kind="together")
            seconds.append(time.process_time() - start_time)
        ndcg = compute_ndcg(model.similar(k=K, kind="together").select("source", "item", "rank"), holdout)
        cells = [f"{plain:.4f}, tuned {tuned:.4f}" for plain, tuned in baselines.values()]
        ratios = (f"{ndcg / value:.3f}" for value in np.max(list(baselines.values()), axis=0))
        print_row(name, *cells, f"{ndcg:.4f}", *ratios, f"{seconds[0]:.2f}", f"{1000 * np.median(seconds[1:]):.1f}")
