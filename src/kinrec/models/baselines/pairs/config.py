"""The settings that MLP, CoNet and GraphRec have in common."""

from typing import ClassVar

from pydantic import Field

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.base import FLOAT_BYTES
from kinrec.models.neural import NeuralModel
from kinrec.training.search import SearchRange, SearchSpace

#: Small data gets smaller batches than `batch_size`, because an MLP needs many steps.
MIN_STEPS_PER_EPOCH = 8


class PairConfig(NeuralModel):
    """The settings of a network with a binary cross-entropy loss on interactions and sampled negatives."""

    search_space: ClassVar[SearchSpace] = {
        "dim": (32, 64, 128),
        "learning_rate": SearchRange(1e-4, 0.03),
        "row_step": SearchRange(0.1, 5),
        "dropout": SearchRange(0, 0.6),
    }

    dim: int = 32
    """The embedding dimension."""
    max_epochs: int = 40
    check_every: int = 4
    patience: int = 8
    learning_rate: float = 0.003
    row_step: float = 1.0

    negatives: int = Field(5, ge=1, le=1000)
    """The number of negatives sampled per interaction."""
    averaging: float = Field(0.8, ge=0, lt=1)
    """The decay per epoch of the exponential moving average of the weights, which is used for scoring."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout probability on user embeddings."""

    def estimate_memory(self, interactions: InteractionMatrices) -> float:
        batch_size = min(self.batch_size, max(matrix.nnz for matrix in interactions.domains) / MIN_STEPS_PER_EPOCH)
        return super().estimate_memory(interactions) + 4 * FLOAT_BYTES * self.dim * batch_size * (self.negatives + 1)

    @property
    def embedding_copy_count(self) -> float:
        """Adds the moving average of the weights."""
        return super().embedding_copy_count + 2


class TowerConfig(PairConfig):
    """The settings of MLP and CoNet."""

    search_space: ClassVar[SearchSpace] = PairConfig.search_space | {"regularization": SearchRange(0.003, 1)}

    max_epochs: int = 28
    batch_size: int = 1024
    learning_rate: float = 0.006
    row_step: float = 2.0
    dropout: float = 0.4

    regularization: float = Field(0.1, ge=0)
    """The L2 penalty on each embedding that a step reads."""
