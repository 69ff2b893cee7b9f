"""The `similar` verb: the nearest neighbors of items."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from kinrec.api.item_similarity import BASES, CANDIDATE_COUNT, ItemSimilarity
from kinrec.api.list_selection import select_lists
from kinrec.api.queries.batches import ResultBatches
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.resolution import QueryItems, ResolvedQuery
from kinrec.data.event_columns import build_pair_keys
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix

BASIS_NAMES = pl.Series(BASES)


@dataclass
class NeighborRetriever:
    """Retrieves the neighbors of `items`, and records the basis of each."""

    similarity: ItemSimilarity
    source_domain: int
    items: IntArray
    domain: int
    kind: str
    threads: int
    candidate_count: int | None = CANDIDATE_COUNT
    has_log_scores: bool = False
    #: For each retrieval, the pair keys of its rows and neighbors, and their indices in BASES.
    _bases: list[tuple[IntArray, IntArray]] = field(default_factory=list)

    def retrieve_items(
        self, rows: IntArray, allowed_mask: BoolArray, excluded: "SparseMatrix | None", count: int
    ) -> tuple[IntArray, FloatArray]:
        neighbors, scores, basis_indices = self.similarity.find_similar_items(
            self.source_domain, self.items[rows], self.domain, allowed_mask, count, self.threads, self.kind, excluded
        )
        positions = np.nonzero(neighbors != NO_ITEM)
        self._bases.append((build_pair_keys(rows[positions[0]], neighbors[positions]), basis_indices[positions]))
        return neighbors, scores

    def get_basis_indices(self, rows: IntArray, neighbors: IntArray) -> IntArray:
        """Return the basis with which each pair of `rows` and `neighbors` was last retrieved."""
        keys, basis_indices = map(np.concatenate, zip(*self._bases, strict=True))
        order = np.argsort(keys, kind="stable")
        entries = order[np.searchsorted(keys[order], build_pair_keys(rows, neighbors), side="right") - 1]
        return np.asarray(basis_indices[entries])


def find_similar_items(context: QueryContext, query: ResolvedQuery) -> ResultBatches:
    """Return `source_domain, source, domain, item, rank, score, basis`."""
    domain_indices, item_indices = query.items or _list_all_items(context, query.domain_indices)

    def compute_domain_frame(source_domain: int, query_rows: IntArray) -> pl.DataFrame:
        # With `to`, the only rules are that domain's.
        domain = source_domain if source_domain in query.rules else next(iter(query.rules))
        threads = resolve_thread_count(query.threads)
        retriever = NeighborRetriever(
            context.item_similarity, source_domain, item_indices[query_rows], domain, query.kind, threads
        )
        neighbors, scores = select_lists(retriever, len(query_rows), query.rules[domain])
        rows, positions = np.nonzero(neighbors != NO_ITEM)
        return pl.DataFrame(
            {
                "order": query_rows[rows],
                "source_domain": context.build_domain_column(source_domain, len(rows)),
                "source": context.item_ids[source_domain][item_indices[query_rows[rows]]],
                "domain": context.build_domain_column(domain, len(rows)),
                "item": context.item_ids[domain][neighbors[rows, positions]],
                "rank": positions + 1 + query.rules[domain].offset,
                "score": scores[rows, positions],
                "basis": BASIS_NAMES[retriever.get_basis_indices(rows, neighbors[rows, positions])],
                **context.build_title_column(domain, neighbors[rows, positions]),
            }
        )

    def compute_frame(batch: slice) -> pl.DataFrame:
        query_rows, batch_domains = np.arange(batch.start, batch.stop), domain_indices[batch]
        frames = [
            compute_domain_frame(domain, query_rows[batch_domains == domain])
            for domain in np.unique(batch_domains).tolist() or query.domain_indices[:1]
        ]
        return (frames[0] if len(frames) == 1 else pl.concat(frames).sort("order", maintain_order=True)).drop("order")

    return ResultBatches(query, compute_frame, len(item_indices), [max(query.list_lengths)])


def _list_all_items(context: QueryContext, domain_indices: list[int]) -> QueryItems:
    sizes = [len(context.item_ids[domain]) for domain in domain_indices]
    return QueryItems(np.repeat(domain_indices, sizes), np.concatenate([np.arange(size) for size in sizes]))
