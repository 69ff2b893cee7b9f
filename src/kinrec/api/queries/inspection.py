"""Reading a model's contents: user histories, embeddings, titles and training metadata."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kinrec.api.queries.batches import merge_in_user_order
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.query_users import QueryUsers
from kinrec.data.attribute_summary import describe_attributes
from kinrec.data.feedback import FeedbackRule
from kinrec.data.input_tables import InputTables
from kinrec.data.selection import Selection
from kinrec.persistence.model_file import FORMAT_VERSION
from kinrec.scoring import FactorScorer
from kinrec.utils.arrays import FloatArray, count_row_entries, get_row_indices
from kinrec.utils.errors import KinrecError


class Vectors(NamedTuple):
    """`user, domain, vector` and `domain, item, vector`. Within a domain, their inner product is the model's score."""

    users: pl.DataFrame
    items: pl.DataFrame


def get_history(context: QueryContext, selection: Selection, fresh_tables: InputTables | None = None) -> pl.DataFrame:
    """Return `user, domain, item, weight, timestamp`. Within a user and domain, the latest interaction is first.

    With `fresh_tables`, `selection` must be one user.
    """
    users = QueryUsers.from_selection(context, selection, fresh_tables, context.create_selector())
    histories = users.indices.fresh_histories or context.snapshot.interactions.take_users(users.indices.fitted_indices)
    frames = list[pl.DataFrame]()
    for domain, matrix in enumerate(histories.domains):
        if frames and not matrix.nnz:
            continue
        timestamps = histories.timestamps.get(domain, np.full(matrix.nnz, np.nan))
        columns = {
            "user": get_row_indices(matrix),
            "domain": context.build_domain_column(domain, matrix.nnz),
            "item": context.item_ids[domain][matrix.indices],
            "weight": matrix.data,
            "timestamp": pl.Series(np.where(np.isfinite(timestamps), timestamps, np.nan), nan_to_null=True),
            **context.build_title_column(domain, matrix.indices),
        }
        sort_keys = "user", pl.col("timestamp").neg(), pl.col("weight").neg()
        frame = pl.DataFrame(columns).filter(context.get_visible_mask(domain, matrix.indices))
        frames.append(frame.sort(sort_keys, nulls_last=True, maintain_order=True))
    return merge_in_user_order(frames, users.ids)


def get_titles(context: QueryContext) -> dict[str, pl.DataFrame] | None:
    """Return `item, title` for each domain that has titles, or None if the model has none."""
    if not context.titles:
        return None
    return {
        name: pl.DataFrame({"item": items.text, "title": titles}).drop_nulls()
        for (name, items), titles in zip(context.snapshot.items.items(), context.titles, strict=True)
        if titles.count()
    }


def is_factor_model(context: QueryContext) -> bool:
    return isinstance(context.snapshot.scorer, FactorScorer) and context.snapshot.scorer.get_factors(0) is not None


def get_vectors(context: QueryContext, domain_name: str | None) -> Vectors:
    """The last dimension holds the item bias, and 1 for users. Users who get popular items have no vector."""
    snapshot, user_frames, item_frames = context.snapshot, [], []
    if not is_factor_model(context):
        raise KinrecError(
            f"The scores of {snapshot.training.model} are not inner products. Fit a factor model, such as ials."
        )
    for domain in context.get_domain_indices(domain_name):
        factors = snapshot.scorer.get_factors(domain)
        assert factors
        users, items = np.flatnonzero(context.router.get_personalized_mask(domain)), np.arange(len(factors.bias))
        user_columns = {
            "user": snapshot.users.ids[users],
            "domain": context.build_domain_column(domain, len(users)),
            "vector": _build_vector_column(factors.users[users], np.ones(len(users), np.float32)),
        }
        item_columns = {
            "domain": context.build_domain_column(domain, len(items)),
            "item": context.item_ids[domain],
            "vector": _build_vector_column(factors.items, factors.bias),
            **context.build_title_column(domain, items),
        }
        user_frames.append(pl.DataFrame(user_columns))
        item_frames.append(pl.DataFrame(item_columns))
    return Vectors(pl.concat(user_frames), pl.concat(item_frames))


def _build_vector_column(embeddings: FloatArray, last_dimension: FloatArray) -> pl.Series:
    return pl.Series(np.column_stack([embeddings, last_dimension]).astype(np.float32, copy=False))


def get_info(context: QueryContext) -> dict[str, Any]:
    snapshot, scorer = context.snapshot, context.snapshot.scorer
    interactions, training = snapshot.interactions, asdict(snapshot.training)
    rule = FeedbackRule() if interactions.events is None else interactions.events.feedback_rule
    capabilities = {
        "recommend": True,
        "similar": True,
        "friends": scorer.friend_scorer is not None,
        "explain": scorer.supports_fresh_interactions,
        "update": scorer.supports_fresh_interactions,
        "export": is_factor_model(context),
    }
    domains = {
        name: {
            "items": matrix.shape[1],
            "users": int(np.count_nonzero(count_row_entries(matrix))),
            "interactions": matrix.nnz,
            "has_times": domain in interactions.timestamps,
        }
        for domain, (name, matrix) in enumerate(zip(snapshot.items, interactions.domains, strict=True))
    }
    return {
        "model": training.pop("model"),
        **asdict(snapshot.identity),
        "data_range": snapshot.data_range and list(snapshot.data_range),
        "watermarks": dict(snapshot.watermarks),
        "format": FORMAT_VERSION,
        "users": len(snapshot.users),
        "domains": domains,
        "links": None if interactions.social_graph is None else interactions.social_graph.nnz,
        "attributes": describe_attributes(snapshot.attributes, list(snapshot.items)),
        "where": snapshot.standing_rule,
        "event": dict(rule.target_weights),
        "seen_event": list(rule.seen_types),
        "can": [verb for verb, is_supported in capabilities.items() if is_supported],
        **training,
        "reading": asdict(snapshot.read_options),
    }
