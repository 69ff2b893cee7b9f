"""The linear model that scores items without events, and its training on items that were new at past cutoffs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from kinrec.data.interactions import InteractionMatrices
from kinrec.scoring.content.adoptions import Adoptions
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.scoring.content.item_content import ItemContent
from kinrec.scoring.time_decay import TimeDecay
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    count_row_entries,
    get_row_indices,
)
from kinrec.utils.type_tags import register_persistent_type

#: Each of the latest few windows holds this fraction of the pairs. Without times, it holds this fraction of the items.
WINDOW_FRACTION, WINDOW_COUNT = 0.1, 4
#: Each window refits the items' content, so a long log has fewer: about this number over its number of pairs.
WINDOW_PAIR_BUDGET = 8_000_000
#: Query groups have one relevant item and random negatives. The windows share this many equally.
MAX_GROUPS, NEGATIVE_COUNT = 8000, 48
#: With fewer groups from the windows in time, as in a catalog that rarely changes, random items are hidden as well.
MIN_TIMED_GROUPS = 200
#: The L2 penalty on the distance from the prior weights, for features of unit variance, is this + that × groups.
MIN_RIDGE, RIDGE_PER_GROUP = 10.0, 0.05


class Window(NamedTuple):
    #: The pairs that the model may know, and those that it must predict, with shape (nnz,).
    known_mask: BoolArray
    target_mask: BoolArray


class Examples(NamedTuple):
    #: Shape (features, groups, 1 + NEGATIVE_COUNT). The first item of a group is the relevant one.
    features: FloatArray
    #: Shape (groups,).
    group_weights: FloatArray
    new_item_count: int
    #: The window's pairs with new items, over its other pairs.
    odds: float


@register_persistent_type("content.new_item_model")
@dataclass(frozen=True)
class NewItemModel:
    """A score is the log of the odds that a user's next item is this one, rather than any item with events."""

    #: For the user-item features, and then for the item features.
    weights: FloatArray
    intercept: float
    #: The mean number of new items in a training window.
    new_item_count: float

    @classmethod
    def train(
        cls, adoptions: Adoptions, encoder: ContentEncoder, vectors: SparseMatrix, published_times: FloatArray | None,
        rng: np.random.Generator,
    ) -> Self:  # fmt: skip
        from scipy.special import logsumexp

        def build_examples(windows: Iterable[Window]) -> list[Examples]:
            blocks = (
                _build_examples(adoptions, encoder, vectors, published_times, window, rng)
                for window in islice(windows, _count_windows(adoptions))
            )
            return [block for block in blocks if block]

        blocks = build_examples(_generate_time_windows(adoptions))
        if sum(len(block.group_weights) for block in blocks) < MIN_TIMED_GROUPS:
            blocks += build_examples(_generate_item_windows(adoptions, rng))
        prior = _build_prior_weights(len(encoder.blocks))
        if not blocks:
            return cls(prior, -2 * float(np.log(vectors.shape[0])), 1.0)
        weights = _fit_weights(blocks, prior)
        intercepts = [
            np.log(block.odds * NEGATIVE_COUNT / block.new_item_count)
            - logsumexp(np.tensordot(weights, block.features[:, :, 1:], 1), axis=1).mean()
            for block in blocks
        ]
        return cls(weights, float(np.mean(intercepts)), float(np.mean([block.new_item_count for block in blocks])))

    def compute_item_scores(self, content: ItemContent, ages: FloatArray) -> FloatArray:
        """Return the part of the score that depends on the item alone, with the shape (items,) of `ages`."""
        features = _stack_item_features(content, ages)
        return np.asarray(self.intercept + _sum_weighted(self.weights[-len(features) :], features), np.float32)

    def compute_affinity_scores(
        self, content: ItemContent, history: SparseMatrix, items: IntArray, ablated_column: str | None
    ) -> FloatArray:
        """Return the other part, with the shape (users, candidates) of `items`."""
        return _sum_weighted(self.weights, _list_user_features(content, history, items, ablated_column))


def _list_user_features(
    content: ItemContent, history: SparseMatrix, items: IntArray, ablated_column: str | None = None
) -> list[FloatArray]:
    affinities = content.compute_affinities(history, items, ablated_column)
    return [*affinities.lifts, *affinities.cosines, affinities.embedding_scores]


def _stack_item_features(content: ItemContent, ages: FloatArray) -> FloatArray:
    log_ages = np.log1p(20 * ages / WINDOW_FRACTION)
    return np.vstack([content.trends, content.block_demands, content.predicted_demands, log_ages], dtype=np.float32)


def _build_prior_weights(block_count: int) -> FloatArray:
    """Return the weights before training, in the order of the two functions above."""
    lift, cosine, zeros = (
        np.full(block_count, 0.5 / block_count),
        np.full(block_count, 1 / block_count),
        np.zeros(block_count),
    )
    return np.hstack([lift, cosine, 1, zeros, zeros, 0.25, 0.25, -0.3], dtype=np.float32)


def _sum_weighted(weights: FloatArray, features: Iterable[FloatArray]) -> FloatArray:
    """Unlike a BLAS product, this rounds alike in any batch."""
    return np.asarray(sum(weight * values for weight, values in zip(weights, features, strict=False)))


def _count_windows(adoptions: Adoptions) -> int:
    return int(np.clip(WINDOW_PAIR_BUDGET // max(adoptions.matrix.nnz, 1), 1, WINDOW_COUNT))


def _generate_time_windows(adoptions: Adoptions) -> Iterator[Window]:
    if adoptions.times is not None:
        for index in range(WINDOW_COUNT):
            known_mask = adoptions.ages >= (index + 1) * WINDOW_FRACTION
            yield Window(known_mask, ~known_mask & (adoptions.ages >= index * WINDOW_FRACTION))


def _generate_item_windows(adoptions: Adoptions, rng: np.random.Generator) -> Iterator[Window]:
    item_count = adoptions.matrix.shape[1]
    entry_windows = (rng.permutation(item_count) // (WINDOW_FRACTION * item_count))[adoptions.matrix.indices]
    for index in range(WINDOW_COUNT):
        yield Window(entry_windows != index, np.ones(len(entry_windows), bool))


def _build_examples(
    adoptions: Adoptions, encoder: ContentEncoder, vectors: SparseMatrix, published_times: FloatArray | None,
    window: Window, rng: np.random.Generator,
) -> Examples | None:  # fmt: skip
    """Negatives are new items with events in the window. The table's other items may not have been available yet."""
    known, columns = adoptions.filter_entries(window.known_mask), adoptions.matrix.indices
    is_new = window.target_mask & ~known.has_users[columns]
    new_items, users = np.unique(columns[is_new]), get_row_indices(adoptions.matrix)
    entries = np.flatnonzero(is_new & (count_row_entries(known.matrix) > 0)[users])
    if len(new_items) < 2 or not len(entries):
        return None
    # As in the main ranker, a user's total weight grows with the square root of their number of relevant items.
    group_weights = np.bincount(users[entries])[users[entries]] ** -0.5
    sample = rng.permutation(len(entries))[: MAX_GROUPS // _count_windows(adoptions)]
    items = np.column_stack([columns[entries[sample]], rng.choice(new_items, (len(sample), NEGATIVE_COUNT))])
    matrices = InteractionMatrices((known.matrix,), timestamps={} if known.times is None else {0: known.times})
    [history] = TimeDecay().weight_histories(matrices.take_users(users[entries[sample]]), matrices).domains
    content = ItemContent.from_adoptions(known, encoder, vectors)
    item_features = _stack_item_features(content, known.compute_published_ages(published_times))[:, items]
    features = np.stack([*_list_user_features(content, history, items), *item_features])
    return Examples(
        features, group_weights[sample], len(new_items), is_new.sum() / ((window.target_mask & ~is_new).sum() + 1)
    )


def _fit_weights(blocks: list[Examples], prior: FloatArray) -> FloatArray:
    """Minimize the softmax loss of the groups."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    features = np.concatenate([block.features for block in blocks], axis=1)
    group_weights = np.concatenate([block.group_weights for block in blocks]).astype(np.float32)
    features -= features.mean(axis=2, keepdims=True)
    scales, ridge = features.std(axis=(1, 2)) + 1e-3, MIN_RIDGE + RIDGE_PER_GROUP * group_weights.sum()
    flat_features = features.reshape(len(features), -1)

    def compute_loss_and_gradient(shifts: FloatArray) -> tuple[float, FloatArray]:
        scores = (prior + shifts / scales).astype(np.float32) @ flat_features
        log_probabilities = log_softmax(scores.reshape(features.shape[1:]), axis=1)
        errors = np.exp(log_probabilities)
        errors[:, 0] -= 1
        loss = ridge * shifts @ shifts / 2 - np.sum(group_weights * log_probabilities[:, 0], dtype=float)
        return loss, flat_features @ (errors * group_weights[:, None]).ravel() / scales + ridge * shifts

    result = minimize(compute_loss_and_gradient, np.zeros(len(prior)), jac=True, method="L-BFGS-B", tol=1e-5)
    return np.asarray(prior + result.x / scales, np.float32)
