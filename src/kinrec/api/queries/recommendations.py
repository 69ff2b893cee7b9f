"""The `recommend` verb, and the scores of individual user-item pairs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from kinrec.api.queries.batches import ResultBatches, merge_in_user_order
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.resolution import ResolvedQuery
from kinrec.api.routing import BASES, TopK
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.readers.recommendations import read_domain_table
from kinrec.data.readers.tables import TableInput
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import resolve_thread_count

BASIS_NAMES = pl.Series(BASES)


def recommend_items(context: QueryContext, query: ResolvedQuery) -> ResultBatches:
    """Return `user, domain, item, rank, score, basis`: one list for each user and domain."""
    users = query.users
    assert users

    def rank_items(batch: slice) -> Iterator[tuple[int, TopK]]:
        indices, threads = users.indices[batch], resolve_thread_count(query.threads)
        for domain, rules in query.rules.items():
            yield domain, context.router.recommend_items(indices, domain, rules, query.seen_policy, threads)

    def compute_frame(batch: slice) -> pl.DataFrame:
        return merge_in_user_order([_build_frame(context, *ranked) for ranked in rank_items(batch)], users.ids[batch])

    def compute_records(batch: slice) -> Iterator[dict[str, Any]]:
        records_by_domain = [_generate_records(context, *ranked) for ranked in rank_items(batch)]
        for user, *records in zip(users.ids[batch].to_list(), *records_by_domain, strict=True):
            yield from ({"user": user, **record} for record in records)

    return ResultBatches(query, compute_frame, len(users.ids), query.list_lengths, compute_records)


def score_pairs(context: QueryContext, pairs: TableInput, threads: int) -> pl.DataFrame:
    """Return `user, domain, item, score` for the rows of `pairs`. The score of an unknown item is null."""
    rows = read_domain_table(pairs, context.domains, "The table of pairs").rows.select("user", "domain", "item")
    user_indices, scores = context.snapshot.users.get_indices(rows["user"]), np.full(len(rows), np.nan, np.float32)
    for (name,), group in rows.with_row_index().drop_nulls("domain").partition_by("domain", as_dict=True).items():
        item_indices = context.snapshot.items[str(name)].get_indices(group["item"])
        is_fitted = item_indices != UNKNOWN_INDEX
        row_indices = group["index"].to_numpy()[is_fitted]
        scores[row_indices] = context.router.score_pairs(
            user_indices[row_indices], context.domains.index(str(name)), item_indices[is_fitted], threads
        )
    return rows.with_columns(score=pl.Series(scores).fill_nan(None))


def _build_frame(context: QueryContext, domain: int, top_k: TopK) -> pl.DataFrame:
    rows, positions = np.nonzero(top_k.indices != NO_ITEM)
    items = top_k.indices[rows, positions]
    return pl.DataFrame(
        {
            "user": rows,
            "domain": context.build_domain_column(domain, len(rows)),
            "item": context.item_ids[domain][items],
            "rank": positions + 1 + top_k.offset,
            "score": top_k.scores[rows, positions],
            "basis": BASIS_NAMES[top_k.basis_indices[rows]],
            **context.build_title_column(domain, items),
        }
    )


def _generate_records(context: QueryContext, domain: int, top_k: TopK) -> Iterator[dict[str, Any]]:
    """Yield one list for each user, without building a frame."""
    is_item = top_k.indices != NO_ITEM
    items = pl.Series(top_k.indices[is_item].astype(np.uint32))  # Polars' index type, so that it is converted once.
    columns = {
        "item": context.item_ids[domain][items].to_list(),
        "rank": (np.nonzero(is_item)[1] + 1 + top_k.offset).tolist(),
        "score": top_k.scores[is_item].tolist(),
        **{name: titles.to_list() for name, titles in context.build_title_column(domain, items).items()},
    }
    entries = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    for length, basis_index in zip(is_item.sum(axis=1).tolist(), top_k.basis_indices.tolist(), strict=True):
        yield {"domain": context.domains[domain], "basis": BASES[basis_index], "items": list(islice(entries, length))}
