"""Compares models on one split."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kinrec.api.fitting import check_device, log_data_findings
from kinrec.data.dataset import Dataset
from kinrec.evaluation.aggregation import AblatedRelation, WindowRuns, aggregate_runs
from kinrec.evaluation.comparison import Comparison
from kinrec.evaluation.examples import build_examples
from kinrec.evaluation.model_selection import add_baselines, create_adapters, select_runnable_models
from kinrec.evaluation.notes import generate_run_notes, generate_split_notes
from kinrec.evaluation.periods import Cutoff, Horizon
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.runs import Runner
from kinrec.evaluation.split import Split
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.training.cluster import connect_workers
from kinrec.training.context import Device
from kinrec.training.progress import show_progress_bars
from kinrec.utils.errors import KinrecError, check_count, check_seed
from kinrec.utils.files import make_directory
from kinrec.utils.forks import check_fork_safety
from kinrec.utils.keywords import reject_unknown_keywords
from kinrec.utils.paths import expand_path

DEFAULT_CUTOFFS = (10, 20)


@reject_unknown_keywords
def compare(
    data: Dataset | Split,
    models: Any = None,
    *,
    split: str | None = None,
    cutoff: Cutoff | None = None,
    horizon: Horizon | None = None,
    windows: int | None = None,
    task: str | None = None,
    negatives: int | None = None,
    k: int | Iterable[int] = DEFAULT_CUTOFFS,
    seeds: int | Iterable[int] = 1,
    sources: bool = False,
    max_users: int | None = None,
    refit: bool = True,
    folder: str | os.PathLike[str] | None = None,
    device: Device = "auto",
    threads: int | None = None,
    progress: bool = True,
    cluster: str | None = None,
) -> Comparison:
    """Fit each model on the same training set, and evaluate its recommendations on the same test set.

    Args:
        data: A `kinrec.Split`, or a `kinrec.Dataset`, which is split by time if it has times, and else randomly.
        models: A list of models, or a mapping from labels to models. Each is a name with optional settings, as in
            "daso preset=paper"; an instance such as `kinrec.DASO()`; a result of `tune`; an external model object; or
            a table or `Path` of precomputed recommendations. The default is popular, auto and ials, and if PyTorch is
            installed, daso for data with links and cal for data with several domains. A time split adds trending.
        split: With `cutoff`, `horizon`, `windows` and `task`, how to split a `Dataset`. See `Split.of`.
        negatives: Rank each user's test items among this many sampled items, instead of the full catalog.
        k: The metric cutoffs. NDCG at the first cutoff orders the models.
        seeds: The number of seeds to fit each model with, or the seeds themselves.
        sources: Run ablations: also fit each model without the links, and without each domain.
        max_users: Evaluate a fixed sample of at most this many test users: per domain, unless the split has a task.
        refit: Whether the final models are trained on the validation set too.
        folder: The output directory that caches finished runs. An identical comparison resumes from it.
        device: The device that trains neural models.
        threads: The number of CPU threads. The default is all available threads.
        progress: Whether to show progress bars when standard error is a terminal.
        cluster: "local" or the address of a Ray cluster that executes the runs. `threads` then applies per task.
    """
    check_fork_safety()
    time_options: dict[str, Any] = {"cutoff": cutoff, "horizon": horizon, "windows": windows, "task": task}
    if not isinstance(data, Split):
        data = Split.of(data, split, **time_options)
    elif names := [name for name, value in ({"split": split} | time_options).items() if value is not None]:
        raise KinrecError(f"data is already split, so pass {names[0]} to kinrec.Split.of instead.")
    cutoffs = [check_count("k", length) for length in dict.fromkeys(k if isinstance(k, Iterable) else [k])]
    requested_seeds = seeds if isinstance(seeds, Iterable) else range(check_count("seeds", seeds))
    model_seeds = [check_seed(seed) for seed in dict.fromkeys(requested_seeds)]
    model_notes: list[str] = []
    if models is None:
        models, model_notes = select_runnable_models(_list_default_models(data.dataset))
    adapters = create_adapters(models)
    if not (cutoffs and model_seeds and adapters):
        raise KinrecError("models, k and seeds must each have at least one element.")
    adapters, baseline = add_baselines(adapters, data)
    results = [
        WindowRuns(EvaluationProtocol(window, max(cutoffs), negatives, max_users, refit)) for window in data.windows
    ]
    check_device(device, cluster)
    for label, adapter in adapters.items():
        if data.later_windows and not adapter.is_trainable:
            raise KinrecError(f"{label} has lists for one cutoff, so windows must be 1.")
        adapter.check(results[0].protocol)
    protocol = results[-1].protocol
    log_data_findings(protocol.split.dataset)

    relations = _list_ablated_relations(protocol) if sources else []
    jobs = [
        (number, label, relation, run_protocol, seed)
        for number, window in enumerate(results, start=1)
        for relation, run_protocol in _build_protocols(window.protocol, relations).items()
        for label, adapter in adapters.items()
        for seed in (model_seeds if adapter.is_trainable else model_seeds[: relation is None])
    ]
    jobs.sort(key=lambda job: (job[0], list(adapters).index(job[1])))
    records = []
    with connect_workers(cluster, threads, device) as workers, show_progress_bars(progress) as track:
        output_directory = make_directory(expand_path(folder)) if folder else None
        runner = Runner(output_directory, resolve_thread_count(threads), device, track, workers)
        pending_runs = [
            (number, label, relation, runner.submit_run(adapters[label], run_protocol, seed))
            for number, label, relation, run_protocol, seed in jobs
        ]
        for number, label, relation, pending_run in track(pending_runs, "Comparing", len(jobs)):
            try:
                run = pending_run()
            except KinrecError as error:
                raise KinrecError(f"{label}: {error}") from error
            results[number - 1].add_run(label, relation, run)
            records.append({"label": label, "without": relation and relation.label, "window": number} | run.record)

    metrics, ablations, lifts = aggregate_runs(results, cutoffs, baseline)
    config = protocol.config | {"k": cutoffs, "seeds": model_seeds, "data": protocol.split.dataset.summary()}
    config |= {"task": data.task, "windows": [_describe_window(window.protocol) for window in results]}
    notes = [*generate_split_notes(data), *model_notes, *generate_run_notes(results, adapters)]
    examples = build_examples(protocol, {label: runs[0] for label, runs in results[-1].runs.items()})
    return Comparison(metrics, ablations, records, config, notes, lifts, examples)


def _list_default_models(dataset: Dataset) -> list[str]:
    return ["popular", "auto", "ials"] + ["daso"] * (dataset.links is not None) + ["cal"] * (len(dataset.domains) > 1)


def _list_ablated_relations(protocol: EvaluationProtocol) -> list[AblatedRelation]:
    dataset = protocol.split.dataset
    relations = [AblatedRelation()] * (dataset.links is not None)
    relations += [AblatedRelation(domain) for domain in dataset.domains if set(protocol.users) - {domain}]
    if not relations:
        raise KinrecError("sources (--sources) needs links or a second domain to ablate, but the data has neither.")
    return relations


def _build_protocols(
    protocol: EvaluationProtocol, relations: list[AblatedRelation]
) -> dict[AblatedRelation | None, EvaluationProtocol]:
    """Return `protocol` under the key None, and a copy without each of `relations` that leaves any test user."""
    protocols: dict[AblatedRelation | None, EvaluationProtocol] = {None: protocol}
    for relation in relations:
        if set(protocol.users) - {relation.domain}:
            domains = [name for name in protocol.split.dataset.domains if name != relation.domain]
            split = protocol.split.select_relations(domains, links=relation.domain is not None)
            protocols[relation] = replace(protocol, split=split, test_users=protocol.test["user"].unique())
    return protocols


def _describe_window(protocol: EvaluationProtocol) -> dict[str, Any]:
    period = protocol.split.period
    dates = dict.fromkeys(("fit", "test", "start", "end"))
    if period:
        start, end = map(period.format_time, (period.test_start, period.test_end))
        dates = {"fit": period.fit_description, "test": period.test_description, "start": start, "end": end}
    return dates | {"users": protocol.test["user"].n_unique(), "targets": len(protocol.test)}
