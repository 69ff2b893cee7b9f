"""Charts rendered to static SVG, so that a report needs neither scripts nor network access."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from kinrec.utils.errors import require_extra

with require_extra("report"):
    import altair as alt
    import vl_convert

WIDTH, HEIGHT = 420, 240
#: The plot width at which a chart with its labels fits a phone's screen.
NARROW_WIDTH = 260
MAX_LABEL_WIDTH = 300
#: XML does not allow these.
CONTROL_CHARACTER = r"\p{Cc}"
#: For series that are not models, so that a color always stands for one model.
NEUTRAL_COLORS = ["#1d2430", "#8a94a3", "#c5cbd5"]


def render_bar_chart(
    frame: pl.DataFrame, label_column: str, value_column: str, axis_title: str, models: Sequence[str]
) -> str:
    """Return one horizontal bar per row of `frame`, in row order, with an error bar from `low` to `high`.

    A bar has the color of its `model`, by position in `models`.
    """
    columns = dict.fromkeys([label_column, "model", value_column, "low", "high"])
    # Each label is above its bar, which leaves the full width to both.
    axis = alt.Axis(labelAlign="left", labelPadding=-2, labelOffset=-14, labelFontSize=12, ticks=False, domain=False)
    base = alt.Chart(_build_chart_data(frame, *columns), width=NARROW_WIDTH + 40, height=alt.Step(34))
    base = base.encode(y=alt.Y(f"{label_column}:N", sort=None, title=None, axis=axis))
    bars = base.mark_bar(height=14).encode(
        x=alt.X(f"{value_column}:Q", title=axis_title, axis=alt.Axis(tickCount=5, grid=False)),
        color=alt.Color("model:N", scale=_build_palette(models), legend=None),
    )
    return render_svg(bars + base.mark_rule().encode(x="low:Q", x2="high:Q"))


def render_line_chart(
    frame: pl.DataFrame,
    x_column: str,
    y_column: str,
    axis_titles: tuple[str, str],
    *,
    is_ordinal: bool = False,
    is_narrow: bool = False,
) -> str:
    """Return one line per value of the column `model`, colored in order of first occurrence.

    With `is_ordinal`, x values are evenly spaced in row order. With `is_narrow`, the chart fits a phone's screen.
    """
    x_encoding = (
        alt.X(f"{x_column}:O", sort=None, axis=alt.Axis(labelAngle=-30 * is_narrow))
        if is_ordinal
        else alt.X(f"{x_column}:Q", axis=alt.Axis(tickMinStep=1), scale=alt.Scale(type="sqrt"))
    )
    palette = _build_palette(frame["model"].unique(maintain_order=True).to_list())
    legend = alt.Legend(orient="bottom", direction="vertical") if is_narrow else alt.Legend()
    data = _build_chart_data(frame, "model", x_column, y_column)
    chart = alt.Chart(data, width=NARROW_WIDTH if is_narrow else WIDTH, height=HEIGHT)
    return render_svg(
        chart.mark_line(point=True).encode(
            x=x_encoding.title(axis_titles[0]),
            y=alt.Y(f"{y_column}:Q", title=axis_titles[1], scale=alt.Scale(zero=False)),
            color=alt.Color("model:N", title=None, scale=palette, legend=legend),
        )
    )


def render_svg(chart: Any, legend_position: str = "right") -> str:
    styled_chart = (
        chart.configure_axis(labelLimit=MAX_LABEL_WIDTH)
        .configure_legend(labelLimit=MAX_LABEL_WIDTH, orient=legend_position)
        .configure_range(category=NEUTRAL_COLORS)
        .configure_mark(aria=False)
    )
    return str(vl_convert.vegalite_to_svg(styled_chart.to_dict(validate=False), allowed_base_urls=[]))


def _build_palette(models: Sequence[str]) -> Any:
    labels = pl.Series(models, dtype=pl.String).str.replace_all(CONTROL_CHARACTER, " ").to_list()
    return alt.Scale(domain=labels, scheme="tableau10" if len(models) <= 10 else "tableau20")


def _build_chart_data(frame: pl.DataFrame, *columns: str) -> Any:
    rows = frame.select(columns).with_columns(pl.col(pl.String).str.replace_all(CONTROL_CHARACTER, " "))
    return {"values": rows.to_dicts()}
