"""The interface between CAL's trainer and its autoencoder networks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from kinrec.scoring import Factors
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import SampledCandidates
from kinrec.training.matrices import SparseRows


@dataclass(frozen=True)
class Codes:
    """One latent code per relation and user of a batch."""

    #: Shape (relations, users, dim).
    vectors: Tensor
    #: Whether the user has interactions in the relation, with shape (relations, users). If not, the relation is
    #: missing data: it is no reconstruction target, and training ignores its code.
    is_observed: Tensor
    #: The encoders' outputs, before anything that the relations share is added. Shape (relations, users, dim).
    encoder_outputs: Tensor
    #: Per relation, whether each entry of the batch's rows was an input of the encoder, with shape (nnz,).
    input_masks: Sequence[Tensor]


class Autoencoder(nn.Module, ABC):
    """The encoders and decoders of all relations."""

    #: Per relation, the map from the users' rows to a tensor of shape (users, dim).
    encoders: Sequence[Callable[[SparseRows], Tensor]]
    #: Whether the optimizer must keep the norm of each embedding row.
    preserves_norms = False

    @abstractmethod
    def compute_codes(self, encoder_outputs: Tensor, user_ids: Tensor) -> Tensor:
        """Return the codes of equation 12, with the shape of `encoder_outputs`."""

    @abstractmethod
    def compute_reconstruction_loss(
        self, codes: Codes, target: int, candidates: SampledCandidates
    ) -> tuple[Tensor, Tensor]:
        """Return the self and the cross term of equation 13 for the relation `target`, summed over users."""

    @abstractmethod
    def build_factors(self, blocks: Iterable[Codes]) -> list[Factors]:
        """Return the scoring parameters of each relation, from the codes of all users in consecutive `blocks`."""

    @abstractmethod
    def get_embeddings(self) -> list[NamedEmbeddings]:
        """Return the embedding tables to export."""
