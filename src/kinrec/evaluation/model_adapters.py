"""One interface for whatever a comparison evaluates, and its implementation for built-in models."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from kinrec.api.fitting import train_recommender
from kinrec.api.learning_curves import get_curve_record
from kinrec.api.recommender import Recommender
from kinrec.data.dataset import KEY_COLUMNS
from kinrec.data.read_options import ReadOptions
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.models import Model
from kinrec.models.iterative import IterativeModel
from kinrec.training.context import FitContext
from kinrec.training.curves import CurveRecord

TEXT_KEY_SCHEMA = pl.Schema(dict.fromkeys(KEY_COLUMNS, pl.String))


@dataclass(frozen=True)
class AdapterFitResult:
    #: Returns `domain, user, item, score`, with ids as text.
    compute_scores: Callable[[], pl.DataFrame]
    best_params: dict[str, float] = field(default_factory=dict)
    #: [epoch, validation NDCG] for each evaluated epoch.
    learning_curve: list[list[float]] = field(default_factory=list)
    #: Whether training reached `max_epochs` before early stopping.
    hit_epoch_limit: bool = False
    #: As `TrainingRecord.learning_curves`.
    learning_curves: CurveRecord = field(default_factory=dict)
    #: Whether the task has a history that the model could only use to exclude items.
    ignores_history: bool = False


class ModelAdapter(ABC):
    #: Whether it is fitted on the split, and so needs one run per seed and per ablation.
    is_trainable = True
    #: The fingerprint of the split on which its hyperparameters were tuned.
    tuning_fingerprint: str | None = None

    @property
    def config(self) -> dict[str, Any]:
        return {}

    @property
    def is_cacheable(self) -> bool:
        """Whether `config` determines the recommendations. It does not for external code, which may have changed."""
        return False

    @abstractmethod
    def check(self, protocol: EvaluationProtocol) -> None:
        """Raise, before any run starts, the errors that would otherwise abort the comparison midway."""

    @abstractmethod
    def fit(self, protocol: EvaluationProtocol, context: FitContext) -> AdapterFitResult: ...


@dataclass(frozen=True)
class BuiltinModelAdapter(ModelAdapter):
    model: Model
    tuning_fingerprint: str | None = None

    def __post_init__(self) -> None:
        self.model.check_dependencies()

    @property
    def config(self) -> dict[str, Any]:
        return {"model": self.model.name, "settings": self.model.model_dump()}

    @property
    def is_cacheable(self) -> bool:
        return type(self.model).__module__.startswith("kinrec.")

    def check(self, protocol: EvaluationProtocol) -> None:
        self.model.check_data(protocol.split.dataset.interactions)

    def fit(self, protocol: EvaluationProtocol, context: FitContext) -> AdapterFitResult:
        split, model, threads = protocol.split, self.model, context.threads
        # In a task, the model selects its hyperparameters on its own holdout, and so is the one that `fit` returns.
        validation = None if split.task and protocol.refit else split.build_validation_set(threads)
        validation = validation and replace(validation, negatives=protocol.negatives)
        if validation and not protocol.refit:
            interactions = validation.train  # The same object, which tells the model not to fit a second time.
        else:
            interactions = split.get_interactions(*protocol.training_partitions)
        context = replace(context, interactions=interactions, explicit_validation=validation)
        # The tables of a task have the default column names and formats.
        read_options = ReadOptions(min_rating=split.dataset.read_options.min_rating)
        recommender = train_recommender(replace(split.dataset, read_options=read_options), model, context)
        training, uses_history = recommender.training, "update" in recommender.info()["can"]
        return AdapterFitResult(
            partial(_compute_builtin_scores, recommender, protocol, uses_history, threads),
            training.chosen,
            training.curve,
            isinstance(model, IterativeModel) and model.hit_epoch_limit(training.chosen),
            get_curve_record(training),
            protocol.history is not None and not uses_history,
        )


def _compute_builtin_scores(
    recommender: Recommender, protocol: EvaluationProtocol, uses_history: bool, threads: int
) -> pl.DataFrame:
    """Query `recommender` as an application would in the task of `protocol`."""
    if protocol.negatives:
        return recommender.score(protocol.candidates, threads=threads).cast(TEXT_KEY_SCHEMA)
    split, options = protocol.split, dict[str, Any]()
    if split.task == "repeat":
        options["keep_seen"] = True
    elif split.ground_truth.new_items:
        recommender = recommender.update(items=split.ground_truth.new_items, threads=threads)
    elif protocol.history is not None:
        rows = protocol.history if uses_history else split.seen_pairs.join(protocol.history, KEY_COLUMNS, "semi")
        options["history" if uses_history else "exclude"] = rows if len(rows) else None
    if split.task == "cold":
        options["only"] = split.ground_truth.new_item_pairs
    with _silence_query_notes():
        frames = [
            recommender.recommend(users, domain, protocol.k, threads=threads, **options)
            for domain, users in protocol.users.items()
        ]
    return pl.concat(frame.select(*KEY_COLUMNS, "score").cast(TEXT_KEY_SCHEMA) for frame in frames)


@contextmanager
def _silence_query_notes() -> Iterator[None]:
    """Queries log their unknown items and negative events, which a test period is expected to have."""
    logger, thread_id = logging.getLogger("kinrec.api.queries"), threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


@dataclass(frozen=True)
class RandomRanking(ModelAdapter):
    """The baseline of the task `cold`, whose candidates have no events by which to rank them."""

    @property
    def config(self) -> dict[str, Any]:
        return {"model": "random"}

    def check(self, protocol: EvaluationProtocol) -> None:
        pass

    def fit(self, protocol: EvaluationProtocol, context: FitContext) -> AdapterFitResult:
        rng, frames = np.random.default_rng(context.seed), [protocol.test.clear()]
        for domain, items in (protocol.split.ground_truth.new_items or {}).items():
            if (users := protocol.users.get(domain)) is not None:
                k = min(protocol.k, len(items))
                item_ids = items["item"].gather(
                    np.concatenate([rng.choice(len(items), k, replace=False) for _ in users])
                )
                frames.append(
                    pl.DataFrame(
                        {"domain": domain, "user": users.gather(np.arange(len(users)).repeat(k)), "item": item_ids}
                    )
                )
        return AdapterFitResult(lambda: pl.concat(frames).with_columns(score=pl.lit(0.0)))
