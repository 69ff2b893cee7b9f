"""How well `similar` predicts the items that held-out users have together.

The peer is `implicit`'s cosine model, if that package is installed. Rare items have one to four users.
"""

import argparse
from importlib.util import find_spec

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

import kinrec
from benchmarks.support.datasets import get_log
from benchmarks.support.metrics import K

#: One user in this many is held out.
HOLDOUT_INTERVAL = 4
#: Longer histories are not evaluated, because the number of their pairs grows quadratically.
MAX_HISTORY_LENGTH = 200
MAX_RARE_USERS = 4


def compute_ndcg(neighbors: pl.DataFrame, holdout: pl.DataFrame) -> pl.DataFrame:
    """Return `source, ndcg`. A pair's gain is its co-occurrence count, each user's pairs summing to 1."""
    length = pl.col("length")
    histories = holdout.with_columns(length=pl.len().over("user")).filter(length.is_between(2, MAX_HISTORY_LENGTH))
    pairs = histories.select("user", source="item").join(histories, "user").filter(pl.col("source") != pl.col("item"))
    gains = pairs.group_by("source", "item").agg(gain=(1 / (length * (length - 1))).sum())
    dcg = (pl.col("gain") / (pl.col("rank") + 1).log(2)).filter(pl.col("rank") <= K).sum()
    ideal_ranks = gains.with_columns(rank=pl.col("gain").rank("ordinal", descending=True).over("source"))
    actual = neighbors.join(gains, ["source", "item"]).group_by("source").agg(actual=dcg)
    totals = ideal_ranks.group_by("source").agg(ideal=dcg).join(actual, "source", how="left").fill_null(0)
    return totals.select("source", ndcg=pl.col("actual") / pl.col("ideal"))


def find_cosine_neighbors(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return `source, item, rank` from `implicit`."""
    from implicit.nearest_neighbours import CosineRecommender

    item_ids = pairs["item"].unique().sort()
    indices = tuple(pairs[role].rank("dense").to_numpy() - 1 for role in ("user", "item"))
    model = CosineRecommender(K=K + 1)
    model.fit(csr_matrix((np.ones(len(pairs)), indices)), show_progress=False)
    entries = model.similarity.tocoo()
    neighbors = pl.DataFrame({"source": item_ids[entries.row], "item": item_ids[entries.col], "score": entries.data})
    ranks = pl.col("score").rank("ordinal", descending=True).over("source")
    return neighbors.filter(pl.col("source") != pl.col("item")).with_columns(rank=ranks).filter(pl.col("rank") <= K)


def format_results(
    neighbors: pl.DataFrame, holdout: pl.DataFrame, rare_items: pl.Series, categories: pl.DataFrame | None
) -> str:
    """`categories` has `item, category`. A neighbor without a category counts as a mismatch."""
    is_rare, ndcg, results = pl.col("source").is_in(rare_items.implode()), compute_ndcg(neighbors, holdout), []
    for label, values in ("all", ndcg["ndcg"]), ("rare", ndcg.filter(is_rare)["ndcg"]):
        results.append(f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f} over {len(values):,} {label}")
    text = f"NDCG@{K} {' and '.join(results)} items"
    if categories is None:
        return text
    pairs = neighbors.filter(is_rare).join(categories.drop_nulls(), left_on="source", right_on="item")
    pairs = pairs.join(categories, "item", how="left", suffix="_of_neighbor")
    fraction = pairs["category"].eq_missing(pairs["category_of_neighbor"]).mean()
    list_length = len(neighbors.filter(is_rare)) / len(rare_items)
    return f"{text}; a rare item has {list_length:.1f} neighbors, {fraction:.1%} of its category"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", default="rees46-electronics")
    parser.add_argument("--days", type=int, default=28, help="use only the last N days, or with 0 all")
    parser.add_argument("--category", default="category", help="the attribute that neighbors should share")
    parser.add_argument("--model", default="ials")


def run_suite(arguments: argparse.Namespace) -> None:
    log = get_log(arguments.log)
    events = log.read_table("train", "valid", "test")
    if arguments.days:
        timestamps = events["timestamp"]
        seconds = timestamps.dt.epoch("s") if timestamps.dtype.is_temporal() else timestamps
        events = events.filter(seconds > seconds.max() - arguments.days * 86_400)
    pairs = events.select("user", "item").unique().sort("user", "item")
    holdout_mask = pairs["user"].hash(1) % HOLDOUT_INTERVAL == 0
    train = pairs.filter(~holdout_mask)
    holdout = pairs.filter(holdout_mask).join(train, "item", how="semi")
    rare_items = train.group_by("item").len().filter(pl.col("len") <= MAX_RARE_USERS)["item"]
    # Items that occur only outside the training rows would leak the holdout.
    items = log.read_table("items").join(train, "item", how="semi") if log.get_path("items").exists() else None
    categories = None if items is None else items.select("item", category=arguments.category)
    settings = {"factors": 64} if arguments.model == "ials" else {}
    lists = {arguments.model: kinrec.fit(kinrec.load(train), arguments.model, **settings).similar(k=K)}
    if items is not None:
        model = kinrec.fit(kinrec.load(train, items=items), arguments.model, **settings)
        lists[f"{arguments.model} with attributes"] = model.similar(k=K)
    if find_spec("implicit"):
        lists["implicit cosine"] = find_cosine_neighbors(train)
    for name, neighbors in lists.items():
        print(f"{name}: {format_results(neighbors, holdout, rare_items, categories)}")
