"""Selecting each domain's weight of the popularity prior on held-out interactions."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import FOLD_COUNT, drop_unusable_timestamps, generate_folds
from kinrec.kernels.heaps import NO_ITEM, select_row_top_k
from kinrec.kernels.runtime import split_range
from kinrec.models.prior_statistics import (
    MAX_QUERY_COUNT,
    QUERY_BLOCK_SIZE,
    SIGNIFICANT_LEAD,
    STRATUM_COUNT,
    WEIGHT_GRID,
    DomainGroup,
    QueryResults,
)
from kinrec.scoring import Factors, QueryBatch, Scorer
from kinrec.scoring.popularity_prior import (
    PopularityPrior,
    add_weighted_popularity,
    compute_history_scales,
    compute_relative_popularity,
)
from kinrec.training.context import FitContext
from kinrec.training.metrics import compute_ndcg
from kinrec.training.validation import ValidationSet
from kinrec.utils.arrays import (
    BoolArray,
    IntArray,
    SparseMatrix,
    compute_hit_mask,
    count_column_entries,
    count_row_entries,
    padded_to_csr,
    replace_values_and_prune,
    take_rows,
)

#: `PopularityPrior.history_decay` for scores that are normalized per user, and so do not shrink with the history.
HISTORY_DECAY = 0.5
LIST_LENGTH = 10
#: Each weight ranks the model's best items and the most popular ones, instead of the full catalog.
MODEL_CANDIDATE_COUNT, POPULAR_CANDIDATE_COUNT = 64, 32
#: Inner products grow with the data, so their weight must still be good this many steps of WEIGHT_GRID lower.
SCALE_MARGIN_STEPS = 2
#: Cross-validation stops after FOLD_COUNT folds, or once it has trained on about this many interactions.
INTERACTION_BUDGET = 60_000
#: The fixed cost of a fit for each additional domain, in interactions.
DOMAIN_COST = 1000
#: With more domains than this, the small ones share a weight, and each holdout evaluates a sample of them.
MAX_SEPARATE_DOMAINS, SAMPLED_DOMAIN_COUNT = 8, 4
#: Popularity can count as uniform only if at most this fraction of the interactions are their item's only one.
MAX_SINGLETON_FRACTION = 0.25
#: The summary calls the prior dominant if it replaces more than this fraction of the model's list entries.
DOMINANT_FRACTION = 0.5


class Holdout(NamedTuple):
    train: InteractionMatrices
    #: By domain index, the held-out items, with shape (users, items).
    relevant_items: dict[int, SparseMatrix]
    #: The scorers that were fitted on `train`. The user with index u is evaluated with scorer u % len(scorers).
    scorers: Sequence[Scorer]

    @classmethod
    def from_validation(cls, validation: ValidationSet, scorer: Scorer) -> "Holdout":
        return cls.from_queries(validation.train, validation.queries, validation.holdouts, [scorer])

    @classmethod
    def from_queries(
        cls,
        train: InteractionMatrices,
        queries: Sequence[QueryBatch],
        holdouts: Sequence[SparseMatrix],
        scorers: Sequence[Scorer],
    ) -> "Holdout":
        """Each of `holdouts` has a row for each user of its query."""
        relevant_items = {}
        for query, matrix in zip(queries, holdouts, strict=True):
            if not len(query.users):
                continue
            user_rows = np.full(train.user_count, -1)
            user_rows[query.users] = np.arange(len(query.users))
            relevant_items[query.domain] = take_rows(matrix, user_rows)
        return cls(train, relevant_items, scorers)


#: Fits `Holdout.scorers` with the final hyperparameters and without a prior.
ScorerFitter: TypeAlias = Callable[[InteractionMatrices], Sequence[Scorer]]


class PriorSelection(NamedTuple):
    #: None if every weight is 0.
    prior: PopularityPrior | None = None
    notes: Sequence[str] = ()


def select_popularity_prior(
    context: FitContext,
    fit_scorers: ScorerFitter,
    first_holdout: Holdout | None,
    has_normalized_scores: bool,
    learns_popularity: bool = False,
) -> PriorSelection:
    """Evaluate `first_holdout`, which the fit already has, and then folds of `context.interactions` as needed.

    `has_normalized_scores` says whether each user's scores have the same scale, unlike the inner products of factors.
    A model that `learns_popularity` as a feature gets no prior where it is clearly ahead.
    """
    history_decay, margin_steps = (HISTORY_DECAY, 0) if has_normalized_scores else (1.0, SCALE_MARGIN_STEPS)
    interactions, rng = drop_unusable_timestamps(context.interactions), np.random.default_rng(context.seed)
    groups = [
        DomainGroup(domains, _count_population(interactions, domains))
        for domains in _group_domains(interactions)
        if not all(_has_uniform_popularity(interactions.domains[domain]) for domain in domains)
    ]
    if first_holdout:
        _evaluate_holdout(first_holdout, groups, history_decay, rng, context.threads)
    fit_cost = sum(matrix.nnz + DOMAIN_COST for matrix in interactions.domains) - DOMAIN_COST
    fold_count = min(INTERACTION_BUDGET // fit_cost, FOLD_COUNT)
    if any(not group.blocks or group.lacks_cold_start_queries for group in groups):
        fold_count = max(fold_count, 1)
    folds = generate_folds(interactions, fold_count, rng)
    while not all(group.is_sufficient for group in groups) and (fold := next(folds, None)):
        train, relevant_items, train_mask = fold[0], dict(enumerate(fold[1])), _compute_activity_mask(fold[0])
        if any(_select_queries(train, *item, train_mask)[0].size for item in relevant_items.items()):
            holdout = Holdout(train, relevant_items, fit_scorers(train))
            _evaluate_holdout(holdout, groups, history_decay, rng, context.threads)
    weight_indices = [
        0 if learns_popularity and group.is_decisive else group.select_weight_index(margin_steps) for group in groups
    ]
    if not any(weight_indices):
        return PriorSelection()
    weights = np.zeros(len(interactions.domains))
    for group, weight_index in zip(groups, weight_indices, strict=True):
        weights[group.domains] = WEIGHT_GRID[weight_index]
    prior = PopularityPrior.from_weights(weights.tolist(), history_decay, context.interactions)
    return PriorSelection(prior, list(_format_notes(groups, weight_indices, len(weights))))


def _group_domains(interactions: InteractionMatrices) -> list[list[int]]:
    sizes = np.array([matrix.nnz for matrix in interactions.domains])
    is_separate = (len(sizes) <= MAX_SEPARATE_DOMAINS) | (sizes * MAX_SEPARATE_DOMAINS >= sizes.sum())
    groups = [*np.flatnonzero(is_separate)[:, None], np.flatnonzero(~is_separate)]
    return [group.tolist() for group in groups if len(group)]


def _has_uniform_popularity(matrix: SparseMatrix) -> bool:
    """Whether the items' user counts vary no more than chance would make them, so that popularity predicts nothing.

    With many single-user items, the catalog is only partly observed and the test would miss its long tail.
    """
    counts = count_column_entries(matrix)
    if len(counts := counts[counts > 0]) < 2 or np.count_nonzero(counts == 1) > MAX_SINGLETON_FRACTION * matrix.nnz:
        return False
    binomial_variance = counts.mean() * (1 - counts.mean() / np.count_nonzero(count_row_entries(matrix)))
    return bool(counts.var(ddof=1) <= binomial_variance * (1 + SIGNIFICANT_LEAD * np.sqrt(2 / (len(counts) - 1))))


def _count_population(interactions: InteractionMatrices, domains: list[int]) -> IntArray | None:
    """Most users of the other relations never use a small domain, so they count at most as much as its own users."""
    if all(domain in interactions.timestamps for domain in domains):
        return None
    activity_mask, counts = _compute_activity_mask(interactions), np.zeros(STRATUM_COUNT, int)
    for domain in domains:
        strata = np.minimum(count_row_entries(interactions.domains[domain])[activity_mask], STRATUM_COUNT - 1)
        counts += np.bincount(strata, minlength=STRATUM_COUNT)
    counts[0] = min(counts[0], counts[1:].sum())
    return counts


def _compute_activity_mask(interactions: InteractionMatrices) -> BoolArray:
    return np.asarray(sum(map(count_row_entries, interactions.relations)) > 0)


def _select_queries(
    train: InteractionMatrices, domain: int, relevant_items: SparseMatrix, activity_mask: BoolArray
) -> tuple[IntArray, SparseMatrix]:
    """Return the users to query, and `relevant_items` without the items that only a leak could retrieve."""
    has_users = compute_relative_popularity(train.domains[domain]) > 0
    relevant_items = replace_values_and_prune(relevant_items, has_users[relevant_items.indices].astype(np.float32))
    return np.flatnonzero(activity_mask & (count_row_entries(relevant_items) > 0)), relevant_items


def _evaluate_holdout(
    holdout: Holdout, groups: list[DomainGroup], history_decay: float, rng: np.random.Generator, threads: int
) -> None:
    train, activity_mask = holdout.train, _compute_activity_mask(holdout.train)
    sampled_domains = [
        (group, int(domain))
        for group in groups
        if not group.is_sufficient
        for domain in rng.permutation(sorted(holdout.relevant_items.keys() & group.domains))[:SAMPLED_DOMAIN_COUNT]
    ]
    for group, domain in sampled_domains:
        users, relevant_items = _select_queries(train, domain, holdout.relevant_items[domain], activity_mask)
        popular = Factors.from_item_scores(compute_relative_popularity(train.domains[domain]))
        users, history_lengths = rng.permutation(users)[:MAX_QUERY_COUNT], count_row_entries(train.domains[domain])
        for rows in split_range(len(users), QUERY_BLOCK_SIZE):
            if rows.start and group.is_sufficient:
                break
            for scorer_index, scorer in enumerate(holdout.scorers):
                if len(block := np.sort(users[rows][users[rows] % len(holdout.scorers) == scorer_index])):
                    query = QueryBatch(domain, block, train.get_seen_items(domain, block), threads)
                    lists = _rank_by_weight(scorer, popular, query, history_lengths[block], history_decay)
                    group.blocks.append(
                        _evaluate_lists(lists, block, history_lengths[block], take_rows(relevant_items, block))
                    )


def _rank_by_weight(
    scorer: Scorer, popular: Factors, query: QueryBatch, history_lengths: IntArray, history_decay: float
) -> list[IntArray]:
    """Return the top items for each weight of WEIGHT_GRID, with shape (users, at most LIST_LENGTH)."""
    popular_items, _ = popular.select_top_k(popular.get_user_embeddings(query), query, None, POPULAR_CANDIDATE_COUNT)
    model_items, model_scores = scorer.select_top_k(query, None, MODEL_CANDIDATE_COUNT)
    popular_items[(popular_items[:, :, None] == model_items[:, None, :]).any(axis=2)] = NO_ITEM
    popular_scores = np.zeros(popular_items.shape, np.float32)
    if (candidates := padded_to_csr(popular_items, popular_scores, len(popular.bias))).nnz:
        popular_scores[popular_items != NO_ITEM] = scorer.score(query, candidates)
    items, scores = np.hstack([model_items, popular_items]), np.hstack([model_scores, popular_scores])
    popularity, user_scales = popular.bias[items], compute_history_scales(history_lengths, history_decay)
    # An item without training users can only have been held out. It would not exist in the catalog of a real fit.
    items = np.where(popularity > 0, items, NO_ITEM)
    return [
        select_row_top_k(items, add_weighted_popularity(scores, popularity, weight * user_scales), LIST_LENGTH)[0]
        for weight in WEIGHT_GRID
    ]


def _evaluate_lists(
    lists: list[IntArray], users: IntArray, history_lengths: IntArray, relevant_items: SparseMatrix
) -> QueryResults:
    hit_masks = np.hsplit(compute_hit_mask(np.hstack(lists), relevant_items), len(lists))
    ndcg = [compute_ndcg(hit_mask, count_row_entries(relevant_items), LIST_LENGTH) for hit_mask in hit_masks]
    replaced_fractions = [(items[:, :, None] != lists[0][:, None, :]).all(axis=2).mean(axis=1) for items in lists]
    strata = np.minimum(history_lengths, STRATUM_COUNT - 1)
    return QueryResults(users, strata, np.column_stack(ndcg), np.column_stack(replaced_fractions))


def _format_notes(groups: list[DomainGroup], weight_indices: list[int], total_count: int) -> Iterable[str]:
    replaced_count, mixed_fractions = 0, list[float]()
    for group, weight_index in zip(groups, weight_indices, strict=True):
        if np.isinf(WEIGHT_GRID[weight_index]):
            replaced_count += len(group.domains)
        elif weight_index:
            mixed_fractions += [group.results.replaced_fractions[:, weight_index].mean()] * len(group.domains)

    def format_scope(domain_count: int) -> str:
        return f" in {domain_count} of {total_count} domains" if total_count > 1 else ""

    if replaced_count:
        yield (
            f"popularity prior: dominates{format_scope(replaced_count)}. Items are ranked by popularity alone, because "
            "held-out interactions show no gain from personalization"
        )
    if mixed_fractions:
        fraction = np.mean(mixed_fractions)
        yield (
            f"popularity prior: {'dominates' if fraction > DOMINANT_FRACTION else 'contributes'}"
            f"{format_scope(len(mixed_fractions))}, replacing {fraction:.0%} of the model's top {LIST_LENGTH} items"
        )
