"""Ray's overhead and its effect on NDCG: two workers, beside one process with two threads."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import kinrec
from benchmarks.support.datasets import get_benchmark
from benchmarks.support.metrics import compute_ratio, evaluate_model
from benchmarks.support.results import print_header, print_row
from benchmarks.support.timing import time_call
from kinrec.training.cluster import connect_workers


def run_locally_and_on_ray(job: Callable[..., Any], cluster: str) -> tuple[list[Any], list[str]]:
    """Return the two results of `job`, and the two formatted durations."""
    runs = [time_call(partial(job, threads=2)), time_call(partial(job, threads=1, cluster=cluster))]
    return [result for result, _ in runs], [f"{seconds:.1f}" for _, seconds in runs]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--benchmark", default="lastfm")
    parser.add_argument("--cluster", default="local")


def run_suite(arguments: argparse.Namespace) -> None:
    benchmark = get_benchmark(arguments.benchmark)
    dataset, test = benchmark.load_dataset("train", "valid"), benchmark.read_table("test")
    run_job = partial(run_locally_and_on_ray, cluster=arguments.cluster)
    print_header("Job", "One process, s", "Ray, s", "NDCG@10 × one process")
    with connect_workers(arguments.cluster, 1):  # Excludes Ray's startup from every job.
        for name in "ials", "auto", "daso", "cal":
            (local_model, ray_model), durations = run_job(partial(kinrec.fit, dataset, name))
            ratio = compute_ratio(evaluate_model(ray_model, test), evaluate_model(local_model, test))
            print_row(f"`fit`, {name}", *durations, f"{ratio:.3f}")
            if name == "auto":
                print_row("`recommend`, auto", *run_job(local_model.recommend)[1], "")
        print_row("`compare`, 4 runs", *run_job(partial(kinrec.compare, dataset, ["bpr", "pmf"], seeds=2))[1], "")
