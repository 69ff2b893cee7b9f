"""Each model's relative gain in the primary metric over a baseline, over all windows and in each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from kinrec.evaluation.statistics import apply_holm_correction, compute_lift_interval, compute_paired_p_value
from kinrec.utils.arrays import FloatArray, IntArray

LIFT_SCHEMA = pl.Schema(
    {"model": pl.String(), "baseline": pl.String(), "window": pl.Int64(), "users": pl.Int64()}
    | dict.fromkeys(("value", "baseline_value", "lift", "low", "high", "p_value"), pl.Float64())
)


def compute_lifts(queries: pl.DataFrame, labels: Sequence[str], baseline: str | None) -> pl.DataFrame:
    """Return the frame `Comparison.lifts`.

    Args:
        queries: One row per user, domain and window: `window`, `user`, and `values`, the primary metric of each model.
        labels: The models, in the order of `values`.
        baseline: The label of the reference model. With None, it is the second best.
    """
    values, windows = queries["values"].to_numpy(), queries["window"].to_numpy()
    user_indices, order = queries["user"].rank("dense").to_numpy(), np.argsort(-values.mean(axis=0), kind="stable")
    if len(labels) < 2:
        return pl.DataFrame(schema=LIFT_SCHEMA)
    baseline_index = int(order[1]) if baseline is None else labels.index(baseline)
    masks = {None: windows > 0} | {int(window): windows == window for window in np.unique(windows) if windows.max() > 1}
    rows: list[dict[str, Any]] = []
    for window, mask in masks.items():
        window_rows = list(_generate_lift_rows(values[mask], user_indices[mask], labels, baseline_index))
        rows += ({"window": window} | window_rows[index] for index in order if index != baseline_index)
    if baseline_index not in order[:2]:  # The lead of the best model over the second best.
        window_rows = list(_generate_lift_rows(values, user_indices, labels, order[1]))
        rows.append({"window": None} | window_rows[order[0]])
    return pl.DataFrame(rows, LIFT_SCHEMA).with_columns(
        pl.when(pl.col(pl.Float64).is_finite()).then(pl.col(pl.Float64))
    )


def _generate_lift_rows(
    values: FloatArray, user_indices: IntArray, labels: Sequence[str], baseline_index: int
) -> Iterator[dict[str, Any]]:
    """Yield a row for each of `labels`. `values` has shape (queries, models), and `user_indices` shape (queries,)."""
    means, user_count = values.mean(axis=0), len(np.unique(user_indices))
    low, high = compute_lift_interval(values, baseline_index, user_indices)
    p_values, is_other_model = np.ones(len(labels)), np.arange(len(labels)) != baseline_index
    differences = values[:, is_other_model] - values[:, [baseline_index]]
    p_values[is_other_model] = apply_holm_correction(compute_paired_p_value(differences, user_indices))
    for index, label in enumerate(labels):
        yield {
            "model": label,
            "baseline": labels[baseline_index],
            "users": user_count,
            "value": means[index],
            "baseline_value": means[baseline_index],
            "lift": means[index] / means[baseline_index] - 1 if means[baseline_index] else None,
            "low": low[index],
            "high": high[index],
            "p_value": p_values[index],
        }
