"""CAL's default autoencoder: one table of unit vectors per relation encodes and decodes, under a cosine softmax."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.cal.autoencoder import Autoencoder, Codes
from kinrec.models.cal.config import CALConfig
from kinrec.models.cal.ensemble import blend_with_ials
from kinrec.models.initialization import WarmStart
from kinrec.scoring import Factors
from kinrec.scoring.fold_in import PooledFoldIn
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import SampledCandidates
from kinrec.training.embeddings import OutputLayer, to_numpy
from kinrec.training.losses import compute_softmax_loss
from kinrec.utils.arrays import count_column_entries

#: The factor on the social graph, both in the codes of the domains and as a reconstruction target.
LINK_WEIGHT = 0.3
#: An initial bias is this times the log of the column's count.
POPULARITY_BIAS = 0.3
#: The warm start divides each iALS factor by this power of its spectrum, so that niche factors count too.
WHITENING_EXPONENT = 0.4
#: The norm below which a sum of unit vectors counts as empty.
MIN_NORM = 1e-3


class CosineAutoencoder(Autoencoder):
    """A code is the direction of a weighted sum over all relations, which replaces the paper's embedding per user.

    A free embedding per user would memorize the reconstruction targets.
    """

    preserves_norms = True

    def __init__(self, config: CALConfig, interactions: InteractionMatrices, warm_start: WarmStart | None) -> None:
        super().__init__()
        self.config, self.relations, self.warm_start = config, interactions.relations, warm_start
        #: The norm of a code, which is about that of a sample of the prior.
        self.code_norm: float = config.embedding_dim**0.5
        self.output_layers = [self.create_output_layer(relation) for relation in range(len(self.relations))]
        self.registered_modules = nn.ModuleList(self.output_layers)
        self.encoders = [layer.embeddings.sum_rows for layer in self.output_layers]
        self.target_weights = [
            1.0 if relation < len(interactions.domains) else LINK_WEIGHT for relation in range(len(self.relations))
        ]
        transfer_weights = config.transfer_weight * torch.tensor([self.target_weights] * len(self.relations))
        #: Row t has the weight of each relation in the code of relation t. Trained weights would overfit.
        self.relation_weights = nn.Buffer(transfer_weights.fill_diagonal_(1))

    def create_output_layer(self, relation: int) -> OutputLayer:
        counts = count_column_entries(self.relations[relation])
        items = torch.randn(len(counts), self.config.embedding_dim)
        if self.warm_start:  # The noise gives a direction to the columns that iALS leaves at zero.
            whitening = (self.warm_start.spectrum.min() / self.warm_start.spectrum) ** WHITENING_EXPONENT
            items = torch.as_tensor(self.warm_start.items[relation] * whitening) + 1e-9 * items
        return OutputLayer(normalize(items), POPULARITY_BIAS * np.log1p(counts), self.config.sparse)

    def compute_codes(self, encoder_outputs: Tensor, user_ids: Tensor) -> Tensor:
        sums = torch.tensordot(self.relation_weights, encoder_outputs, 1)
        return self.code_norm * normalize(sums, dim=2, eps=MIN_NORM)

    def compute_reconstruction_loss(
        self, codes: Codes, target: int, candidates: SampledCandidates
    ) -> tuple[Tensor, Tensor]:
        """Predict the masked interactions from the relation's code, and from the other relations alone."""
        directions = codes.vectors[target][None] / self.code_norm
        if self.config.cross_weight:
            is_source = torch.arange(len(self.relations), device=directions.device) != target
            sums = torch.tensordot(self.relation_weights[target] * is_source, codes.encoder_outputs, 1)
            directions = torch.cat([directions, normalize(sums, eps=MIN_NORM)[None]])
        # With tied weights, an item in the input would predict itself.
        positives = candidates.positives
        positives = positives.scale_weights(~codes.input_masks[target]) if self.config.dropout else positives
        layer, hidden = self.output_layers[target], self.config.sharpness * directions
        positive_scores = (hidden * layer.embeddings.sum_rows(positives)).sum(2) + layer.bias.sum_rows(positives)[:, 0]
        scores = layer.score_candidates(hidden.flatten(0, 1), candidates.sampled_columns).unflatten(0, hidden.shape[:2])
        totals = positives.totals.repeat(len(hidden))
        losses = compute_softmax_loss((scores + candidates.log_weight).flatten(0, 1), positive_scores.flatten(), totals)
        losses = self.target_weights[target] * losses.view(len(hidden), -1) * (candidates.weights > 0)
        return losses[0].sum(), losses[1:].sum()

    def build_factors(self, blocks: Iterable[Codes]) -> list[Factors]:
        sharpness, relation_factors = self.config.sharpness, []
        users = to_numpy(torch.cat([codes.vectors for codes in blocks], dim=1) * (sharpness / self.code_norm))
        tables = tuple(to_numpy(layer.embeddings.weight) for layer in self.output_layers)
        for relation, weights in enumerate(to_numpy(self.relation_weights)):
            bias = to_numpy(self.output_layers[relation].bias.weight[:, 0])
            fold_in = PooledFoldIn(tables, weights, sharpness) if self.config.has_fold_in else None
            relation_factors.append(Factors(users[relation], tables[relation], bias, fold_in))
        if not (self.config.ials_share and self.warm_start and self.warm_start.scorer):
            return relation_factors
        return [
            blend_with_ials(factors, ials_factors, matrix, sharpness, self.config.ials_share)
            for factors, ials_factors, matrix in zip(
                relation_factors, self.warm_start.scorer.relation_factors, self.relations, strict=True
            )
        ]

    def get_embeddings(self) -> list[NamedEmbeddings]:
        return [
            NamedEmbeddings("items", "item", to_numpy(layer.embeddings.weight), relation)
            for relation, layer in enumerate(self.output_layers)
        ]
