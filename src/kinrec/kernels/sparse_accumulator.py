"""Sums for the few users or items that a graph traversal visits, stored contiguously for cache locality."""

from typing import NamedTuple

import numpy as np

from kinrec.kernels.runtime import CsrArrays, compile_scalar_subroutine
from kinrec.kernels.simd import LANE_COUNT, broadcast_scalar, store_vector
from kinrec.utils.arrays import FloatArray, IntArray

#: The `max_row_entries` of a new model. It bounds the cost of a high-degree node.
MAX_ROW_ENTRIES = 1024


class SparseAccumulator(NamedTuple):
    """Index i has the row `sums[slots[i]]`, and `indices` inverts `slots`. Unvisited indices map to the zero slot 0."""

    slots: IntArray
    indices: IntArray
    sums: FloatArray


def create_accumulator(size: int) -> SparseAccumulator:
    """Return an empty accumulator for the indices in range(size)."""
    return SparseAccumulator(
        np.zeros(size, np.uint32), np.zeros(size + 1, np.uint32), np.zeros((size + 1, LANE_COUNT), np.float32)
    )


@compile_scalar_subroutine
def reserve_slots(accumulator: SparseAccumulator, visit_count: int) -> int:
    """Allocate every slot of an empty accumulator if `visit_count` visits will reach most. Return the slot count."""
    slots, indices, _ = accumulator
    slot_count = len(slots) if visit_count > len(slots) else 0
    for index in range(slot_count):
        slots[index], indices[index + 1] = index + 1, index
    return slot_count


@compile_scalar_subroutine
def allocate_slot(slots: IntArray, indices: IntArray, index: int, slot_count: int) -> tuple[np.uint32, int]:
    """Return the slot of `index` and the new `slot_count`. It does not branch on the slot, which is unpredictable."""
    slot = slots[index]
    if slot_count == len(slots):
        return slot, slot_count
    slot_count += slot == 0
    slot = slot if slot else np.uint32(slot_count)
    slots[index], indices[slot] = slot, index
    return slot, slot_count


@compile_scalar_subroutine
def clear_accumulator(accumulator: SparseAccumulator, slot_count: int) -> None:
    slots, indices, sums = accumulator
    for slot in range(slot_count + 1):
        slots[indices[slot]] = 0
        store_vector(sums, slot, broadcast_scalar(0))


@compile_scalar_subroutine
def count_sampled_entries(matrix: CsrArrays, rows: IntArray, max_row_entries: int) -> int:
    """Return about how many entries `get_sampled_range` selects in `rows`. A negative row has none."""
    count = 0
    for row in rows:
        count += min(matrix.indptr[row + 1] - matrix.indptr[row], max_row_entries) if row >= 0 else 0
    return count


@compile_scalar_subroutine
def get_sampled_range(matrix: CsrArrays, row: int, max_row_entries: int) -> tuple[int, int, int]:
    """Return the start, stop and step that select at most `max_row_entries` evenly spaced entries of `row`."""
    start, stop = matrix.indptr[row], matrix.indptr[row + 1]
    if stop - start <= max_row_entries:
        return start, stop, 1
    step = (stop - start - 1) // max_row_entries + 1
    return start + row % step, stop, step
