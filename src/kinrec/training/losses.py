"""Loss functions. Each takes logits with shape (rows, columns), and returns one value per row."""

from torch import Tensor


def compute_softmax_loss(weighted_logits: Tensor, positive_score_sums: Tensor, positive_weight_sums: Tensor) -> Tensor:
    """Return -Σ w log softmax over each row's positives.

    `weighted_logits` is the candidates' scores plus their log importance weights. `positive_score_sums` is Σ w · score,
    and `positive_weight_sums` Σ w, both with shape (rows,).
    """
    return positive_weight_sums * weighted_logits.logsumexp(1) - positive_score_sums
