"""Reading any table input into parsed columns that are named by their roles."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl

from kinrec.data.encoded_text import DistinctValues, encode_text
from kinrec.data.feedback import Reason, classify_type
from kinrec.data.formulas import unescape_formulas
from kinrec.data.ids import clean_ids
from kinrec.data.readers.columns import INTERACTION_SCHEMA, LINK_SCHEMA, ColumnSpec, normalize_name
from kinrec.data.readers.files import READ_ERRORS, build_read_error, read_path, read_source
from kinrec.data.readers.numbers import CellError, cast_numbers, clean_text, parse_numbers
from kinrec.data.readers.objects import is_table as is_table
from kinrec.data.readers.objects import read_object
from kinrec.data.readers.raw_table import RawTable
from kinrec.data.readers.report import TableReport
from kinrec.data.readers.roles import STATUS_NAME, assign_roles, format_option, is_explicit
from kinrec.data.readers.timestamps import TimeScale, are_excel_dates, convert_excel_dates, parse_timestamps
from kinrec.utils.database_sources import DatabaseSource
from kinrec.utils.errors import KinrecError
from kinrec.utils.limits import MAX_ID_BYTES, MAX_ROWS, check_limit
from kinrec.utils.paths import expand_path

#: A path, a database source or a Polars frame; or, untyped as their libraries are optional, any other object
#: that `is_table` accepts.
TableInput: TypeAlias = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | Any

ID_ROLES = ("user", "item", "domain", "session", "source", "target")
#: What databases, data frames and analytics tools write for a missing id.
NULL_IDS = ("NULL", "null", "(null)", "\\N", "nan", "NaN", "None", "<NA>", "N/A", "#N/A", "undefined", "(not set)")
#: A long id that passed through a float.
ROUNDED_ID = r"^\d([.,]\d+)?[eE]\+[1-9]\d$|^\d{17,}\.0$"
#: Matches every id that `check_ids` may reject for its text, or take for a missing value.
SUSPECT_ID = f"{ROUNDED_ID}|\ufffd|^({'|'.join(map(pl.escape_regex, [*NULL_IDS, 'NA']))})$"
AMBIGUOUS_TIME_MESSAGE = (
    "is not a date or a Unix time. "
    "Set --column timestamp={name} if it orders the events, or --column weight={name} if it is a duration."
)


@dataclass(frozen=True)
class Table:
    #: A column per role. Ids are integers or text, `event` and `title` are text, and the others are Float64.
    rows: pl.DataFrame
    location: str
    #: The location of each file. `rows` also has `file`, an index into these, and `row`, the row number in that file.
    files: list[str]
    #: The name of each role's column, or without a header its number.
    header: dict[str, str]
    #: Counts of what was skipped, by reason.
    notes: Counter[str]
    time_scale: TimeScale | None
    report: TableReport
    #: The columns that were chosen by their values, which a later table of the same source may not show.
    pinned_columns: dict[str, str]

    @classmethod
    def from_parsed_rows(cls, rows: pl.DataFrame, location: str, time_scale: TimeScale | None) -> Self:
        """Wrap `rows`, whose columns are named by their roles and hold values that `read_table` has returned."""
        header, file_indices = {role: role for role in rows.columns}, pl.Series("file", np.zeros(len(rows), np.uint32))
        report = TableReport(location, {}, (), ())
        return cls(rows.hstack([file_indices]), location, [location], header, Counter(), time_scale, report, {})


def read_raw_tables(table_input: TableInput, spec: ColumnSpec, label: str) -> tuple[str, list[RawTable]]:
    """Return the location of `table_input`, and a table for each of its files. `label` locates a Python object."""
    if not isinstance(table_input, str | os.PathLike):
        return label, [read_object(table_input, label, spec)]
    if not os.fspath(table_input):
        raise KinrecError(f"{label} needs a path, but that is empty.")
    source = table_input if isinstance(table_input, DatabaseSource) else DatabaseSource.parse(os.fspath(table_input))
    files = [read_source(source, spec)] if source else read_path(expand_path(table_input), spec)
    return files[0].location if len(files) == 1 else str(expand_path(table_input)), files


def read_table(table_input: TableInput, spec: ColumnSpec, label: str) -> Table:
    """Read and parse a table. One error lists all its problems. `label` is the location of a Python object."""
    return parse_table(*read_raw_tables(table_input, spec, label), spec)


def parse_table(location: str, files: list[RawTable], spec: ColumnSpec) -> Table:
    """Parse `files` as one table, with the roles that the first of them shows."""
    files[0] = first = replace(files[0], read_column=cache(files[0].read_column))
    errors: list[str] = []
    try:
        indices = assign_roles(first, spec, errors)
        header = {role: first.names[index] for role, index in indices.items()}
        errors = [f"{first.location}: {error}" for error in errors]
        rows = _concatenate_files(files[:1] if errors else files, indices, spec) if indices else pl.DataFrame()
    except READ_ERRORS as error:
        raise build_read_error(location, error) from error
    columns, time_scale = {}, None
    for role, name in header.items():
        distinct = DistinctValues.from_column(rows[role])
        try:
            if role == "timestamp":
                times, time_scale = parse_timestamps(distinct.values, spec.options.dates)
                if time_scale == "ordinal" and "date" in name.lower() and are_excel_dates(times):
                    times, time_scale = convert_excel_dates(times), "unix"
                columns[role] = distinct.expand_series(times).rechunk()
                is_unnamed = normalize_name(name) == "time" or not first.has_header
                if (
                    time_scale == "ordinal"
                    and is_unnamed
                    and not _are_sequence_numbers(rows, columns[role], name, spec)
                ):
                    raise CellError(times.is_not_null(), AMBIGUOUS_TIME_MESSAGE.format(name=name))
            else:
                for parsed_role, values in _parse_column(distinct.values, role, name, first, spec):
                    columns[parsed_role] = distinct.expand_series(values)
        except CellError as error:
            row = rows.filter(distinct.expand_series(error.args[0])).row(0, named=True)
            cell = f"row {row['row']}, column {repr(name) if first.has_header else name}: {row[role]!r:.60}"
            advice = "" if role in spec.schema.required else f" To ignore the column, set {format_option(role, '')}."
            errors.append(f"{files[row['file']].location}, {cell} {error.args[1]}{advice}")
    if errors:
        raise KinrecError(" ".join(errors))
    if (relation := columns.pop("relation", None)) is not None:
        columns["event"] = columns.get("event", relation).fill_null(relation)
        header.setdefault("event", header.get("weight") or header["rating"])
    pinned_roles = [role for role in indices if first.has_header and role != "timestamp"]
    candidates = {role: spec.find_candidates(role, first.names) or [[]] for role in pinned_roles}
    pinned = {role: header[role] for role, groups in candidates.items() if indices[role] not in groups[0]}
    pinned |= {"weight": header["weight"]} if "weight" in header and not first.has_header else {}
    notes = sum((Counter(file.notes) for file in files), Counter[str]())
    report = TableReport.from_table(replace(first, location=location), header, rows, spec)
    pinned = pinned if spec.schema is INTERACTION_SCHEMA else {}
    locations = [file.location for file in files]
    return Table(rows.with_columns(**columns), location, locations, header, notes, time_scale, report, pinned)


def _concatenate_files(files: list[RawTable], first_indices: dict[str, int], spec: ColumnSpec) -> pl.DataFrame:
    """Return each role's raw column, with `file`, an index into `files`, and `row`, the row number in that file."""
    names = {role: files[0].names[index] for role, index in first_indices.items()}
    spec, frames = replace(spec, options=replace(spec.options, columns={**spec.options.columns, **names})), []
    reduce_ids = DistinctValues.from_text if spec.encodes_text else DistinctValues.from_column
    for file_index, file in enumerate(files):
        errors: list[str] = []
        indices = first_indices if file.names == files[0].names else assign_roles(file, spec, errors)
        if errors:
            raise KinrecError(f"{file.location}: {' '.join(errors)}")
        if unshared := sorted(indices.keys() ^ first_indices.keys()):
            raise KinrecError(f"Of {files[0].location} and {file.location}, only one has a {unshared[0]} column.")
        columns = {role: file.read_column(indices[role]) for role in first_indices}
        if spec.encodes_text and "event" in columns:
            columns["event"] = encode_text(columns["event"])
        for role in columns.keys() & set(ID_ROLES):
            distinct, name = reduce_ids(columns[role]), file.names[indices[role]]
            columns[role] = distinct.expand_series(clean_ids(distinct.values, f"{file.location}, column {name!r}"))
        row_numbers = pl.int_range(1, pl.len() + 1, dtype=pl.UInt32) if file.row_numbers is None else file.row_numbers
        frames.append(pl.DataFrame(columns).with_columns(file=pl.lit(file_index, pl.UInt32), row=row_numbers))
    check_limit(sum(map(len, frames)), MAX_ROWS, files[0].location, "rows")
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    # A column whose type differs between files becomes a string column, unless all its types are integers.
    dtypes = {role: {frame.schema[role] for frame in frames} for role in first_indices}
    mixed = [
        role for role, types in dtypes.items() if len(types) > 1 and not all(dtype.is_integer() for dtype in types)
    ]
    return pl.concat((frame.cast(dict.fromkeys(mixed, pl.String)) for frame in frames), how="vertical_relaxed")


def _parse_column(
    column: pl.Series, role: str, name: str, table: RawTable, spec: ColumnSpec
) -> Iterator[tuple[str, pl.Series]]:
    if role in ID_ROLES or role == "title":
        column = column if table.separator is None else unescape_formulas(column.cast(pl.String))
        ids = check_ids(column, role, spec) if role != "title" and column.dtype == pl.String else column
        if len(ids) and not ids.count() and role in spec.schema.required and role != "title":
            raise KinrecError(f"{table.location}: the column {name!r} is empty.")
        yield role, ids
    elif role == "event":
        yield role, clean_text(column)
    elif role == "label" and re.fullmatch(STATUS_NAME, normalize_name(name)) and _has_words(column):
        # The row of a canceled order is not positive, but unlike a return it cancels no other row.
        statuses = (text := clean_text(column)).drop_nulls().unique()
        failures = [status for status in statuses if classify_type(status) >= Reason.SEEN_TYPE]
        is_failed = text.is_in(failures) & ~text.str.contains("(?i)partial")
        yield role, (~is_failed).fill_null(True).cast(pl.Float64)
    elif (role == "label" or spec.schema is LINK_SCHEMA) and (reason := _classify_flag(name)) >= Reason.SEEN_TYPE:
        # In a flag such as `disliked` or `returned`, false is the positive value.
        is_set = cast_numbers(clean_text(column)).fill_null(0) != 0
        yield role, 1 - is_set.cast(pl.Float64) * (2 if reason == Reason.NEGATIVE_TYPE else 1)
    elif spec.schema is LINK_SCHEMA and not column.dtype.is_numeric():  # Only the sign counts, and a word is a type.
        yield role, (numbers := cast_numbers(text := clean_text(column)))
        if (is_word := numbers.is_null() & text.str.contains(r"^\pL|^-$").fill_null(False)).any():
            yield "relation", text.set(~is_word, None)
    else:
        numbers = parse_numbers(column, spec.options.decimal, table.is_point_default)
        is_guess = role == "rating" and spec.schema is INTERACTION_SCHEMA and not is_explicit(role, name, spec)
        if is_guess and numbers.count() and (numbers > 1e7).all():
            raise CellError(numbers > 0, "is too large for a rating.")
        yield role, numbers


def _classify_flag(name: str) -> Reason:
    return classify_type(re.sub("^(is|was)|flag$", "", normalize_name(name)))


def _has_words(column: pl.Series) -> bool:
    return cast_numbers(text := clean_text(column)).count() < text.count()


def check_ids(ids: pl.Series, role: str, spec: ColumnSpec) -> pl.Series:
    """Return `ids` with null for the missing-value markers, except in an id list, where they are just unknown ids."""
    if not ids.str.contains(SUSPECT_ID).any() and (ids.str.len_bytes() <= MAX_ID_BYTES).all():
        return ids
    if (is_too_long := ids.str.len_bytes() > MAX_ID_BYTES).any():
        raise CellError(is_too_long, f"is longer than the {MAX_ID_BYTES:,} bytes that an id may have.")
    if role != "session" and (is_rounded := ids.str.contains(ROUNDED_ID)).any():
        raise CellError(is_rounded, "was rounded to a float, which merges different ids. Export the ids as text.")
    if spec.options.encoding and (is_garbled := ids.str.contains("\ufffd", literal=True)).any():
        raise CellError(is_garbled, f"is not valid {spec.options.encoding}. Set another --encoding.")
    if spec.schema.is_list or not (is_null := ids.is_in([*NULL_IDS, "NA"]).fill_null(False)).any():
        return ids
    if not ids.filter(~is_null).str.contains(r"^([1-9]\d*|0)(\.0)?$").all():
        # Among ids that are not numbers, R's missing value may be an id, and Python's the name of an item.
        is_null &= ~ids.is_in(["NA", "None"] if role == "item" else ["NA"]).fill_null(False)
    return clean_ids(ids.set(is_null, None), role)  # Without the markers, "7.0" may be in a column of whole floats.


def _are_sequence_numbers(rows: pl.DataFrame, numbers: pl.Series, name: str, spec: ColumnSpec) -> bool:
    """Numbers that are no dates are taken for times only if they increase. Otherwise they may be durations."""
    if "user" not in rows.columns or is_explicit("timestamp", name, spec):
        return True
    steps = rows.with_columns(timestamp=numbers).select(pl.col("timestamp").diff().over("user", "file")).to_series()
    return not (steps < 0).any() and (steps.count() > 0 or numbers.drop_nulls().is_sorted())
