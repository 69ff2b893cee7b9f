"""Renders comparison results as one self-contained HTML page without scripts."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from kinrec.api.learning_curves import build_curve_chart
from kinrec.evaluation import charts
from kinrec.evaluation.results import LEGEND, ComparisonResults
from kinrec.utils.errors import require_extra

with require_extra("report"):
    import jinja2

#: The keys of a run record that its heading or a chart shows.
HIDDEN_RUN_KEYS = ("label", "without", "window", "seed", "curve", "learning_curves")
#: The number of items in an example list.
EXAMPLE_LENGTH = 10


def render_report(results: ComparisonResults) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kinrec.evaluation", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["data_uri"] = lambda svg: f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    environment.filters["list_fields"] = _list_fields
    return environment.get_template("report.html").render(
        results=results,
        legend=LEGEND,
        examples=[_arrange_example(results, rows) for rows in results.examples.partition_by("example")],
        domain_charts={domain: _render_domain_charts(results, domain) for domain in results.domains},
        ablation_chart=_render_ablation_chart(results),
        learning_curves=_render_learning_curves(results),
    )


def _list_fields(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each field of a run record that has a value."""
    for key, value in record.items():
        if key not in HIDDEN_RUN_KEYS and value is not None and (text := _format_value(value)):
            yield key.replace("_", " "), text


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} = {_format_value(element)}" for key, element in value.items() if element is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _arrange_example(results: ComparisonResults, rows: pl.DataFrame) -> dict[str, Any]:
    """Return one user's domain and lists: their history, those of the best model and the baseline, their targets."""
    rows = rows.filter(pl.col("rank") <= EXAMPLE_LENGTH).with_columns(name=pl.coalesce("title", "item"))
    models = results.lifts["model", "baseline"].row(0) if len(results.lifts) else results.labels
    selections = [
        ("Latest history", rows.filter(kind="history"), False),
        *((f"{model} recommends", rows.filter(model=model), True) for model in models),
        ("Then chose", targets := rows.filter(kind="targets"), False),
    ]
    lists = [
        {
            "title": title,
            "is_ranked": is_ranked,
            "entries": items.select("name", pl.col("is_target") & is_ranked).rows(),
        }
        for title, items, is_ranked in selections
    ]
    return {"domain": targets["domain"][0], "lists": lists}


def _render_domain_charts(results: ComparisonResults, domain: str) -> dict[str, str]:
    title, activity_metrics = results.primary_metric_title, results.get_activity_metrics(domain)
    return {
        "leaderboard": charts.render_bar_chart(
            results.get_leaderboard(domain), "model", "value", title, results.labels
        ),
        "activity": charts.render_line_chart(
            activity_metrics, "activity", "value", ("History length", title), is_ordinal=True, is_narrow=True
        ),
    }


def _render_ablation_chart(results: ComparisonResults) -> str | None:
    ablations = results.filter_primary_metric(results.sources)
    if ablations.is_empty():
        return None
    ablations = ablations.with_columns(label=pl.format("{} in {}: {}", "model", "domain", "source"))
    title = f"Gain in {results.primary_metric_title}"
    return charts.render_bar_chart(ablations, "label", "difference", title, results.labels)


def _render_learning_curves(results: ComparisonResults) -> dict[str, tuple[str, str]]:
    """Return a wide and a narrow chart of each model that trains in epochs, for the first seed and last window."""
    runs = (run for run in results.runs if not run["without"] and run["seed"] == results.config["seeds"][0])
    curve_charts = {
        label: build_curve_chart(record, charts.NARROW_WIDTH)
        for label, record in {run["label"]: run.get("learning_curves") for run in runs}.items()
        if record
    }
    return {
        label: (charts.render_svg(chart), charts.render_svg(chart.properties(columns=1), "top"))
        for label, chart in curve_charts.items()
    }
