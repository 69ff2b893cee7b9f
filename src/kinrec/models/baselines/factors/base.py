"""The settings and the embedding tables that the SGD factorizations have in common."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from kinrec.models.base import Presets
from kinrec.models.initialization import WarmStart, normalize_embeddings, scale_item_embeddings
from kinrec.models.warm_start import WarmStartModel
from kinrec.scoring import Factors, FactorScorer
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.loop import TrainerState
from kinrec.training.search import SearchRange, SearchSpace
from kinrec.utils.arrays import FloatArray, IntArray, SparseMatrix, get_row_indices

INIT_STD = 0.02
#: The mean score of positives at a warm start, for losses that apply a sigmoid to scores.
WARM_START_LOGIT = 5.0
#: An epoch runs in this many chunks. They interleave the relations, so that the last does not dominate the users.
CHUNKS_PER_EPOCH = 8
#: The recorded loss is estimated before each chunk, on this many of its samples.
LOSS_SAMPLE_SIZE = 256


class FactorConfig(WarmStartModel):
    """The settings of a factorization that is trained by SGD."""

    presets: ClassVar[Presets] = {"warm_start": {"learning_rate": 0.001}}
    search_space: ClassVar[SearchSpace] = {
        "dim": (32, 64, 128, 256),
        "learning_rate": SearchRange(0.001, 0.2),
        "regularization": SearchRange(0.0003, 0.1),
    }

    learning_rate: float = Field(0.05, gt=0, le=1e30)
    """The step size of SGD."""
    regularization: float = Field(0.01, ge=0, le=1e9)
    """The L2 penalty on each embedding that a step reads."""


class FactorTrainer:
    """User embeddings and, for each of `matrices`, item embeddings and biases. The social graph follows the domains."""

    def __init__(
        self, matrices: Sequence[SparseMatrix], domain_count: int, dim: int, warm_start: WarmStart | None, seed: int
    ) -> None:
        self.matrices, self.domain_count = matrices, domain_count
        self.row_indices = [get_row_indices(matrix) for matrix in matrices]
        self.biases: list[FloatArray] = [np.zeros(matrix.shape[1], np.float32) for matrix in matrices]
        if warm_start is None:
            rng, row_counts = np.random.default_rng(seed), [matrices[0].shape[0], *map(len, self.biases)]
            tables = [(rng.random((count, dim), np.float32) - 0.5) * (INIT_STD * 12**0.5) for count in row_counts]
        else:
            tables = [table.copy() for table in (warm_start.users, *warm_start.items[: len(matrices)])]
        self.users: FloatArray = tables[0]
        self.items: list[FloatArray] = list(tables[1:])

    def get_state(self) -> TrainerState:
        return [self.users, *self.items, *self.biases]

    def get_embeddings(self) -> list[NamedEmbeddings]:
        items = (NamedEmbeddings("items", "item", table, index) for index, table in enumerate(self.items))
        return [NamedEmbeddings("users", "user", self.users), *items]

    def score_pairs(self, relation_index: int, users: IntArray, items: IntArray) -> FloatArray:
        """Return the score of each of `users` for the corresponding element of `items`."""
        products = np.einsum("pf,pf->p", self.users[users], self.items[relation_index][items])
        return np.asarray(products + self.biases[relation_index][items])

    def build_scorer(self) -> FactorScorer:
        factors = [Factors(self.users, items, bias) for items, bias in zip(self.items, self.biases, strict=True)]
        return FactorScorer.from_relation_factors(factors, self.domain_count)


def scale_to_logits(warm_start: WarmStart, matrix: SparseMatrix) -> WarmStart:
    """Rescale the warm start of one domain from scores in about [0, 1] to logits."""
    users = normalize_embeddings(warm_start.users, WARM_START_LOGIT**0.5)
    items = scale_item_embeddings(warm_start.items[0], users, matrix, WARM_START_LOGIT)
    return WarmStart(users, (items,), warm_start.spectrum)
