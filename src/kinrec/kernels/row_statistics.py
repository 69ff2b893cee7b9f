"""Statistics over each user's candidates. A mask has shape (users, candidates), and is False for padding."""

import numpy as np

from kinrec.kernels.runtime import compile_kernel, compile_scalar_kernel
from kinrec.utils.arrays import BoolArray, FloatArray

#: The indices of the results of `summarize_scores`.
MAXIMUM, MINIMUM, LOG_SUM_EXP = range(3)


@compile_kernel
def compute_mean_magnitudes(values: FloatArray, mask: BoolArray) -> FloatArray:
    """Return the positive mean of `abs(values)`, of shape (arrays, users, width), with shape (arrays, users).

    The mask may have fewer than `width` columns, and then the other columns do not count.
    """
    means = np.empty(values.shape[:2], np.float32)
    for row in range(len(mask)):
        count = 0
        for position in range(mask.shape[1]):
            count += mask[row, position]
        for array in range(len(values)):
            total = np.float32(0)
            for position in range(mask.shape[1]):
                total += abs(values[array, row, position]) * np.float32(mask[row, position])
            means[array, row] = total / np.float32(max(count, 1)) + np.float32(1e-20)
    return means


@compile_scalar_kernel
def summarize_scores(scores: FloatArray, mask: BoolArray) -> FloatArray:
    """Return each row's maximum, minimum and log-sum-exp, with shape (3, users, 1), or 0 for an empty row."""
    statistics = np.zeros((3, len(scores), 1), np.float32)
    for row in range(len(scores)):
        maximum, minimum, total = np.float32(-np.inf), np.float32(np.inf), 0.0
        for position in range(scores.shape[1]):
            if mask[row, position]:
                maximum, minimum = max(maximum, scores[row, position]), min(minimum, scores[row, position])
        for position in range(scores.shape[1]):
            if mask[row, position]:
                total += np.exp(scores[row, position] - maximum)
        if total:
            statistics[MAXIMUM, row, 0], statistics[MINIMUM, row, 0] = maximum, minimum
            statistics[LOG_SUM_EXP, row, 0] = maximum + np.log(total)
    return statistics
