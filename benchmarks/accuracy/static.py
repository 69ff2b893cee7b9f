"""NDCG, time and memory of `auto` on the static benchmarks, beside tuned `implicit`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.peers.implicit_models import run_peer
from benchmarks.support.datasets import CORE_BENCHMARKS, Benchmark, get_benchmark
from benchmarks.support.metrics import compute_geometric_mean, compute_ndcg, compute_ratio
from benchmarks.support.processes import compile_kernels, measure_command
from benchmarks.support.results import ResultCache, add_cache_argument, format_by_domain, print_header, print_row

OTHER_BENCHMARKS = ("gowalla", "epinions", "amazon-electronic-phone", "amazon-sport-cloth")
CUTOFFS = (10, 20)


def compute_test_metrics(recommendations: pl.DataFrame, benchmark: Benchmark) -> dict[str, Any]:
    return {f"ndcg@{k}": compute_ndcg(recommendations, benchmark.read_table("test"), k) for k in CUTOFFS}


def measure_peer(benchmark: Benchmark) -> dict[str, Any]:
    recommendations, seconds = run_peer(benchmark, max(CUTOFFS))
    return {"seconds": seconds} | compute_test_metrics(recommendations, benchmark)


def measure_auto(benchmark: Benchmark, settings: list[str]) -> dict[str, Any]:
    fit_arguments = [*benchmark.build_input_arguments("train", "valid"), *(f"--set={pair}" for pair in settings)]
    with tempfile.TemporaryDirectory() as directory:
        model_path, output_path = Path(directory, "model.kinrec"), Path(directory, "recommendations.parquet")
        usage = measure_command("fit", *fit_arguments, "--out", model_path)
        measure_command("recommend", model_path, "-k", max(CUTOFFS), "--out", output_path)
        return usage._asdict() | compute_test_metrics(pl.read_parquet(output_path), benchmark)


def print_report(names: list[str], settings: list[str], cache: ResultCache) -> None:
    compile_kernels()
    print_header(
        "Benchmark", "NDCG@10: peer", "auto", "× peer", "NDCG@20: peer", "auto", "Seconds: tuning", "fit", "Peak GB"
    )
    ratios = {}
    for name in names:
        benchmark = get_benchmark(name)
        peer_run = cache.get_or_compute(f"{name} peer", measure_peer, benchmark)
        auto_run = cache.get_or_compute(f"{name} {settings}", measure_auto, benchmark, settings)
        ratios[name], runs = compute_ratio(auto_run["ndcg@10"], peer_run["ndcg@10"]), (peer_run, auto_run)
        print_row(
            name,
            *(format_by_domain(run["ndcg@10"]) for run in runs),
            f"{ratios[name]:.3f}",
            *(format_by_domain(run["ndcg@20"]) for run in runs),
            *(f"{run['seconds']:.0f}" for run in runs),
            f"{auto_run['gigabytes']:.1f}",
        )
    if set(CORE_BENCHMARKS) <= set(names):
        mean_ratio = compute_geometric_mean(ratios[name] for name in CORE_BENCHMARKS)
        print(f"\nGeometric mean of the core benchmarks: {mean_ratio:.3f} × peer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cache_argument(parser)
    parser.add_argument("--only", nargs="+", default=CORE_BENCHMARKS + OTHER_BENCHMARKS, metavar="BENCHMARK")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of auto")


def run_suite(arguments: argparse.Namespace) -> None:
    print_report(arguments.only, arguments.set, ResultCache(arguments.results))
