"""The learning curves of a fit, as a data frame and as a chart."""

from typing import TYPE_CHECKING

import polars as pl

from kinrec.persistence.snapshot import TrainingRecord
from kinrec.training.curves import GAIN_ERROR_METRIC, VALIDATION_METRIC, WARM_START_METRIC, CurveRecord
from kinrec.utils.errors import KinrecError, require_extra

if TYPE_CHECKING:
    import altair as alt

POINT_SCHEMA = pl.Schema({"stage": pl.String, "epoch": pl.Int64, "metric": pl.String, "value": pl.Float64})
PANELS_PER_ROW = 3


def get_curve_record(training: TrainingRecord) -> CurveRecord:
    """Return all curves. A file of format 1 has only the validation NDCG."""
    return training.learning_curves or ({"validation": {VALIDATION_METRIC: training.curve}} if training.curve else {})


def build_curve_frame(record: CurveRecord) -> pl.DataFrame:
    """Return `stage, epoch` and one column per metric, which is null in the epochs that did not measure it."""
    points = _list_points(record).sort(pl.col("stage") == "final", "epoch", maintain_order=True)
    return points.pivot("metric", index=["stage", "epoch"], values="value")


def build_curve_chart(record: CurveRecord, width: int = 240) -> "alt.FacetChart":
    """Return one panel per metric, with a line per stage. The warm start is a line in the panel of the NDCG."""
    with require_extra("report"):
        import altair as alt

    if not record:
        raise KinrecError("The model has no learning curves, because it does not train in epochs.")
    is_warm_start = pl.col("metric") == WARM_START_METRIC
    points = (
        _list_points(record)
        .filter(pl.col("metric") != GAIN_ERROR_METRIC)
        .with_columns(
            stage=pl.when(is_warm_start).then(pl.lit("warm start")).otherwise("stage"),
            metric=pl.col("metric").replace(WARM_START_METRIC, VALIDATION_METRIC),
        )
    )
    lines = alt.Chart({"values": points.to_dicts()}, width=width, height=width * 2 // 3).mark_line(point={"size": 10})
    panels = lines.encode(
        x=alt.X("epoch:Q", title="Epoch", axis=alt.Axis(tickMinStep=1)),
        y=alt.Y("value:Q", title=None, scale=alt.Scale(zero=False)),
        color=alt.Color("stage:N", title=None, sort=["validation", "final", "warm start"]),
    ).facet(alt.Facet("metric:N", title=None, sort=[VALIDATION_METRIC]), columns=PANELS_PER_ROW)
    chart: alt.FacetChart = panels.resolve_scale(y="independent")
    return chart


def _list_points(record: CurveRecord) -> pl.DataFrame:
    rows = [
        (stage, epoch, metric, value)
        for stage, curves in record.items()
        for metric, pairs in curves.items()
        for epoch, value in pairs
    ]
    return pl.DataFrame(rows, POINT_SCHEMA, orient="row")
