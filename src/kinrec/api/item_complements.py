"""Complementary items: those that are in the same orders as a query item.

Substitutes are viewed together, but rarely bought together. So views are evidence only for an item that is known not
to be a substitute, because it has another category or domain, or in a log that has no orders.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np

from kinrec.api.cooccurrence import MAX_BASKET_SIZE, CooccurrenceIndex
from kinrec.data.baskets import Baskets
from kinrec.data.event_columns import get_column
from kinrec.data.event_window import select_latest_events
from kinrec.data.feedback import Reason
from kinrec.kernels.heaps import NO_ITEM
from kinrec.kernels.runtime import map_index_blocks
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    get_row_indices,
)
from kinrec.utils.errors import KinrecError

#: The values of `basis`, in order of precedence.
COMPLEMENT_BASES = ("orders", "sessions")
#: The score of the nth substitute, an item of the query item's own category, is multiplied by the nth power of this.
SUBSTITUTE_DISCOUNT = 0.5
#: The attribute columns that hold categories. Two items share a category if they agree in any of them.
CATEGORY_COLUMN = re.compile(r"categor|product.?(type|group|class)|^(type|class|department)$", re.IGNORECASE)
#: The number of query items in one sparse product.
BLOCK_SIZE = 64
NO_CATEGORY = 0


@dataclass(frozen=True)
class ItemComplements:
    """Its indexes are derived from the event log on first use, so they include every update."""

    snapshot: ModelSnapshot

    def find_complements(
        self,
        source_domain: int,
        items: IntArray,
        domain: int,
        allowed_mask: BoolArray,
        excluded: SparseMatrix,
        k: int,
        threads: int,
    ) -> tuple[IntArray, FloatArray, IntArray]:
        """Return the complements in `domain` of `items`, their scores, and their indices in COMPLEMENT_BASES.

        Each result has shape (items, k). NO_ITEM pads the list of an item that has fewer than k complements.
        `excluded` has the items that each list must not have, with shape (items, catalog).
        """
        shape, indexes, is_same_domain = (len(items), k), self._indexes, source_domain == domain
        neighbors, scores, bases = np.full(shape, NO_ITEM, np.int32), np.zeros(shape, np.float32), np.zeros(shape, int)
        categories = self._categories[domain] if is_same_domain else None
        basis_names = list(indexes)[: 1 if is_same_domain and categories is None else None]

        def extend_lists(rows: IntArray, basis: str, is_fallback: bool) -> None:
            matrix = indexes[basis].compute_scores(source_domain, items[rows], domain)
            query_items, is_substitute = items[rows][get_row_indices(matrix)], np.zeros(matrix.nnz, bool)
            values = matrix.data * ~(is_same_domain & (matrix.indices == query_items))
            if categories is not None:
                is_substitute, is_known = _compare_categories(categories[query_items], categories[matrix.indices])
                values[is_fallback & (is_substitute | ~is_known)] = 0
            for row, entries in zip(rows, starmap(slice, pairwise(matrix.indptr)), strict=True):
                if not len(candidates := matrix.indices[entries]):
                    continue
                row_values = _discount_substitutes(values[entries], is_substitute[entries]) * allowed_mask[candidates]
                listed = neighbors[row, neighbors[row] != NO_ITEM]
                excluded_items = excluded.indices[excluded.indptr[row] : excluded.indptr[row + 1]]
                row_values[np.isin(candidates, np.append(listed, excluded_items))] = 0
                best = _select_best(candidates, row_values, k - len(listed))
                positions = row, slice(len(listed), len(listed) + len(best))
                neighbors[positions], bases[positions] = candidates[best], COMPLEMENT_BASES.index(basis)
                scores[positions] = -1 / (1 + row_values[best]) if is_fallback else row_values[best]

        def search_block(rows: IntArray) -> None:
            for basis in basis_names:
                if len(rows := rows[neighbors[rows, -1] == NO_ITEM]):
                    extend_lists(rows, basis, is_fallback=basis != basis_names[0])

        map_index_blocks(search_block, len(items), BLOCK_SIZE, threads)
        return neighbors, scores, bases

    @cached_property
    def _indexes(self) -> dict[str, CooccurrenceIndex]:
        """By basis, the orders and, if the log has views, the sessions. One without a basket of two is omitted."""
        log, indexes = select_latest_events(self.snapshot.interactions).event_log, {}
        if all(events.sessions is None and events.times is None for events in log.domains):
            raise KinrecError(
                "kind 'together' needs orders or sessions, but the model's events have neither a session column nor "
                "times. Fit it again with --column session=NAME, or use kind 'similar'."
            ).with_argument("kind")
        reasons = [get_column(events.to_columns(), "reasons") for events in log.domains]
        # The events of a pair that was returned or disliked do not count.
        session_masks = [
            (codes < Reason.SEEN_TYPE) & (events.entry_indices >= 0)
            for codes, events in zip(reasons, log.domains, strict=True)
        ]
        masks = {
            "orders": [mask & (codes != Reason.WEAK_TYPE) for mask, codes in zip(session_masks, reasons, strict=True)]
        }
        if any((codes == Reason.WEAK_TYPE).any() for codes in reasons):
            masks["sessions"] = session_masks
        for basis, event_masks in masks.items():
            sizes = (baskets := Baskets.from_events(log, event_masks)).sizes
            if ((sizes > 1) & (sizes <= MAX_BASKET_SIZE)).any():
                indexes[basis] = CooccurrenceIndex.from_baskets(baskets)
        if not indexes:
            raise KinrecError(
                f"kind 'together' needs an order, session or day in which a user has 2 to {MAX_BASKET_SIZE} items, but "
                "the model's events have none. Check the session column with `kinrec check`, or use kind 'similar'."
            ).with_argument("kind")
        return indexes

    @cached_property
    def _categories(self) -> list[IntArray | None]:
        """For each domain with a category attribute, the codes or NO_CATEGORY, with shape (items, columns)."""
        categories: list[IntArray | None] = [None] * len(self.snapshot.items)
        for domain, table in self.snapshot.attributes.items.items():
            if columns := [table.frame[name] for name in table.get_columns("category") if CATEGORY_COLUMN.search(name)]:
                codes = (column.rank("dense").fill_null(NO_CATEGORY).to_numpy() for column in columns)
                categories[domain] = np.column_stack(list(codes))
        return categories


def _compare_categories(own_codes: IntArray, codes: IntArray) -> tuple[BoolArray, BoolArray]:
    """Return whether each pair shares a category, and if that is known. The codes have shape (pairs, columns)."""
    is_known = (codes != NO_CATEGORY) & (own_codes != NO_CATEGORY)
    return np.asarray((is_known & (codes == own_codes)).any(axis=1)), np.asarray(is_known.any(axis=1))


def _discount_substitutes(scores: FloatArray, is_substitute: BoolArray) -> FloatArray:
    indices, factors = np.flatnonzero(is_substitute), np.ones(len(scores))
    # The exponent is capped so that no score underflows to 0 in float32.
    exponents = np.minimum(np.arange(len(indices)) + 1, 50)
    factors[indices[np.argsort(-scores[indices], kind="stable")]] = SUBSTITUTE_DISCOUNT**exponents
    return scores * factors


def _select_best(candidates: IntArray, scores: FloatArray, count: int) -> IntArray:
    """Return the positions of the `count` highest positive `scores`, best first. Ties go to the lower item index."""
    threshold = np.partition(scores, -count)[-count] if count < len(scores) else 0
    positions = np.flatnonzero((scores >= threshold) & (scores > 0))
    return positions[np.lexsort((candidates[positions], -scores[positions]))[:count]]
