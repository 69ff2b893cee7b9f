"""Reversible escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import polars as pl

# Anything after "="; and after "+", "-" or "@" a call, an operator or a link, a cell reference, or a difference.
# Leading apostrophes match too, so that escaping adds exactly one and unescaping removes exactly one.
FORMULA = r"(?s)^'*\s*(=|[+\-@].*[(|!=+*/^&<>]|[+-]\s*\$?[A-Za-z]{1,3}\$?\d+\s*$|[+-][\d. ]+(-[\d. ]+)+$)"
NUMBER = r"^'*[+-]?[\d.]+([eE][+-]?\d+)?$"


def needs_escaping(text: pl.Expr) -> pl.Expr:
    return text.str.contains(FORMULA) & ~text.str.contains(NUMBER)


def escape_formulas(text: pl.Expr) -> pl.Expr:
    """Prefix each formula with an apostrophe, which makes a spreadsheet treat it as text."""
    return pl.when(needs_escaping(text)).then("'" + text).otherwise(text).name.keep()


def unescape_formulas(column: pl.Series) -> pl.Series:
    """Invert `escape_formulas`."""
    if not column.str.starts_with("'").any():
        return column
    text = pl.first()
    return column.to_frame().select(pl.when(needs_escaping(text)).then(text.str.strip_prefix("'")).otherwise(text))[
        :, 0
    ]
