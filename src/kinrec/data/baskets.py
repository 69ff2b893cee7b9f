"""Grouping events into baskets: the items of one order or session, in any domain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.event_columns import get_column
from kinrec.data.event_log import EventLog
from kinrec.data.interactions import build_binary_matrix
from kinrec.utils.arrays import BoolArray, FloatArray, IntArray, SparseMatrix, count_row_entries

SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Baskets:
    """A basket is a user's events with one session id or, for events without one, with one UTC date or ordinal time."""

    #: For each domain, a binary matrix with shape (baskets, items). Baskets are in chronological order.
    items: tuple[SparseMatrix, ...]
    #: The days from each basket to the latest one, with shape (baskets,). They are 0 without calendar times.
    ages: FloatArray

    @classmethod
    def from_events(cls, log: EventLog, event_masks: Sequence[BoolArray]) -> Self:
        """Group the events of each domain's mask, except those that have neither a session nor a time."""
        frames = []
        for domain, events in enumerate(log.filter(event_masks).domains):
            columns = events.to_columns()
            frame = pl.DataFrame({name: get_column(columns, name) for name in ("users", "items", "sessions", "times")})
            frames.append(frame.with_columns(domain=pl.lit(domain, pl.Int32)))
        has_session, has_time = pl.col("sessions") != 0, pl.col("times").is_finite()
        days = pl.col("times") / (SECONDS_PER_DAY * log.ticks_per_second) if log.ticks_per_second else None
        baskets = (
            pl.concat(frames, how="vertical_relaxed")
            .filter(has_session | has_time)
            .group_by("users", "sessions", period=pl.when(~has_session).then("times" if days is None else days.floor()))
            .agg("domain", "items", day=pl.lit(0.0) if days is None else days.max())
            .sort("day", "users", "sessions", "period")
            .with_row_index("basket")
        )
        entries = baskets.select("basket", "domain", "items").explode("domain", "items", empty_as_null=False)
        matrices = []
        for domain, events in enumerate(log.domains):
            rows, item_indices = (column.to_numpy() for column in entries.filter(domain=domain)["basket", "items"])
            matrices.append(build_binary_matrix(rows, item_indices, (len(baskets), events.item_count)))
        basket_days = baskets["day"].replace(-np.inf, None).fill_null(strategy="min").fill_null(0).to_numpy()
        return cls(tuple(matrices), basket_days.max(initial=-np.inf) - basket_days)

    @property
    def sizes(self) -> IntArray:
        """The number of distinct items in each basket, with shape (baskets,)."""
        return np.asarray(np.sum([count_row_entries(matrix) for matrix in self.items], axis=0))
