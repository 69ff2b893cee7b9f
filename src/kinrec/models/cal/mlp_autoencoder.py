"""The autoencoder of the paper: two-layer encoders and decoders, and an embedding per user."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from kinrec.data.interactions import InteractionMatrices
from kinrec.models.cal.autoencoder import Autoencoder, Codes
from kinrec.models.cal.config import CALConfig
from kinrec.models.cal.fold_in import export_fold_ins
from kinrec.models.cal.likelihoods import compute_softplus_sums
from kinrec.models.cal.network import Decoder, Encoder, InitialWeights
from kinrec.models.initialization import WarmStart
from kinrec.scoring import Factors
from kinrec.scoring.named_embeddings import NamedEmbeddings
from kinrec.training.batches import SampledCandidates
from kinrec.training.embeddings import EmbeddingTable, OutputLayer, to_numpy
from kinrec.training.losses import compute_softmax_loss
from kinrec.training.shapes import drop_masked


class MLPAutoencoder(Autoencoder):
    encoders: Sequence[Encoder]

    def __init__(self, config: CALConfig, interactions: InteractionMatrices, warm_start: WarmStart | None) -> None:
        super().__init__()
        self.config, self.is_warm = config, warm_start is not None
        if warm_start is None:
            weights = InitialWeights.sample_random(interactions, config.embedding_dim, config.hidden_gain or 1)
        else:
            weights = InitialWeights.from_warm_start(interactions, warm_start, config.sharpness, config.ials_share)
        relations = range(len(interactions.relations))
        self.user_embeddings = EmbeddingTable(weights.users, config.sparse)
        self.encoders = [self.create_encoder(relation, weights) for relation in relations]
        self.decoders = [self.create_decoder(relation, weights) for relation in relations]
        self.registered_modules = nn.ModuleList([*self.encoders, *self.decoders])

    def create_encoder(self, relation: int, weights: InitialWeights) -> Encoder:
        norm = weights.norm if self.config.normalize_input else None
        items = EmbeddingTable(weights.encoders[relation], self.config.sparse)
        return Encoder(items, self.config.activation, norm, self._hidden_gain)

    def create_decoder(self, relation: int, weights: InitialWeights) -> Decoder:
        output_layer = OutputLayer(weights.decoders[relation], weights.biases[relation], self.config.sparse)
        output_layer.embeddings.requires_grad_(self.config.train_decoder_items or not self.is_warm)
        return Decoder(output_layer, self._hidden_gain)

    def compute_codes(self, encoder_outputs: Tensor, user_ids: Tensor) -> Tensor:
        embeddings: Tensor = self.user_embeddings(user_ids)
        return encoder_outputs + embeddings

    def compute_reconstruction_loss(
        self, codes: Codes, target: int, candidates: SampledCandidates
    ) -> tuple[Tensor, Tensor]:
        """Each of a user's codes reconstructs the relation."""
        sources = slice(None) if self.config.cross_weight else slice(target, target + 1)
        user_count = codes.is_observed.shape[1]
        indices = torch.arange(codes.is_observed.numel(), device=codes.vectors.device).view(-1, user_count)[sources]
        mask = (codes.is_observed[sources] & codes.is_observed[target]).flatten()
        vectors, indices, mask = drop_masked(mask, codes.vectors[sources].flatten(0, 1), indices.flatten(), mask)
        losses = self.compute_likelihood_loss(self.decoders[target], vectors, candidates, indices % user_count) * mask
        is_own = indices // user_count == target
        return (losses * is_own).sum(), (losses * ~is_own).sum()

    def compute_likelihood_loss(
        self, decoder: Decoder, vectors: Tensor, candidates: SampledCandidates, rows: Tensor
    ) -> Tensor:
        """Return, for each code of `vectors`, the negative log-likelihood of its row of `candidates.positives`."""
        hidden, output_layer, columns = decoder(vectors), decoder.output_layer, candidates.sampled_columns
        positive_scores = output_layer.sum_positive_scores(hidden, candidates.positives, rows)
        if self.config.likelihood == "softmax":
            scores = output_layer.score_candidates(hidden, columns, candidates.log_weight[rows])
            totals = candidates.weights[rows]
            return compute_softmax_loss(scores, positive_scores, totals) * (totals > 0)
        items, bias = output_layer.embeddings(columns), output_layer.bias(columns)
        # Equation 14 as softplus(s) - x · s, which needs no target matrix.
        return compute_softplus_sums(hidden, items, bias, candidates.log_weight[0].exp()) - positive_scores

    def build_factors(self, blocks: Iterable[Codes]) -> list[Factors]:
        """Predict as in section III-D: a relation decodes its own code or, if that is missing, the user's mean code."""
        mean_codes, decoded_blocks = [], []
        for codes in blocks:
            is_observed = codes.is_observed[:, :, None]
            mean_codes.append((codes.vectors * is_observed).sum(0) / is_observed.sum(0).clamp_min(1))
            inputs = torch.where(is_observed, codes.vectors, mean_codes[-1])
            decoded_blocks.append([decoder(vectors) for decoder, vectors in zip(self.decoders, inputs, strict=True)])
        relation_factors = [
            decoder.output_layer.to_factors(to_numpy(torch.cat(users)))
            for decoder, *users in zip(self.decoders, *decoded_blocks, strict=True)
        ]
        if not self.config.has_fold_in:
            return relation_factors
        fold_ins = export_fold_ins(self.encoders, self.decoders, self.user_embeddings.weight, torch.cat(mean_codes))
        return [replace(factors, fold_in=fold_in) for factors, fold_in in zip(relation_factors, fold_ins, strict=True)]

    def get_embeddings(self) -> list[NamedEmbeddings]:
        tables = [NamedEmbeddings("user_embeddings", "user", to_numpy(self.user_embeddings.weight))]
        for relation, (encoder, decoder) in enumerate(zip(self.encoders, self.decoders, strict=True)):
            tables += [
                NamedEmbeddings("encoder_items", "item", to_numpy(encoder.items.weight), relation),
                NamedEmbeddings("decoder_items", "item", to_numpy(decoder.output_layer.embeddings.weight), relation),
            ]
        return tables

    @property
    def _hidden_gain(self) -> float | None:
        return 0.0 if self.is_warm else self.config.hidden_gain
