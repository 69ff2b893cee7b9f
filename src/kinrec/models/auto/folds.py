"""A fold: data to fit the stages on, and queries whose relevant items the stages have not seen."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from kinrec.data.event_log import DomainEvents
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import sample_entry_mask, split_holdout
from kinrec.scoring import QueryBatch
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    replace_values,
    replace_values_and_prune,
    take_rows,
)

#: The maximum number of query groups of known users in a fold, over all domains.
MAX_QUERY_GROUPS = 10_000
#: Short histories would otherwise lose up to half of the data to the holdout, which shifts the features' distribution.
MAX_QUERIES_PER_INTERACTION = 0.2
#: This fraction of the users with held-out interactions is hidden from the stages, to simulate cold start.
COLD_START_FRACTION, MAX_COLD_START_USERS = 0.12, 600
MAX_BASKET_SIZE = 6
#: A query reads every domain. So cold-start queries, non-candidates and ablations cover only the largest few.
MAX_SIMULATED_DOMAINS = 4


@dataclass(frozen=True)
class LabeledQuery:
    query: QueryBatch
    #: The gains of each query user's relevant items that are new to them, with shape (users, items).
    relevant_items: SparseMatrix
    #: The same for the items of `query.seen`. None if the query does not train the ranking of repeats.
    repeated_items: "SparseMatrix | None" = None

    @classmethod
    def from_gains(cls, query: QueryBatch, gains: SparseMatrix) -> Self:
        repeated_items = csr_array(gains.multiply(query.seen.astype(bool)))
        return cls(query, csr_array(gains - repeated_items), repeated_items)

    def __len__(self) -> int:
        return len(self.query.users)

    def take(self, row_indices: IntArray) -> Self:
        query = replace(self.query.take(row_indices), threads=self.query.threads)
        repeated_items = None if self.repeated_items is None else take_rows(self.repeated_items, row_indices)
        return type(self)(query, take_rows(self.relevant_items, row_indices), repeated_items)


@dataclass(frozen=True)
class Fold:
    train: InteractionMatrices
    #: One for each domain, of users in `train`.
    known_user_queries: list[LabeledQuery]
    #: With `fresh_interactions`: of users who were removed from `train`, or with events after its end.
    fresh_queries: list[LabeledQuery]
    #: Multiplies the gains of the queries.
    weight: float = 1.0

    @classmethod
    def from_interactions(
        cls, interactions: InteractionMatrices, fold_index: int, rng: np.random.Generator, threads: int
    ) -> Self:
        max_users = max(MAX_QUERY_GROUPS // len(interactions.domains), 1)
        interaction_count = sum(matrix.nnz for matrix in interactions.domains)
        max_users = min(max_users, math.ceil(MAX_QUERIES_PER_INTERACTION * interaction_count))
        histories, holdouts = split_holdout(interactions, max_users, rng, fold_index)
        holdouts = tuple(_assign_gains(holdout, interactions, domain) for domain, holdout in enumerate(holdouts))
        cold_start_mask = _sample_cold_start_users(histories, holdouts, rng)
        train = _drop_users(histories, cold_start_mask)

        known_user_queries, known_mask = [], has_any_relation(train)
        for domain, holdout in enumerate(holdouts):
            users = np.sort(rng.permutation(np.flatnonzero(known_mask & (count_row_entries(holdout) > 0)))[:max_users])
            query = QueryBatch(domain, users, train.get_interacted_items(domain, users), threads)
            known_user_queries.append(LabeledQuery(query, take_rows(holdout, users)))

        users, cold_start_queries = np.flatnonzero(cold_start_mask), list[LabeledQuery]()
        user_histories = histories.take_users(users)
        for domain in list_largest_domains(histories):
            holdout = take_rows(holdouts[domain], users)
            cold_start_queries += _build_cold_start_queries(user_histories, holdout, domain, rng, threads)
        return cls(train, known_user_queries, cold_start_queries)

    @property
    def query_group_count(self) -> int:
        return sum(map(len, self.known_user_queries))


def build_gain_matrix(events: DomainEvents, gains: FloatArray) -> SparseMatrix:
    """Return the highest of the `gains`, of shape (events,), of each pair of a user and a catalog item."""
    mask = (gains > 0) & (events.items < events.item_count)
    targets = events.filter(mask)
    starts = np.flatnonzero(targets.find_first_pair_events())
    values = np.maximum.reduceat(gains[mask], starts).astype(np.float32)
    indptr = np.searchsorted(starts, targets.indptr).astype(np.int32)
    return csr_array((values, targets.items[starts], indptr), shape=(events.user_count, events.item_count))


def is_fitted_item(events: DomainEvents, train_matrix: SparseMatrix) -> BoolArray:
    """Return whether the item of each event has users in `train_matrix`."""
    return np.append(count_column_entries(train_matrix) > 0, False)[np.minimum(events.items, events.item_count)]


def _assign_gains(pairs: SparseMatrix, interactions: InteractionMatrices, domain: int) -> SparseMatrix:
    """Replace the values of `pairs` with their gains in the objective of `interactions`, which are 1 by default."""
    pairs, log = replace_values(pairs, np.ones(pairs.nnz)), interactions.events
    if log is None or not log.has_objective:
        return pairs
    return csr_array(pairs.multiply(build_gain_matrix(log.domains[domain], log.get_target_weights(domain))))


def list_largest_domains(interactions: InteractionMatrices) -> list[int]:
    """Return, in ascending order, the indices of the MAX_SIMULATED_DOMAINS domains with the most interactions."""
    order = np.argsort([-matrix.nnz for matrix in interactions.domains], kind="stable")
    return sorted(order[:MAX_SIMULATED_DOMAINS].tolist())


def _sample_cold_start_users(
    histories: InteractionMatrices, holdouts: tuple[SparseMatrix, ...], rng: np.random.Generator
) -> BoolArray:
    """Return a mask of shape (users,). It is all False if removing the sample would leave a relation empty."""
    users, user_mask = np.flatnonzero(sum(map(count_row_entries, holdouts))), np.zeros(histories.user_count, bool)
    user_mask[rng.permutation(users)[: min(int(COLD_START_FRACTION * len(users)), MAX_COLD_START_USERS)]] = True
    keeps_edges = histories.social_graph is None or not _is_incident(histories.social_graph, user_mask).all()
    return user_mask & (
        keeps_edges and all(count_row_entries(matrix)[~user_mask].any() for matrix in histories.domains)
    )


def _drop_users(interactions: InteractionMatrices, user_mask: BoolArray) -> InteractionMatrices:
    """Remove the interactions and the edges of the masked users. Indices do not change."""
    remaining = interactions.filter_events([~user_mask[events.users] for events in interactions.event_log.domains])
    if (graph := interactions.social_graph) is None:
        return remaining
    return replace(
        remaining, social_graph=replace_values_and_prune(graph, graph.data * ~_is_incident(graph, user_mask))
    )


def _is_incident(graph: SparseMatrix, user_mask: BoolArray) -> BoolArray:
    return user_mask[get_row_indices(graph)] | user_mask[graph.indices]


def has_any_relation(interactions: InteractionMatrices) -> BoolArray:
    return np.asarray(sum(map(count_row_entries, interactions.relations)) > 0)


def _build_cold_start_queries(
    user_histories: InteractionMatrices, holdout: SparseMatrix, domain: int, rng: np.random.Generator, threads: int
) -> Iterator[LabeledQuery]:
    """Without timestamps, the items that a scenario hides are relevant too. With them, only the later ones are."""
    history, unknown_users = user_histories.domains[domain], np.full(user_histories.user_count, UNKNOWN_INDEX)
    for scenario in _generate_cold_start_scenarios(user_histories, domain, rng):
        seen = scenario.domains[domain]
        relevant_items = holdout
        if domain not in user_histories.timestamps:
            relevant_items = csr_array(holdout + _assign_gains(csr_array(history - seen), user_histories, domain))
        labeled_query = LabeledQuery(QueryBatch(domain, unknown_users, seen, threads, scenario), relevant_items)
        yield labeled_query.take(np.flatnonzero(has_any_relation(scenario) & (count_row_entries(relevant_items) > 0)))


def _generate_cold_start_scenarios(
    user_histories: InteractionMatrices, domain: int, rng: np.random.Generator
) -> Iterator[InteractionMatrices]:
    """Yield the full history, a basket, the edges alone, and the other domains without and with the edges."""

    def filter_histories(entry_mask: BoolArray, keep_other_domains: bool) -> InteractionMatrices:
        masks = [np.full(matrix.nnz, keep_other_domains) for matrix in user_histories.domains]
        masks[domain] = entry_mask
        return user_histories.filter_entries(masks)

    history, has_edges = user_histories.domains[domain], user_histories.social_graph is not None
    basket_sizes = np.minimum(
        rng.integers(1, MAX_BASKET_SIZE + 1, user_histories.user_count), count_row_entries(history)
    )
    empty_mask = np.zeros(history.nnz, bool)
    yield user_histories
    yield filter_histories(sample_entry_mask(history, basket_sizes, rng), keep_other_domains=False).drop_edges()
    if has_edges:
        yield filter_histories(empty_mask, keep_other_domains=False)
    if len(user_histories.domains) > 1:
        other_domains = filter_histories(empty_mask, keep_other_domains=True)
        yield other_domains.drop_edges()
        if has_edges:
            yield other_domains
