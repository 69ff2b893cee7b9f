"""The conclusion of a comparison, in plain sentences."""

from typing import Any, TypeAlias

import polars as pl

from kinrec.evaluation.statistics import SIGNIFICANCE_LEVEL

#: A row of `Comparison.lifts`.
Lift: TypeAlias = dict[str, Any]


def format_verdict(lifts: pl.DataFrame, metric_title: str) -> list[str]:
    """Return the conclusion, and then the sentences that support it. `lifts` must not be empty."""
    overall = lifts.filter(pl.col("window").is_null()).to_dicts()
    best = overall[0]
    model, baseline = best["model"], best["baseline"]
    if best["value"] <= best["baseline_value"]:
        conclusion = f"No model beats {baseline}."
    elif is_significant(best):
        conclusion = f"{model} is the best model, and beats {baseline} significantly."
    else:
        conclusion = f"{model} scores highest, but its lead over {baseline} is not significant."
    sentences = [
        conclusion,
        f"{metric_title} is {best['value']:.4f} for {model} and {best['baseline_value']:.4f} for {baseline}"
        f"{_describe_lift(best, ': a lift of ')}.",
    ]
    if best["low"] is not None and best["low"] > 0 and not is_significant(best):
        sentences.append(f"The paired test, corrected for the number of models, gives p = {best['p_value']:.2f}.")
    if (lead := overall[-1])["baseline"] != baseline and best["value"] > best["baseline_value"]:
        significance = "significant" if is_significant(lead) else "not significant"
        sentences.append(
            f"Its lead over the next best, {lead['baseline']}, is {significance}{_describe_lift(lead, ': ')}."
        )
    if len(windows := lifts.filter(pl.col("window").is_not_null(), model=model)):
        win_count = (windows["value"] > windows["baseline_value"]).sum()
        sentences.append(f"{model} is ahead of {baseline} in {win_count} of {len(windows)} windows.")
    return sentences


def is_significant(lift: Lift) -> bool:
    """Return whether the test rejects equality, and the interval agrees with it."""
    low, high = lift["low"], lift["high"]
    has_zero = low is not None and low <= 0 and (high is None or high >= 0)
    return bool(lift["p_value"] < SIGNIFICANCE_LEVEL and not has_zero)


def format_lift(value: float | None) -> str:
    return "" if value is None else f"{value:+,.{int(abs(value) < 0.1)}%}"


def format_lift_interval(lift: Lift) -> str:
    """There is no upper bound if the baseline scores 0 in too many resamples."""
    if lift["low"] is None:
        return ""
    return f"{format_lift(lift['low'])} {'or more' if lift['high'] is None else 'to ' + format_lift(lift['high'])}"


def _describe_lift(lift: Lift, prefix: str) -> str:
    if lift["lift"] is None:
        return ""
    interval = format_lift_interval(lift)
    return f"{prefix}{format_lift(lift['lift'])}" + f" (95% interval {interval})" * bool(interval)
