"""NDCG@10 of cold-start users, who pass their interactions or links at query time.

With all their data, they are evaluated on their test interactions, against a refit that includes them. With links
only or other domains only, they are evaluated on all their interactions in the domain, against the popular items.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator

import polars as pl

import kinrec
from benchmarks.support.datasets import CORE_BENCHMARKS, Benchmark, get_benchmark
from benchmarks.support.metrics import K, compute_ndcg, compute_ratio
from benchmarks.support.results import ResultCache, add_cache_argument, print_header, print_row

COLD_START_FRACTION = 0.1
#: Folds of that fraction are excluded in turn, until this many users have been evaluated.
MIN_USER_COUNT = 1000
SCENARIOS = ALL_DATA, LINKS_ONLY, OTHER_DOMAINS_ONLY = (
    "All data, × refit",
    "Links only, × popular",
    "Other domains only, × popular",
)

#: A scenario, the model's recommendations, the reference recommendations, and the holdout for both.
ScenarioResult = tuple[str, pl.DataFrame, pl.DataFrame, pl.DataFrame]


def run_scenarios(
    model_name: str,
    interactions: pl.DataFrame,
    edges: pl.DataFrame | None,
    holdout: pl.DataFrame,
    cold_users: pl.Series,
    refit_model: kinrec.Recommender,
) -> Iterator[ScenarioResult]:
    """Fit without `cold_users`, and yield the result of each scenario that the data supports."""
    is_cold, cold_edges, train_edges = pl.col("user").is_in(cold_users.implode()), None, None
    if edges is not None:
        edges = edges.filter(~pl.col("target").is_in(cold_users.implode()))
        has_cold_source = pl.col("source").is_in(cold_users.implode())
        cold_edges, train_edges = edges.filter(has_cold_source), edges.filter(~has_cold_source)
    dataset = kinrec.load(interactions.filter(~is_cold), train_edges)
    history, holdout = interactions.filter(is_cold), holdout.filter(is_cold)
    model, popular_items = kinrec.fit(dataset, model_name), kinrec.fit(dataset, "popular").recommend(cold_users, k=K)
    recommendations = model.recommend(cold_users, k=K, history=history, links=cold_edges)
    yield ALL_DATA, recommendations, refit_model.recommend(cold_users, k=K), holdout

    by_scenario = {}
    if cold_edges is not None:
        by_scenario[LINKS_ONLY] = model.recommend(cold_edges["source"], k=K, links=cold_edges)
    if len(model.domains) > 1:
        other_histories = {domain: history.filter(pl.col("domain") != domain) for domain in model.domains}
        by_scenario[OTHER_DOMAINS_ONLY] = pl.concat(
            model.recommend(frame["user"], domain, K, history=frame) for domain, frame in other_histories.items()
        )
    for scenario, recommendations in by_scenario.items():
        relevant = pl.concat([history, holdout]).join(recommendations, on=["user", "domain"], how="semi")
        yield scenario, recommendations, popular_items, relevant


def evaluate_cold_start(benchmark: Benchmark, model_name: str, use_validation: bool) -> dict[str, float]:
    """Return, by scenario, the NDCG over all folds relative to the reference."""
    interactions, holdout = benchmark.read_split(use_validation)
    edges = benchmark.read_table("links") if benchmark.links_path else None
    users = interactions["user"].unique().sort().shuffle(seed=0)
    refit_model = kinrec.fit(kinrec.load(interactions, edges), model_name)
    fold_size, folds, ratios = math.ceil(COLD_START_FRACTION * len(users)), defaultdict(list), {}
    for offset in range(0, min(MIN_USER_COUNT, len(users)), fold_size):
        cold_users = users[offset : offset + fold_size]
        for scenario, *frames in run_scenarios(model_name, interactions, edges, holdout, cold_users, refit_model):
            folds[scenario].append(frames)
    for scenario, fold_frames in folds.items():
        recommendations, reference, relevant = map(pl.concat, zip(*fold_frames, strict=True))
        ratios[scenario] = compute_ratio(compute_ndcg(recommendations, relevant), compute_ndcg(reference, relevant))
    return ratios


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cache_argument(parser)
    parser.add_argument("--only", nargs="+", default=CORE_BENCHMARKS, metavar="BENCHMARK")
    parser.add_argument("--models", nargs="+", default=["auto"], metavar="MODEL")
    parser.add_argument("--valid", action="store_true", help="evaluate on the validation set, for development")


def run_suite(arguments: argparse.Namespace) -> None:
    cache = ResultCache(arguments.results)
    print_header("Benchmark", "Model", *SCENARIOS)
    for name in arguments.only:
        for model_name in arguments.models:
            key, benchmark = f"{name} {model_name} valid={arguments.valid}", get_benchmark(name)
            ratios = cache.get_or_compute(key, evaluate_cold_start, benchmark, model_name, arguments.valid)
            print_row(
                name, model_name, *(f"{ratios[scenario]:.2f}" if scenario in ratios else "" for scenario in SCENARIOS)
            )
