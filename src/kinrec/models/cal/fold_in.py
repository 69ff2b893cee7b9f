"""Exporting CAL's encoders as arrays, so that a saved model folds in fresh interactions without PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinrec.models.cal.network import Decoder, Encoder
from kinrec.scoring.fold_in import EncoderFoldIn, EncoderWeights
from kinrec.training.embeddings import to_numpy
from kinrec.utils.arrays import FloatArray


def export_fold_ins(
    encoders: Sequence[Encoder], decoders: Sequence[Decoder], user_embeddings: Tensor, mean_codes: Tensor
) -> list[EncoderFoldIn]:
    """Return each relation's fold-in. `user_embeddings` and `mean_codes` have shape (users, dim)."""
    weights = tuple(map(_export_encoder, encoders))
    # A new user's embedding is estimated as the least-squares multiple of their mean encoder output.
    outputs = mean_codes - user_embeddings
    cold_start_scale = float((outputs * user_embeddings).sum() / outputs.square().sum().clamp_min(1e-12))
    embeddings = to_numpy(user_embeddings)
    return [
        EncoderFoldIn(index, weights, embeddings, cold_start_scale, _export_layer(decoder.layer), decoder.residual)
        for index, decoder in enumerate(decoders)
    ]


def _export_encoder(encoder: Encoder) -> EncoderWeights:
    items, bias = to_numpy(encoder.items.weight), to_numpy(encoder.bias)
    return EncoderWeights(items, encoder.norm, bias, _export_layer(encoder.layer), encoder.activation)


def _export_layer(layer: nn.Linear) -> FloatArray:
    """Return the weights with the bias as the last row, with shape (inputs + 1, outputs)."""
    return to_numpy(torch.vstack([layer.weight.T, layer.bias]))
