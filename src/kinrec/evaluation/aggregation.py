"""Aggregates the runs of a comparison into metric and ablation frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from kinrec.evaluation.evaluator import ACTIVITY_GROUPS, ALL_USERS, METRICS, Evaluator, UserMetrics
from kinrec.evaluation.lifts import compute_lifts
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.runs import Run
from kinrec.evaluation.statistics import apply_holm_correction, compute_bootstrap_interval, compute_paired_p_value
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray

Row: TypeAlias = dict[str, Any]

METRIC_STATISTICS = ("value", "low", "high", "seed_sd", "p_value")
ABLATION_STATISTICS = ("with", "without", "difference", "low", "high", "p_value")


@dataclass(frozen=True)
class AblatedRelation:
    """The relation that an ablation removes: a domain, or the social graph if `domain` is None."""

    domain: str | None = None

    @property
    def label(self) -> str:
        return "links" if self.domain is None else f"domain {self.domain}"


@dataclass(frozen=True)
class WindowRuns:
    """The runs of one test window, each by model label with one run per seed."""

    protocol: EvaluationProtocol
    runs: dict[str, list[Run]] = field(default_factory=dict)
    ablation_runs: dict[tuple[str, AblatedRelation], list[Run]] = field(default_factory=dict)

    def add_run(self, label: str, relation: AblatedRelation | None, run: Run) -> None:
        if relation:
            self.ablation_runs.setdefault((label, relation), []).append(run)
        else:
            self.runs.setdefault(label, []).append(run)


@dataclass(frozen=True)
class ModelMetrics:
    """One model's metrics for the queries of one domain."""

    #: The (metric, cutoff) pairs.
    keys: list[tuple[str, int]]
    #: Shape (seeds, queries, keys).
    values: FloatArray
    #: By window, then by seed.
    by_window: list[list[UserMetrics]]

    @cached_property
    def seed_means(self) -> FloatArray:
        return np.asarray(self.values.mean(axis=0))


@dataclass(frozen=True)
class DomainQueries:
    """The queries of one domain: one for each test user of each window."""

    #: One per window that has test users in the domain.
    evaluators: list[Evaluator]
    cutoffs: Sequence[int]

    @cached_property
    def user_ids(self) -> pl.Series:
        return pl.concat(evaluator.protocol.users[evaluator.domain] for evaluator in self.evaluators)

    @cached_property
    def user_indices(self) -> IntArray:
        return self.user_ids.rank("dense").to_numpy()

    def evaluate_runs(self, runs: Sequence[Sequence[Run]]) -> ModelMetrics:
        """Evaluate one model. `runs` has, for each of `evaluators`, one run per seed."""
        by_window = [
            [self._evaluate_run(evaluator, run) for run in seed_runs]
            for evaluator, seed_runs in zip(self.evaluators, runs, strict=True)
        ]
        keys = list(by_window[0][0].values)
        values = [[np.column_stack([metrics.values[key] for key in keys]) for metrics in seeds] for seeds in by_window]
        return ModelMetrics(keys, np.concatenate(values, axis=1), by_window)

    def generate_activity_masks(self) -> Iterator[tuple[str, list[BoolArray]]]:
        """Yield each non-empty activity group, with the mask of its queries in each window."""
        for group in ALL_USERS, *ACTIVITY_GROUPS:
            window_masks = [evaluator.activity_masks for evaluator in self.evaluators]
            if any(group in masks for masks in window_masks):
                yield group, [masks.get(group, ~masks[ALL_USERS]) for masks in window_masks]

    def _evaluate_run(self, evaluator: Evaluator, run: Run) -> UserMetrics:
        metrics = evaluator.compute_metrics(run.get_recommendations(evaluator.domain), self.cutoffs)
        return evaluator.add_list_properties(metrics, self.cutoffs)


def aggregate_runs(
    windows: Sequence[WindowRuns], cutoffs: Sequence[int], baseline: str | None
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the frames `metrics`, `sources` and `lifts` of a `Comparison`, pooled over `windows`.

    `cutoffs` are the values of k at which to compute the metrics, and `baseline` is that of `compute_lifts`.
    """
    metric_rows, ablation_rows, query_frames, labels = list[Row](), list[Row](), [], list(windows[0].runs)
    for domain in dict.fromkeys(domain for window in windows for domain in window.protocol.users):
        numbers = [number for number, window in enumerate(windows, start=1) if domain in window.protocol.users]
        tested = [windows[number - 1] for number in numbers]
        queries = DomainQueries([Evaluator(window.protocol, domain) for window in tested], cutoffs)
        metrics = {label: queries.evaluate_runs([window.runs[label] for window in tested]) for label in labels}
        metric_rows += ({"domain": domain} | row for row in _generate_metric_rows(queries, metrics))
        for label, relation in tested[0].ablation_runs:
            if relation.domain != domain:
                key = {"model": label, "domain": domain, "source": relation.label}
                ablated = queries.evaluate_runs([window.ablation_runs[label, relation] for window in tested])
                ablation_rows += (key | row for row in _generate_ablation_rows(queries, metrics[label], ablated))
        values = [model.seed_means[:, model.keys.index(("ndcg", cutoffs[0]))] for model in metrics.values()]
        window_numbers = np.repeat(numbers, [len(window.protocol.users[domain]) for window in tested])
        query_frames.append(
            pl.DataFrame({"window": window_numbers, "user": queries.user_ids, "values": np.column_stack(values)})
        )
    protocol = windows[-1].protocol
    return (
        _build_frame(metric_rows, protocol, {"activity": pl.String, "users": pl.Int64}, METRIC_STATISTICS),
        _build_frame(ablation_rows, protocol, {"source": pl.String}, ABLATION_STATISTICS),
        compute_lifts(pl.concat(query_frames), labels, baseline),
    )


def _build_frame(
    rows: list[Row], protocol: EvaluationProtocol, group_schema: Mapping[str, Any], statistics: Sequence[str]
) -> pl.DataFrame:
    schema = {"model": pl.String, "domain": pl.String, **group_schema, "metric": pl.String, "k": pl.Int64}
    frame = pl.DataFrame(rows, schema=schema | dict.fromkeys(statistics, pl.Float64)).fill_nan(None)
    return frame.with_columns(split=pl.lit(protocol.split.name), ranking=pl.lit(protocol.ranking_description))


def _generate_metric_rows(queries: DomainQueries, metrics: Mapping[str, ModelMetrics]) -> Iterator[Row]:
    labels = list(metrics)
    for group, window_masks in queries.generate_activity_masks():
        user_indices = queries.user_indices[query_mask := np.concatenate(window_masks)]
        rows = [
            *_generate_mean_rows(metrics, query_mask, user_indices),
            *_generate_coverage_rows(queries, metrics, window_masks),
        ]
        rows.sort(key=lambda row: (labels.index(row["model"]), METRICS.index(row["metric"]), row["k"]))
        user_count = len(np.unique(user_indices))
        yield from ({"activity": group, "users": user_count} | row for row in rows)


def _generate_mean_rows(
    metrics: Mapping[str, ModelMetrics], query_mask: BoolArray, user_indices: IntArray
) -> Iterator[Row]:
    """Yield each metric's mean over `query_mask`, with its interval and its p-value against the best model."""
    # Shape (queries, keys, models).
    values = np.stack([model.seed_means[query_mask] for model in metrics.values()], axis=2)
    means, bounds = values.mean(axis=0), compute_bootstrap_interval(values.reshape(len(values), -1), user_indices)
    low, high = (bound.reshape(means.shape) for bound in bounds)
    for column, (metric, k) in enumerate(next(iter(metrics.values())).keys):
        best_index, p_values = means[column].argmax(), np.full(len(metrics), np.nan)
        is_other_model = np.arange(len(metrics)) != best_index
        differences = values[:, column, is_other_model] - values[:, column, [best_index]]
        p_values[is_other_model] = apply_holm_correction(compute_paired_p_value(differences, user_indices))
        for model_index, (label, model) in enumerate(metrics.items()):
            yield {
                "model": label,
                "metric": metric,
                "k": k,
                "value": means[column, model_index],
                "low": low[column, model_index],
                "high": high[column, model_index],
                "seed_sd": _compute_standard_deviation(model.values[:, query_mask, column].mean(axis=1)),
                "p_value": p_values[model_index],
            }


def _generate_coverage_rows(
    queries: DomainQueries, metrics: Mapping[str, ModelMetrics], window_masks: Sequence[BoolArray]
) -> Iterator[Row]:
    """Yield the mean coverage of the windows that have a query in their mask."""
    for (label, model), k in product(metrics.items(), queries.cutoffs):
        coverages = [
            [evaluator.compute_coverage(user_metrics, k, mask) for user_metrics in seed_metrics]
            for evaluator, seed_metrics, mask in zip(queries.evaluators, model.by_window, window_masks, strict=True)
            if mask.any()
        ]
        values = np.mean(coverages, axis=0)
        statistics = {"value": values.mean(), "seed_sd": _compute_standard_deviation(values)}
        yield {"model": label, "metric": "coverage", "k": k} | statistics


def _generate_ablation_rows(queries: DomainQueries, full: ModelMetrics, ablated: ModelMetrics) -> Iterator[Row]:
    """Yield the paired difference of each metric between the `full` and the `ablated` runs."""
    differences = full.seed_means - ablated.seed_means
    means = (values.mean(axis=0) for values in (full.seed_means, ablated.seed_means, differences))
    bounds = compute_bootstrap_interval(differences, queries.user_indices)
    columns = zip(*means, *bounds, compute_paired_p_value(differences, queries.user_indices), strict=True)
    for (metric, k), statistics in zip(full.keys, columns, strict=True):
        yield {"metric": metric, "k": k} | dict(zip(ABLATION_STATISTICS, statistics, strict=True))


def _compute_standard_deviation(values: FloatArray) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None
