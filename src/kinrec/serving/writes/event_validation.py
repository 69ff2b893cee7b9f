"""Validating posted events and links, so that the store holds nothing that the model cannot take."""

import time
from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from kinrec.data.readers.numbers import CellError
from kinrec.data.readers.timestamps import parse_timestamps
from kinrec.data.time_scale import MAX_MEDIAN_RATIO, MAX_UNIX_TIME, MIN_UNIX_TIME
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.scoring.base import FOLD_IN_MODEL_NAMES
from kinrec.serving.event_rules import has_ordinal_times
from kinrec.serving.pending_changes import PendingChanges
from kinrec.serving.store import Event, Link
from kinrec.serving.writes.id_validation import MISSING_ITEM_IDS, locate_field, parse_ids, parse_text, resolve_domains
from kinrec.serving.writes.requests import EventsBody, build_field_error
from kinrec.utils.errors import KinrecError

#: The latest event is a model's present, so one far in the future would make all others old. Local times without a
#: zone are up to 14 hours ahead.
MAX_FUTURE_SECONDS = 86_400

locate_timestamp = locate_field("events", "timestamp")


def parse_events(batch: EventsBody, snapshot: ModelSnapshot, pending: PendingChanges) -> list[Event]:
    if not snapshot.scorer.supports_fresh_interactions:
        raise KinrecError(f"{snapshot.training.model} cannot use new events. Fit {FOLD_IN_MODEL_NAMES}.")
    fields = {name: [getattr(event, name) for event in batch.events] for name in Event._fields}
    fields["user"] = parse_ids(fields["user"], locate_field("events", "user"))
    fields["item"] = parse_ids(fields["item"], locate_field("events", "item"), MISSING_ITEM_IDS)
    for name in "event", "session", "id":
        fields[name] = parse_text(fields[name], locate_field("events", name))
    for name in "event", "session":
        fields[name] = [text and text.strip() for text in fields[name]]
    locate_domain = locate_field("events", "domain")
    fields["domain"] = resolve_domains(fields["domain"], fields["item"], snapshot, pending, locate_domain)
    parse_times = _parse_ordinal_times if has_ordinal_times(snapshot) else _parse_calendar_times
    fields["timestamp"] = parse_times(fields["timestamp"], snapshot)
    fields["label"] = [None if label is None else float(label) for label in fields["label"]]
    return list(map(Event, *fields.values()))


def parse_links(batch: EventsBody, snapshot: ModelSnapshot) -> list[Link]:
    if batch.links and snapshot.interactions.social_graph is None:
        raise build_field_error(("body", "links"), "This model was fitted without links. Fit it again with --links.")
    sources = parse_ids([link.source for link in batch.links], locate_field("links", "source"))
    links = list(map(Link, sources, parse_ids([link.target for link in batch.links], locate_field("links", "target"))))
    for index, link in enumerate(links):
        if link.source == link.target:
            raise build_field_error(("body", "links", index, "target"), "target must differ from source.")
    return links


def _parse_calendar_times(values: Sequence[float | str | None], snapshot: ModelSnapshot) -> list[float | None]:
    """Return Unix seconds. Every other spelling is parsed as in a table."""
    times = [
        None if isinstance(value, str | None) or not MIN_UNIX_TIME <= value <= MAX_UNIX_TIME else value
        for value in values
    ]
    if indices := [index for index, value in enumerate(values) if value is not None and times[index] is None]:
        try:
            other_times, _ = parse_timestamps(pl.Series([str(values[i]) for i in indices]), snapshot.read_options.dates)
        except CellError as error:
            index = indices[error.args[0].arg_true()[0]]
            raise build_field_error(locate_timestamp(index), f"{values[index]!r:.60} {error.args[1]}") from None
        for index, seconds in zip(indices, other_times.fill_null(0), strict=True):
            times[index] = seconds
    present = max(time.time(), _get_latest_time(snapshot) / (snapshot.events.ticks_per_second or 1))
    for index, seconds in enumerate(times):
        if seconds is not None and not MIN_UNIX_TIME <= seconds <= min(present + MAX_FUTURE_SECONDS, MAX_UNIX_TIME):
            message = f"{values[index]!r:.60} must be a date or a Unix time after 1973 and at most a day in the future."
            raise build_field_error(locate_timestamp(index), message)
    return times


def _parse_ordinal_times(values: Sequence[float | str | None], snapshot: ModelSnapshot) -> list[float | None]:
    """A number that looks like a Unix time is on the model's scale only if the model's times are as large."""
    latest_time, times = _get_latest_time(snapshot), list[float | None]()
    limit = max(MIN_UNIX_TIME, MAX_MEDIAN_RATIO * latest_time)
    for index, value in enumerate(values):
        with suppress(ValueError):
            value = value if value is None else float(value)
        if isinstance(value, str) or not abs(value or 0) < limit:
            message = f"The model has ordinal times such as {latest_time:g}. Send a number on that scale, or omit it."
            raise build_field_error(locate_timestamp(index), message)
        times.append(value)
    return times


def _get_latest_time(snapshot: ModelSnapshot) -> float:
    return max(events.latest_time for events in snapshot.events.domains)
