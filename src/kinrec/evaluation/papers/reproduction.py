"""Runs the experiments of a paper, and writes their results as one Markdown page."""

import json
import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

from kinrec.api.fitting import check_device
from kinrec.evaluation.papers import cal, daso
from kinrec.evaluation.papers.claims import build_claim_table
from kinrec.evaluation.papers.experiment_suite import ExperimentSuite, Paper, format_values
from kinrec.evaluation.runs import Runner
from kinrec.evaluation.text_tables import TextTable
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.models import parse_model, read_settings
from kinrec.training.cluster import connect_workers
from kinrec.training.context import Device
from kinrec.training.progress import show_progress_bars
from kinrec.training.validation import VALIDATION_K
from kinrec.utils.errors import KinrecError, build_unknown_name_error, check_count
from kinrec.utils.files import make_directory, write_text
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.paths import expand_path

PAPERS: dict[str, Paper] = {"daso": daso.PAPER, "cal": cal.PAPER}
DEFAULT_SEED_COUNT = 3
QUICK_WARNING = "**A quick run, on a few users and epochs. Its metrics and verdicts say nothing about the paper.**"


@reject_unknown_keywords
def reproduce(
    paper: str,
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] = "reproduction",
    *,
    only: Iterable[str] | None = None,
    datasets: Iterable[str] | None = None,
    seeds: int = DEFAULT_SEED_COUNT,
    trials: int | None = None,
    models: Iterable[str] | None = None,
    quick: bool = False,
    device: Device = "auto",
    threads: int | None = None,
    progress: bool = True,
    cluster: str | None = None,
) -> Path:
    """Reproduce the tables and figures of a paper, and return the path of the Markdown page with the results.

    Args:
        paper: "daso" or "cal".
        data: A directory with one subdirectory per dataset. By default the datasets are downloaded.
        out: The output directory for the page, its plots and its JSON. It caches finished runs and trials, so that
            a command resumes, and several processes that run it at once share the work.
        only: The experiments to run, such as "table-2" or "figure-4". The default is all.
        datasets: The datasets to use, such as "lastfm". The default is all.
        seeds: The number of seeds in the comparisons that could be close.
        trials: Instead of the experiments, run this many trials of each search on the validation sets. The page then
            lists the results, and later runs with the same `out` use them instead of the packaged searches.
        models: With `trials`, the names of the models to search. The default is all.
        quick: Run a smoke test on a few users and epochs.
        device: The device that trains neural models.
        threads: The number of CPU threads. The default is all available threads.
        progress: Whether to show progress bars when standard error is a terminal.
        cluster: "local" or the address of a Ray cluster that executes the runs. `threads` then applies per task.
    """
    check_fork_safety()
    if paper not in PAPERS:
        raise build_unknown_name_error("paper", paper, PAPERS)
    if models and trials is None:
        raise KinrecError("models selects the searches to run, and so needs trials.")
    config, seed_count = PAPERS[paper], check_count("seeds", seeds)
    trial_count = None if trials is None else check_count("trials", trials)
    experiment_names = _select_names(f"{paper} experiment", only, config.experiments)
    dataset_names = _select_names(f"{paper} dataset", datasets, config.dataset_names)
    model_names = _select_names(f"{paper} search", models, dict.fromkeys(spec.split()[0] for spec in config.searches))
    check_device(device, cluster)
    # Report a missing extra now, and not after hours of training.
    import_module("kinrec.evaluation.trials" if trial_count else "kinrec.evaluation.charts")
    parse_model(paper).check_dependencies()
    output_directory = expand_path(out)
    job_names = ["search", *model_names * bool(models)] if trial_count else experiment_names * bool(only)
    page_name = "-".join([paper, *job_names, *dataset_names * bool(datasets), *["quick"] * quick])
    page_path = output_directory / f"{page_name}.md"
    with connect_workers(cluster, threads, device) as workers, show_progress_bars(progress) as track:
        runner = Runner(output_directory, resolve_thread_count(threads), device, track, workers)
        suite = ExperimentSuite(config, dataset_names, expand_path(data) if data else None, runner, quick, seed_count)
        make_directory(output_directory)
        if trial_count:
            blocks = _run_searches(suite, model_names, trial_count)
        else:
            blocks = _run_experiments(suite, experiment_names, page_path)
    header = [f"## {config.title}", *[QUICK_WARNING] * quick, *suite.missing_data_notes]
    write_text(page_path, "\n\n".join([*header, *blocks]) + "\n")
    return page_path


def _select_names(kind: str, requested: Iterable[str] | None, choices: Iterable[str]) -> list[str]:
    names = [requested] if isinstance(requested, str) else list(requested or choices)
    if unknown_names := [name for name in names if name not in choices]:
        raise build_unknown_name_error(kind, unknown_names[0], choices)
    return names


def _run_searches(suite: ExperimentSuite, model_names: Sequence[str], trial_count: int) -> list[str]:
    """Write the records of the searches, and return a Markdown table of their results."""
    specs, rows = [spec for spec in suite.paper.searches if spec.split()[0] in model_names], []
    paths = []
    for has_fallback in False, True:  # A search starts from the finished record of its fallback.
        splits = {
            name: split for name, split in suite.splits.items() if (name in suite.searches.fallbacks) == has_fallback
        }
        paths += suite.searches.run_searches(splits, specs, trial_count, suite.runner, suite.create_model)
    for path in paths:
        record = read_settings(path)
        settings = " ".join(f"{key}={value}" for key, value in record["settings"].items())
        qualities = format_values([record["trials"][0]["quality"], record["quality"]])
        rows.append([path.parent.name, f"`{record['model']} {settings}`", qualities])
    header = ["Dataset", f"Best of {trial_count} trials", "Defaults / best"]
    return [TextTable(f"Validation NDCG@{VALIDATION_K}:", header, rows).to_markdown()]


def _run_experiments(suite: ExperimentSuite, experiment_names: Sequence[str], page_path: Path) -> list[str]:
    """Write the plots and the JSON beside `page_path`, and return the Markdown blocks of the page."""
    tracked_names = suite.runner.progress(experiment_names, "Reproducing", len(experiment_names))
    sections = {name: suite.paper.experiments[name](suite) for name in tracked_names}
    claims = [claim for section in sections.values() for claim in section.claims]
    blocks = [build_claim_table(claims).to_markdown()] if claims else []
    for experiment_name, section in sections.items():
        blocks += [f"### {section.title}", *section.blocks] if section.blocks else []
        for plot_name, svg in section.plots.items():
            file_name = f"{suite.paper.title.lower()}-{experiment_name}-{plot_name}{'-quick' * suite.quick}.svg"
            write_text(page_path.with_name(file_name), svg)
            blocks.append(f"![{section.title}: {plot_name}]({file_name})")
    results = {"claims": [claim.to_dict() for claim in claims], "runs": suite.collect_records()}
    write_text(page_path.with_suffix(".json"), json.dumps(results, indent=1))
    return blocks
