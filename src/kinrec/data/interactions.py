"""The input of a model: sparse matrices over one set of users, with indices instead of ids."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.attributes import Attributes
from kinrec.data.event_log import DomainEvents, EventLog
from kinrec.data.time_scale import TimeScale
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    create_empty_matrix,
    get_entry_indices,
    get_row_indices,
    replace_values,
    replace_values_and_prune,
    take_rows,
)
from kinrec.utils.type_tags import register_persistent_type

#: Stands for the social graph where a domain index is expected. It is also its index in `relations`.
SOCIAL_GRAPH_INDEX = -1


@register_persistent_type("interaction_matrices")
@dataclass(frozen=True)
class InteractionMatrices:
    """The rows may be a subset of the users, as in a query. The columns always span all items or all users."""

    #: For each domain, the weights of the positive pairs, with shape (rows, items).
    domains: tuple[SparseMatrix, ...]
    #: Each row's followees, with shape (rows, users).
    social_graph: "SparseMatrix | None" = None
    #: By domain index, the time of each entry, with shape (nnz,), for the domains with times. A missing time is -inf.
    timestamps: dict[int, FloatArray] = field(default_factory=dict)
    #: Each row's followers, with shape (rows, users). Set only if the rows are a subset of the users.
    inbound_edges: "SparseMatrix | None" = None
    #: By domain index, the pairs that are seen but not positive, with shape (rows, items), for the domains with any.
    non_positive_items: dict[int, SparseMatrix] = field(default_factory=dict)
    #: The log from which the matrices were derived, or None if it would add nothing to them. See `event_log`.
    events: EventLog | None = None
    #: Of all items and all users, whichever users the rows are. See `get_user_indices`.
    attributes: Attributes = field(default_factory=Attributes)
    #: By domain index, the pairs with events that `seen_event` leaves visible, with shape (rows, items).
    unseen_items: dict[int, SparseMatrix] = field(default_factory=dict)
    #: Each row's index among all users, or -1. Set only if the rows are a subset of the users.
    user_indices: IntArray | None = None

    @classmethod
    def from_events(
        cls,
        log: EventLog,
        social_graph: "SparseMatrix | None" = None,
        timed_domains: Collection[int] | None = None,
        attributes: Attributes | None = None,
    ) -> Self:
        """Derive the matrices of `log`. `timed_domains` get `timestamps`; by default, the domains that have times."""
        pairs = [events.pairs for events in log.domains]
        timestamps = {
            index: np.full(merged.matrix.nnz, -np.inf) if merged.times is None else merged.times
            for index, merged in enumerate(pairs)
            if (merged.times is not None if timed_domains is None else index in timed_domains)
        }
        non_positive_items = {
            index: merged.non_positive_matrix
            for index, merged in enumerate(pairs)
            if merged.non_positive_matrix is not None
        }
        unseen_pairs = (events.find_unseen_pairs(log.feedback_rule) for events in log.domains)
        unseen_items = {index: matrix for index, matrix in enumerate(unseen_pairs) if matrix is not None}
        domains, attributes = tuple(merged.matrix for merged in pairs), attributes or Attributes()
        return cls(domains, social_graph, timestamps, None, non_positive_items, log, attributes, unseen_items)

    @cached_property
    def event_log(self) -> EventLog:
        """`events`, or else a log with one event per stored pair, as for a model file of format 1."""
        if self.events is not None:
            return self.events
        domains = (
            DomainEvents.from_matrix(matrix, self.timestamps.get(index), self.non_positive_items.get(index))
            for index, matrix in enumerate(self.domains)
        )
        times = np.concatenate([np.empty(0), *(times[np.isfinite(times)] for times in self.timestamps.values())])
        return EventLog(tuple(domains), time_scale=TimeScale.from_magnitude(times) if len(times) else None)

    @property
    def user_count(self) -> int:
        return self.domains[0].shape[0]

    @property
    def embedding_count(self) -> int:
        """The number of rows plus the number of columns of every relation."""
        return self.user_count + sum(matrix.shape[1] for matrix in self.relations)

    @property
    def followees(self) -> SparseMatrix:
        """`social_graph`, or a graph without edges."""
        return create_empty_matrix(self.user_count, self.user_count) if self.social_graph is None else self.social_graph

    @cached_property
    def followers(self) -> SparseMatrix:
        return self.followees.T.tocsr() if self.inbound_edges is None else self.inbound_edges

    @cached_property
    def undirected_neighbors(self) -> SparseMatrix:
        """The edges in both directions: a follower is as informative about preferences as a followee."""
        return csr_array(self.followees.maximum(self.followers))

    @cached_property
    def item_users(self) -> tuple[SparseMatrix, ...]:
        """The transpose of each domain's matrix, with shape (items, rows)."""
        return tuple(matrix.T.tocsr() for matrix in self.domains)

    @property
    def relations(self) -> tuple[SparseMatrix, ...]:
        """The domains, followed by the social graph if there is one."""
        return self.domains if self.social_graph is None else (*self.domains, self.social_graph)

    @cached_property
    def median_weights(self) -> tuple[float, ...]:
        """The median weight of each domain's positive events."""
        return tuple(events.compute_median_weight() for events in self.event_log.domains)

    def as_of(self, time: float) -> Self:
        """Derive the matrices of the events up to and including `time`, with the same shapes and social graph."""
        return self.replace_events(self.event_log.as_of(time))

    def filter_events(self, event_masks: Sequence[BoolArray]) -> Self:
        """Derive the matrices of the events in each domain's mask, with the same shapes and social graph."""
        return self.replace_events(self.event_log.filter(event_masks))

    def replace_events(self, log: EventLog) -> Self:
        """Derive the matrices of `log`, which has the same rows and items."""
        derived = self.from_events(log, self.social_graph, self.timestamps, self.attributes)
        return replace(derived, inbound_edges=self.inbound_edges, user_indices=self.user_indices)

    def filter_entries(self, entry_masks: Sequence[BoolArray]) -> Self:
        """Keep the entries in each domain's mask, which has shape (nnz,)."""
        domains = (
            replace_values_and_prune(matrix, matrix.data * mask)
            for matrix, mask in zip(self.domains, entry_masks, strict=True)
        )
        timestamps = {index: times[entry_masks[index]] for index, times in self.timestamps.items()}
        if (log := self._detailed_log) is not None:
            masks = zip(entry_masks, log.domains, strict=True)
            log = log.filter([np.append(mask, True)[events.entry_indices] for mask, events in masks])
        return replace(self, domains=tuple(domains), timestamps=timestamps, events=log)

    def take_users(self, user_indices: IntArray) -> Self:
        """Return one row for each of `user_indices`. A negative index gives an empty row."""
        domains = tuple(take_rows(matrix, user_indices) for matrix in self.domains)
        timestamps = {
            index: times[get_entry_indices(self.domains[index], user_indices)[0]]
            for index, times in self.timestamps.items()
        }
        non_positive_items, unseen_items = (
            {index: take_rows(matrix, user_indices) for index, matrix in matrices.items()}
            for matrices in (self.non_positive_items, self.unseen_items)
        )
        followees = followers = None
        if self.social_graph is not None:
            followees, followers = take_rows(self.social_graph, user_indices), take_rows(self.followers, user_indices)
        log = None if self._detailed_log is None else self._detailed_log.take_users(user_indices)
        if self.user_indices is not None:
            user_indices = np.append(self.user_indices, -1)[user_indices]
        return type(self)(
            domains,
            followees,
            timestamps,
            followers,
            non_positive_items,
            log,
            self.attributes,
            unseen_items,
            user_indices,
        )

    def get_user_indices(self) -> IntArray:
        """Return each row's index among all users, as in `attributes.users`, or -1 for an unknown user."""
        return np.arange(self.user_count) if self.user_indices is None else self.user_indices

    def get_published_times(self, domain: int) -> FloatArray | None:
        """Return when each item became available, on the log's time scale, with shape (items,) and -inf if missing.

        None unless there is a `published` column on that scale: dates for calendar times, and numbers for ordinal ones.
        """
        if (table := self.attributes.items.get(domain)) is None or (times := table.published_times) is None:
            return None
        ticks = self.event_log.ticks_per_second
        if (table.kinds[table.roles["published"]] == "date") == (ticks is None):
            return None
        return times if ticks is None or ticks == 1 else times * ticks

    def get_interacted_items(self, domain: int, user_indices: IntArray | None = None) -> SparseMatrix:
        """Return the items with any event, for each of `user_indices` or for every row, with shape (rows, items)."""
        items = _select_rows(self.domains[domain], user_indices)
        if domain not in self.non_positive_items:
            return items
        return csr_array(items + _select_rows(self.non_positive_items[domain], user_indices))

    def get_seen_items(self, domain: int, user_indices: IntArray | None = None) -> SparseMatrix:
        """Return the items of `get_interacted_items` that lists exclude: all, unless `seen_event` names some types."""
        items = self.get_interacted_items(domain, user_indices)
        if domain not in self.unseen_items:
            return items
        return csr_array(items - items.multiply(_select_rows(self.unseen_items[domain], user_indices)))

    def remap_indices(self, old_indices: Sequence[IntArray]) -> Self:
        """Renumber the items and users, dropping those that `old_indices` lacks.

        `old_indices` has the old index, or -1, of each new item of each domain, and last of each new user. It must
        preserve their order.
        """
        user_indices = old_indices[SOCIAL_GRAPH_INDEX]
        domains, timestamps = [], {}
        for index, matrix in enumerate(self.domains):
            reindexed_matrix, entry_indices = reindex_matrix(matrix, user_indices, old_indices[index])
            domains.append(reindexed_matrix)
            if index in self.timestamps:
                timestamps[index] = self.timestamps[index][entry_indices]
        graph = None if self.social_graph is None else reindex_matrix(self.social_graph, user_indices, user_indices)[0]
        non_positive_items, unseen_items = (
            {index: reindex_matrix(matrix, user_indices, old_indices[index])[0] for index, matrix in matrices.items()}
            for matrices in (self.non_positive_items, self.unseen_items)
        )
        attributes = self.attributes.remap_indices(old_indices)
        return type(self)(tuple(domains), graph, timestamps, None, non_positive_items, None, attributes, unseen_items)

    def drop_edges(self) -> Self:
        """Return the same rows with an empty social graph."""
        empty_graph = None if self.social_graph is None else create_empty_matrix(*self.social_graph.shape)
        return replace(self, social_graph=empty_graph, inbound_edges=empty_graph)

    @property
    def _detailed_log(self) -> EventLog | None:
        return self.events if self.events is not None and self.events.has_details else None


def _select_rows(matrix: SparseMatrix, row_indices: IntArray | None) -> SparseMatrix:
    return matrix if row_indices is None else take_rows(matrix, row_indices)


def reindex_matrix(matrix: SparseMatrix, old_rows: IntArray, old_columns: IntArray) -> tuple[SparseMatrix, IntArray]:
    """Return `matrix[old_rows][:, old_columns]`, where -1 gives an empty row or column, and each entry's old index."""
    new_columns = np.full(matrix.shape[1] + 1, -1, np.int32)
    new_columns[old_columns] = np.arange(len(old_columns))
    entry_indices, indptr = get_entry_indices(matrix, old_rows)
    columns = new_columns[matrix.indices[entry_indices]]
    if len(dropped_entries := np.flatnonzero(columns < 0)):
        indptr = indptr - np.searchsorted(dropped_entries, indptr)
        entry_indices, columns = np.delete(entry_indices, dropped_entries), np.delete(columns, dropped_entries)
    arrays = matrix.data[entry_indices], columns, indptr.astype(np.int32)
    return csr_array(arrays, shape=(len(old_rows), len(old_columns))), entry_indices


def build_binary_matrix(row_indices: IntArray, column_indices: IntArray, shape: tuple[int, int]) -> SparseMatrix:
    """Return a matrix that is 1 at each (row, column) pair, also at repeated ones."""
    matrix = csr_array((np.ones(len(row_indices), np.float32), (row_indices, column_indices)), shape=shape)
    matrix.data[:] = 1
    return matrix


def normalize_weights(weights: SparseMatrix) -> SparseMatrix:
    """Return log2(1 + weight / the row's geometric mean), which is invariant to units and robust to outliers."""
    if not weights.nnz or weights.data.min() == weights.data.max():
        return replace_values(weights, np.ones(weights.nnz, np.float32))
    log_weights, row_indices = np.log(weights.data.astype(np.float64)), get_row_indices(weights)
    mean_log_weights = np.bincount(row_indices, log_weights)[row_indices] / count_row_entries(weights)[row_indices]
    return replace_values(weights, np.logaddexp(0, log_weights - mean_log_weights) / np.log(2))
