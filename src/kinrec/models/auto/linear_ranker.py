"""Training the linear ranker: a softmax loss over each query group, minimized by Newton's method."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kinrec.models.auto.examples import Examples
from kinrec.utils.arrays import BoolArray, FloatArray

#: The ridge of a prior that is itself well trained, such as the weights of all domains for one domain.
STRONG_RIDGE = 60.0
MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 10, 6
#: Training stops at a step that lowers the loss by less than this fraction.
TOLERANCE = 2e-4
#: The Hessian is estimated from about this many query groups.
HESSIAN_SAMPLE_SIZE = 1000
PADDING_SCORE = np.float32(-1e4)


class LinearPrior(NamedTuple):
    #: The weights before training, by feature name. With few examples, the trained weights stay close to them.
    weights: Mapping[str, float]
    #: The L2 penalty on the distance from `weights`, for features of unit variance.
    ridge: float


HOLDOUT_PRIOR = LinearPrior(
    {"ials: log relative score": 0.6, "domain_ials: log relative score": 0.3, "knn: score": 0.4}, ridge=10.0
)
#: The penalty is higher, because the queries of one cutoff share its trends and are not independent examples.
EVENT_LOG_PRIOR = LinearPrior(
    {
        "trend: demand 0.0625": 0.25,
        "trend: demand 1": 0.25,
        "ials: log relative score": 0.2,
        "ials: cosine": 0.7,
        "ease: recent steps": 0.05,
        "transitions: recent steps": 0.2,
        "sessions: session": 0.1,
        "recent_factors: recent steps": 0.5,
    },
    ridge=120.0,
)
#: The probability of a target event is that of any event times the item's rate of target events.
OBJECTIVE_PRIOR = EVENT_LOG_PRIOR._replace(weights={**EVENT_LOG_PRIOR.weights, "event types: mean gain": 0.7})


def align_weights(weights: Mapping[str, float], examples: Examples) -> FloatArray:
    """Return `weights` in the order of the examples' features, with 0 for the missing ones."""
    return np.array([weights.get(name, 0) for name in examples.feature_names], float)


def fit_domain_weights(examples: Examples, domain_count: int, prior: LinearPrior) -> list[FloatArray]:
    """Return weights for each domain, shrunk toward those of all domains, which small domains depend on."""
    shared_weights = fit_linear_weights(examples, prior)
    if domain_count == 1:
        return [shared_weights]
    named_weights = dict(zip(examples.feature_names, shared_weights.tolist(), strict=True))
    shared_prior = LinearPrior(named_weights, max(STRONG_RIDGE, 2 * prior.ridge))
    subsets = (examples.filter_groups(examples.domains == domain) for domain in range(domain_count))
    return [fit_linear_weights(subset, shared_prior) if len(subset) else shared_weights for subset in subsets]


def fit_linear_weights(
    examples: Examples,
    prior: LinearPrior,
    initial_weights: FloatArray | None = None,
    feature_mask: BoolArray | None = None,
) -> FloatArray:
    """Return the weights that minimize the penalized loss, with shape (features,), as the last two arguments have.

    Args:
        examples: The training data.
        prior: The center and the strength of the penalty.
        initial_weights: The starting point; by default the prior.
        feature_mask: The features that may get a nonzero weight; by default all.
    """
    features, targets = examples.features, examples.targets
    flat_features, target_sums = features.reshape(len(features), -1), targets.sum(axis=1, keepdims=True)
    sample = slice(None, None, len(examples) // HESSIAN_SAMPLE_SIZE + 1)
    sampled_features, sampled_mask = features[:, sample].copy(), examples.item_mask[sample]
    sample_fraction = len(sampled_mask) / len(examples)
    uniform = sampled_mask / sampled_mask.sum(axis=1, keepdims=True)
    deviations = _compute_deviations(sampled_features, uniform, 1 / len(sampled_mask))
    variances = np.einsum("fi,fi->f", deviations, deviations).astype(float)
    is_trainable = (variances > 1e-8) & (True if feature_mask is None else feature_mask)
    ridge = prior.ridge * variances
    center = align_weights(prior.weights, examples) * is_trainable

    def evaluate(weights: FloatArray) -> tuple[float, FloatArray]:
        scores = (weights.astype(np.float32) @ flat_features).reshape(targets.shape)
        scores = np.where(examples.item_mask, scores, PADDING_SCORE)
        scores -= scores.max(axis=1, keepdims=True)
        log_probabilities = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        penalty = ridge @ (weights - center) ** 2 / 2
        return float(penalty - np.sum(targets * log_probabilities, dtype=float)), np.exp(log_probabilities)

    weights = center if initial_weights is None else initial_weights * is_trainable
    loss, probabilities = evaluate(weights)
    for _ in range(MAX_NEWTON_STEPS):
        gradient = flat_features @ (target_sums * probabilities - targets).ravel() + ridge * (weights - center)
        deviations = _compute_deviations(sampled_features, probabilities[sample], target_sums[sample] / sample_fraction)
        hessian = deviations @ deviations.T + np.diag(ridge)
        step, previous_loss = np.zeros(len(weights)), loss
        step[is_trainable] = np.linalg.solve(hessian[np.ix_(is_trainable, is_trainable)], gradient[is_trainable])
        for step_size in 0.5 ** np.arange(MAX_STEP_HALVINGS):
            if (trial := evaluate(weights - step_size * step))[0] < loss:
                weights, (loss, probabilities) = weights - step_size * step, trial
                break
        if previous_loss - loss <= TOLERANCE * loss:
            break
    return np.asarray(weights, np.float32)


def _compute_deviations(
    features: FloatArray, probabilities: FloatArray, group_weights: FloatArray | float
) -> FloatArray:
    """Return D of shape (features, groups × candidates), such that `D @ D.T` is the weighted sum of the groups'
    feature covariances under `probabilities`.
    """
    probabilities = probabilities.astype(np.float32)
    deviations = features - np.einsum("fuc,uc->fu", features, probabilities)[:, :, None]
    deviations *= np.sqrt(probabilities * group_weights, dtype=np.float32)
    return np.asarray(deviations.reshape(len(features), -1))
