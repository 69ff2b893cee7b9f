"""The caveats of a comparison: what was left out, and what limits a model's result."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from kinrec.evaluation.aggregation import WindowRuns
from kinrec.evaluation.model_adapters import ModelAdapter
from kinrec.evaluation.protocol import QUERY_COLUMNS, partition_by_domain
from kinrec.evaluation.split import Split


def generate_split_notes(split: Split) -> Iterator[str]:
    """The counts are sums over the windows of `split`."""
    if split.fallback_reason:
        yield f"The split is random, because a time split is not possible. {split.fallback_reason}"
    counts = Counter({note: count for note, count in split.dataset.notes.items() if "left out" in note})
    skipped_counts, cold_counts, target_counts = Counter[str](), Counter[str](), Counter[str]()
    for window in split.windows:
        counts.update(window.notes)
        dataset, test_by_domain = window.dataset, partition_by_domain(window.test)
        for name, domain in dataset.domains.items():
            test = test_by_domain.get(name, window.test.clear())
            domain_users = dataset.users.text.gather(dataset.domain_user_indices[name])
            skipped_counts[name] += int((~domain_users.is_in(test["user"].implode())).sum())
            cold_counts[name] += int((~test["item"].is_in(domain.items.text.implode())).sum())
            target_counts[name] += len(test)
    yield from (f"{note.capitalize()}: {count:,}." for note, count in counts.items() if count)
    for name in split.dataset.domains:
        if skipped_counts[name] and not split.later_windows:
            yield f"{name}: {skipped_counts[name]:,} users have no test interaction, and are skipped."
        if cold_counts[name] and split.task != "cold":
            yield (
                f"{name}: {cold_counts[name]:,} of {target_counts[name]:,} test interactions have an item that is in "
                "neither the training nor the validation set, and count as misses."
            )
    if split.period and split.dataset.links is not None:
        yield "Links have no dates, so they may include some that were made after the cutoff."


def generate_run_notes(windows: Sequence[WindowRuns], adapters: Mapping[str, ModelAdapter]) -> Iterator[str]:
    query_count = sum(len(users) for window in windows for users in window.protocol.users.values())
    for label, adapter in adapters.items():
        records = [run.record for window in windows for run in window.runs[label]]
        if any(record["cut_short"] for record in records):
            yield f"{label} reached max_epochs before early stopping, and may not have converged."
        if any(record.get("ignores_history") for record in records):
            yield f"{label} cannot use a query's history, other than to exclude its items."
        if adapter.tuning_fingerprint not in (None, windows[0].protocol.split.fingerprint):
            yield f"{label} was tuned on another split. If that trained on this test set, its metrics are too high."
        missing_count = query_count
        for window in windows:
            top_items = window.runs[label][0].recommendations.filter(pl.col("rank") == 1)
            missing_count -= len(top_items.join(window.protocol.test, on=QUERY_COLUMNS, how="semi"))
        if missing_count:
            yield f"{label} has no recommendations for {missing_count:,} of {query_count:,} test users, who score 0."
