"""The stage that retrieves and describes items by their attributes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from kinrec.data.updates import DatasetUpdate
from kinrec.kernels.runtime import single_threaded_blas
from kinrec.scoring.batches import CandidateBatch, Features, UserContext
from kinrec.scoring.candidates.base import CandidateGenerator
from kinrec.scoring.content.adoptions import Adoptions, get_adoptions
from kinrec.scoring.content.coherence import MIN_COHERENCE, measure_coherence
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.scoring.content.item_content import ItemContent
from kinrec.scoring.content.retrieval import InvertedIndex
from kinrec.scoring.features.base import FeatureExtractor
from kinrec.scoring.stages import StageContext, declare_fitted_field, register_stage
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix
from kinrec.utils.errors import KinrecError

#: The most coherent blocks of a domain describe its new items. Fewer of them give features to the main ranker.
MAX_BLOCKS, MAX_RANKER_BLOCKS = 16, 6


@register_stage
@dataclass(frozen=True)
class ContentStage(CandidateGenerator, FeatureExtractor):
    """Only attributes that are related to behavior give candidates and features, so that the others do no harm.

    The dicts are by domain index, and lack the domains without attributes.
    """

    name: ClassVar[str] = "content"
    applies_filters: ClassVar[bool] = True
    describes_repeats: ClassVar[bool] = False

    candidate_fraction: float = 0.1
    #: Added to an age before its logarithm.
    age_offset: float = 0.002
    #: Its blocks are in descending order of coherence.
    encoders: dict[int, ContentEncoder] = field(default_factory=dict, repr=False)
    vectors: dict[int, SparseMatrix] = field(default_factory=dict, repr=False)
    #: The coherence of the leading blocks that the main ranker uses.
    coherences: dict[int, FloatArray] = field(default_factory=dict)
    #: The domains with times and a `published` column.
    published_domains: tuple[int, ...] = ()
    #: Set by `ablate_attributes` only.
    ablated_column: str | None = None
    contents: dict[int, ItemContent] = declare_fitted_field()
    indexes: dict[int, InvertedIndex] = declare_fitted_field()
    published_ages: dict[int, FloatArray] = declare_fitted_field()

    def adapt_to_data(self, context: StageContext) -> Self | None:
        interactions, rng = context.interactions, np.random.default_rng(context.seed)
        if context.text_model and not any(t.get_columns("text") for t in interactions.attributes.items.values()):
            raise KinrecError(f"text_model is {context.text_model!r}, but no item attribute is of the kind text.")
        published_domains = tuple(d for d in interactions.timestamps if interactions.get_published_times(d) is not None)
        encoders, vectors, coherences = {}, {}, {}
        for domain, table in interactions.attributes.items.items():
            excluded_columns = [table.roles["published"]] if domain in published_domains else []
            encoder = ContentEncoder.from_table(table, context.text_model, excluded_columns)
            if encoder.blocks:
                all_vectors = encoder.encode(table)
                coherence = measure_coherence(interactions.domains[domain], all_vectors, encoder, rng)
                order = np.argsort(-coherence, kind="stable")[:MAX_BLOCKS]
                encoders[domain], vectors[domain] = encoder.select_blocks(order, all_vectors)
                coherences[domain] = coherence[order][coherence[order] >= MIN_COHERENCE][:MAX_RANKER_BLOCKS]
        if not encoders and not published_domains:
            return None
        return replace(
            self, encoders=encoders, vectors=vectors, coherences=coherences, published_domains=published_domains
        )

    def fit(self, context: StageContext) -> Self:
        interactions, contents, indexes, published_ages = context.interactions, {}, {}, {}
        for domain in sorted({*self.encoders, *self.published_domains}):
            adoptions = get_adoptions(context, domain)
            if domain in self.published_domains:
                ages = adoptions.compute_published_ages(interactions.get_published_times(domain))
                published_ages[domain] = ages.astype(np.float32)
            if domain in self.encoders and adoptions.matrix.nnz:
                with single_threaded_blas:
                    contents[domain] = ItemContent.from_adoptions(
                        adoptions, self.encoders[domain], self.vectors[domain]
                    )
                if len(self.coherences[domain]):
                    indexes[domain] = self._build_index(domain, adoptions)
        return replace(self, contents=contents, indexes=indexes, published_ages=published_ages)

    def update(self, context: StageContext, update: DatasetUpdate) -> Self:
        old_tables, tables = update.before.attributes.items, context.interactions.attributes.items
        encoders, vectors = {}, {}
        for domain, encoder in self.encoders.items():
            encoders[domain], vectors[domain] = encoder.update(
                self.vectors[domain], update.old_indices[domain], old_tables[domain], tables[domain]
            )
        return replace(self, encoders=encoders, vectors=vectors).fit(context)

    def build_indexes(self, domain: int) -> None:
        _ = domain in self.contents and self.contents[domain].vector_arrays
        _ = domain in self.indexes and self.indexes[domain].posting_arrays

    def ablate_attributes(self, domain: int) -> dict[str, Self]:
        blocks = self.encoders[domain].blocks if domain in self.encoders else ()
        return {block.column: replace(self, ablated_column=block.column) for block in blocks}

    def get_candidate_fraction(self, domain: int) -> float:
        return self.candidate_fraction if domain in self.indexes else 0

    def generate_candidates(self, users: UserContext, allowed_mask: BoolArray | None, count: int) -> IntArray:
        vectors = self.contents[users.domain].vector_arrays
        return self.indexes[users.domain].select_items(users.history, vectors, users.query.seen, allowed_mask, count)

    def extract_features(self, batch: CandidateBatch) -> Features:
        domain, zeros = batch.users.domain, np.zeros((len(batch.items), 1), np.float32)
        features = {name: zeros for names in self._feature_names.values() for name in names}
        if domain in self.indexes:
            content, block_count = self.contents[domain], len(self.coherences[domain])
            affinities = content.compute_affinities(batch.users.history, batch.items, self.ablated_column)
            values = [
                *affinities.lifts[:block_count],
                *affinities.recent_cosines[:block_count],
                *content.trends[:block_count, batch.items],
                affinities.embedding_scores,
                content.predicted_demands[0, batch.items],
            ]
            features.update(zip(self._feature_names[domain], values, strict=True))
        if self.published_domains:
            ages = self.published_ages[domain][batch.items] if domain in self.published_ages else zeros
            features["content: age"] = np.log(ages + np.float32(self.age_offset))
        return features

    @cached_property
    def _feature_names(self) -> dict[int, list[str]]:
        return {domain: self._list_feature_names(domain) for domain in self.coherences}

    def _list_feature_names(self, domain: int) -> list[str]:
        blocks = self.encoders[domain].blocks[: len(self.coherences[domain])]
        names = [f"{measure} of {block.name}" for measure in ("lift", "recent cosine", "trend") for block in blocks]
        return [f"content: {name}" for name in (*names, "embedding score", "predicted demand")] if blocks else []

    def _build_index(self, domain: int, adoptions: Adoptions) -> InvertedIndex:
        encoder, coherences = self.encoders[domain], self.coherences[domain]
        block_weights = np.pad(coherences, (0, len(encoder.blocks) - len(coherences)))
        item_weights = np.sqrt(adoptions.compute_demands())
        return InvertedIndex.from_vectors(self.vectors[domain], block_weights[encoder.block_indices], item_weights)
