"""The `explain` verb: the interactions, links and attributes that contribute most to an item's score."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from kinrec.api.attribution import compute_attributions
from kinrec.api.queries.batches import ResultBatches, merge_in_user_order
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.resolution import ResolvedQuery
from kinrec.api.routing import POPULAR_BASIS_INDEX, UserIndices
from kinrec.data.attributes import AttributeTable
from kinrec.data.ids import unify_id_types
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.scoring import QueryBatch
from kinrec.scoring.base import FOLD_IN_MODEL_NAMES
from kinrec.utils.arrays import IntArray, build_indptr
from kinrec.utils.errors import KinrecError

#: Reasons before ids replace their indices. `relation` is a domain index or SOCIAL_GRAPH_INDEX. For the kind
#: "attribute", `attribute` is the reason's text.
INDEXED_REASON_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["user", "domain", "item", "relation", "reason", "rank"], pl.Int64),
        "kind": pl.String,
        "effect": pl.Float32,
        "attribute": pl.String,
    }
)
#: The estimate of the result's size counts at most this many reasons for an item.
MAX_ESTIMATED_REASONS = 100


def explain_recommendations(context: QueryContext, query: ResolvedQuery) -> ResultBatches:
    """Return `user, domain, item, rank, kind, reason_domain, reason, effect` for the query's items, or the top k."""
    users = query.users
    assert users
    if not context.snapshot.scorer.supports_fresh_interactions:
        raise KinrecError(
            f"{context.snapshot.training.model} has no fold-in, which explain needs. Fit {FOLD_IN_MODEL_NAMES}."
        )

    def compute_frame(batch: slice) -> pl.DataFrame:
        rows, threads = [], resolve_thread_count(query.threads)
        for row in range(batch.start, batch.stop):
            user = users.indices[row : row + 1]
            for domain in query.rules:
                if len(items := _select_items(context, query, user, domain, threads)):
                    reasons = _generate_top_reasons(context, user, domain, items, query.reason_count, threads)
                    rows += [(row, domain, *reason) for reason in reasons]
        indexed_reasons = pl.DataFrame(rows, INDEXED_REASON_SCHEMA, orient="row")
        return merge_in_user_order([_convert_to_ids(context, indexed_reasons)], users.ids)

    item_counts = [max(len(query.items.item_indices), 1)] if query.items else query.list_lengths
    list_lengths = [count * min(query.reason_count, MAX_ESTIMATED_REASONS) for count in item_counts]
    return ResultBatches(query, compute_frame, len(users.ids), list_lengths)


def _select_items(
    context: QueryContext, query: ResolvedQuery, user: UserIndices, domain: int, threads: int
) -> IntArray:
    """Return the indices of the items to explain for one user. Popular items have no reasons."""
    rules = query.rules[domain]
    if context.router.get_basis_indices(user, domain)[0] == POPULAR_BASIS_INDEX:
        return np.empty(0, np.int32)
    if query.items:
        items = query.items.item_indices[query.items.domain_indices == domain]
        return np.extract(rules.allowed_mask[items], items)
    [items] = context.router.recommend_items(user, domain, rules, query.seen_policy, threads).indices
    return np.extract(items != NO_ITEM, items)


def _generate_top_reasons(
    context: QueryContext, user: UserIndices, domain: int, items: IntArray, reason_count: int, threads: int
) -> Iterator[tuple[int, int, int, int, str, float, str | None]]:
    """Yield the fields of INDEXED_REASON_SCHEMA from `item` on, for the largest positive effects on each of `items`."""
    snapshot, history = context.snapshot, context.router.get_user_interactions(user)
    relations, columns, effects = compute_attributions(
        snapshot.scorer, snapshot.interactions, user.fitted_indices[0], history, domain, items, threads
    )
    for relation in context.hidden_indices:
        effects[:, (relations == relation) & ~context.get_visible_mask(relation, columns)] = 0
    link_kinds = np.where(np.isin(columns, history.followees.indices), "friend", "follower")
    kinds = np.where(relations == SOCIAL_GRAPH_INDEX, link_kinds, "item").tolist()
    query = QueryBatch(domain, user.fitted_indices, history.get_seen_items(domain), threads, user.fresh_histories)
    attribute_effects = snapshot.scorer.explain_attributes(query, items)
    attribute_names = list(attribute_effects)
    for item, item_effects in zip(items, np.column_stack([effects, *attribute_effects.values()]), strict=True):
        top_indices = np.argsort(-item_effects, kind="stable")[: min(reason_count, (item_effects > 0).sum())]
        for rank, index in enumerate(top_indices, 1):
            if index < len(kinds):
                yield item, relations[index], columns[index], rank, kinds[index], item_effects[index], None
            else:
                text = _format_attribute(snapshot.attributes.items[domain], attribute_names[index - len(kinds)], item)
                yield item, domain, item, rank, "attribute", item_effects[index], text


def _format_attribute(table: AttributeTable, name: str, item: int) -> str:
    """Return "name = value", or only the name for a text, a vector or a missing value."""
    value, kind = table.frame[name][int(item)], table.kinds[name]
    if value is None or kind in ("text", "vector"):
        return name
    return f"{name} = {', '.join(value) if kind == 'tags' else f'{value:.10g}' if kind == 'number' else value}"


def _convert_to_ids(context: QueryContext, reasons: pl.DataFrame) -> pl.DataFrame:
    snapshot = context.snapshot
    vocabularies = [*snapshot.items.values(), *([] if snapshot.interactions.social_graph is None else [snapshot.users])]

    def gather_values(values_by_relation: list[pl.Series], relation_column: str, index_column: str) -> pl.Series:
        offsets = build_indptr(np.array([len(values) for values in values_by_relation]))[:-1]
        indices: IntArray = offsets[reasons[relation_column].to_numpy()] + reasons[index_column].to_numpy()
        return pl.concat(values_by_relation)[indices]

    reason_ids = gather_values(unify_id_types(vocabularies), "relation", "reason")
    is_attribute = reasons["attribute"].is_not_null()
    if snapshot.attributes.items:  # The column has one type in every result of a model.
        reason_ids = reasons["attribute"].zip_with(is_attribute, reason_ids.cast(pl.String))
    domain_names = pl.Series([*context.domains, None])
    columns = {
        "user": reasons["user"],
        "domain": domain_names[reasons["domain"]],
        "item": gather_values(context.item_ids, "domain", "item"),
        "rank": reasons["rank"],
        "kind": reasons["kind"],
        "reason_domain": domain_names[reasons["relation"]],
        "reason": reason_ids,
        "effect": reasons["effect"],
    }
    if titles := context.titles:
        columns["title"] = gather_values(titles, "domain", "item")
        reason_titles = gather_values([*titles, titles[0].clear(len(snapshot.users))], "relation", "reason")
        columns["reason_title"] = reason_titles.set(is_attribute, None)
    return pl.DataFrame(columns)
