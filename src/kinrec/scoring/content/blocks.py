"""Encoders of one attribute. Each maps a column to a sparse matrix with a row per value, which is empty for a gap."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from kinrec.scoring.content.tokens import TOKENIZERS
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, normalize_rows
from kinrec.utils.type_tags import register_persistent_type

MAX_VOCABULARY_SIZE = 100_000
#: The principal components of a vector column are estimated from about this many rows.
PCA_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class Block(ABC):
    """Rows have a norm of at most 1, so the dot product of two rows is a cosine similarity."""

    column: str

    @property
    def name(self) -> str:
        """Unique among the blocks of a table."""
        return self.column

    @property
    @abstractmethod
    def width(self) -> int: ...

    def forget_columns(self, column_mask: BoolArray) -> Self:
        """Return the block without the attribute values that the masked columns stand for. Its width stays."""
        return self

    @abstractmethod
    def encode(self, values: pl.Series) -> SparseMatrix:
        """Return a float32 matrix of shape (len(values), width)."""


@register_persistent_type("content.token_block")
@dataclass(frozen=True)
class TokenBlock(Block):
    """TF-IDF of categories, tags or words. An unknown token has no column, but counts toward its row's norm."""

    #: A key of TOKENIZERS.
    tokenizer: str
    #: The bytes of a JSON list, with null for a forgotten token.
    vocabulary_json: IntArray
    #: The inverse document frequency of each token, and last that of an unknown token.
    idf: FloatArray
    #: A row keeps the tokens with the highest weights.
    max_row_tokens: int = 96

    @classmethod
    def from_values(cls, values: pl.Series, tokenizer: str) -> Self:
        counts = _count_tokens(values, tokenizer).group_by("token").len()
        counts = counts.sort("len", "token", descending=[True, False]).head(MAX_VOCABULARY_SIZE)
        idf = np.log((len(values) + 1) / np.append(counts["len"].to_numpy(), 1))
        return cls(values.name, tokenizer, _serialize_tokens(counts["token"]), idf.astype(np.float32))

    @property
    def name(self) -> str:
        return f"{self.column} (ancestors)" if self.tokenizer == "ancestors" else self.column

    @property
    def width(self) -> int:
        return len(self.idf) - 1

    @cached_property
    def vocabulary(self) -> pl.DataFrame:
        """`index, token`."""
        return pl.Series("token", json.loads(self.vocabulary_json.tobytes()), pl.String).to_frame().with_row_index()

    def forget_columns(self, column_mask: BoolArray) -> Self:
        tokens = self.vocabulary["token"].clone().scatter(np.flatnonzero(column_mask), None)
        return replace(self, vocabulary_json=_serialize_tokens(tokens))

    def encode(self, values: pl.Series) -> SparseMatrix:
        entries = _count_tokens(values, self.tokenizer).join(self.vocabulary, on="token", how="left")
        indices = entries["index"].fill_null(self.width).to_numpy()
        rows, weights = entries["row"].to_numpy(), (1 + np.log(entries["len"].to_numpy())) * self.idf[indices]
        order = np.lexsort((indices, -weights, rows))
        rows, indices, weights = rows[order], indices[order], weights[order]
        is_kept = np.arange(len(rows)) - np.searchsorted(rows, rows) < self.max_row_tokens
        weights = weights / np.sqrt(np.bincount(rows, weights**2 * is_kept))[rows]
        is_kept &= indices < self.width
        coordinates = rows[is_kept].astype(np.int32), indices[is_kept].astype(np.int32)
        return csr_array((weights[is_kept].astype(np.float32), coordinates), shape=(len(values), self.width))


@register_persistent_type("content.number_block")
@dataclass(frozen=True)
class NumberBlock(Block):
    """A number or a date as a triangular kernel over quantiles, so that close values are similar at any scale."""

    #: Distinct and ascending.
    quantiles: FloatArray
    #: The kernel falls to zero this many quantiles away.
    bandwidth: float = 2.0

    @classmethod
    def from_values(cls, values: pl.Series, quantile_count: int = 24) -> Self:
        numbers = _convert_to_floats(values)
        numbers = np.sort(numbers[np.isfinite(numbers)])
        positions = np.linspace(0, len(numbers) - 1, min(quantile_count, len(numbers))).round().astype(int)
        return cls(values.name, np.unique(numbers[positions]))

    @property
    def width(self) -> int:
        return len(self.quantiles)

    def encode(self, values: pl.Series) -> SparseMatrix:
        numbers, indices = _convert_to_floats(values), np.arange(self.width, dtype=np.float32)
        positions = np.interp(numbers, self.quantiles, indices).astype(np.float32)
        weights = np.maximum(1 - np.abs(positions[:, None] - indices) / np.float32(self.bandwidth), 0)
        return csr_array(normalize_rows(np.where(np.isfinite(numbers)[:, None], weights, np.float32(0))))


@register_persistent_type("content.vector_block")
@dataclass(frozen=True)
class VectorBlock(Block):
    """Dense vectors, centered and reduced to their principal components."""

    #: Shape (input dim,).
    mean: FloatArray
    #: Shape (input dim, width).
    projection: FloatArray

    @classmethod
    def from_values(cls, values: pl.Series) -> Self:
        return cls(values.name, *compute_principal_components(_stack_vectors(values)))

    @property
    def width(self) -> int:
        return int(self.projection.shape[1])

    def encode(self, values: pl.Series) -> SparseMatrix:
        return self._project_vectors(_stack_vectors(values))

    def _project_vectors(self, vectors: FloatArray) -> SparseMatrix:
        """A row of zeros is a gap."""
        projected = (normalize_rows(vectors) - self.mean) @ self.projection
        return csr_array(normalize_rows(projected * vectors.any(axis=1, keepdims=True)).astype(np.float32))


def compute_principal_components(vectors: FloatArray, max_count: int = 64) -> tuple[FloatArray, FloatArray]:
    """Return the mean of the nonzero `vectors` at unit norm, and their components with shape (dim, count)."""
    vectors = vectors[vectors.any(axis=1)]
    sample = normalize_rows(vectors[:: len(vectors) // PCA_SAMPLE_SIZE + 1])
    mean = sample.sum(axis=0) / max(len(sample), 1)
    components = np.linalg.eigh((sample - mean).T @ (sample - mean))[1][:, ::-1]
    return mean, np.ascontiguousarray(components[:, : min(max_count, len(sample))])


def _convert_to_floats(values: pl.Series) -> FloatArray:
    """Return numbers as they are and dates as Unix seconds, with NaN for a gap."""
    numbers = values.dt.epoch("s") if values.dtype.is_temporal() else values
    return numbers.cast(pl.Float64).to_numpy()


def _serialize_tokens(tokens: pl.Series) -> IntArray:
    return np.frombuffer(json.dumps(tokens.to_list()).encode(), np.uint8)


def _count_tokens(values: pl.Series, tokenizer: str) -> pl.DataFrame:
    """Return `row, token, len`."""
    tokens = TOKENIZERS[tokenizer](values).to_frame("token").with_row_index("row")
    return tokens.explode("token").drop_nulls().group_by("row", "token").len()


def _stack_vectors(values: pl.Series) -> FloatArray:
    """Return a float32 array of shape (len(values), dim), with zeros for gaps."""
    return np.nan_to_num(np.asarray(values.to_numpy(), np.float32), posinf=0, neginf=0)
