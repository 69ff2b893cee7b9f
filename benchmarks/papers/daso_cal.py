"""Test NDCG@10 of DASO and CAL relative to tuned iALS.

Models are fitted on train, and select their settings on valid. iALS is tuned once, with seed 0. Its other seeds, and
the warm starts, reuse the settings that it selected. A ratio is a geometric mean over domains.

Scenarios:
  full        the benchmark as it is
  small       every tenth user, and the links among them
  fifth       the first domain keeps a random fifth of its training interactions, and only it is evaluated
  cold-start  every fifth user who has links or another domain loses the first domain, and only those are evaluated
"""

import argparse
from pathlib import Path
from typing import Any

import polars as pl

import kinrec
from benchmarks.support.datasets import CORE_BENCHMARKS, get_directory
from benchmarks.support.metrics import K, compute_geometric_mean, compute_ratio
from benchmarks.support.results import format_by_domain, print_header, print_row
from kinrec.data.splits import TRAIN, VALID
from kinrec.evaluation.papers.datasets import load_split
from kinrec.models import parse_model

SCENARIOS = ("full", "small", "fifth", "cold-start")


def build_scenario(split: kinrec.Split, scenario: str) -> kinrec.Split:
    if scenario == "full":
        return split
    tables = split.get_partition_frame(TRAIN), split.get_partition_frame(VALID), split.test
    train, valid, test = (table.select("user", "item", "domain").cast(pl.String) for table in tables)
    links = split.dataset.get_link_frame()
    links = None if links is None else links.select("source", "target").cast(pl.String)
    in_first_domain = pl.col("domain") == train["domain"].min()
    if scenario == "small":
        users = train["user"].unique().sort().gather_every(10).implode()
        links = None if links is None else links.filter(pl.all_horizontal(pl.all().is_in(users)))
        train, valid, test = (table.filter(pl.col("user").is_in(users)) for table in (train, valid, test))
    elif scenario == "fifth":
        is_removed = in_first_domain & (pl.int_range(pl.len()).shuffle(seed=0) % 5 > 0)
        train, test = train.filter(~is_removed), test.filter(in_first_domain)
    else:
        users = pl.concat([train.filter(~in_first_domain)["user"], *([] if links is None else [links["source"]])])
        is_held_out = in_first_domain & pl.col("user").is_in(users.unique().sort().gather_every(5).implode())
        test = pl.concat([train, valid, test]).filter(is_held_out)
        train, valid = train.filter(~is_held_out), valid.filter(~is_held_out)
    return kinrec.Split.given(train, valid, test, links)


def run_model(split: kinrec.Split, model: Any, seed: int, output_directory: Path | None) -> dict[str, Any]:
    """Return the run record, with `ndcg` by domain."""
    comparison = kinrec.compare(split, [model], k=K, seeds=[seed], refit=False, folder=output_directory, progress=False)
    ndcg = comparison.metrics.filter(metric="ndcg", activity="all").select("domain", "value").sort("domain")
    return comparison.runs[0] | {"ndcg": dict(ndcg.rows())}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=CORE_BENCHMARKS, metavar="BENCHMARK")
    parser.add_argument("--scenario", choices=SCENARIOS, default="full")
    parser.add_argument("--models", nargs="+", metavar="SPEC", help="default: cal for several domains, or else daso")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a directory that caches completed runs")


def run_suite(arguments: argparse.Namespace) -> None:
    print_header("Benchmark", "Model", "ials, seed 0", "× ials by seed", "Mean", "Epochs", "Seconds, seed 0")
    for name in arguments.only:
        split = build_scenario(load_split(name, get_directory("DATA"), "random"), arguments.scenario)
        ials_runs = [run_model(split, "ials", 0, arguments.out)]
        ials_params = ials_runs[0]["chosen"]
        tuned_ials = kinrec.IALS(**ials_params, popularity_prior=True)
        ials_runs += [run_model(split, tuned_ials, seed, arguments.out) for seed in range(1, arguments.seeds)]
        for spec in arguments.models or ["cal" if len(split.dataset.domains) > 1 else "daso"]:
            is_warm = getattr(parse_model(spec), "warm_start", False)
            model = parse_model(spec, {"ials": ials_params} if is_warm else {})
            runs = [run_model(split, model, seed, arguments.out) for seed in range(arguments.seeds)]
            ratios = [compute_ratio(run["ndcg"], ials["ndcg"]) for run, ials in zip(runs, ials_runs, strict=True)]
            print_row(
                name,
                f"`{spec}`",
                format_by_domain(ials_runs[0]["ndcg"]),
                ", ".join(f"{ratio:.3f}" for ratio in ratios),
                f"{compute_geometric_mean(ratios):.3f}",
                ", ".join(str(run["chosen"].get("epochs", "")) for run in runs),
                f"{runs[0]['fit_seconds']:.0f}",
            )
