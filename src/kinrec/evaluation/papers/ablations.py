"""The table of an ablation study."""

from collections.abc import Mapping

from kinrec.evaluation.papers.experiment_suite import EPOCH_LIMIT_MARK, PRIMARY_METRIC, ExperimentResult, format_values
from kinrec.evaluation.statistics import compute_bootstrap_interval
from kinrec.evaluation.text_tables import TextTable
from kinrec.utils.arrays import IntArray

ABLATION_CAPTION = "NDCG@10, and its change with a 95% interval"


def format_ablation_table(
    title: str,
    pairs: Mapping[str, tuple[ExperimentResult, ExperimentResult]],
    user_positions: Mapping[str, IntArray] | None = None,
) -> str:
    """Return a Markdown table.

    Args:
        pairs: By row label, the results of the ablated and of the full model.
        user_positions: By domain, the evaluated users to include. The default is all.
    """
    rows = []
    for label, (ablated, full) in pairs.items():
        cells = [label]
        for domain in full.user_metrics:
            users = user_positions[domain] if user_positions else slice(None)
            values, full_values = (result.user_metrics[domain][PRIMARY_METRIC][users] for result in (ablated, full))
            absolute_changes = (values - full_values).mean(), *compute_bootstrap_interval(values - full_values)
            change, low, high = (value / max(full_values.mean(), 1e-12) for value in absolute_changes)
            mark = f" {EPOCH_LIMIT_MARK}" * ablated.record["cut_short"]
            cells.append(f"{format_values([values.mean()])}{mark}, {change:+.1%} ({low:+.1%} to {high:+.1%})")
        rows.append(cells)
    return TextTable(title, ["Change", *full.user_metrics], rows).to_markdown()
