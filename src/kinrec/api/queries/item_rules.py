"""The arrays that rules need of a model's items: who may be listed, their groups, and their similarity."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from kinrec.api.list_selection import Caps
from kinrec.api.queries.expressions import ItemExpressions
from kinrec.data.interactions import build_binary_matrix
from kinrec.kernels.list_selection import ItemFeatures
from kinrec.kernels.runtime import CsrArrays
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.utils.arrays import (
    BoolArray,
    SparseMatrix,
    compute_row_norms,
    count_row_entries,
    create_empty_matrix,
    get_row_indices,
    hstack_matrices,
    replace_values_and_prune,
)
from kinrec.utils.errors import KinrecError, build_unknown_name_error

MAX_CACHED_CAPS = 16
#: For diversity, an item with more users is described by about this many. All items sample by the same hash.
MAX_SAMPLED_USERS = 256


@dataclass(frozen=True)
class ItemRules:
    snapshot: ModelSnapshot
    _caps: dict[tuple[object, ...], Caps] = field(default_factory=dict)
    _features: dict[int, ItemFeatures] = field(default_factory=dict)

    @cached_property
    def expressions(self) -> ItemExpressions:
        return ItemExpressions(self.snapshot.items, self.snapshot.attributes)

    def build_available_mask(self, domain: int, item_count: int) -> BoolArray:
        """Return a new mask of the items that meet the standing rule and are published, with shape (item_count,)."""
        mask, rule = np.ones(item_count, bool), self.snapshot.standing_rule
        if rule:
            mask &= self.expressions.get_mask(rule, domain)
        table = self.snapshot.attributes.items.get(domain)
        if table is not None and table.published_times is not None and table.kinds[table.roles["published"]] == "date":
            mask &= table.published_times <= time.time()
        return mask

    def get_caps(self, limits: Mapping[str, int], domain: int) -> Caps:
        """Return one group for each value of each column of `limits`. An item with a null is in none."""
        if (caps := self._caps.get(key := (domain, *limits.items()))) is None:
            matrices = [_build_memberships(self.expressions.frames[domain], name) for name in limits]
            group_limits = np.repeat(list(limits.values()), [matrix.shape[1] for matrix in matrices])
            if len(self._caps) >= MAX_CACHED_CAPS * len(self.snapshot.items):
                self._caps.clear()
            caps = self._caps[key] = Caps.from_memberships(hstack_matrices(matrices), group_limits)
        return caps

    def get_features(self, domain: int) -> ItemFeatures:
        """Return features whose inner product is the mean of a behavioral cosine and, if any, an attribute cosine."""
        if domain not in self._features:
            self._features[domain] = self._build_features(domain)
        return self._features[domain]

    def _build_features(self, domain: int) -> ItemFeatures:
        interactions, factors = self.snapshot.interactions, self.snapshot.scorer.get_factors(domain)
        item_count = interactions.domains[domain].shape[1]
        embeddings = factors.items if factors else np.empty((item_count, 0), np.float32)
        matrices = [] if factors else [_sample_item_users(interactions.item_users[domain])]
        if (table := interactions.attributes.items.get(domain)) is not None:
            matrices.append(ContentEncoder.from_table(table).encode(table))
        matrices = [matrix for matrix in matrices if matrix.nnz]
        norm = np.float32(np.sqrt(1 / max(len(matrices) + bool(factors), 1)))
        rows = hstack_matrices([_scale_rows(m, norm) for m in matrices] or [create_empty_matrix(item_count, 0)])
        scales = norm / np.maximum(compute_row_norms(embeddings), np.float32(1e-12))
        return ItemFeatures(np.ascontiguousarray(embeddings), scales, CsrArrays.from_matrix(rows), rows.shape[1])


def _build_memberships(frame: pl.DataFrame, name: str) -> SparseMatrix:
    """Return a binary matrix of shape (items, distinct values of the column `name`). Each tag is a value."""
    if name not in frame:
        raise build_unknown_name_error("column", name, frame.columns)
    if frame.schema[name] == pl.Array:
        raise KinrecError(f"The column {name!r} holds vectors, which cannot be capped.")
    pairs = frame.select(value=frame[name]).with_row_index()
    pairs = (pairs.explode("value") if frame.schema[name] == pl.List else pairs).drop_nulls()
    groups = pairs["value"].rank("dense").to_numpy().astype(np.int32) - 1
    return build_binary_matrix(pairs["index"].to_numpy(), groups, (len(frame), groups.max(initial=-1) + 1))


def _sample_item_users(item_users: SparseMatrix) -> SparseMatrix:
    user_hashes = np.random.default_rng(0).random(item_users.shape[1], np.float32)
    user_counts = count_row_entries(item_users)[get_row_indices(item_users)]
    is_sampled = user_hashes[item_users.indices] * user_counts < MAX_SAMPLED_USERS
    return replace_values_and_prune(item_users, is_sampled.astype(np.float32))


def _scale_rows(matrix: SparseMatrix, norm: np.float32) -> SparseMatrix:
    row_indices = get_row_indices(matrix)
    row_norms = np.sqrt(np.bincount(row_indices, matrix.data**2)).clip(1e-12)
    return replace_values_and_prune(matrix, matrix.data * norm / row_norms[row_indices])
