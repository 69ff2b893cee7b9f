"""Example recommendations for the report, beside each user's history and targets."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from kinrec.data.dataset import KEY_COLUMNS
from kinrec.data.event_columns import get_column
from kinrec.data.event_log import get_all_item_ids
from kinrec.data.ids import UNKNOWN_INDEX
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.evaluation.runs import Run
from kinrec.evaluation.tasks import ITEM_COLUMNS

#: The example users are at these quantiles of the test users' event counts. No model's result affects the choice.
ACTIVITY_QUANTILES = (0.25, 0.6, 0.9)
#: The number of history items and targets that are kept for each user.
MAX_ITEM_COUNT = 10


def build_examples(protocol: EvaluationProtocol, runs: Mapping[str, Run]) -> pl.DataFrame:
    """Return the frame `Comparison.examples`. `runs` has one run of `protocol` by model label."""
    dataset, frames = protocol.split.dataset, list[pl.DataFrame]()
    event_counts = np.append(np.sum([np.diff(events.indptr) for events in dataset.events.domains], axis=0), 0)
    queries = protocol.test.select("domain", "user").unique().sort("domain", "user")
    queries = queries[np.argsort(event_counts[dataset.users.get_indices(queries["user"])], kind="stable")]
    positions = np.unique([int(quantile * len(queries)) for quantile in ACTIVITY_QUANTILES])
    for number, (domain, user) in enumerate(queries[positions].rows(), start=1):
        targets = protocol.test.filter(domain=domain, user=user).select(ITEM_COLUMNS)
        lists: dict[tuple[str, str | None], pl.DataFrame] = {
            ("history", None): _list_latest_items(protocol, user).head(MAX_ITEM_COUNT)
        }
        lists["targets", None] = targets.head(MAX_ITEM_COUNT)
        for label, run in runs.items():
            lists["recommendations", label] = run.get_recommendations(domain).filter(user=user).sort("rank")
        frames += (
            items.select(
                pl.lit(number).alias("example"),
                pl.lit(kind).alias("kind"),
                pl.lit(label, pl.String).alias("model"),
                pl.int_range(1, pl.len() + 1).alias("rank"),
                *ITEM_COLUMNS,
                is_target=(pl.col("domain") == domain) & pl.col("item").is_in(targets["item"].implode()),
            )
            for (kind, label), items in lists.items()
        )
    return pl.concat(frames).join(
        protocol.split.ground_truth.titles, on=ITEM_COLUMNS, how="left", maintain_order="left"
    )


def _list_latest_items(protocol: EvaluationProtocol, user: str) -> pl.DataFrame:
    """Return `domain, item` of the events that the query of `user` knows, latest first."""
    dataset, frames = protocol.split.dataset, list[pl.DataFrame]()
    user_indices = np.array([dataset.users.get_index(user)])
    for name, domain in dataset.domains.items() if user_indices[0] != UNKNOWN_INDEX else ():
        events = domain.events.take_users(user_indices)
        item_ids = get_all_item_ids(domain.items, events).gather(events.items)
        frame = pl.DataFrame({"item": item_ids, "time": get_column(events.to_columns(), "times")})
        frames.append(frame.with_columns(domain=pl.lit(name)))
    if protocol.history is not None:
        history = protocol.history.filter(user=user).sort("timestamp", *KEY_COLUMNS, descending=True)
        frames.append(history.select("item", time=np.inf, domain="domain"))
    if not frames:
        return protocol.test.select(ITEM_COLUMNS).clear()
    events_frame = pl.concat(frames).sort("time", descending=True, maintain_order=True)
    return events_frame.select(ITEM_COLUMNS).unique(maintain_order=True)
