"""The encoder of an attribute table. It is frozen at the fit, so later rows get vectors in the same space."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, vstack

from kinrec.data.attributes import AttributeKind, AttributeTable, gather_rows
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.scoring.content.blocks import Block, NumberBlock, TokenBlock, VectorBlock
from kinrec.scoring.content.pretrained import PretrainedBlock
from kinrec.utils.arrays import (
    FloatArray,
    IntArray,
    SparseMatrix,
    count_column_entries,
    create_empty_matrix,
    hstack_matrices,
    padded_to_csr,
    take_rows,
)
from kinrec.utils.type_tags import register_persistent_type

#: Rows are encoded in batches of this size, which bounds the memory of their tokens and dense vectors.
BATCH_ROWS = 20_000


@register_persistent_type("content.encoder")
@dataclass(frozen=True)
class ContentEncoder:
    """Maps rows to sparse vectors that concatenate the blocks. A column gives up to two blocks."""

    blocks: tuple[Block, ...]

    @classmethod
    def from_table(
        cls, table: AttributeTable, text_model: str | None = None, excluded_columns: Collection[str] = ()
    ) -> Self:
        """Leave out the blocks that cannot tell two rows apart. `text_model` adds a block for each text column."""
        columns = (column for column in table.frame if column.name not in excluded_columns and column.count())
        blocks = (block for column in columns for block in _fit_blocks(column, table.kinds[column.name], text_model))
        return cls(tuple(block for block in blocks if block.width > 1))

    @cached_property
    def block_indices(self) -> IntArray:
        """The index of the block of each column of the vectors."""
        return np.repeat(np.arange(len(self.blocks), dtype=np.int32), [block.width for block in self.blocks])

    def encode(self, table: AttributeTable, row_indices: IntArray | None = None) -> SparseMatrix:
        """Return a float32 matrix with a row for each of `row_indices`, by default for all rows of `table`."""
        frame = table.frame if row_indices is None else gather_rows(table.frame, row_indices)
        if not self.blocks or not len(frame):
            return create_empty_matrix(len(table if row_indices is None else row_indices), len(self.block_indices))
        batches = [
            hstack_matrices([block.encode(batch[block.column]) for block in self.blocks])
            for batch in frame.iter_slices(BATCH_ROWS)
        ]
        return csr_array(vstack(batches, format="csr"))

    def select_blocks(self, indices: IntArray, vectors: SparseMatrix) -> tuple[Self, SparseMatrix]:
        """Return the encoder of the blocks at `indices`, in that order, and its part of `vectors`."""
        columns = np.concatenate([np.flatnonzero(self.block_indices == index) for index in indices])
        return type(self)(tuple(self.blocks[index] for index in indices)), vectors[:, columns].sorted_indices()

    def sum_blocks(self, vectors: SparseMatrix, column_weights: FloatArray) -> FloatArray:
        """Return the weighted sum of each block's columns in each row of `vectors`, with shape (blocks, rows)."""
        weights = padded_to_csr(self.block_indices[:, None], column_weights[:, None], len(self.blocks))
        return np.ascontiguousarray((vectors @ weights).toarray().T)

    def update(
        self, vectors: SparseMatrix, old_indices: IntArray, old_table: AttributeTable | None, table: AttributeTable
    ) -> tuple[Self, SparseMatrix]:
        """Return the encoder and the vectors of `table`, by encoding its changed rows. `old_table` has the new indices.

        If ids were removed, so are the tokens that no row has any more, which may have identified them.
        """
        changed_rows, row_indices = table.find_changed_rows(old_table), old_indices.copy()
        row_indices[changed_rows] = vectors.shape[0] + np.arange(len(changed_rows))
        updated = take_rows(csr_array(vstack([vectors, self.encode(table, changed_rows)], format="csr")), row_indices)
        if np.count_nonzero(old_indices != UNKNOWN_INDEX) == vectors.shape[0]:
            return self, updated
        is_unused = count_column_entries(updated) == 0
        blocks = (block.forget_columns(is_unused[self.block_indices == i]) for i, block in enumerate(self.blocks))
        return type(self)(tuple(blocks)), updated


def _fit_blocks(column: pl.Series, kind: AttributeKind, text_model: str | None) -> Iterator[Block]:
    match kind:
        case "number" | "date":
            yield NumberBlock.from_values(column)
        case "vector":
            yield VectorBlock.from_values(column)
        case "text":
            yield TokenBlock.from_values(column, "text")
            if text_model:
                yield PretrainedBlock.from_texts(column, text_model)
        case "category":
            yield (categories := TokenBlock.from_values(column, "values"))
            if (ancestors := TokenBlock.from_values(column, "ancestors")).width < categories.width / 2:
                yield ancestors
        case "tags" | "boolean":
            yield TokenBlock.from_values(column, "values")
