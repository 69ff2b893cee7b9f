import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import numpy as np
import polars as pl
import pytest
from synthetic_data import generate_follows, generate_purchases

import kinrec
from kinrec.evaluation import model_adapters
from kinrec.evaluation.papers.claims import INCONCLUSIVE, REFUTED, SUPPORTED, Claim
from kinrec.evaluation.papers.datasets import load_split
from kinrec.evaluation.papers.experiment_suite import Paper, Section
from kinrec.evaluation.papers.reproduction import PAPERS
from kinrec.evaluation.trials import TrialSearch, create_search_context, open_trial_cache
from kinrec.models import parse_model
from kinrec.training.context import FitContext
from kinrec.training.search import SearchRange


def write_dataset(name, *domains):
    (directory := Path("data", name)).mkdir(parents=True)
    frames = (
        generate_purchases(domain, seed=seed).with_columns(domain=pl.lit(domain)) for seed, domain in enumerate(domains)
    )
    pl.concat(frames).write_parquet(directory / "interactions.parquet")
    generate_follows().write_parquet(directory / "links.parquet")


@pytest.mark.parametrize(
    ("paper", "headings", "claim_count", "plot_count", "published"),
    [
        ("daso", ["Table 2", "Figure 3", "Ablations"], 7, 1, ".0509 / .0514 / .0518"),
        (
            "cal",
            ["Table II", "Table II", "Figure 4", "Figure 5", "Table IV", "Ablations"],
            16,
            4,
            ".9028 / .7077 / .6454",
        ),
    ],
)
def test_quick_run_writes_every_experiment_and_resumes(
    run, monkeypatch, paper, headings, claim_count, plot_count, published
):
    write_dataset("ciao", "items")
    write_dataset("douban-book-music", "books", "music")
    write_dataset("epinions-3", "books", "movies", "music")
    status, page, _ = run("reproduce", paper, "--data", "data", "--quick")
    assert status == 0
    assert re.findall(r"### ([^:\n]+?)(?::|\n| of)", page) == headings
    assert all(text in page for text in ("A quick run", "Skipped ", "`popular`", "`ials`", published))
    plots = re.findall(r"!\[.*\]\((.*)\)", page)
    assert [Path("reproduction", plot).read_text("utf-8")[:4] for plot in plots] == ["<svg"] * plot_count
    results = json.loads(Path(f"reproduction/{paper}-quick.json").read_text())
    assert len(results["claims"]) == claim_count
    warm_starts = {
        (run["fingerprint"], str(run["settings"]["ials"]))
        for run in results["runs"]
        if run["settings"].get("warm_start")
    }
    assert len(warm_starts) == len(dict(warm_starts)) > 0  # One iALS configuration per split.

    monkeypatch.setattr(model_adapters, "train_recommender", None)
    assert run("reproduce", paper, "--data", "data", "--quick")[1] == page


def test_search_is_recorded_and_applies_to_the_specifications_that_extend_it(run, monkeypatch):
    write_dataset("ciao", "items")
    specs = "pmf epochs=2", "pmf epochs=2 dim=3", "pmf epochs=2 warm_start=true", "pmf epochs=1"

    def run_experiment(suite):
        for spec in specs:
            suite.run_seeds(suite.splits["ciao"], spec)
        return Section("All")

    space = {"dim": (4, 8), "learning_rate": SearchRange(0.1, 0.2)}
    monkeypatch.setitem(
        PAPERS, "daso", Paper("DASO", ("ciao",), "leave-one-out", 9, {"all": run_experiment}, {specs[0]: space})
    )
    arguments = "reproduce", "daso", "--data", "data"
    status, page, error = run(*arguments, "--trials", 5)
    assert (status, "Best of 5 trials" in page) == (0, True), error
    record = json.loads(Path("reproduction/searches/daso/ciao/pmf-epochs-2.json").read_text())
    assert (len(record["trials"]), record["negatives"]) == (5, 9)
    assert record["quality"] == max(trial["quality"] for trial in record["trials"]) > record["trials"][0]["quality"]

    assert run(*arguments, "--seeds", 2)[0] == 0
    runs = {run["label"]: run for run in json.loads(Path("reproduction/daso.json").read_text())["runs"]}
    searched_rate = record["settings"]["learning_rate"]
    assert [runs[spec]["settings"]["learning_rate"] == searched_rate for spec in specs] == [True, True, False, False]
    assert runs[specs[1]]["settings"]["dim"] == 3
    by_seed = runs[specs[0]]["ndcg@10_by_seed"]["items"]
    assert (len(set(by_seed)), np.mean(by_seed)) == (2, pytest.approx(runs[specs[0]]["metrics"]["items"]["ndcg@10"]))


def test_search_of_a_finite_grid_repeats_no_point():
    split = kinrec.Split.of(kinrec.load(generate_purchases("book")), "leave-one-out")
    context = create_search_context(split, FitContext(split.dataset.interactions))
    search = TrialSearch(split, parse_model("pmf epochs=1"), context, {"dim": (2, 3, 4, 64)})
    for _ in range(4):
        search.submit_trial()
    assert sorted(trial["settings"].get("dim", 64) for trial in search.trials) == [2, 3, 4, 64]


def test_concurrent_workers_share_cached_tasks_and_run_each_once(tmp_path):
    barrier, started_tasks = Barrier(2, timeout=30), []

    def run_task(number):
        started_tasks.append(number)
        barrier.wait()  # Passes only if the worker that found a task locked has started another.
        return {"number": number}

    def run_worker(_):
        cache = open_trial_cache(tmp_path)
        pending_results = [cache.submit_once(number, lambda n=number: partial(run_task, n)) for number in range(2)]
        return [wait()["number"] for wait in pending_results]

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(run_worker, range(2))) == [[0, 1], [0, 1]]
    assert sorted(started_tasks) == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--data", "nowhere"), "has none of the subdirectories"),
        (("--data", ".", "--only", "table-9"), "daso experiment 'table-9'"),
        (("--data", ".", "--dataset", "chow"), "daso dataset 'chow'"),
        (("--data", ".", "--model", "bpr"), "needs trials"),
        (("--data", ".", "--trials", "0"), "trials must be"),
    ],
)
def test_invalid_arguments_fail_before_writing_output(run, arguments, message):
    status, _, error = run("reproduce", "daso", *arguments)
    assert (status, message in error, Path("reproduction").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("mean_differences", "allow_losses", "verdict"),
    [
        ((1, 1, 0), False, SUPPORTED),
        ((1, 1, -1), False, REFUTED),
        ((1, 1, -1), True, SUPPORTED),
        ((1, 0, -1), True, REFUTED),
        ((1, 0, 0), False, INCONCLUSIVE),
        ((), False, INCONCLUSIVE),
    ],
)
def test_verdict_follows_significant_wins_and_losses(mean_differences, allow_losses, verdict):
    cases = (np.array([-1, 1] * 50) + mean for mean in mean_differences)
    assert Claim.from_differences("", cases, allow_losses=allow_losses).verdict == verdict


@pytest.mark.parametrize("file_names", [["interactions"], ["train", "valid", "test"]])
def test_paper_datasets_count_every_rating_as_positive(tmp_path, file_names):
    (tmp_path / "ciao").mkdir()
    for name in file_names:
        generate_purchases(name).with_columns(rating=pl.int_range(pl.len()) % 5 + 1).write_parquet(
            tmp_path / "ciao" / f"{name}.parquet"
        )
    split = load_split("ciao", tmp_path, "random")
    assert len(split.dataset.to_frame()) + len(split.test) == 400 * len(file_names)
