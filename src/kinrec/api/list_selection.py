"""Building lists under boosts, caps, diversity and an offset, from any source of ranked items.

A list is a slice of one sequence that depends on neither k nor the offset, so pages never overlap. The sequence is
built in rounds. Each retrieves the best items that can still be listed, in a number that only earlier rounds determine.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.list_selection import WINDOW_SIZE, ItemFeatures, ItemGroups, extend_lists
from kinrec.kernels.runtime import CsrArrays, split_range
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, create_empty_matrix, padded_to_csr

#: A boost multiplies a score whose magnitude is above about this fraction of the list's best. A smaller score moves
#: linearly, so that a boost can lift a zero or negative one.
LINEAR_SCORE_FRACTION = 0.03
#: Items with equal boosts are retrieved together, in at most this many passes.
MAX_BOOST_PASSES = 8
#: A round after the first processes about this many (row, item) pairs at a time.
BLOCK_PAIRS = 4_000_000


class Retriever(Protocol):
    """Ranks the items of one domain for each of several rows: users, or the query items of `similar`."""

    #: The largest count up to which a shorter result is a prefix of a longer one, or None if that always holds.
    candidate_count: int | None
    has_log_scores: bool

    def retrieve_items(
        self, rows: IntArray, allowed_mask: BoolArray, excluded: "SparseMatrix | None", count: int
    ) -> tuple[IntArray, FloatArray]:
        """As `Scorer.select_top_k`. `rows` is ascending, and `excluded` has shape (len(rows), items)."""


class Caps(NamedTuple):
    """A list holds at most `limits[group]` items of each group."""

    #: Binary, with shape (items, groups).
    memberships: SparseMatrix
    groups: ItemGroups

    @classmethod
    def from_memberships(cls, memberships: SparseMatrix, limits: IntArray) -> Self:
        return cls(memberships, ItemGroups(CsrArrays.from_matrix(memberships), limits.astype(np.int64)))

    @classmethod
    def create_empty(cls, item_count: int) -> Self:
        return cls.from_memberships(create_empty_matrix(item_count, 0), np.empty(0, np.int64))


NO_FEATURES = ItemFeatures(
    np.empty((0, 0), np.float32), np.empty(0, np.float32), CsrArrays.from_matrix(create_empty_matrix(0, 0)), 0
)


@dataclass(frozen=True)
class ListRules:
    """A request's rules for the lists of one domain."""

    #: The items that pass the filters, with shape (items,).
    allowed_mask: BoolArray
    k: int
    offset: int = 0
    #: The log of each item's boost factor, with shape (items,).
    log_boosts: FloatArray | None = None
    caps: Caps | None = None
    diversity: float = 0.0
    features: ItemFeatures = NO_FEATURES
    #: As in `QueryBatch`. Boosts need them to merge several retrievals, and `only` to agree with `score`.
    needs_absolute_scores: bool = False

    @cached_property
    def retrieval_masks(self) -> list[BoolArray]:
        """A partition of `allowed_mask` by boost. A boost does not change the order among items with an equal one."""
        if self.log_boosts is None or not self.allowed_mask.any():
            return [self.allowed_mask]
        levels = np.unique(self.log_boosts[self.allowed_mask])
        parts = np.array_split(levels, min(len(levels), MAX_BOOST_PASSES))
        return [self.allowed_mask & (self.log_boosts >= part[0]) & (self.log_boosts <= part[-1]) for part in parts]


def select_lists(retriever: Retriever, row_count: int, rules: ListRules) -> tuple[IntArray, FloatArray]:
    """Return each row's items and scores, both with shape (row_count, at most rules.k). NO_ITEM pads a short row."""
    rows: IntArray = np.arange(row_count)
    length = rules.offset + rules.k
    is_reordered = rules.log_boosts is not None or rules.caps is not None or rules.diversity
    if not is_reordered and length <= (retriever.candidate_count or length):
        items, scores = retriever.retrieve_items(rows, rules.allowed_mask, None, length)
    else:
        builder = _ListBuilder(retriever, row_count, rules)
        rows = builder.run_round(rows, None, builder.first_count)
        while len(rows):
            rows = builder.run_further_round(rows)
        # A later round can find an item with a higher score than the last one of an earlier round.
        items, scores = builder.items, builder.scores if rules.diversity else np.minimum.accumulate(builder.scores, 1)
    return items[:, rules.offset :], scores[:, rules.offset :]


class _ListBuilder:
    def __init__(self, retriever: Retriever, row_count: int, rules: ListRules) -> None:
        self.retriever, self.rules = retriever, rules
        self.caps = rules.caps or Caps.create_empty(len(rules.allowed_mask))
        self.first_count = retriever.candidate_count or WINDOW_SIZE
        self.items = np.full((row_count, rules.offset + rules.k), NO_ITEM, np.int32)
        self.scores, self.lengths = np.zeros(self.items.shape, np.float32), np.zeros(row_count, np.int64)
        #: The magnitude of each row's best score without boosts, with shape (rows, 1). The first round sets it.
        self.score_scales: FloatArray | None = None

    def run_round(self, rows: IntArray, excluded: "SparseMatrix | None", count: int) -> IntArray:
        """Extend the lists of `rows` from their `count` best items. Return the rows that need another round."""
        candidates, candidate_scores = self._retrieve_candidates(rows, excluded, count)
        state = self.items[rows], self.scores[rows], self.lengths[rows]
        extend_lists(candidates, candidate_scores, self.caps.groups, self.rules.features, self.rules.diversity, *state)
        self.items[rows], self.scores[rows], self.lengths[rows] = state
        has_more_items = (candidates != NO_ITEM).sum(axis=1) == count
        return np.extract(has_more_items & (self.lengths[rows] < self.items.shape[1]), rows)

    def run_further_round(self, rows: IntArray) -> IntArray:
        """Like `run_round`, without the listed items and the full groups. The count grows with a list's length."""
        allowed_mask, open_rows = self.rules.allowed_mask, [rows[:0]]
        counts = self.first_count << np.log2(np.maximum(self.lengths[rows] // self.first_count, 1)).astype(int)
        for count in np.unique(counts).tolist():
            count_rows = rows[counts == count]
            for block in split_range(len(count_rows), BLOCK_PAIRS // len(allowed_mask) + 1):
                is_excluded = self._find_excluded_items(count_rows[block])
                if (has_items := (allowed_mask & ~is_excluded).any(axis=1)).any():
                    excluded: Any = csr_array((is_excluded & allowed_mask)[has_items], dtype=np.float32)
                    open_rows.append(self.run_round(count_rows[block][has_items], excluded, count))
        return np.sort(np.concatenate(open_rows))

    def _find_excluded_items(self, rows: IntArray) -> BoolArray:
        """Return the mask of the items that are listed or in a full group, with shape (len(rows), items)."""
        memberships = self.caps.memberships
        listed = padded_to_csr(self.items[rows], np.ones(self.items[rows].shape), memberships.shape[0])
        is_full = (listed @ memberships).toarray() >= self.caps.groups.limits
        return np.asarray((memberships @ is_full.T.astype(np.float32)).T + listed.toarray() > 0)

    def _retrieve_candidates(
        self, rows: IntArray, excluded: "SparseMatrix | None", count: int
    ) -> tuple[IntArray, FloatArray]:
        results = [self.retriever.retrieve_items(rows, mask, excluded, count) for mask in self.rules.retrieval_masks]
        items, scores = (np.hstack(arrays) for arrays in zip(*results, strict=True))
        if self.rules.log_boosts is None:
            return items.astype(np.int32, copy=False), scores.astype(np.float32, copy=False)
        scores = np.where(items == NO_ITEM, -np.inf, scores)
        if self.retriever.has_log_scores:
            return select_row_top_k(items, scores + self.rules.log_boosts[items], count)
        if self.score_scales is None:
            best_scores = np.abs(scores.max(axis=1, keepdims=True, initial=-np.inf), dtype=np.float64)
            self.score_scales = np.where(np.isfinite(best_scores) & (best_scores > 0), best_scores, 1)
        units = LINEAR_SCORE_FRACTION * self.score_scales[rows]
        return select_row_top_k(items, _boost_scores(scores, self.rules.log_boosts[items], units), count)


def _boost_scores(scores: FloatArray, log_factors: FloatArray, units: FloatArray) -> FloatArray:
    """Multiply a score above `units` by its factor, and divide one below -`units`, with a smooth transition."""
    limit = np.finfo(np.float32).max
    return np.asarray((units * np.sinh(np.arcsinh(scores / units) + log_factors)).clip(-limit, limit))
