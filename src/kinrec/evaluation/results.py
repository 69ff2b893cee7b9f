"""The results of a comparison, and their formatted tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from kinrec.evaluation.evaluator import ALL_USERS
from kinrec.evaluation.protocol import partition_by_domain
from kinrec.evaluation.statistics import SIGNIFICANCE_LEVEL
from kinrec.evaluation.tasks import TASK_DESCRIPTIONS
from kinrec.evaluation.text_tables import TextTable
from kinrec.evaluation.verdict import format_lift, format_lift_interval, format_verdict, is_significant

ACCURACY_TITLES = {"ndcg": "NDCG", "recall": "Recall", "precision": "Precision", "hit_rate": "Hit rate", "mrr": "MRR"}
#: A higher value of these metrics is not always better.
LIST_PROPERTY_TITLES = {
    "coverage": "Coverage",
    "novelty": "Novelty",
    "diversity": "Diversity",
    "new_items": "New items",
}
LEGEND = (
    "Intervals are 95% bootstrap intervals over users. p is from a paired t-test, with Holm's correction for the "
    f"number of models; a difference is significant at p < {SIGNIFICANCE_LEVEL}."
)


@dataclass(frozen=True, repr=False)
class ComparisonResults:
    metrics: pl.DataFrame
    """`model, domain, activity, users, metric, k, value, low, high, seed_sd, p_value, split, ranking`."""
    sources: pl.DataFrame
    """Ablations: `model, domain, source, metric, k, with, without, difference, low, high, p_value,
    split, ranking`."""
    runs: list[dict[str, Any]]
    """One record per fit: settings, seed, library versions, split fingerprint, learning curve, seconds and memory."""
    config: dict[str, Any]
    notes: list[str]
    lifts: pl.DataFrame
    """The gain in the primary metric over all domains: `model, baseline, window, users, value, baseline_value, lift,
    low, high, p_value`. `window` is null for all windows together."""
    examples: pl.DataFrame
    """For a few test users: `example, kind, model, rank, domain, item, is_target, title`. `kind` is "history",
    "targets" or "recommendations"."""
    preface: str = ""
    """Text that the report shows above the verdict."""

    @property
    def verdict(self) -> str:
        """The best model, its lift over the baseline with an interval, and whether that is significant."""
        return " ".join(self.verdict_sentences)

    @cached_property
    def verdict_sentences(self) -> list[str]:
        if not self.lifts.is_empty():
            return format_verdict(self.lifts, self.primary_metric_title)
        rows = pl.concat(map(self.get_leaderboard, self.domains)).to_dicts()
        values = ", ".join(f"{row['value']:.4f}" + f" in {row['domain']}" * (len(rows) > 1) for row in rows)
        return [
            f"{rows[0]['model']} has {self.primary_metric_title} {values}.",
            "Add a second model to measure a lift.",
        ]

    @property
    def protocol_fields(self) -> dict[str, str]:
        """The dates, the task and the rest of the protocol, by title."""
        config, fields = self.config, {}
        first, last = config["windows"][0], config["windows"][-1]
        if len(config["windows"]) > 1:
            fields["Test"] = f"{len(config['windows'])} windows, {first['start']} to {last['end']}"
            fields["Training"] = "all events before each window"
        else:
            counts = f"{first['targets']:,} targets of {first['users']:,} users"
            fields["Test"] = f"{first['test']}, {counts}" if first["test"] else counts
            fields["Training"] = first["fit"] or "all other events"
        fields["Training"] += ", except the validation set" * (not config["refit"])
        if config["task"]:
            fields["Task"] = f"predict {TASK_DESCRIPTIONS[config['task']]}"
        seeds = ", ".join(map(str, config["seeds"]))
        return fields | {"Split": config["split"], "Ranking": config["ranking"], "Model seeds": seeds}

    @property
    def protocol_description(self) -> str:
        return " ".join(f"{title}: {text}." for title, text in self.protocol_fields.items())

    @property
    def domains(self) -> list[str]:
        return list(self._metrics_by_domain)

    @property
    def labels(self) -> list[str]:
        return self.metrics["model"].unique(maintain_order=True).to_list()

    @property
    def primary_metric_title(self) -> str:
        """The title of the metric that orders the models: NDCG at the first cutoff."""
        return f"NDCG@{self.config['k'][0]}"

    def filter_primary_metric(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `frame`, a subset of `metrics` or `sources`, for NDCG at the first cutoff."""
        return frame.filter(metric="ndcg", k=self.config["k"][0])

    def get_leaderboard(self, domain: str) -> pl.DataFrame:
        """Return each model's primary metric over all test users of `domain`, in descending order."""
        overall = self.filter_primary_metric(self._metrics_by_domain[domain]).filter(activity=ALL_USERS)
        return overall.sort("value", descending=True, maintain_order=True)

    def get_activity_metrics(self, domain: str) -> pl.DataFrame:
        """Return each model's primary metric for each activity group of `domain`."""
        return self.filter_primary_metric(self._metrics_by_domain[domain]).filter(pl.col("activity") != ALL_USERS)

    def build_lift_tables(self) -> Iterator[TextTable]:
        """Yield every model's lift over the baseline and, with several windows, the best model's lift in each."""
        if self.lifts.is_empty():
            return
        model, baseline = self.lifts["model", "baseline"].row(0)
        lifts, header = self.lifts.filter(baseline=baseline), ["Result", self.primary_metric_title, "Lift", "Interval"]
        overall = lifts.filter(pl.col("window").is_null()).to_dicts()
        cells = [[row["model"], *_format_lift_cells(row)] for row in overall]
        position = sum(row["value"] > row["baseline_value"] for row in overall)
        cells.insert(position, [baseline, "baseline", _format_number(overall[0]["baseline_value"]), "", ""])
        title = f"Lift over {baseline}" + ", in all domains" * (len(self.domains) > 1)
        yield TextTable(title, ["Model", *header], cells).drop_empty_columns()
        if rows := lifts.filter(pl.col("window").is_not_null(), model=model).to_dicts():
            cells = [
                [self.config["windows"][row["window"] - 1]["test"], *_format_lift_cells(row), f"{row['users']:,}"]
                for row in rows
            ]
            yield TextTable(f"Lift of {model} in each window", ["Window", *header, "Users"], cells).drop_empty_columns()

    def build_leaderboard_table(self, domain: str) -> TextTable:
        leaderboard = self.get_leaderboard(domain)
        cells = [
            [
                row["model"],
                "best" if row["p_value"] is None else "tied with best" if _is_best(row) else "worse",
                _format_number(row["value"]),
                _format_interval(row),
                _format_number(row["seed_sd"]),
                _format_p_value(row["p_value"]),
            ]
            for row in leaderboard.iter_rows(named=True)
        ]
        header = ["Model", "Result", self.primary_metric_title, "Interval", "Seed s.d.", "p"]
        return TextTable(f"{domain}: {leaderboard['users'][0]:,} users", header, cells).drop_empty_columns()

    def build_metric_tables(self, domain: str) -> Iterator[TextTable]:
        """Yield the accuracy metrics at each cutoff and the list properties at the first, over all test users."""
        metrics, cutoffs = self._metrics_by_domain[domain].filter(activity=ALL_USERS), self.config["k"]
        selections = [("accuracy", ACCURACY_TITLES, k) for k in cutoffs]
        for subject, titles, k in *selections, ("list properties", LIST_PROPERTY_TITLES, cutoffs[0]):
            rows = metrics.filter(pl.col("metric").is_in(list(titles)), k=k)
            header = [titles[metric] for metric in rows["metric"].unique(maintain_order=True)]
            yield _build_model_table(f"{domain}: {subject} at {k}", header, rows)

    def build_activity_table(self, domain: str) -> TextTable:
        metrics = self.get_activity_metrics(domain)
        groups = metrics.select("activity", "users").unique(maintain_order=True).rows()
        header = [f"{group} ({user_count:,})" for group, user_count in groups]
        return _build_model_table(f"{domain}: {self.primary_metric_title} by history length (users)", header, metrics)

    def build_ablation_table(self) -> TextTable:
        cells = [
            [
                row["model"],
                row["domain"],
                row["source"],
                _format_effect(row),
                f"{row['difference']:+.4f}",
                _format_interval(row),
            ]
            for row in self.filter_primary_metric(self.sources).iter_rows(named=True)
        ]
        header = ["Model", "Domain", "Source", "Effect", "Gain", "Interval"]
        return TextTable(f"Ablations: gain in {self.primary_metric_title} from each source", header, cells)

    def build_cost_table(self) -> TextTable:
        cost_columns = dict.fromkeys(("fit_seconds", "rank_seconds", "memory_mb"), pl.Float64)
        measured_runs = [run for run in self.runs if not run["without"] and run["fit_seconds"] is not None]
        costs = pl.DataFrame(measured_runs, schema={"label": pl.String} | cost_columns)
        mean_costs = costs.group_by("label", maintain_order=True).mean()
        cells = [
            [label, f"{fit_seconds:.1f}", f"{rank_seconds:.2f}", f"{memory_mb:,.0f}"]
            for label, fit_seconds, rank_seconds, memory_mb in mean_costs.rows()
        ]
        return TextTable("Cost of a run", ["Model", "Fit, s", "Ranking, s", "Added memory, MB"], cells)

    def build_tables(self) -> Iterator[TextTable]:
        """Yield the tables of the terminal and LaTeX output."""
        yield from self.build_lift_tables()
        for domain in self.domains:
            yield self.build_leaderboard_table(domain)
            yield from self.build_metric_tables(domain)
        yield from (table for table in (self.build_ablation_table(), self.build_cost_table()) if table.rows)

    @cached_property
    def _metrics_by_domain(self) -> dict[str, pl.DataFrame]:
        return partition_by_domain(self.metrics)


def _build_model_table(title: str, header: list[str], metrics: pl.DataFrame) -> TextTable:
    """Return one table row per model: its label, then its values in the order of `metrics`."""
    cells, bold_cells = [], set()
    for row_index, model_metrics in enumerate(metrics.partition_by("model")):
        cells.append([model_metrics["model"][0]])
        for column_index, row in enumerate(model_metrics.iter_rows(named=True), start=1):
            is_accuracy = row["metric"] in ACCURACY_TITLES
            cells[-1].append(_format_number(row["value"]) if is_accuracy else f"{row['value']:.3f}")
            if is_accuracy and _is_best(row):
                bold_cells.add((row_index, column_index))
    return TextTable(title, ["Model", *header], cells, frozenset(bold_cells))


def _is_best(row: dict[str, Any]) -> bool:
    """Return whether the value of `row` is the best, or not significantly below it."""
    return row["p_value"] is None or bool(row["p_value"] >= SIGNIFICANCE_LEVEL)


def _format_lift_cells(row: dict[str, Any]) -> list[str]:
    result = (
        ("better" if row["value"] > row["baseline_value"] else "worse") if is_significant(row) else "not significant"
    )
    return [result, _format_number(row["value"]), format_lift(row["lift"]), format_lift_interval(row)]


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _format_interval(row: dict[str, Any]) -> str:
    return "" if row["low"] is None else f"{row['low']:.4f} to {row['high']:.4f}"


def _format_p_value(p_value: float | None) -> str:
    return "" if p_value is None else "below 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _format_effect(row: dict[str, Any]) -> str:
    return "not significant" if row["p_value"] >= SIGNIFICANCE_LEVEL else "helps" if row["difference"] > 0 else "harms"
