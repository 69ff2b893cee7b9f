"""Training DARec: CAL's autoencoders, with a shared feature extractor and a domain classifier instead of the prior."""

import torch
from torch import Tensor, nn

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.cal.autoencoder import Codes
from kinrec.models.cal.config import CALConfig
from kinrec.models.cal.mlp_autoencoder import MLPAutoencoder
from kinrec.models.cal.network import create_discriminator, create_hidden_layer
from kinrec.models.cal.trainer import CALTrainer
from kinrec.models.initialization import WarmStart


def reverse_gradient(values: Tensor, weight: float) -> Tensor:
    """Return `values` unchanged, with their gradient multiplied by -`weight` in the backward pass."""
    return values.detach() - weight * (values - values.detach())


class DARecAutoencoder(MLPAutoencoder):
    def __init__(self, config: CALConfig, interactions: InteractionMatrices, warm_start: WarmStart | None) -> None:
        super().__init__(config, interactions, warm_start)
        self.extractor = create_hidden_layer(config.embedding_dim, gain=0)

    def compute_codes(self, encoder_outputs: Tensor, user_ids: Tensor) -> Tensor:
        codes = super().compute_codes(encoder_outputs, user_ids)
        return codes + torch.tanh(self.extractor(codes))


class DARecTrainer(CALTrainer):
    def __init__(
        self,
        config: CALConfig,
        reversal_weight: float,
        interactions: InteractionMatrices,
        warm_start: WarmStart | None,
        device: torch.device,
    ) -> None:
        super().__init__(config, interactions, warm_start, device)
        self.reversal_weight = reversal_weight
        self.classifier = create_discriminator(config.embedding_dim, len(interactions.relations))
        self.optimizer = self.create_optimizer(nn.ModuleList([self.autoencoder, self.classifier]))

    def create_autoencoder(self, interactions: InteractionMatrices, warm_start: WarmStart | None) -> DARecAutoencoder:
        return DARecAutoencoder(self.config, interactions, warm_start)

    def align_codes(self, codes: Codes) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss that the classifier minimizes, and that the layers before the gradient reversal maximize."""
        logits = self.classifier(reverse_gradient(codes.vectors, self.reversal_weight))
        log_probabilities = logits.log_softmax(2).diagonal(dim1=0, dim2=2).T
        loss = -(log_probabilities * codes.is_observed).sum()
        return loss, {"domain_classifier": loss}
