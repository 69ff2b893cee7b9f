"""NDCG@10 on small and sparse samples of real data, beside `popular`.

A cell trains on a sample of `train.parquet` with a given number of interactions in all and for each user, and tests on
the sampled users' interactions in another part. A model loses if it is more than two standard errors below `popular`.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

import kinrec
from benchmarks.support.datasets import get_benchmark
from benchmarks.support.metrics import K
from benchmarks.support.results import print_header, print_row

MAX_TEST_USERS = 3000
INTERACTION_COUNTS = (100, 400, 2_000, 10_000, 100_000)
#: Interactions for each user. "random" samples interactions uniformly; in "mostly 1", 85% of the users have one.
HISTORY_LENGTHS = ("1", "2", "5", "20", "50", "random", "mostly 1")


def sample_interactions(interactions: pl.DataFrame, count: int, history_length: str, seed: int) -> pl.DataFrame | None:
    """Return about `count` of `interactions`, or None if too few users have a long enough history."""
    shuffled = interactions.sample(fraction=1, shuffle=True, seed=seed)
    if history_length == "random":
        return shuffled.head(count) if count <= len(shuffled) else None
    users = shuffled["user"].unique().sort().shuffle(seed).to_frame()
    rng = np.random.default_rng(seed)
    if history_length == "mostly 1":
        lengths = np.where(rng.random(len(users)) < 0.85, 1, 1 + rng.geometric(0.5, len(users)))
    else:
        lengths = np.full(len(users), int(history_length))
    users = users.with_columns(length=lengths).join(shuffled.group_by("user").len(), "user", maintain_order="left")
    users = users.filter(pl.col("len") >= pl.col("length")).filter(pl.col("length").cum_sum() <= count)
    if users["length"].sum() < 0.8 * count:
        return None
    sample = shuffled.join(users, "user", maintain_order="left")
    return sample.filter(pl.int_range(pl.len()).over("user") < pl.col("length")).select(interactions.columns)


def compute_user_ndcg(model: kinrec.Recommender, test: pl.DataFrame) -> np.ndarray:
    """Return NDCG@K for each (domain, user) of `test`, in sorted order."""
    recommendations = model.recommend(test["user"], k=K).select("domain", "user", "item", "rank")
    hits = test.join(recommendations.cast(dict(test.schema)), ["domain", "user", "item"], "left")
    ideal_dcg = (1 / (pl.int_range(pl.len()) + 2).log(2)).head(K).sum()
    by_user = hits.group_by("domain", "user").agg(ndcg=(1 / (pl.col("rank") + 1).log(2)).sum() / ideal_dcg)
    return by_user.sort("domain", "user")["ndcg"].to_numpy()


def generate_cells(
    directory: Path, arguments: argparse.Namespace
) -> Iterator[tuple[str, kinrec.Dataset, pl.DataFrame]]:
    """Yield each cell's label, training data and test interactions. With several domains, each is cut to a fifth."""
    columns = ["domain", "user", "item"]
    train, test = (
        pl.read_parquet(directory / f"{part}.parquet", columns=columns) for part in ("train", arguments.part)
    )
    links = pl.read_parquet(path) if arguments.links and (path := directory / "links.parquet").exists() else None
    if len(domains := train["domain"].unique().sort()) > 1:
        for domain in domains:
            fifth = train.filter(domain=domain).sample(fraction=0.2, seed=arguments.seed)
            sample = pl.concat([fifth, train.filter(pl.col("domain") != domain)])
            yield f"{domain} cut to a fifth", kinrec.load(sample, links), test.filter(domain=domain)
        return
    for count, history_length in product(arguments.counts, arguments.lengths):
        if (sample := sample_interactions(train, count, history_length, arguments.seed)) is not None:
            users = sample["user"].unique().sort()
            edges = None if links is None else links.filter(pl.all_horizontal(pl.all().is_in(users.implode())))
            test_users = users.shuffle(arguments.seed).head(MAX_TEST_USERS).implode()
            data = kinrec.load(sample, edges if edges is not None and len(edges) else None)
            yield f"{count:,} × {history_length}", data, test.filter(pl.col("user").is_in(test_users))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=["lastfm", "ciao", "douban-book", "epinions-3"])
    parser.add_argument("--models", nargs="+", default=["auto", "ials", "knn"])
    parser.add_argument("--counts", nargs="+", type=int, default=INTERACTION_COUNTS)
    parser.add_argument("--lengths", nargs="+", default=HISTORY_LENGTHS)
    parser.add_argument("--part", choices=["valid", "test"], default="test")
    parser.add_argument("--links", action="store_true", help="also give the links between the sampled users")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)


def run_suite(arguments: argparse.Namespace) -> None:

    print_header("Benchmark", "Cell", "popular", *arguments.models)
    ratios, loss_counts = {name: [] for name in arguments.models}, dict.fromkeys(arguments.models, 0)
    for benchmark in arguments.only:
        for label, data, test in generate_cells(get_benchmark(benchmark).directory, arguments):
            if test.is_empty() or not (baseline := compute_user_ndcg(kinrec.fit(data, "popular"), test)).any():
                continue
            cells = []
            for name in arguments.models:
                try:
                    model = kinrec.fit(data, name, seed=arguments.seed, threads=arguments.threads, progress=False)
                except kinrec.KinrecError:  # DASO and CAL need a second relation.
                    cells.append("")
                    continue
                differences = compute_user_ndcg(model, test) - baseline
                is_loss = differences.mean() < -2 * differences.std() / np.sqrt(len(differences))
                ratios[name].append(1 + differences.mean() / baseline.mean())
                loss_counts[name] += is_loss
                cells.append(f"{ratios[name][-1]:.2f}×{' loses' * int(is_loss)}")
            print_row(benchmark, label, f"{baseline.mean():.4f}", *cells)
    for name, values in ratios.items():
        print(f"{name}: median {np.median(values):.2f}× popular; loses in {loss_counts[name]} of {len(values)} cells")
