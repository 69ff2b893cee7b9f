"""The test periods of a time split: where they start and end, and how their dates are written."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from numbers import Real
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl

from kinrec.data.dataset import Dataset
from kinrec.data.event_log import EventLog
from kinrec.data.readers.numbers import CellError
from kinrec.data.readers.timestamps import parse_timestamps
from kinrec.data.splits import TEST, TRAIN, UNUSED, VALID
from kinrec.utils.arrays import FloatArray, IntArray
from kinrec.utils.errors import KinrecError

Cutoff: TypeAlias = str | float | date
Horizon: TypeAlias = str | float | timedelta

#: Without a cutoff or a horizon, each window has this fraction of the events, and all windows at most the second.
WINDOW_FRACTION, MAX_TEST_FRACTION = 0.1, 0.5
#: The validation period is as long as the test period, but has at most this fraction of the events before the cutoff.
MAX_VALIDATION_FRACTION = 1 / 3
UNIT_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
UNIT_SECONDS |= {"d": 86_400, "day": 86_400, "w": 604_800, "week": 604_800}
#: A shorter test period is written with clock times.
MIN_DATE_ONLY_SECONDS = 3 * 86_400


class Window(NamedTuple):
    """The inclusive end times of the three partitions."""

    train_end: float
    valid_end: float
    test_end: float

    def partition_events(self, times: FloatArray) -> IntArray:
        return np.array([TRAIN, VALID, TEST, UNUSED], np.int8)[np.digitize(times, self, right=True)]


@dataclass(frozen=True)
class Period:
    """The first and last time of the events that a model is fitted on, and of the test events."""

    fit_start: float
    fit_end: float
    test_start: float
    test_end: float
    #: Whether these are Unix seconds, and not ordinal numbers.
    is_calendar: bool

    @classmethod
    def from_logs(cls, earlier: EventLog, test: EventLog) -> Self | None:
        """Return None unless every event of `test` has a time, and none precedes an event of `earlier`."""
        if any(len(events) and events.times is None for events in (*earlier.domains, *test.domains)):
            return None
        fit_times, test_times = _concatenate_times(earlier), _concatenate_times(test)
        fit_times = fit_times[np.isfinite(fit_times)]
        if not (len(fit_times) and len(test_times)) or test_times.min() < fit_times.max():
            return None
        is_calendar = earlier.ticks_per_second is not None
        return cls(fit_times.min(), fit_times.max(), test_times.min(), test_times.max(), is_calendar)

    @property
    def fit_description(self) -> str:
        return self._format_range(self.fit_start, self.fit_end)

    @property
    def test_description(self) -> str:
        return self._format_range(self.test_start, self.test_end)

    def format_time(self, time: float) -> str:
        is_short = self.test_end - self.test_start < MIN_DATE_ONLY_SECONDS
        has_clock = is_short and any(bound % 86_400 for bound in (self.test_start, self.test_end))
        return _format_time(time, self.is_calendar, has_clock)

    def _format_range(self, start: float, end: float) -> str:
        return ("" if self.is_calendar else "time ") + " to ".join(dict.fromkeys(map(self.format_time, (start, end))))


def compute_windows(data: Dataset, cutoff: Cutoff | None, horizon: Horizon | None, count: int) -> list[Window]:
    """Return `count` adjacent test windows in chronological order. The last starts at `cutoff`, or ends with the log.

    Events with equal times stay together. Where that would leave a partition empty, its start moves back.
    """
    times, is_calendar = np.sort(_concatenate_times(data.events)), data.events.ticks_per_second is not None
    distinct_times = np.unique(times)
    if len(distinct_times) < 2:
        raise KinrecError("A time split needs at least two distinct timestamps, but all events have the same one.")
    first_time, last_time = (_format_time(time, is_calendar, True) for time in times[np.isfinite(times)][[0, -1]])
    span = f"The events are from {first_time} to {last_time}."
    if count >= len(distinct_times):
        raise KinrecError(f"windows is {count:,}, but the events have only {len(distinct_times):,} distinct times.")

    def find_start(candidate: float, end: float) -> float:
        """Return the latest exclusive start, up to `candidate`, of a partition that ends at `end` and has an event."""
        index = int(np.searchsorted(distinct_times, end, side="right")) - 2
        return float(min(end, max(min(candidate, distinct_times[max(index, 0)]), distinct_times[0])))

    if cutoff is None and horizon is None:
        fractions = 1 - min(WINDOW_FRACTION, MAX_TEST_FRACTION / count) * np.arange(1, count + 2)
        bounds = [float(times[-1])]
        for quantile in np.quantile(times, fractions.round(12), method="inverted_cdf"):
            bounds.insert(0, find_start(quantile, bounds[0]))
        windows = [Window(*bounds[index : index + 3]) for index in range(count)]
    else:
        length = None if horizon is None else _parse_horizon(horizon, is_calendar)
        if cutoff is None:
            starts = times[-1] - (length or 0) * np.arange(count, -1, -1)
        else:
            start = _parse_cutoff(cutoff, data)
            if not times[0] < start <= times[-1]:
                raise KinrecError(f"cutoff must have events on both sides, got {cutoff!s}. {span}")
            starts = start - (length or times[-1] - start) * np.arange(count - 1, -2, -1)
            starts = np.nextafter(starts, -np.inf)  # An event at the cutoff is a test event.
            starts[-1] = starts[-1] if length else times[-1]
        if starts[0] < times[0]:
            raise KinrecError(f"horizon and windows leave no events to train on. {span}")
        windows = []
        for start, end in pairwise(starts.tolist()):
            earlier_times = times[: np.searchsorted(times, start, side="right")]
            earliest_start = np.quantile(earlier_times, 1 - MAX_VALIDATION_FRACTION, method="inverted_cdf")
            windows.append(Window(find_start(max(2 * start - end, float(earliest_start)), start), start, end))
    for window in windows:
        if not np.diff(np.searchsorted(times, window[1:], side="right")):
            end_text = _format_time(window.test_end, is_calendar, True)
            raise KinrecError(f"The test window that ends at {end_text} has no events. Set a longer horizon. {span}")
    return windows


def _concatenate_times(log: EventLog) -> FloatArray:
    return np.concatenate([np.empty(0), *(events.times for events in log.domains if events.times is not None)])


def _format_time(time: float, is_calendar: bool, has_clock: bool) -> str:
    """Return an ordinal time as a number, and Unix seconds as a UTC date, with the clock time if `has_clock`."""
    if not (is_calendar and abs(time) < 1e11):
        return f"{time:.15g}"
    return f"{datetime.fromtimestamp(0, UTC) + timedelta(seconds=time):{'%Y-%m-%d %H:%M' if has_clock else '%Y-%m-%d'}}"


def _parse_cutoff(cutoff: Cutoff, data: Dataset) -> float:
    if data.events.ticks_per_second is None:
        return _parse_number("cutoff", cutoff)
    try:
        times, scale = parse_timestamps(pl.Series([str(cutoff)]), data.read_options.dates)
    except CellError as error:
        raise KinrecError(f"cutoff {str(cutoff)!r} {error.args[1]}") from None
    if scale != "unix":
        raise KinrecError(f"cutoff must be a date such as 2024-01-31 or a Unix time, got {cutoff!r}.")
    return float(times[0])


def _parse_horizon(horizon: Horizon, is_calendar: bool) -> float:
    if not is_calendar:
        length = _parse_number("horizon", horizon)
    elif isinstance(horizon, timedelta):
        length = horizon.total_seconds()
    elif match := re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) ?({'|'.join(UNIT_SECONDS)})s?", str(horizon).strip().lower()):
        length = float(match[1]) * UNIT_SECONDS[match[2]]
    else:
        raise KinrecError(f"horizon must be a number with the unit s, min, h, d or w, such as 14d, got {horizon!r}.")
    if length <= 0:
        raise KinrecError(f"horizon must be positive, got {horizon!r}.")
    return length


def _parse_number(name: str, value: object) -> float:
    number = pl.Series([str(value)]).cast(pl.Float64, strict=False)[0] if isinstance(value, str | Real) else None
    if number is None or not math.isfinite(number):
        raise KinrecError(f"The events have ordinal times and no dates, so {name} must be a number, got {value!r}.")
    return float(number)
