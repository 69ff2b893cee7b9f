"""Linear scores of named features."""

from collections.abc import Mapping, Sequence

import numpy as np

from kinrec.utils.arrays import FloatArray


def stack_features(features: Mapping[str, FloatArray], names: Sequence[str], shape: tuple[int, ...]) -> FloatArray:
    """Broadcast the features `names` to `shape` = (users, candidates), as one float32 array (features, *shape)."""
    stacked = np.empty((len(names), *shape), np.float32)
    for index, name in enumerate(names):
        stacked[index] = features[name]
    return stacked


def compute_linear_scores(weights: FloatArray, features: FloatArray) -> FloatArray:
    """Return the weighted sum over the first axis of `features`, with shape (users, candidates)."""
    return np.asarray(np.einsum("f,fuc->uc", weights, features))
