"""Selected entries of the sparse product `left @ right`, which is never materialized.

If `right.data` is empty, every entry of `right` counts as 1. A row of either matrix is subsampled to `max_row_entries`
entries. No row of `right` may repeat a column.
"""

import numpy as np

from kinrec.kernels.heaps import NO_ITEM, build_top_k_heap, sort_heap
from kinrec.kernels.runtime import CsrArrays, compile_scalar_kernel, compile_scalar_subroutine
from kinrec.kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector
from kinrec.kernels.sparse_accumulator import get_sampled_range
from kinrec.utils.arrays import FloatArray, IntArray

ALL_ENTRIES = 2**62


def select_product_top_k(
    left: CsrArrays, right: CsrArrays, column_scales: FloatArray, excluded: CsrArrays, k: int,
    max_row_entries: int = ALL_ENTRIES,
) -> tuple[IntArray, FloatArray]:  # fmt: skip
    """Return the columns of each row's `k` largest positive entries of `left @ right * column_scales`, and the entries.

    Both have shape (rows, k), in descending order. NO_ITEM, with the value 0, pads a short list. The columns in the row
    of `excluded` are never selected.
    """
    shape = len(left.indptr) - 1, k
    top_columns, top_values = np.full(shape, NO_ITEM, np.int32), np.zeros(shape, np.float32)
    _select_columns(left, right, column_scales, excluded, max_row_entries, top_columns, top_values)
    return top_columns, top_values


def gather_product_entries(
    left: CsrArrays, right: CsrArrays, column_count: int, columns: IntArray, max_row_entries: int = ALL_ENTRIES
) -> FloatArray:
    """Return the entries of several products with `right` in `columns`, which has shape (rows, count).

    `left.data` has shape (nnz, matrices): it holds at most LANE_COUNT matrices with one sparsity pattern. The result
    has shape (matrices, rows, count), and is 0 for NO_ITEM.
    """
    values = np.zeros((left.data.shape[1], *columns.shape), np.float32)
    _gather_entries(left, right, column_count, np.ascontiguousarray(columns, np.int32), max_row_entries, values)
    return values


@compile_scalar_kernel
def _select_columns(
    left: CsrArrays, right: CsrArrays, column_scales: FloatArray, excluded: CsrArrays, max_row_entries: int,
    top_columns: IntArray, top_values: FloatArray,
) -> None:  # fmt: skip
    column_count, (_, right_columns, right_values) = len(column_scales), right
    sums, is_listed = np.zeros(column_count, np.float32), np.zeros(column_count, np.bool_)
    columns, values = np.empty(column_count + 1, np.uint32), np.empty(column_count, np.float32)
    for row in range(len(top_columns)):
        count = 0
        for left_entry in range(*get_sampled_range(left, row, max_row_entries)):
            weight = left.data[left_entry]
            start, stop, step = get_sampled_range(right, left.indices[left_entry], max_row_entries)
            for entry in range(start, stop if weight else start, step):
                columns[np.uint64(count)] = column = right_columns[np.uint64(entry)]
                count += not is_listed[column]
                is_listed[column] = True
                sums[column] += weight * _get_value(right_values, entry)
        for entry in range(excluded.indptr[row], excluded.indptr[row + 1]):
            sums[excluded.indices[entry]] = 0
        for index in range(count):
            value = sums[columns[index]] * column_scales[columns[index]]
            values[index], sums[columns[index]], is_listed[columns[index]] = value if value > 0 else -np.inf, 0, False
        best_columns, best_values = build_top_k_heap(columns[:count], values[:count], top_columns.shape[1])
        sort_heap(best_columns, best_values)
        for position, column in enumerate(best_columns):
            if column != NO_ITEM:
                top_columns[row, position], top_values[row, position] = column, best_values[position]


@compile_scalar_kernel
def _gather_entries(
    left: CsrArrays, right: CsrArrays, column_count: int, columns: IntArray, max_row_entries: int, values: FloatArray
) -> None:
    (_, right_columns, right_values), lanes = right, np.zeros(LANE_COUNT, np.float32)
    slots, hits = np.zeros(column_count, np.uint32), np.empty(column_count + 1, np.int64)
    sums = np.zeros((1 + columns.shape[1], LANE_COUNT), np.float32)
    for row in range(len(columns)):
        for position, column in enumerate(columns[row]):
            if column != NO_ITEM:
                slots[column] = 1 + position
                store_vector(sums, slots[column], broadcast_scalar(0))
        for left_entry in range(*get_sampled_range(left, row, max_row_entries)):
            for matrix in range(len(values)):
                lanes[matrix] = left.data[left_entry, matrix]
            hit_count = 0  # Few entries are in a requested column. They are listed first, without a branch.
            for entry in range(*get_sampled_range(right, left.indices[left_entry], max_row_entries)):
                hits[np.uint64(hit_count)] = entry
                hit_count += slots[right_columns[np.uint64(entry)]] != 0
            weights = load_vector(lanes, 0)
            for hit in range(hit_count):
                slot = slots[right_columns[np.uint64(hits[hit])]]
                store_vector(sums, slot, load_vector(sums, slot) + weights * _get_value(right_values, hits[hit]))
        for position, column in enumerate(columns[row]):
            for matrix in range(len(values) if column != NO_ITEM else 0):
                values[matrix, row, position] = sums[slots[column], matrix]
        for column in columns[row]:
            slots[column] = 0


@compile_scalar_subroutine
def _get_value(data: FloatArray, entry: int) -> np.float32:
    return np.float32(data[np.uint64(entry)]) if len(data) else np.float32(1)
