"""Parsing numbers and dates."""

from datetime import UTC, datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_reading import read_input

from kinrec import KinrecError

DATE_FORMATS = [
    "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.000Z", "%Y/%m/%d %H:%M:%S+00:00", "%d/%m/%Y %H:%M:%S", "%d.%m.%Y, %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p", "%m-%d-%y %H:%M:%S", "%d %b %Y %H:%M:%S", "%B %d, %Y %I:%M:%S%p", "%d-%b-%y %H:%M:%S",
    "%a %b %d %H:%M:%S +0000 %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%d %H:%M:%S UTC", "%Y%m%d%H%M%S",
    "%Y%m%dT%H%M%SZ",
]  # fmt: skip
#: Its day cannot be a month.
UNAMBIGUOUS_DATE = datetime(2024, 1, 31, 12, 5, tzinfo=UTC)


def parse_cells(role, cells, **options):
    rows = pd.DataFrame({"user": "a", "item": [f"{index:03}" for index in range(len(cells))], role: cells})
    return read_input(rows, **options).rows[role].to_list()


@pytest.mark.parametrize("date_format", DATE_FORMATS)
@given(st.lists(st.integers(10**9, 19 * 10**8), max_size=4))
def test_dates_in_any_format_give_their_unix_time(date_format, seconds):
    seconds = [*seconds, UNAMBIGUOUS_DATE.timestamp()]
    assert (
        parse_cells("timestamp", [datetime.fromtimestamp(time, UTC).strftime(date_format) for time in seconds])
        == seconds
    )


@pytest.mark.parametrize(
    "cells",
    [
        [1706659200, 1706745600], [1706659200_000, 1706745600_000], [1706659200 * 10**6, 1706745600 * 10**9],
        ["1.7066592e9", "1706745600,0"], [20240131, 20240201], ["2024-01-31", "1706745600"], ["1/31/24", "2/1/24"],
        ["31/01/24", "01/02/24"], ["01 31, 2024", "02 1, 2024"], ["2024-01-31T01:00+01:00", "2024-01-31 19:00-0500"],
        ["Wed Jan 31 2024 01:00:00 GMT+0100 (Central European Time)", "1 February 2024"],
        ["2024-01-30 16:00 PST", "2024-02-01 01:00 CET"], ["２０２４－０１－３１", "2024年2月1日"],
        [202401310000, 202402010000], pd.period_range("2024-01-31", periods=2, freq="D"),
        [datetime(2024, 1, 31), datetime(2024, 2, 1)],
    ],
)  # fmt: skip
def test_equivalent_times_parse_to_the_same_seconds(cells):
    assert parse_cells("timestamp", cells) == pytest.approx([1706659200, 1706745600], abs=1e-3)


def test_ordinal_times_are_unchanged_and_missing_times_are_null():
    assert parse_cells("timestamp", ["3", "2e7", "n/a", ""]) == [3, 2e7, None, None]


@pytest.mark.parametrize(
    ("cells", "order", "first"),
    [
        (["01/02/2024", "03/04/2024"], "day-first", datetime(2024, 2, 1, tzinfo=UTC)),
        (["01/02/2024", "03/04/2024"], "month-first", datetime(2024, 1, 2, tzinfo=UTC)),
        (["24/01/03", "24/02/05"], "year-first", datetime(2024, 1, 3, tzinfo=UTC)),
        (["24/01/03", "24/02/05"], "day-first", datetime(2003, 1, 24, tzinfo=UTC)),
    ],
)
def test_ambiguous_date_error_names_the_dates_option(cells, order, first):
    with pytest.raises(KinrecError, match=f"row 1, column 'timestamp'.*--dates {order}"):
        parse_cells("timestamp", cells)
    assert parse_cells("timestamp", cells, dates=order)[0] == first.timestamp()


@pytest.mark.parametrize(
    "cell", ["soon", "May", "10:30", "2024-02-30", "2024-01-01 25:00", "01/13/2024", "inf", "2024-01-01 10:00 CST", "7"]
)
def test_invalid_date_is_refused(cell):
    with pytest.raises(KinrecError, match=r"row 2, column 'timestamp'.*--column timestamp="):
        parse_cells("timestamp", ["13/01/2024", cell])


@pytest.mark.parametrize(
    "cells",
    [
        ["1500", "2.5"],
        ["1,500", "2.5"],
        ["1.500", "2,5"],
        ["1\xa0500", "2,50"],
        ["1'500.0", "25e-1"],
        ["1.500,0", "2,500"],
    ],
)
def test_decimal_mark_is_inferred_from_the_column(cells):
    assert parse_cells("weight", cells) == [1500, 2.5]


def test_ambiguous_number_error_names_the_decimal_option():
    with pytest.raises(KinrecError, match=r"row 2, column 'weight': '1,500'.*--decimal"):
        parse_cells("weight", ["2", "1,500"])
    assert parse_cells("weight", ["1,500"], decimal="comma") == parse_cells("weight", ["1.500"]) == [1.5]
    assert (
        parse_cells("weight", ["1,500"], decimal="point") == parse_cells("weight", ["1.500"], decimal="comma") == [1500]
    )


def test_mixed_decimal_marks_are_refused():
    with pytest.raises(KinrecError, match=r"'2\.5' has a decimal point, but '1,5'"):
        parse_cells("weight", ["1,5", "2.5"])


def test_small_value_among_unix_times_takes_their_unit():
    assert parse_cells("timestamp", [1000, 1706659200_000, 1706745600_000, 1706745600]) == [
        1,
        1706659200,
        *[1706745600] * 2,
    ]


def test_number_in_no_unit_among_unix_times_is_refused_with_its_row():
    with pytest.raises(KinrecError, match=r"row 5, column 'timestamp'.*any unit"):
        parse_cells("timestamp", [1706659200] * 4 + [5 * 10**10])


def test_boolean_words_are_ones_and_zeros():
    assert parse_cells("label", ["TRUE", "false", "yes", "0", ""]) == [1, 0, 1, 0, None]


def test_excel_serial_numbers_in_a_date_column_are_dates():
    table = read_input([{"user": "a", "item": "x", "date": 45322}])
    assert (table.rows["timestamp"][0], table.time_scale) == (1706659200, "unix")
