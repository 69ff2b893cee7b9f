"""Item-to-item nearest neighbors by attributes, combined with those by shared users.

A logistic regression learns from the interactions how much a match in each attribute raises the odds that two items
have a user in common. With z the weighted sum of a pair's matches, a neighbor scores

    collaborative score × exp(z) + PRIOR_WEIGHT × shrinkage ** PRIOR_EXPONENT × (exp(z) - 1),

divided by exp(z) of the query item with itself. So attributes decide for rare and new items, shared users for popular
ones, and an attribute that does not predict co-occurrence has no effect.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kinrec.api.collaborative_similarity import SHRINKAGE
from kinrec.data.attributes import AttributeTable
from kinrec.kernels.content_neighbors import BASE_PRODUCT, search_content_neighbors
from kinrec.kernels.heaps import select_row_top_k
from kinrec.kernels.runtime import CsrArrays, map_index_blocks
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_one_hot_matrix,
    count_column_entries,
    count_row_entries,
    get_row_indices,
    replace_values,
    replace_values_and_prune,
    sum_rows,
    take_rows,
)

PRIOR_WEIGHT, PRIOR_EXPONENT = 0.1, 0.75
#: The learned log-odds are multiplied by this, because shared users repeat part of their evidence.
LOG_ODDS_SCALE = 0.6
#: The regression has at most this many pairs that share a user, and NEGATIVE_RATIO times as many shuffled ones.
MAX_POSITIVE_PAIRS, NEGATIVE_RATIO = 5000, 4
#: Without pairs to learn from, the attributes share this sum of log-odds equally.
DEFAULT_LOG_ODDS = 4.0
#: The lowest weight. It lets any attribute order the neighbors of an item without events.
MIN_LOG_ODDS = 0.01
#: For any other item, a weight of fewer standard errors counts as 0, if there are enough pairs to tell.
MIN_Z_SCORE, MIN_TESTED_PAIRS = 3, 500
#: Below every score from embeddings.
MAX_POPULAR_SCORE = -3
BLOCK_SIZE = 256


@dataclass(frozen=True)
class ContentSimilarity:
    """One domain's attribute vectors, indexed for search."""

    #: The vectors times their attributes' weights, with shape (items, tokens).
    queries: SparseMatrix
    #: The unweighted vectors, with shape (tokens, items).
    token_items: CsrArrays
    #: z of each item with itself, with shape (items,).
    own_products: FloatArray
    #: The power of each item's shrinkage factor, with shape (items,). It counts one more user, so that none is 0.
    item_scales: FloatArray

    @classmethod
    def build(cls, table: AttributeTable, matrix: SparseMatrix) -> Self | None:
        """`matrix` has the domain's interactions. Return None if no attribute can tell two items apart."""
        # Items of the same day share users, but are not alike.
        dates = [name for role, name in table.roles.items() if role == "published"]
        if not (encoder := ContentEncoder.from_table(table, excluded_columns=dates)).blocks:
            return None
        vectors, user_counts = encoder.encode(table), count_column_entries(matrix) + 1
        token_blocks = build_one_hot_matrix(encoder.block_indices, len(encoder.blocks))
        log_odds, is_predictive = _fit_log_odds(vectors, token_blocks, matrix)
        blocks, is_new_item = encoder.block_indices[vectors.indices], (user_counts == 1)[get_row_indices(vectors)]
        weighted_values = LOG_ODDS_SCALE * log_odds[blocks] * (is_predictive[blocks] | is_new_item) * vectors.data
        queries = replace_values_and_prune(vectors, weighted_values)
        own_products = sum_rows(replace_values(vectors, weighted_values * vectors.data))
        item_scales = ((user_counts / (user_counts + SHRINKAGE)) ** PRIOR_EXPONENT).astype(np.float32)
        return cls(queries, CsrArrays.from_matrix(vectors.T.tocsr()), own_products, item_scales)

    def add_neighbors(
        self,
        items: IntArray,
        neighbors: IntArray,
        scores: FloatArray,
        allowed_mask: BoolArray,
        excluded: SparseMatrix,
        k: int,
        threads: int,
    ) -> tuple[IntArray, FloatArray]:
        """Return the top k neighbors of `items` and their scores, both with shape (items, k).

        `neighbors` and `scores` are the collaborative ones, with shape (items, any). One without a shared user keeps
        its negative score unless an attribute matches. Popular items fill a list, with at most MAX_POPULAR_SCORE.
        """
        top_items, top_scores = np.empty((len(items), k), np.int32), np.empty((len(items), k), np.float32)
        given_count = neighbors.shape[1]

        def search_block(rows: IntArray) -> None:
            queries, block_excluded = (
                CsrArrays.from_matrix(matrix)
                for matrix in (take_rows(self.queries, items[rows]), take_rows(excluded, rows))
            )
            candidates = np.hstack([neighbors[rows], np.empty((len(rows), k), np.int32)])
            products = np.zeros(candidates.shape, np.float32)
            search_content_neighbors(
                queries,
                self.token_items,
                self.item_scales,
                allowed_mask,
                block_excluded,
                candidates,
                products,
                given_count,
            )
            scales = self.item_scales[candidates]
            base_scores = np.hstack([scores[rows], scales[:, given_count:] - 1 + MAX_POPULAR_SCORE])
            gains = np.expm1((products - BASE_PRODUCT).clip(0), dtype=np.float64)
            combined = base_scores.clip(0) * (gains + 1) + PRIOR_WEIGHT * scales * gains
            combined = np.where(combined > 0, combined / np.exp(self.own_products[items[rows], None]), base_scores)
            top_items[rows], top_scores[rows] = select_row_top_k(candidates, combined, k)

        map_index_blocks(search_block, len(items), BLOCK_SIZE, threads)
        return top_items, top_scores


def _fit_log_odds(
    vectors: SparseMatrix, token_blocks: SparseMatrix, matrix: SparseMatrix
) -> tuple[FloatArray, BoolArray]:
    """Return the weight of each block's cosine in a regression of "shares a user", and whether it is significant.

    `token_blocks` is one-hot, with shape (tokens, blocks).
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    rng = np.random.default_rng(0)
    sources, targets = _sample_pairs(matrix, rng)
    labels = np.arange(len(sources) * (1 + NEGATIVE_RATIO)) < len(sources)
    sources, targets = (
        np.tile(sources, 1 + NEGATIVE_RATIO),
        np.append(targets, rng.permutation(np.tile(targets, NEGATIVE_RATIO))),
    )
    sources, targets, labels = (values[sources != targets] for values in (sources, targets, labels))
    cosines = (take_rows(vectors, sources).multiply(take_rows(vectors, targets)) @ token_blocks).toarray()
    features, block_count = np.column_stack([cosines, np.ones(len(labels))]), token_blocks.shape[1]
    prior_weights = np.append(np.full(block_count, DEFAULT_LOG_ODDS / block_count), -np.log(NEGATIVE_RATIO))

    def compute_loss(weights: FloatArray) -> tuple[float, FloatArray]:
        logits, offsets = features @ weights, weights - prior_weights
        loss = np.logaddexp(0, logits).sum() - logits[labels].sum() + offsets @ offsets / 2
        return loss, features.T @ (expit(logits) - labels) + offsets

    bounds = [*[(MIN_LOG_ODDS, None)] * block_count, (None, None)]
    weights = minimize(compute_loss, prior_weights, jac=True, bounds=bounds).x
    probabilities = expit(features @ weights)
    hessian = (features.T * probabilities * (1 - probabilities)) @ features + np.eye(block_count + 1)
    z_scores = weights / np.sqrt(np.linalg.inv(hessian).diagonal())
    return weights[:-1], (z_scores[:-1] > MIN_Z_SCORE) | (labels.sum() < MIN_TESTED_PAIRS)


def _sample_pairs(matrix: SparseMatrix, rng: np.random.Generator) -> tuple[IntArray, IntArray]:
    """Return pairs of distinct items of one user. Rare items and short histories have more than their share."""
    users = get_row_indices(matrix)
    history_lengths = count_row_entries(matrix)[users]
    weights = (history_lengths > 1) / count_column_entries(matrix)[matrix.indices] / np.sqrt(history_lengths)
    if not (pair_count := min(MAX_POSITIVE_PAIRS, int(np.count_nonzero(weights)))):
        return matrix.indices[:0], matrix.indices[:0]
    entries = rng.choice(matrix.nnz, pair_count, p=weights / weights.sum())
    starts, lengths = matrix.indptr[users[entries]], history_lengths[entries]
    partners = np.asarray(starts + (entries - starts + rng.integers(1, lengths)) % lengths, np.int64)
    return matrix.indices[entries], matrix.indices[partners]
