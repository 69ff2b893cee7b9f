"""The sources of ranked items for `recommend`: a scorer's whole catalog, or only the users' own items."""

from dataclasses import dataclass, replace

from scipy.sparse import csr_array

from kinrec.api.list_selection import Retriever
from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring import QueryBatch, Scorer
from kinrec.scoring.padding import select_csr_top_k
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    filter_entries,
    get_row_indices,
    replace_values,
    take_rows,
)


@dataclass(frozen=True)
class SeenPolicy:
    """The fields `keep_seen` and `seen_only` of a request, and the case-folded types of its `seen_event`."""

    keep_seen: bool = False
    seen_only: bool = False
    seen_types: tuple[str, ...] | None = None

    def create_retriever(
        self, scorer: Scorer, query: QueryBatch, known_interactions: InteractionMatrices, allowed_mask: BoolArray
    ) -> Retriever:
        """`query.seen` has the exclusions that apply whatever the policy."""
        if self.keep_seen:
            return CatalogRetriever(scorer, query, scorer.candidate_count, scorer.has_log_scores)
        seen = self._get_seen_items(query, known_interactions)
        if not self.seen_only:
            query = replace(query, seen=csr_array(seen + query.seen) if query.seen.nnz else seen)
            return CatalogRetriever(scorer, query, scorer.candidate_count, scorer.has_log_scores)
        positive = query.get_interactions(known_interactions).domains[query.domain].astype(bool)
        items = csr_array(positive.multiply(seen.astype(bool)) > query.seen.astype(bool))
        items = filter_entries(items, allowed_mask[items.indices])
        return HistoryRetriever(replace_values(items, scorer.score(query, items)), scorer.has_log_scores)

    def _get_seen_items(self, query: QueryBatch, known_interactions: InteractionMatrices) -> SparseMatrix:
        if self.seen_types is None and query.fresh_interactions is None:
            return known_interactions.get_seen_items(query.domain, query.users)
        histories = query.get_interactions(known_interactions)
        if self.seen_types is not None:
            log = histories.event_log
            unseen = log.domains[query.domain].find_unseen_pairs(replace(log.feedback_rule, seen_types=self.seen_types))
            histories = replace(histories, unseen_items={} if unseen is None else {query.domain: unseen})
        return histories.get_seen_items(query.domain)


@dataclass
class CatalogRetriever:
    """Retrieves with `Scorer.select_top_k`."""

    scorer: Scorer
    query: QueryBatch
    candidate_count: int | None
    has_log_scores: bool

    def retrieve_items(
        self, rows: IntArray, allowed_mask: BoolArray, excluded: "SparseMatrix | None", count: int
    ) -> tuple[IntArray, FloatArray]:
        query = self.query
        if excluded is not None:
            query = query.take(rows)
            query = replace(query, seen=csr_array(query.seen + excluded), threads=self.query.threads)
        return self.scorer.select_top_k(query, allowed_mask, count)


@dataclass
class HistoryRetriever:
    """Retrieves from given items, which are scored once."""

    #: The scores of each user's items, with shape (users, items). A stored zero is a score.
    item_scores: SparseMatrix
    has_log_scores: bool
    candidate_count: int | None = None

    def retrieve_items(
        self, rows: IntArray, allowed_mask: BoolArray, excluded: "SparseMatrix | None", count: int
    ) -> tuple[IntArray, FloatArray]:
        matrix = take_rows(self.item_scores, rows)
        is_kept = allowed_mask[matrix.indices]
        if excluded is not None:
            is_kept = is_kept & (excluded.toarray()[get_row_indices(matrix), matrix.indices] == 0)
        matrix = filter_entries(matrix, is_kept)
        return select_csr_top_k(matrix, matrix.data, count)
