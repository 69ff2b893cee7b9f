"""Adapters for models from other libraries, and for recommendations that were computed elsewhere."""

import inspect
import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import polars as pl

from kinrec.data.dataset import KEY_COLUMNS
from kinrec.data.ids import restore_id_type
from kinrec.data.readers.recommendations import read_recommendations
from kinrec.data.readers.tables import TableInput
from kinrec.evaluation.model_adapters import AdapterFitResult, ModelAdapter
from kinrec.evaluation.protocol import QUERY_COLUMNS, EvaluationProtocol
from kinrec.training.context import FitContext
from kinrec.utils.errors import KinrecError


@dataclass(frozen=True)
class ExternalModelAdapter(ModelAdapter):
    """Wraps an object with `fit(rows, links, seed)`, and `recommend(users, domain, k)` or `score(pairs)`."""

    model: Any

    @property
    def config(self) -> dict[str, Any]:
        return {"model": f"{type(self.model).__module__}:{type(self.model).__qualname__}"}

    def check(self, protocol: EvaluationProtocol) -> None:
        ranking_signature = "score(pairs)" if protocol.negatives else "recommend(users, domain, k)"
        for signature in "fit(rows, links, seed)", ranking_signature:
            if not callable(getattr(self.model, signature.partition("(")[0], None)):
                raise KinrecError(f"The external model {type(self.model).__name__} needs the method {signature}.")
        if protocol.split.task == "cold" and not _has_parameter(self.model.recommend, "new_items"):
            raise KinrecError(
                f"For the task cold, {type(self.model).__name__}.recommend needs the parameter new_items."
            )

    def fit(self, protocol: EvaluationProtocol, context: FitContext) -> AdapterFitResult:
        model, split = deepcopy(self.model), protocol.split
        interactions = split.get_partition_frame(*protocol.training_partitions)
        location = f"The result of {type(model).__name__}"
        attributes = {"items": split.dataset.get_item_frames(), "user_features": split.dataset.get_user_frame()}
        attributes = {name: table for name, table in attributes.items() if _has_parameter(model.fit, name)}
        model.fit(interactions, split.dataset.get_link_frame(), context.seed, **attributes)
        uses_history = protocol.history is not None and _has_parameter(model.recommend, "history")

        def score_candidates() -> pl.DataFrame:
            pairs = protocol.restore_id_types(protocol.candidates)
            if len(scores := pl.Series(model.score(pairs), dtype=pl.Float64, strict=False)) != len(pairs):
                raise KinrecError(f"{location}.score has {len(scores):,} scores for {len(pairs):,} pairs.")
            return protocol.candidates.with_columns(score=scores.fill_nan(None))

        def score_catalog() -> pl.DataFrame:
            # The model cannot exclude the seen items that it was not trained on: non-positive ones, and without a
            # refit those of the validation set. It is asked for that many more, and they are removed afterwards.
            trained_pairs, options = interactions.select(KEY_COLUMNS).cast(pl.String), dict[str, Any]()
            if uses_history and protocol.history is not None:
                options["history"] = protocol.restore_id_types(protocol.history)
            untrained_pairs = split.seen_pairs.join(trained_pairs, on=KEY_COLUMNS, how="anti")
            k = protocol.k + max(untrained_pairs.group_by(QUERY_COLUMNS).len()["len"], default=0)
            frames = [protocol.test.clear().with_columns(score=0.0)]
            for domain, users in protocol.users.items():
                if (new_items := split.ground_truth.new_items) is not None:
                    if domain not in new_items:
                        continue
                    options["new_items"] = protocol.restore_id_types(new_items[domain])
                user_ids = restore_id_type(users, split.dataset.users.has_integer_ids)
                result = model.recommend(user_ids, domain, k, **options)
                frames.append(read_recommendations(result, [domain], f"{location}.recommend"))
            return protocol.filter_allowed_pairs(pl.concat(frames, how="diagonal_relaxed"))

        compute_scores = score_candidates if protocol.negatives else score_catalog
        return AdapterFitResult(compute_scores, ignores_history=protocol.history is not None and not uses_history)


@dataclass(frozen=True)
class PrecomputedRecommendations(ModelAdapter):
    table_input: TableInput
    is_trainable = False

    def check(self, protocol: EvaluationProtocol) -> None:
        self.fit(protocol, FitContext(protocol.split.dataset.interactions))

    def fit(self, protocol: EvaluationProtocol, context: FitContext) -> AdapterFitResult:
        location = str(self.table_input) if isinstance(self.table_input, os.PathLike) else "The recommendation table"
        recommendations = read_recommendations(self.table_input, list(protocol.split.dataset.domains), location)
        if recommendations.join(protocol.test, on=QUERY_COLUMNS, how="semi").is_empty():
            raise KinrecError(f"{location} has recommendations for none of the test users.")
        if not protocol.negatives:
            return AdapterFitResult(lambda: protocol.filter_allowed_pairs(recommendations))
        scores = protocol.candidates.join(recommendations, on=KEY_COLUMNS, how="left", maintain_order="left")
        if 2 * (missing_count := scores["score"].null_count()) > len(scores):
            raise KinrecError(
                f"{location} lacks {missing_count:,} of the {len(scores):,} sampled candidates. Write them with "
                "--save-split and score all of them, or rank the full catalog."
            )
        return AdapterFitResult(lambda: scores)


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters
