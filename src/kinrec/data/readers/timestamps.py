"""Parsing dates and Unix times to seconds."""

import re
from datetime import UTC, datetime
from functools import partial
from typing import Literal, TypeAlias, cast

import polars as pl

from kinrec.data.read_options import DateOrder
from kinrec.data.readers.numbers import CellError, cast_numbers, clean_text

#: "unix" is seconds since 1970. "ordinal" is any other numbers, of which only the order is meaningful.
TimeScale: TypeAlias = Literal["unix", "ordinal"]

CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
#: Day and month as numbers, before the year.
SHORT_DATE = r"^(\d\d?)[./ -]+(\d\d?)[,./ -]+(\d{4}|\d\d)(?:\D|$)"
#: What databases and APIs write. Polars parses it several times as fast as the general path.
PLAIN_ISO = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?"
#: By the pattern of a zone after PLAIN_ISO, the format of the whole.
ISO_FORMATS = {"": "%F %T%.f", r"(Z|[+-]\d\d:\d\d)": "%F %T%.f%#z"}
#: Seconds from 1973 to 2286. The same period in each smaller unit is a disjoint range.
MIN_SECONDS, MAX_SECONDS, UNITS_PER_SECOND = 1e8, 1e10, (1, 1e3, 1e6, 1e9)
#: The Excel serial number of 1970-01-01.
EXCEL_EPOCH_DAYS = 25_569
COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
#: Hours from UTC. Abbreviations with several meanings, such as CST, IST and BST, are absent and so are refused.
ZONE_OFFSETS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "WET": 0, "WEST": 1}
ZONE_OFFSETS |= {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10}
MAX_DATE_LENGTH, DEFAULT_DATES = 80, (datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 1, tzinfo=UTC))


def parse_timestamps(column: pl.Series, order: DateOrder | None) -> tuple[pl.Series, TimeScale | None]:
    """Return Float64 times, with null for missing ones, and their scale, which is None if all are missing."""
    for zone_pattern, date_format in ISO_FORMATS.items():
        if column.dtype == pl.String and column.str.contains(f"{PLAIN_ISO}{zone_pattern}$").all():
            dates = column.str.replace("T", " ", literal=True).str.to_datetime(date_format, strict=False)
            column = dates if dates.count() == column.count() else column
    if column.dtype in (pl.Date, pl.Datetime):
        return column.dt.epoch("us") / 1e6, "unix" if column.count() else None
    if column.dtype.is_numeric():
        column = numbers = column.cast(pl.Float64).fill_nan(None)
    elif (
        column.dtype != pl.String
        or (numbers := column.cast(pl.Float64, strict=False).fill_nan(None)).count() < column.count()
    ):
        column = clean_text(column)
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.count() < column.count() and column.str.contains(r"^\d+,\d+$").any():
            numbers = numbers.fill_null(cast_numbers(column, "comma"))
    times, scale = _convert_to_seconds(numbers)
    if numbers.count() < column.count():
        times = times.fill_null(_parse_dates(column.set(times.is_not_null(), None), order))
    if (is_invalid := column.is_not_null() & ~times.is_finite().fill_null(False)).any():
        raise CellError(is_invalid, "is not a date or a Unix time. Write it like 2024-01-31 or 2024-01-31T10:30+01:00.")
    if scale == "ordinal" and numbers.count() < column.count() and (numbers > 0).any():
        raise CellError(numbers > 0, "is not a Unix time, but other rows have dates.")
    return times, "unix" if numbers.count() < column.count() else scale


def are_excel_dates(numbers: pl.Series) -> bool:
    """Return whether all `numbers` are in the range of Excel's serial numbers from 1982 to 2064."""
    return bool(numbers.is_between(3e4, 6e4).all())


def convert_excel_dates(numbers: pl.Series) -> pl.Series:
    return (numbers - EXCEL_EPOCH_DAYS) * 86_400


def _convert_to_seconds(numbers: pl.Series) -> tuple[pl.Series, TimeScale | None]:
    """Each Unix time has the unit that its magnitude implies. Smaller numbers have the column's most frequent unit."""
    if not numbers.count():
        return numbers, None
    if date_format := COMPACT_FORMATS.get(len(f"{cast(float, numbers.max()):.0f}")):
        dates = numbers.cast(pl.Int64, strict=False).cast(pl.String).str.to_datetime(date_format, strict=False)
        if dates.dt.year().is_between(1900, 2100).sum() == (numbers != 0).sum():
            return dates.dt.epoch("us").fill_null(numbers) / 1e6, "unix"
    masks = {unit: numbers.is_between(MIN_SECONDS * unit, MAX_SECONDS * unit) for unit in UNITS_PER_SECOND}
    main_unit = max(masks, key=lambda unit: masks[unit].sum())
    if masks[main_unit].all():
        return numbers / main_unit, "unix"
    seconds = pl.select(pl.coalesce(pl.when(mask).then(numbers / unit) for unit, mask in masks.items())).to_series()
    has_no_unit = seconds.is_null() & (numbers >= MIN_SECONDS)
    if not seconds.count() or has_no_unit.sum() > 0.25 * numbers.count():
        return numbers, "ordinal"
    if (is_too_large := has_no_unit & (numbers > MAX_SECONDS * main_unit)).any():
        raise CellError(is_too_large, "is not a Unix time in any unit, but other rows are.")
    return seconds.fill_null(numbers / main_unit), "unix"


def _parse_dates(text: pl.Series, order: DateOrder | None) -> pl.Series:
    """dateutil parses any format, but slowly, so it gets each day once, with the clock time zeroed."""
    clocks, days = text.str.extract(f"({CLOCK})"), text.str.replace(CLOCK, "00:00")
    distinct_days = days.drop_nulls().unique(maintain_order=True)
    order, midnights = _infer_date_order(distinct_days, days, order), {}
    for day in distinct_days:
        midnights[day] = _parse_midnight(day, order)
        if midnights[day] is None:  # Only the first error is reported.
            break
    hours, minutes, seconds = (
        clocks.str.replace(",", ".").str.splitn(":", 3).struct.unnest().cast(pl.Float64).fill_null(0)
    )
    is_valid = (hours <= 24) & (minutes < 60) & (seconds < 61)
    # "00:00 PM" is parsed as noon, so 12 o'clock adds nothing.
    hours = (hours % 12).zip_with(days.str.contains(r"(?i)00:00\s*[ap]\.?m\b").fill_null(False), hours)
    starts = days.replace_strict(midnights, default=None, return_dtype=pl.Float64)
    return (starts + 3600 * hours + 60 * minutes + seconds).set(~is_valid, None)


def _infer_date_order(distinct_days: pl.Series, days: pl.Series, explicit_order: DateOrder | None) -> DateOrder:
    """A field above 12 identifies the day. Without one, `explicit_order` is required."""
    fields = distinct_days.str.extract_groups(SHORT_DATE).struct.unnest().drop_nulls()
    first, second, last = fields.cast(pl.Int32, strict=False)
    has_short_years = (fields.to_series(2).str.len_chars() == 2).any()
    if explicit_order == "year-first" and has_short_years:
        return explicit_order
    if (second > 12).any() and not (first > 12).any():
        return "month-first"
    # 24/01/31 could also start with its year. Days vary more than years do.
    may_start_with_year = has_short_years and first.n_unique() < last.n_unique()
    if (first == second).all() or ((first > 12).any() and (explicit_order or not may_start_with_year)):
        return "day-first"
    if explicit_order in ("day-first", "month-first"):
        return explicit_order
    other = "year" if (first > 12).any() else "month"
    advice = f"Set --dates day-first or --dates {other}-first (in Python, dates=)."
    raise CellError(days.str.contains(SHORT_DATE), f"could have the day or the {other} first in every row. {advice}")


def _parse_midnight(day: str, order: DateOrder) -> float | None:
    """Return the Unix time of `day`, which is in UTC if it has no zone, or None if it is invalid."""
    from dateutil import parser

    short = re.match(SHORT_DATE, day)
    if len(day) > MAX_DATE_LENGTH or (short and int(short[1 if order == "month-first" else 2]) > 12):
        return None  # dateutil would swap day and month for this row alone.
    # dateutil reads "GMT+1" as POSIX does, an hour behind. A comment in parentheses is redundant only after an offset.
    text = re.sub(r"(GMT|UTC)(?=[+-])|(?<=[+-]\d{4}) *\(.*\)|[()日]", " ", re.sub("[年月]", "-", day))
    dayfirst, yearfirst = bool(short) and order == "day-first", order == "year-first"
    parse = partial(parser.parse, text, dayfirst=dayfirst, yearfirst=yearfirst, tzinfos=_get_offset)
    try:
        times = {parse(default=default).timestamp() for default in DEFAULT_DATES}
    except (ValueError, ArithmeticError, KeyError):
        return None
    return times.pop() if len(times) == 1 else None  # The defaults differ, so two results mean a missing year or month.


def _get_offset(zone: str | None, offset: int | None) -> int:
    return 3600 * ZONE_OFFSETS[zone] if zone and offset is None else offset or 0
