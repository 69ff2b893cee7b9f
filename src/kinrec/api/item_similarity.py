"""The neighbors of items, of either kind: substitutes from shared users and attributes, or complements."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from kinrec.api.collaborative_similarity import CANDIDATE_COUNT as CANDIDATE_COUNT
from kinrec.api.collaborative_similarity import CollaborativeSimilarity
from kinrec.api.content_similarity import MAX_POPULAR_SCORE, ContentSimilarity
from kinrec.api.item_complements import COMPLEMENT_BASES, ItemComplements
from kinrec.api.routing import ScorerRouter
from kinrec.kernels.heaps import NO_ITEM
from kinrec.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    SparseMatrix,
    build_one_hot_matrix,
    compute_hit_mask,
    padded_to_csr,
)

#: The values of the `basis` column.
BASES = (*COMPLEMENT_BASES, "shared-users", "embeddings", "content", "popular")


@dataclass(frozen=True)
class ItemSimilarity:
    router: ScorerRouter
    _content_indexes: dict[int, ContentSimilarity | None] = field(default_factory=dict)

    def find_similar_items(
        self,
        source_domain: int,
        items: IntArray,
        domain: int,
        allowed_mask: BoolArray,
        k: int,
        threads: int,
        kind: str = "similar",
        excluded: "SparseMatrix | None" = None,
    ) -> tuple[IntArray, FloatArray, IntArray]:
        """Return the top k neighbors in `domain` of each of `items`, their scores, and their indices in BASES.

        Each result has shape (items, k), and NO_ITEM pads a short list. Up to k = CANDIDATE_COUNT, a list is a prefix
        of a longer one. `excluded` has the items that each list must not have, with shape (items, catalog).
        """
        own_items = items if domain == source_domain else np.full(len(items), NO_ITEM)
        all_excluded = build_one_hot_matrix(own_items, len(allowed_mask))
        all_excluded = all_excluded if excluded is None else csr_array(all_excluded + excluded)
        find_neighbors = self._complements.find_complements if kind == "together" else self._find_substitutes
        return find_neighbors(source_domain, items, domain, allowed_mask, all_excluded, k, threads)

    def _find_substitutes(
        self,
        source_domain: int,
        items: IntArray,
        domain: int,
        allowed_mask: BoolArray,
        excluded: SparseMatrix,
        k: int,
        threads: int,
    ) -> tuple[IntArray, FloatArray, IntArray]:
        content = self._get_content_index(domain) if source_domain == domain else None
        count = k if content is None else max(k, CANDIDATE_COUNT)
        neighbors, scores = self._collaborative.find_neighbors(
            source_domain, items, domain, allowed_mask, excluded, count, threads
        )
        has_shared_users = scores > 0
        if content is not None:
            shared_user_pairs = padded_to_csr(neighbors, scores.clip(0), len(allowed_mask))
            neighbors, scores = content.add_neighbors(items, neighbors, scores, allowed_mask, excluded, k, threads)
            has_shared_users = compute_hit_mask(neighbors, shared_user_pairs)
        masks = {"shared-users": has_shared_users, "content": scores > 0, "embeddings": scores > MAX_POPULAR_SCORE}
        return neighbors, scores, np.select(list(masks.values()), list(map(BASES.index, masks)), BASES.index("popular"))

    def _get_content_index(self, domain: int) -> ContentSimilarity | None:
        if domain not in self._content_indexes:
            interactions = self.router.snapshot.interactions
            table = interactions.attributes.items.get(domain)
            self._content_indexes[domain] = (
                None if table is None else ContentSimilarity.build(table, interactions.domains[domain])
            )
        return self._content_indexes[domain]

    @cached_property
    def _collaborative(self) -> CollaborativeSimilarity:
        return CollaborativeSimilarity(self.router)

    @cached_property
    def _complements(self) -> ItemComplements:
        return ItemComplements(self.router.snapshot)
