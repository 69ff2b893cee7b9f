"""Confidence intervals and significance tests over users."""

import numpy as np
from scipy.special import stdtr

from kinrec.kernels.runtime import split_range
from kinrec.utils.arrays import FloatArray, IntArray, build_one_hot_matrix

RESAMPLE_COUNT = 1000
SIGNIFICANCE_LEVEL = 0.05
INTERVAL_QUANTILES = (SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2)
#: The approximate number of resampled user indices that are in memory at once.
RESAMPLE_BATCH_ELEMENTS = 200_000


def compute_bootstrap_interval(
    values: FloatArray, user_indices: IntArray | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return the lower and upper bounds of the 95% percentile bootstrap interval of the mean over queries.

    `values` has shape (queries,) or (queries, columns), and `user_indices` shape (queries,). A user is resampled with
    all of their queries. By default, each query has its own user. The bounds are NaN for a single user.
    """
    low, high = np.quantile(_resample_means(values, user_indices), INTERVAL_QUANTILES, axis=0)
    return low, high


def compute_lift_interval(
    values: FloatArray, baseline_column: int, user_indices: IntArray
) -> tuple[FloatArray, FloatArray]:
    """As `compute_bootstrap_interval`, for each column's mean over that of `baseline_column`, minus 1.

    A bound is infinite if the baseline's mean is 0 in too many resamples.
    """
    means = _resample_means(values, user_indices)
    baseline_means = means[:, [baseline_column]]
    with np.errstate(divide="ignore", invalid="ignore"):
        lifts = np.where(means == baseline_means, 0, means / baseline_means - 1)
    low, high = np.quantile(lifts, INTERVAL_QUANTILES, axis=0, method="inverted_cdf")
    return low, high


def compute_paired_p_value(differences: FloatArray, user_indices: IntArray | None = None) -> FloatArray:
    """Return the p-value of a two-sided t-test of the hypothesis that the mean over queries is 0.

    The arguments are as for `compute_bootstrap_interval`, and the standard error is clustered by user. The p-value is
    1 for a single user or an all-zero column.
    """
    means = differences.mean(axis=0)
    residuals, query_counts = _sum_by_user(differences - means, user_indices)
    if (user_count := len(query_counts)) < 2:
        return np.ones(differences.shape[1:])
    standard_error = residuals.std(axis=0, ddof=1) / query_counts.mean() / user_count**0.5
    return np.asarray(2 * stdtr(user_count - 1, -np.abs(means / np.maximum(standard_error, 1e-100))))


def apply_holm_correction(p_values: FloatArray) -> FloatArray:
    """Return `p_values`, of shape (tests,), adjusted for multiple comparisons by the Holm-Bonferroni method."""
    order, adjusted = np.argsort(p_values), np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def _sum_by_user(values: FloatArray, user_indices: IntArray | None) -> tuple[FloatArray, FloatArray]:
    """Return each user's sum of `values` and their number of queries."""
    if user_indices is None:
        return values, np.ones(len(values))
    users, rows = np.unique(user_indices, return_inverse=True)
    return build_one_hot_matrix(rows, len(users)).T @ values, np.bincount(rows).astype(float)


def _resample_means(values: FloatArray, user_indices: IntArray | None) -> FloatArray:
    """Return the mean of `values` in each of RESAMPLE_COUNT resamples of the users, or NaN for a single user."""
    sums, query_counts = _sum_by_user(values, user_indices)
    rng, user_count, resample_means = np.random.default_rng(0), len(sums), []
    for batch in split_range(RESAMPLE_COUNT, RESAMPLE_BATCH_ELEMENTS // user_count + 1):
        resamples = rng.integers(user_count, size=(batch.stop - batch.start, user_count))
        resamples += user_count * np.arange(len(resamples))[:, None]  # So that one bincount covers the batch.
        multiplicities = np.bincount(resamples.ravel(), minlength=resamples.size).reshape(resamples.shape).astype(float)
        resample_means.append(((multiplicities @ sums).T / (multiplicities @ query_counts)).T)
    return np.asarray(np.concatenate(resample_means) * (1 if user_count > 1 else np.nan))
