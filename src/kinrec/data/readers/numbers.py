"""Parsing weights, ratings and labels, with either decimal mark."""

import polars as pl

from kinrec.data.read_options import DecimalMark

MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", "")
BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "like", "liked", "positive", "up", "👍"), "1")
BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "dislike", "disliked", "negative", "down", "👎"), "0")
#: For each decimal mark, the patterns of the mark and of the thousands separators.
MARK_PATTERNS: dict[DecimalMark, tuple[str, str]] = {"point": (r"\.", r"[,'’\s]"), "comma": (",", r"[.'’\s]")}


class CellError(Exception):
    """Raised with a mask of a column's invalid cells and a description. `read_table` adds the location."""


def clean_text(column: pl.Series) -> pl.Series:
    """Return stripped strings, with ASCII for full-width characters, and null for the usual missing-value markers."""
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise CellError(pl.repeat(True, len(column), eager=True), f"has the unsupported type {column.dtype}.")
    text = column.cast(pl.String)
    text = (text if text.str.len_bytes().equals(text.str.len_chars()) else text.str.normalize("NFKC")).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(MISSING_VALUES).fill_null(False), None)


def parse_numbers(column: pl.Series, decimal: DecimalMark | None, is_point_default: bool) -> pl.Series:
    """Return Float64 values, or null for missing ones. Without `is_point_default`, 1.500 is as ambiguous as 1,500."""
    numbers = column.cast(pl.Float64) if column.dtype.is_numeric() or column.dtype == pl.Boolean else None
    if numbers is None and column.dtype == pl.String and decimal != "comma" and (decimal or is_point_default):
        numbers = column.cast(pl.Float64, strict=False)
    if numbers is None or numbers.count() < column.count():
        column = clean_text(column)
        numbers = _resolve_decimal_mark(column, decimal, is_point_default)
    if (is_invalid := column.is_not_null() & ~(numbers.is_nan() | (numbers.abs() < 1e30)).fill_null(False)).any():
        raise CellError(is_invalid, "is not a number below 1e30, written like 1500 or 1.5.")
    return numbers.fill_nan(None)


def cast_numbers(text: pl.Series, decimal: DecimalMark | None = None) -> pl.Series:
    """Return the value of each cell of `text` with this decimal mark, or with either, or null if it has none."""
    if decimal is None:
        return cast_numbers(text, "point").fill_null(cast_numbers(text, "comma"))
    (mark, thousands), cells = MARK_PATTERNS[decimal], text.drop_nulls().unique()
    numbers = cells.str.to_lowercase().replace(BOOLEANS).str.replace(r"^(?:−(.+)|\((.+)\)|(.+)-)$", "-$1$2$3")
    is_valid = numbers.str.contains(rf"^[+-]?([1-9]\d?\d?({thousands}\d\d\d)+|\d*)({mark}\d*)?(e[+-]?\d+)?$")
    numbers = numbers.set(~is_valid, None).str.replace_all(thousands, "").str.replace(mark, ".")
    return text.replace_strict(cells, numbers.cast(pl.Float64, strict=False), default=None, return_dtype=pl.Float64)


def _resolve_decimal_mark(text: pl.Series, decimal: DecimalMark | None, is_point_default: bool) -> pl.Series:
    """A column has one decimal mark, and most columns show which. `decimal` applies to the others."""
    by_point, by_comma = cast_numbers(text, "point"), cast_numbers(text, "comma")
    needs_point, needs_comma = by_point.is_not_null() & by_comma.is_null(), by_comma.is_not_null() & by_point.is_null()
    if needs_point.any() and needs_comma.any():
        raise CellError(needs_point, f"has a decimal point, but {text.filter(needs_comma)[0]!r} has a decimal comma.")
    if needs_point.any() or needs_comma.any():
        return by_point if needs_point.any() else by_comma
    is_ambiguous = by_point != by_comma
    if decimal is None and is_ambiguous.any() and (not is_point_default or text.str.contains(",").any()):
        advice = "Set --decimal point or --decimal comma (in Python, decimal=)."
        raise CellError(is_ambiguous, f"has either a decimal mark or a thousands separator. {advice}")
    return by_comma if decimal == "comma" else by_point
