"""Dot products between users' attribute profiles and items, for each block of attribute columns."""

import numpy as np

from kinrec.kernels.runtime import CsrArrays, compile_scalar_kernel
from kinrec.utils.arrays import FloatArray, IntArray


def compute_block_products(
    histories: CsrArrays, vectors: CsrArrays, block_indices: IntArray, items: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the products of the profiles `histories @ vectors` with the vectors of `items`, and the profiles' norms.

    `histories.data` has shape (nnz, 2): two weightings, which give two profiles. `block_indices` is ascending, and has
    the block of each column of `vectors`. `items` has shape (users, candidates), and NO_ITEM gives 0. The results have
    the shapes (2, blocks, users, candidates) and (2, blocks, users, 1).
    """
    shape = 2, int(block_indices[-1]) + 1, len(items)
    products, squared_norms = np.zeros((*shape, items.shape[1]), np.float32), np.zeros(shape, np.float32)
    profiles = np.zeros((len(block_indices), 2), np.float32)
    _accumulate_products(
        histories, vectors, block_indices, np.array(items, np.int32, order="C"), profiles, products, squared_norms
    )
    return products, np.sqrt(squared_norms)[..., None]


@compile_scalar_kernel
def _accumulate_products(
    histories: CsrArrays, vectors: CsrArrays, block_indices: IntArray, items: IntArray, profiles: FloatArray,
    products: FloatArray, squared_norms: FloatArray,
) -> None:  # fmt: skip
    for row in range(len(items)):
        history_entries = range(histories.indptr[row], histories.indptr[row + 1])
        for history_entry in history_entries:
            history_item = histories.indices[history_entry]
            for entry in range(vectors.indptr[history_item], vectors.indptr[history_item + 1]):
                for profile in range(2):
                    profiles[vectors.indices[entry], profile] += (
                        histories.data[history_entry, profile] * vectors.data[entry]
                    )
        for position, item in enumerate(items[row]):
            if item >= 0:
                for entry in range(vectors.indptr[item], vectors.indptr[item + 1]):
                    column = vectors.indices[entry]
                    for profile in range(2):
                        products[profile, block_indices[column], row, position] += (
                            profiles[column, profile] * vectors.data[entry]
                        )
        for history_entry in history_entries:  # Clears the profiles, so each column adds to the norm once.
            history_item = histories.indices[history_entry]
            for entry in range(vectors.indptr[history_item], vectors.indptr[history_item + 1]):
                column = vectors.indices[entry]
                for profile in range(2):
                    squared_norms[profile, block_indices[column], row] += profiles[column, profile] ** 2
                    profiles[column, profile] = 0
