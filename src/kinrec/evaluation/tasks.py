"""The prediction tasks of a test period: which users are queried, what a query knows, and which items are relevant."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from kinrec.data.dataset import KEY_COLUMNS, Dataset
from kinrec.data.event_columns import get_column
from kinrec.data.event_log import DomainEvents, get_all_item_ids
from kinrec.data.feedback import Reason, combine_pair_events
from kinrec.data.ids import restore_id_type
from kinrec.utils.arrays import BoolArray
from kinrec.utils.errors import KinrecError

#: By task name, what it predicts.
TASK_DESCRIPTIONS = {
    "novel": "the items that known users choose for the first time",
    "repeat": "all items that known users choose, repeats included",
    "next": "a user's next new item, given their events so far",
    "cold": "the items without any earlier event that known users choose",
}
ITEM_COLUMNS = ["domain", "item"]
TITLE_SCHEMA = pl.Schema(dict.fromkeys([*ITEM_COLUMNS, "title"], pl.String))
REPEAT_NOTE = "test interactions left out because the user has already seen the item"
UNKNOWN_USER_NOTE = "test interactions left out because the user has no earlier event"
#: A rating up to this fraction of its scale's midpoint is never a target: 2 of 5, or 4 of 10. A rating between that
#: and the midpoint, such as 5 of 10, is neutral. Models are not trained on it, but it is a target.
LOW_RATING_FRACTION = 0.8


@dataclass(frozen=True)
class GroundTruth:
    """The ground truth of a test period, and what its queries may read. Ids are text."""

    #: `domain, user, item`.
    targets: pl.DataFrame
    #: The number of test rows that were dropped, by reason.
    notes: dict[str, int] = field(default_factory=dict)
    #: For `next`, each user's test events before their target, as a table for `history`.
    history: pl.DataFrame | None = None
    #: For `next`, the pairs that `history` marks as seen: `domain, user, item`.
    history_seen_pairs: pl.DataFrame | None = None
    #: For `cold`, the candidates of each domain that has any: `item` and the attributes.
    new_items: dict[str, pl.DataFrame] | None = None
    #: `domain, item, title` of all items, for the examples of a report. No model reads it.
    titles: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=TITLE_SCHEMA))

    @classmethod
    def from_datasets(cls, task: str | None, data: Dataset, earlier: Dataset, test: Dataset) -> Self:
        """Build `task` from the events of `test`, for a model that is fitted on `earlier`.

        `data` has the attributes of all items. Without a task, the targets are the unseen positive pairs of any user.
        """
        if task:
            ground_truth = cls._from_task(task, data, earlier, test)
        else:
            pairs, seen_pairs = _list_target_pairs(test), list_pairs(earlier).filter("is_seen")
            targets = pairs.join(seen_pairs, on=KEY_COLUMNS, how="anti", maintain_order="left")
            ground_truth = cls(targets, {REPEAT_NOTE: len(pairs) - len(targets)})
        catalogs = list(data.items.items())
        titles = (
            pl.DataFrame(
                {"domain": catalogs[index][0], "item": catalogs[index][1].text, "title": table.titles}, TITLE_SCHEMA
            )
            for index, table in data.attributes.items.items()
            if table.titles is not None
        )
        return replace(ground_truth, titles=pl.concat([ground_truth.titles, *titles]))

    @classmethod
    def _from_task(cls, task: str, data: Dataset, earlier: Dataset, test: Dataset) -> Self:
        events, notes = _list_events(test), {}
        targets = events.filter("is_target").group_by(KEY_COLUMNS).agg(pl.min("time"))
        earlier_pairs = list_pairs(earlier)

        def filter_targets(frame: pl.DataFrame, note: str, keep_matches: bool) -> pl.DataFrame:
            remaining = targets.join(frame, on=frame.columns, how="semi" if keep_matches else "anti")
            notes[note] = len(targets) - len(remaining)
            return remaining

        if task != "next":
            targets = filter_targets(earlier_pairs.select("user"), UNKNOWN_USER_NOTE, keep_matches=True)
        if task != "repeat":
            targets = filter_targets(earlier_pairs.filter("is_seen").drop("is_seen"), REPEAT_NOTE, keep_matches=False)
        ground_truth = cls(targets, notes)
        if task == "next":
            ground_truth = cls._from_next_items(targets, events, earlier, notes)
        elif task == "cold":
            if not data.attributes.items:
                raise KinrecError("The task cold needs item attributes. Give them with --items (in Python, items=).")
            known_items = earlier_pairs.select(ITEM_COLUMNS)
            note = "test interactions left out because the item has an earlier event"
            targets = filter_targets(known_items, note, keep_matches=False)
            candidates = events.select(ITEM_COLUMNS).unique().join(known_items, on=ITEM_COLUMNS, how="anti")
            new_items = {
                name: frame.cast({"item": pl.String}).join(
                    candidates.filter(domain=name), "item", "semi", maintain_order="left"
                )
                for name, frame in data.get_item_frames().items()
            }
            new_items = {name: frame for name, frame in new_items.items() if len(frame)}
            if len(targets) and not new_items:
                raise KinrecError("The task cold needs the attributes of new items, but items has a row for none.")
            ground_truth = cls(targets, notes, new_items=new_items)
        return replace(ground_truth, targets=ground_truth.targets.select(KEY_COLUMNS).sort(KEY_COLUMNS))

    @classmethod
    def _from_next_items(
        cls, targets: pl.DataFrame, events: pl.DataFrame, earlier: Dataset, notes: dict[str, int]
    ) -> Self:
        """Sample one of each user's `targets` that follows another of their test `events`, and that none hides."""
        if not events["time"].is_finite().all():
            raise KinrecError("The task next needs a timestamp for every test event.")
        first_times = events.group_by("user").agg(first_time=pl.min("time"))
        seen_times = events.filter("is_seen").group_by(KEY_COLUMNS).agg(seen_time=pl.min("time"))
        candidates = targets.join(first_times, on="user").join(seen_times, on=KEY_COLUMNS, how="left")
        time = pl.col("time")
        candidates = candidates.filter(time > pl.col("first_time"), time <= pl.col("seen_time").fill_null(np.inf))
        notes["test interactions left out because they start the user's test events, or are seen by then"] = len(
            targets
        ) - len(candidates)
        user_ids, item_ids = (restore_id_type(candidates[name], integers=True) for name in ("user", "item"))
        candidates = candidates.sort("time", pl.lit(user_ids), "domain", pl.lit(item_ids))
        shuffled = candidates[np.random.default_rng(0).permutation(len(candidates))]
        targets = shuffled.filter(pl.col("user").is_first_distinct())
        history = events.join(targets.select("user", target_time="time"), on="user", maintain_order="left")
        history = history.filter(time < pl.col("target_time"))
        is_calendar = earlier.events.ticks_per_second is not None
        table = history.with_columns(timestamp=(time * 1e6).round().cast(pl.Datetime("us")) if is_calendar else time)
        table = table.drop("time", "target_time", "is_target", "is_seen")
        return cls(targets, notes, table, history.filter("is_seen").select(KEY_COLUMNS).unique(maintain_order=True))

    @property
    def new_item_pairs(self) -> pl.DataFrame | None:
        """`domain, item` of `new_items`."""
        if self.new_items is None:
            return None
        frames = (frame.select(domain=pl.lit(name), item="item") for name, frame in self.new_items.items())
        return pl.concat([self.targets.select(ITEM_COLUMNS).clear(), *frames])

    def select_domains(self, domains: list[str]) -> Self:
        is_selected = pl.col("domain").is_in(domains)
        return replace(
            self,
            targets=self.targets.filter(is_selected),
            history=None if self.history is None else self.history.filter(is_selected),
            new_items=self.new_items and {name: frame for name, frame in self.new_items.items() if name in domains},
        )


def list_pairs(dataset: Dataset) -> pl.DataFrame:
    """Return `domain, user, item` of every pair with an event, and `is_seen`: whether lists exclude the item."""
    frames = []
    for name, domain in dataset.domains.items():
        starts = np.flatnonzero(domain.events.find_first_pair_events())
        is_seen = np.logical_or.reduceat(domain.events.find_hiding_events(dataset.events.feedback_rule), starts)
        frames.append(_list_ids(dataset, name)[starts].with_columns(is_seen=is_seen))
    return pl.concat(frames)


def _find_target_events(dataset: Dataset, domain_index: int, include_neutral_ratings: bool) -> BoolArray:
    """Return the mask of the domain's events that have a positive target weight, and that no other event cancels."""
    log, name = dataset.events, list(dataset.domains)[domain_index]
    events = log.domains[domain_index]
    columns, is_first = events.to_columns(), events.find_first_pair_events()
    reasons, starts = get_column(columns, "reasons"), np.flatnonzero(is_first)
    has_low_rating = np.zeros(len(starts), bool)
    if include_neutral_ratings and (threshold := log.feedback_rule.get_threshold(name)) is not None:
        # A scale of two or three values has no neutral rating.
        is_neutral = get_column(columns, "ratings") > (LOW_RATING_FRACTION if threshold > 1 else 1) * threshold
        reasons = np.where((reasons == Reason.LOW_RATING) & is_neutral, np.uint8(Reason.DEFAULT), reasons)
        has_low_rating = np.logical_or.reduceat(reasons == Reason.LOW_RATING, starts)
    pair_weights, is_counted = combine_pair_events(reasons, get_column(columns, "weights").astype(np.float64), starts)
    is_target_pair = (pair_weights > 0) & ~has_low_rating
    target_weights = replace(log, domains=(replace(events, reasons=reasons),)).get_target_weights(0)
    return np.asarray(is_counted & (target_weights > 0) & is_target_pair[np.cumsum(is_first) - 1])


def _list_target_pairs(dataset: Dataset) -> pl.DataFrame:
    """Return `domain, user, item` of the positive pairs that have an event with a positive target weight."""
    frames = (
        _list_ids(dataset, name).filter(_find_target_events(dataset, index, include_neutral_ratings=False))
        for index, name in enumerate(dataset.domains)
    )
    return pl.concat(frames).unique(maintain_order=True)


def _list_ids(dataset: Dataset, name: str) -> pl.DataFrame:
    """Return `domain, user, item` as text, for each event of the domain `name`."""
    domain = dataset.domains[name]
    user_ids = dataset.users.text.gather(domain.events.users)
    item_ids = get_all_item_ids(domain.items, domain.events).gather(domain.events.items)
    return pl.DataFrame({"user": user_ids, "item": item_ids}).with_columns(domain=pl.lit(name)).select(KEY_COLUMNS)


def _list_events(dataset: Dataset) -> pl.DataFrame:
    """Return each event's ids, `time`, `is_target` and `is_seen`, and the input columns that reproduce its class."""
    frames = []
    for index, (name, domain) in enumerate(dataset.domains.items()):
        columns = {
            "time": get_column(domain.events.to_columns(), "times"),
            "is_target": _find_target_events(dataset, index, include_neutral_ratings=True),
            "is_seen": domain.events.find_hiding_events(dataset.events.feedback_rule),
        }
        details = _restore_input_columns(domain.events, dataset.events.type_names)
        frames.append(_list_ids(dataset, name).with_columns(**columns, **details))
    return pl.concat(frames, how="diagonal_relaxed")


def _restore_input_columns(events: DomainEvents, type_names: list[str]) -> dict[str, pl.Series]:
    columns = {}
    if events.types is not None:
        columns["event"] = pl.Series([None, *type_names], dtype=pl.String).gather(events.types.astype(int) + 1)
    if events.sessions is not None:
        columns["session"] = pl.Series(events.sessions).replace(0, None)
    if events.weights is not None:
        columns["weight"] = pl.Series(events.weights)
    if events.ratings is not None:
        columns["rating"] = pl.Series(events.ratings).replace(-np.inf, None)
    if events.reasons is not None and np.isin(events.reasons, [Reason.FALSE_LABEL, Reason.NEGATIVE_LABEL]).any():
        is_false, is_negative = events.reasons == Reason.FALSE_LABEL, events.reasons == Reason.NEGATIVE_LABEL
        columns["label"] = pl.Series(np.select([is_false, is_negative], [0, -1], 1))
    return columns
