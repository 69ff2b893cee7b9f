"""Exact top-K of `user · item + bias`, in blocks.

Approximate products only screen items: those of BLAS, whose rounding depends on the batch shape, or for a small batch
those of int8 embeddings. An item that might enter a list is rescored in one fixed summation order, which makes a
user's list and scores independent of the batch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, SupportsFloat

import numpy as np

from kinrec.kernels.heaps import NO_ITEM, is_worse, replace_root, sort_heap
from kinrec.kernels.runtime import CsrArrays, compile_kernel, compile_subroutine, map_index_blocks
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, compute_row_norms

USER_BLOCK = 256
ITEM_BLOCK = 512
#: A search for at most this many users is memory-bound, so int8 embeddings make it faster.
MAX_QUANTIZED_BATCH = 12
EPSILON = float(np.finfo(np.float32).eps)


class DuplicateItemGroups(NamedTuple):
    """Items grouped by equal embedding and bias, such as those of a single user, by descending expected score."""

    embeddings: FloatArray
    bias: FloatArray
    #: Group g holds the ascending item indices `items[indptr[g] : indptr[g + 1]]`.
    indptr: IntArray
    items: IntArray
    #: The maximum over this group and all later ones, which lets a search stop before the long tail.
    norm_bound: FloatArray
    bias_bound: FloatArray
    max_absolute_bias: float


class QuantizedEmbeddings(NamedTuple):
    """Embeddings as int8 `codes` times per-row `scales`, with an error of at most `relative_error` times the norm."""

    codes: IntArray
    scales: FloatArray
    relative_error: float


NOT_QUANTIZED = QuantizedEmbeddings(np.empty((0, 0), np.int8), np.empty(0, np.float32), 0.0)


@dataclass(frozen=True)
class ItemIndex:
    """Item embeddings, arranged for `select_top_k`."""

    groups: DuplicateItemGroups

    @classmethod
    def build(cls, embeddings: FloatArray, bias: FloatArray, typical_user_norm: float) -> Self:
        """Index `embeddings` (items, dim) and `bias` (items,). `typical_user_norm` affects only the search's speed."""
        norms = compute_row_norms(embeddings)
        order = np.argsort(-(typical_user_norm * norms + bias), kind="stable").astype(np.int32)
        indptr = np.flatnonzero(_mark_group_starts(embeddings, bias, order))
        first_items = order[indptr[:-1]]
        norm_bound, bias_bound = (
            np.maximum.accumulate(values[first_items][::-1])[::-1].copy() for values in (norms, bias)
        )
        groups = DuplicateItemGroups(
            embeddings[first_items], bias[first_items], indptr, order, norm_bound, bias_bound, float(np.abs(bias).max())
        )
        return cls(groups)

    @cached_property
    def quantized(self) -> QuantizedEmbeddings:
        return QuantizedEmbeddings(*_quantize_embeddings(self.groups.embeddings))


def select_top_k(
    users: FloatArray, index: ItemIndex, seen: SparseMatrix, allowed_mask: BoolArray, k: int, threads: int
) -> tuple[IntArray, FloatArray]:
    """Return each user's `k` best allowed, unseen items and their scores, both with shape (users, k).

    `users` has shape (users, dim), `seen` (users, items) with sorted indices, and `allowed_mask` (items,). Ties go to
    the lower item index, and NO_ITEM pads a short list.
    """
    items = np.full((len(users), k), NO_ITEM, np.int32)
    scores = np.full((len(users), k), -np.inf, np.float32)
    groups, seen_arrays = index.groups, CsrArrays.from_matrix(seen)
    quantized = index.quantized if len(users) <= MAX_QUANTIZED_BATCH else NOT_QUANTIZED

    def search_block(rows: IntArray) -> None:
        _search_index(users, rows, users[rows], groups, quantized, allowed_mask, seen_arrays, items, scores)

    if k:
        map_index_blocks(search_block, len(users), USER_BLOCK, threads)
    return items, scores


@compile_kernel
def score_pairs(
    users: FloatArray, items: FloatArray, bias: FloatArray, indptr: IntArray, candidates: IntArray
) -> FloatArray:
    """Score each user's CSR row of `candidates`, bit for bit as `select_top_k` does, with shape (nnz,)."""
    scores = np.empty(len(candidates), np.float32)
    for row in range(len(users)):
        for entry in range(indptr[row], indptr[row + 1]):
            scores[entry] = _compute_exact_score(users[row], items[candidates[entry]], bias[candidates[entry]])
    return scores


@compile_subroutine
def _compute_exact_score(user: FloatArray, item: FloatArray, bias: SupportsFloat) -> np.float32:
    total = 0.0
    for f in range(len(user)):
        total += np.float64(user[f]) * np.float64(item[f])
    return np.float32(total + float(bias))


@compile_kernel
def _search_index(
    users: FloatArray, rows: IntArray, embeddings: FloatArray, groups: DuplicateItemGroups,
    quantized: QuantizedEmbeddings, allowed_mask: BoolArray, seen: CsrArrays, items: IntArray, scores: FloatArray,
) -> None:  # fmt: skip
    """Fill `items` and `scores` for `rows`. `embeddings` belongs to `rows`, and is overwritten."""
    # Twice the worst rounding error of a float32 sum of this many terms, relative to their magnitude.
    rounding_error, active_count = (users.shape[1] + 2) * EPSILON, len(rows)
    active_rows, tolerances, norms = rows.copy(), np.empty(active_count, np.float32), np.empty(active_count, np.float32)
    for slot in range(active_count):
        norms[slot] = np.sqrt(_compute_exact_score(embeddings[slot], embeddings[slot], np.float32(0)))
    for first_group in range(0, len(groups.bias), ITEM_BLOCK):
        for slot in range(active_count - 1, -1, -1):
            product_bound = norms[slot] * groups.norm_bound[first_group]
            relative_error = rounding_error + quantized.relative_error
            tolerances[slot] = relative_error * product_bound + rounding_error * groups.max_absolute_bias
            if product_bound + groups.bias_bound[first_group] + tolerances[slot] < scores[active_rows[slot], 0]:
                active_count -= 1  # No later item can enter this list, so the last active user moves into its slot.
                active_rows[slot], norms[slot] = active_rows[active_count], norms[active_count]
                tolerances[slot] = tolerances[active_count]
                for f in range(embeddings.shape[1]):
                    embeddings[slot, f] = embeddings[active_count, f]
        if not active_count:
            break
        block = slice(first_group, first_group + ITEM_BLOCK)
        products = _compute_approximate_products(
            embeddings[:active_count], groups.embeddings[block], quantized.codes[block], quantized.scales[block]
        )
        bias = _mask_bias(groups, first_group, allowed_mask)
        for slot in range(active_count):
            row = active_rows[slot]
            _push_block(
                items[row], scores[row], users[row], products[slot], bias, tolerances[slot],
                groups, first_group, allowed_mask, seen, row,
            )  # fmt: skip
    for row in rows:
        sort_heap(items[row], scores[row])


@compile_subroutine
def _mask_bias(groups: DuplicateItemGroups, first_group: int, allowed_mask: BoolArray) -> FloatArray:
    """Return the bias of a block of groups, with -inf for a group that has no allowed item."""
    bias = np.full(min(ITEM_BLOCK, len(groups.bias) - first_group), -np.inf, np.float32)
    for group in range(first_group, first_group + len(bias)):
        for entry in range(groups.indptr[group], groups.indptr[group + 1]):
            if allowed_mask[groups.items[entry]]:
                bias[group - first_group] = groups.bias[group]
                break
    return bias


@compile_subroutine
def _compute_approximate_products(
    users: FloatArray, items: FloatArray, codes: IntArray, scales: FloatArray
) -> FloatArray:
    if items.size and not len(codes):
        return users @ items.T
    products = np.zeros((len(users), len(items)), np.float32)
    for row in range(len(users)):
        for column in range(len(codes)):
            total = np.float32(0)
            for f in range(users.shape[1]):
                total += users[row, f] * np.float32(codes[column, f])
            products[row, column] = total * scales[column]
    return products


@compile_subroutine
def _push_block(
    items: IntArray, scores: FloatArray, user: FloatArray, products: FloatArray, bias: FloatArray,
    tolerance: np.float32, groups: DuplicateItemGroups, first_group: int, allowed_mask: BoolArray, seen: CsrArrays,
    row: int,
) -> None:  # fmt: skip
    """Push the qualifying items of a block of groups onto one user's heap, `items` and `scores`."""
    threshold, candidate_count = scores[0] - tolerance, 0
    for column in range(len(bias)):  # Branch-free, so it vectorizes; most blocks have no candidate.
        candidate_count += products[column] + bias[column] >= threshold
    for column in range(len(bias) if candidate_count else 0):
        if products[column] + bias[column] < threshold or bias[column] == -np.inf:
            continue
        group = first_group + column
        score = _compute_exact_score(user, groups.embeddings[group], bias[column])
        for entry in range(groups.indptr[group], groups.indptr[group + 1]):
            item = groups.items[entry]
            if not is_worse(scores[0], items[0], score, item):
                break
            if allowed_mask[item] and not contains_entry(seen, row, item):
                replace_root(items, scores, len(items), item, score)
                threshold = scores[0] - tolerance


@compile_subroutine
def contains_entry(matrix: CsrArrays, row: int, column: int) -> bool:
    """Return whether `matrix`, whose indices are sorted, stores an entry at `row` and `column`."""
    start, stop = matrix.indptr[row], matrix.indptr[row + 1]
    while start < stop:
        middle = (start + stop) // 2
        start, stop = (middle + 1, stop) if matrix.indices[middle] < column else (start, middle)
    return bool(start < matrix.indptr[row + 1] and matrix.indices[start] == column)


@compile_kernel
def _mark_group_starts(embeddings: FloatArray, bias: FloatArray, order: IntArray) -> BoolArray:
    """Return whether each position of `order` starts a group, followed by True for the end."""
    is_start = np.ones(len(order) + 1, np.bool_)
    for position in range(1, len(order)):
        item, previous = order[position], order[position - 1]
        if bias[item] == bias[previous] and item > previous:
            difference_count = np.int32(0)
            for f in range(embeddings.shape[1]):
                difference_count += np.int32(embeddings[item, f] != embeddings[previous, f])
            is_start[position] = difference_count > 0
    return is_start


@compile_kernel
def _quantize_embeddings(embeddings: FloatArray) -> tuple[IntArray, FloatArray, float]:
    codes, scales, relative_error = np.empty(embeddings.shape, np.int8), np.zeros(len(embeddings), np.float32), 0.0
    for row, embedding in enumerate(embeddings):
        max_magnitude, squared_error, squared_norm = np.float32(1e-30), 0.0, 1e-90
        for value in embedding:
            max_magnitude = max(max_magnitude, abs(value))
        scales[row] = scale = max_magnitude / np.float32(127)
        for f, value in enumerate(embedding):
            codes[row, f] = code = np.rint(value / scale)
            squared_error += (value - np.float64(scale) * code) ** 2
            squared_norm += np.float64(value) ** 2
        relative_error = max(relative_error, np.sqrt(squared_error / squared_norm))
    return codes, scales, relative_error
