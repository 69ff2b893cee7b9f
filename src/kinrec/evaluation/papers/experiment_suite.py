"""The state that the experiments of one paper share: splits, protocols and memoized runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kinrec.evaluation.evaluator import Evaluator
from kinrec.evaluation.model_adapters import BuiltinModelAdapter
from kinrec.evaluation.papers.claims import Claim
from kinrec.evaluation.papers.datasets import load_split, subsample_split
from kinrec.evaluation.papers.searches import PaperSearches
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.runs import Run, Runner
from kinrec.evaluation.split import Split
from kinrec.models import Model, parse_model
from kinrec.models.warm_start import WarmStartModel
from kinrec.training.search import TuningSpace
from kinrec.utils.arrays import FloatArray
from kinrec.utils.errors import KinrecError
from kinrec.utils.workers import PendingResult

#: The name of a metric and its cutoff.
Metric: TypeAlias = tuple[str, int]
#: By domain and metric, the values of the test users, of shape (users,).
MetricsByDomain: TypeAlias = dict[str, dict[Metric, FloatArray]]

CUTOFFS = (3, 5, 10)
PRIMARY_METRIC = ("ndcg", 10)
#: Upper bounds on the settings of a quick run.
QUICK_LIMITS = {"max_epochs": 2, "pretrain_epochs": 1, "walks": 1, "factors": 16, "dim": 16}
EPOCH_LIMIT_MARK = "†"
EPOCH_LIMIT_NOTE = f"{EPOCH_LIMIT_MARK} Reached `max_epochs` before early stopping."


@dataclass(frozen=True)
class Section:
    title: str
    #: Paragraphs and tables, as Markdown.
    blocks: list[str] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    #: SVG documents by name.
    plots: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Paper:
    title: str
    dataset_names: tuple[str, ...]
    #: The split method for a dataset that has no predefined partitions.
    split_method: str
    negatives: int | None
    experiments: Mapping[str, Callable[["ExperimentSuite"], Section]]
    #: By model specification, the settings to search on each dataset. None is the model's `search_space`.
    searches: Mapping[str, TuningSpace | None] = field(default_factory=dict)
    #: See `PaperSearches.fallbacks`.
    search_fallbacks: Mapping[str, str] = field(default_factory=dict)
    #: Whether the models receive a dataset's social graph.
    uses_links: bool = True


@dataclass(frozen=True)
class ExperimentResult:
    """A model's metrics, averaged over its seeds. It blocks on first access only, so that runs can be concurrent."""

    label: str
    protocol: EvaluationProtocol
    #: One run per seed.
    pending_runs: Sequence[PendingResult[Run]]

    @cached_property
    def user_metrics(self) -> MetricsByDomain:
        by_seed = [metrics for metrics, _ in self._metrics_and_records]
        return {
            domain: {metric: np.mean([run[domain][metric] for run in by_seed], axis=0) for metric in metrics}
            for domain, metrics in by_seed[0].items()
        }

    @cached_property
    def record(self) -> dict[str, Any]:
        """The record of the first seed's run, with `cut_short` of any seed."""
        records = [record for _, record in self._metrics_and_records]
        return {"label": self.label} | records[0] | {"cut_short": any(record["cut_short"] for record in records)}

    @cached_property
    def _metrics_and_records(self) -> list[tuple[MetricsByDomain, dict[str, Any]]]:
        evaluators = {domain: Evaluator(self.protocol, domain) for domain in self.protocol.users}

        def compute_metrics(run: Run) -> MetricsByDomain:
            return {
                domain: evaluator.compute_metrics(run.get_recommendations(domain), CUTOFFS).values
                for domain, evaluator in evaluators.items()
            }

        return [(compute_metrics(run), run.record) for run in (wait() for wait in self.pending_runs)]

    def compute_seed_means(self, domain: str, metric: Metric = PRIMARY_METRIC) -> list[float]:
        return [float(metrics[domain][metric].mean()) for metrics, _ in self._metrics_and_records]

    def compute_mean(self, domain: str, metric: Metric = PRIMARY_METRIC) -> float:
        return float(self.user_metrics[domain][metric].mean())

    def compute_differences(self, other: "ExperimentResult", metric: Metric = PRIMARY_METRIC) -> Iterator[FloatArray]:
        """Yield, for each domain of `other`, this run's per-user values minus those of `other`."""
        for domain, other_metrics in other.user_metrics.items():
            yield self.user_metrics[domain][metric] - other_metrics[metric]

    def format_cell(self, domain: str, metrics: Iterable[Metric] = (PRIMARY_METRIC,)) -> str:
        cell = format_values(self.compute_mean(domain, metric) for metric in metrics)
        return f"{cell} {EPOCH_LIMIT_MARK}" if self.record["cut_short"] else cell

    def to_dict(self) -> dict[str, Any]:
        """Return the run record with the mean of each metric in each domain."""
        means = {
            domain: {f"{name}@{k}": float(values.mean()) for (name, k), values in metrics.items()}
            for domain, metrics in self.user_metrics.items()
        }
        by_seed = {domain: self.compute_seed_means(domain) for domain in self.user_metrics}
        return self.record | {"metrics": means, "ndcg@10_by_seed": by_seed}


def evaluate_ordering_claim(
    tables: Iterable[Mapping[str, ExperimentResult]], text: str, *pairs: tuple[str, str], allow_losses: bool = False
) -> Claim:
    """Test the claim that in each of `tables`, the first model of each of `pairs` outperforms the second."""
    cases = (
        case for table in tables for better, worse in pairs for case in table[better].compute_differences(table[worse])
    )
    return Claim.from_differences(text, cases, allow_losses=allow_losses)


def format_values(values: Iterable[float]) -> str:
    return " / ".join(f"{value:.4f}".removeprefix("0") for value in values)


class ExperimentSuite:
    def __init__(
        self,
        paper: Paper,
        dataset_names: Sequence[str],
        data_directory: Path | None,
        runner: Runner,
        quick: bool,
        seed_count: int,
    ) -> None:
        self.paper, self.runner, self.quick, self.seed_count = paper, runner, quick, 1 if quick else seed_count
        assert runner.output_directory
        self.searches = PaperSearches(
            paper.title.lower() + "-quick" * quick,
            paper.searches,
            paper.search_fallbacks,
            paper.negatives,
            runner.output_directory,
        )
        splits = {name: load_split(name, data_directory, paper.split_method) for name in dataset_names}
        if not paper.uses_links:
            splits = {
                name: s and s.select_relations(list(s.dataset.domains), links=False) for name, s in splits.items()
            }
        self.splits = {name: subsample_split(split) if quick else split for name, split in splits.items() if split}
        if not self.splits:
            raise KinrecError(
                f"{data_directory} has none of the subdirectories {', '.join(splits)}, each with train.parquet, "
                "valid.parquet and test.parquet, or with interactions.parquet."
            )
        reason = (
            "is not in the data directory"
            if data_directory
            else "cannot be fetched; prepare it with `kinrec data amazon`"
        )
        self.missing_data_notes = [f"Skipped {name}, which {reason}." for name in splits if name not in self.splits]
        self._protocols: dict[str, EvaluationProtocol] = {}
        self._results: dict[tuple[str, str, int], ExperimentResult] = {}

    def select_splits(self, *dataset_names: str) -> dict[str, Split]:
        """Return the splits of those `dataset_names` that are available."""
        return {name: self.splits[name] for name in dataset_names if name in self.splits}

    def get_protocol(self, split: Split) -> EvaluationProtocol:
        """As in both papers, the validation set is used for model selection only."""
        protocol = EvaluationProtocol(split, max(CUTOFFS), self.paper.negatives, refit=False)
        return self._protocols.setdefault(split.fingerprint, protocol)

    def format_caption(self, dataset_name: str, description: str) -> str:
        protocol = self.get_protocol(self.splits[dataset_name])
        return f"{dataset_name}: {description}. Split: {protocol.split.name}. Ranking: {protocol.ranking_description}."

    def run_model(
        self, split: Split, model_spec: str, dataset_name: str | None = None, seed_count: int = 1
    ) -> ExperimentResult:
        """Submit a run with the searched settings, or return the memoized one.

        Args:
            model_spec: A model name followed by KEY=VALUE settings, which override the searched ones.
            dataset_name: The dataset whose searches apply, if `split` is derived from one of `splits`.
        """
        if (key := (split.fingerprint, model_spec, seed_count)) not in self._results:
            dataset_name = dataset_name or next((name for name, full in self.splits.items() if full is split), None)
            record = self.searches.find_record(dataset_name, model_spec)
            model = self.create_model(split, model_spec, record["settings"] if record else {})
            protocol, adapter = self.get_protocol(split), BuiltinModelAdapter(model)
            runs = [self.runner.submit_run(adapter, protocol, seed) for seed in range(seed_count)]
            self._results[key] = ExperimentResult(model_spec, protocol, runs)
        return self._results[key]

    def run_seeds(self, split: Split, model_spec: str, dataset_name: str | None = None) -> ExperimentResult:
        """Submit `run_model` with `seed_count` seeds, for a comparison that could be close."""
        return self.run_model(split, model_spec, dataset_name, self.seed_count)

    def collect_records(self) -> list[dict[str, Any]]:
        return [result.to_dict() for result in self._results.values()]

    def create_model(self, split: Split, model_spec: str, searched_settings: Mapping[str, Any] | None = None) -> Model:
        explicit_params = parse_model(model_spec).explicit_params
        settings = {key: value for key, value in (searched_settings or {}).items() if key not in explicit_params}
        model = parse_model(model_spec, settings).adapt_to_data(split.dataset.interactions)
        limits = QUICK_LIMITS if self.quick else {}
        settings |= {key: min(limit, getattr(model, key)) for key, limit in limits.items() if hasattr(model, key)}
        if isinstance(model, WarmStartModel) and model.warm_start:  # Initialize from the fit in the table's ials row.
            settings |= {f"ials.{key}": value for key, value in self.run_model(split, "ials").record["chosen"].items()}
        return parse_model(model_spec, settings)
