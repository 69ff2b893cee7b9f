"""Parsing an attribute column into the data type of its kind."""

import polars as pl

from kinrec.data.attributes import ColumnType
from kinrec.data.formulas import unescape_formulas
from kinrec.data.ids import normalize_unicode
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.numbers import CellError, cast_numbers, clean_text, parse_numbers
from kinrec.data.readers.timestamps import are_excel_dates, convert_excel_dates, parse_timestamps

#: This fraction of a column's values may be invalid for its kind, or one of a few. They become missing values.
MAX_INVALID_FRACTION, MIN_VALUES_PER_INVALID = 0.1, 4
BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
BOOLEAN_WORDS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
#: What databases, data frames and spreadsheets write into a text file for a missing value.
NULL_MARKERS = (
    *("NULL", "null", "(null)", "\\N", "nan", "NaN", "<NA>", "N/A", "n/a", "(not set)", "inf", "-inf", "Inf", "-Inf"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"),
)
#: In order of precedence.
TAG_SEPARATORS = ("|", ";", ",")
#: A list as JSON, Python or PostgreSQL writes it, and one of its elements.
LIST_LITERAL = r"(?s)^(\[.*\]|\{[^:]*\})$"
LIST_ELEMENT = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,\[\]{}][^,\[\]{}]*"""
NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
#: Unix seconds of the years 1 and 9999.
MIN_DATE, MAX_DATE = -62_135_596_800, 253_402_300_799


def clean_cells(column: pl.Series, is_typed: bool) -> pl.Series:
    """Return `column` in a plain data type, with stripped strings, and null for every spelling of a missing value."""
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_float():
        return column.set(~column.is_finite().fill_null(True), None)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum, pl.Time, pl.Null):
        return column
    text = normalize_unicode(column.cast(pl.String)).str.strip_chars()
    if is_typed:
        return text.replace("", None)
    # Among codes of two letters, NA is a country or a region.
    markers = NULL_MARKERS if (text.str.len_bytes() == 2).all() else (*NULL_MARKERS, "NA")
    return unescape_formulas(text.set(text.is_in(markers).fill_null(False), None)).alias(column.name)


def is_mostly_true(mask: pl.Series) -> bool:
    """Return whether `mask` has at most as many false values as a column may have invalid ones."""
    return len(mask) - mask.sum() <= max(MAX_INVALID_FRACTION * len(mask), len(mask) >= MIN_VALUES_PER_INVALID)


def strip_currency(text: pl.Series) -> pl.Series:
    return text.str.replace(r"^(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP)\s*|\s*(?:\p{Sc}|USD|EUR|GBP)$", "")


def find_numbers(text: pl.Series) -> pl.Series:
    """Return whether each cell is a number, with either decimal mark. Words such as "yes" are none."""
    return cast_numbers(text).is_not_null() & text.str.contains(r"\d").fill_null(False)


def parse_values(
    column: pl.Series, column_type: ColumnType, options: ReadOptions, is_point_default: bool
) -> tuple[pl.Series, int]:
    """Return `column`, which `clean_cells` returned, in the data type of its kind, and the number of invalid values.

    Raises:
        CellError: If too many values are invalid.
    """
    match column_type.kind:
        case "category" | "text":
            return _format_strings(column), 0
        case "tags":
            return _parse_tags(column, column_type.separator), 0
        case "vector":
            return _parse_vectors(column, column_type.size), 0
        case "number" if column.dtype.is_numeric():
            return column.cast(pl.Float64), 0
        case "number":
            text = strip_currency(clean_text(column))
            is_unparsed = ~find_numbers(text)
            invalid_count = _count_invalid(text, is_unparsed, "a number")
            return parse_numbers(text.set(is_unparsed, None), options.decimal, is_point_default), invalid_count
        case "boolean":
            text = clean_text(_format_strings(column))
            flags = text.str.to_lowercase().replace_strict(BOOLEAN_WORDS, default=None, return_dtype=pl.Boolean)
            return flags, _count_invalid(text, flags.is_null(), "true or false")
        case "date":
            return _parse_dates(column, options)


def _count_invalid(column: pl.Series, is_unparsed: pl.Series, expected: str) -> int:
    is_invalid = column.is_not_null() & is_unparsed
    if not is_mostly_true(~is_invalid.filter(column.is_not_null())):
        raise CellError(is_invalid, f"is not {expected}.")
    return int(is_invalid.sum())


def _format_strings(column: pl.Series) -> pl.Series:
    """pandas converts integers with a missing value to floats, so 7.0 is the category 7."""
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
        raise CellError(column.is_not_null(), "is not a single value.")
    text = column.cast(pl.String)
    return text.str.strip_suffix(".0") if column.dtype.is_float() else text


def _parse_tags(column: pl.Series, separator: str | None) -> pl.Series:
    tag = pl.element().cast(pl.String).str.normalize("NFC").str.strip_chars()
    if not isinstance(column.dtype, pl.List | pl.Array):
        text = _format_strings(column)
        separator = separator or next(
            (mark for mark in TAG_SEPARATORS if text.str.contains(mark, literal=True).any()), "|"
        )
        column = text.str.split(separator)
        if (is_literal := text.str.contains(LIST_LITERAL).fill_null(False)).any():
            is_json = tag.str.contains(r'^"([^\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"$')
            unquoted = tag.str.replace(r"""(?s)^["'](.*)["']$""", "$1").str.replace_all(r"\\(.)", "$1")
            elements = pl.coalesce(pl.when(is_json).then(tag).str.json_path_match("$"), unquoted)
            column = text.str.extract_all(LIST_ELEMENT).list.eval(elements).zip_with(is_literal, column)
    lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
    tags = (
        lists.cast(pl.List(pl.String)).list.eval(tag).list.filter(pl.element() != "").list.unique(maintain_order=True)
    )
    return _set_null(tags, tags.list.len() == 0)


def _parse_vectors(column: pl.Series, size: int | None) -> pl.Series:
    lists = column.str.extract_all(f"{NUMBER}|(?i:nan|inf)") if column.dtype == pl.String else column
    if not isinstance(lists.dtype, pl.List | pl.Array):
        raise CellError(column.is_not_null(), "is not a list of numbers.")
    lists = (lists.arr.to_list() if isinstance(lists.dtype, pl.Array) else lists).cast(
        pl.List(pl.Float32), strict=False
    )
    is_finite = lists.list.eval(pl.element().is_finite().fill_null(False)).list.all()
    lists = _set_null(lists, ~is_finite | (lists.list.len() == 0))
    lengths = lists.list.len()
    size = size or int(lengths.drop_nulls().mode().max() or 1)  # type: ignore[arg-type]
    if (has_other_size := (lengths != size).fill_null(False)).any():
        raise CellError(has_other_size, f"is not a vector of {size} numbers, as the column's other values are.")
    return lists.list.to_array(size)


def _parse_dates(column: pl.Series, options: ReadOptions) -> tuple[pl.Series, int]:
    if column.dtype in (pl.Date, pl.Datetime):
        return column.dt.epoch("us").cast(pl.Datetime("us")), 0
    text = clean_text(_format_strings(column))
    text = _set_null(text, text.str.contains(r"^0+(-00-00.*)?$"))  # Placeholders of databases.
    is_unparsed = ~text.str.contains(r"\d").fill_null(False)
    invalid_count = _count_invalid(text, is_unparsed, "a date")
    seconds, scale = parse_timestamps(text.set(is_unparsed, None), options.dates)
    if scale == "ordinal" and are_excel_dates(seconds):
        seconds, scale = convert_excel_dates(seconds), "unix"
    if scale == "ordinal" or not seconds.is_between(MIN_DATE, MAX_DATE).all():
        raise CellError(seconds.is_not_null(), "is not a date or a Unix time.")
    return (seconds * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us")), invalid_count


def _set_null(column: pl.Series, mask: pl.Series) -> pl.Series:
    return pl.select(pl.when(~mask).then(column)).to_series().alias(column.name)
