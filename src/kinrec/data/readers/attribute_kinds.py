"""Inferring the kind of an attribute column from its data type, its name and its values."""

import re

import polars as pl

from kinrec.data.attributes import AttributeKind, ColumnType
from kinrec.data.readers.attribute_values import (
    BOOLEAN_WORDS,
    LIST_LITERAL,
    NUMBER,
    TAG_SEPARATORS,
    find_numbers,
    is_mostly_true,
    strip_currency,
)
from kinrec.data.readers.numbers import clean_text
from kinrec.data.readers.roles import DATE, NUMERIC_TIME
from kinrec.data.readers.timestamps import are_excel_dates

SAMPLE_SIZE = 2000
#: The following patterns match the words of a column name, in lower case and separated by spaces.
CODE_NAME = re.compile(
    r"\b(id|code|key|sku|isbn|ean|upc|gtin|zip|postcode|(sub)?cat(egory)?|class|group|type|region|brand|department|aisle"
    r"|genre|segment|country|gender|occupation|store|seller|vendor|supplier|author|artist|colou?r|status)( ?\d)?$"
    r"|^(zip|post|postal|bar)code$|^(category|brand|store|seller|author|artist|group|type|parent)id$"
)
QUANTITY_NAME = re.compile(r"\b(price|cost|amount|year|age|count|quantity|stock|rating|duration|weight|length)\b")
FLAG_NAME = re.compile(r"^(is|has|in|on|can) |^(instock|available|active|enabled|visible|adult|featured|published)$")
TIME_NAME = re.compile(r"\b(date|time|timestamp|published|released|created|updated|expires)\b|\w+ed (at|on)$| from$")
TEXT_NAME = re.compile(
    r"^((item|product|movie|book|article|track|song|display|short|long|full) )?"
    r"(title|name|description|text|summary|body|content|abstract|overview|plot|synopsis|headline|bio)$"
)
TAGS_NAME = re.compile(r"\b(tags|genres|categories|keywords|labels|topics|authors|actors|cast|interests|token seq)$")
#: A leading zero or more digits than a float holds mark a code.
CODE = r"^\+?0\d+$|^\d{16,}$"
VECTOR_LITERAL = rf"^[\[({{]?\s*{NUMBER}([\s,;|]+{NUMBER})+\s*[\])}}]?$"
#: In scripts without spaces, two characters count as one word.
WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2}|\S+?(\s|$)"
#: Text has at least this many words on average, or twice as many if its values recur.
MIN_TEXT_WORDS = 3.5
MAX_TAG_WORDS = 3
#: The fraction of the values that contain a separator, above which a column without a telling name can hold tags.
MIN_DELIMITED_FRACTIONS = {"|": 0.02, ";": 0.1, ",": 0.3}


def infer_column_type(column: pl.Series, is_typed: bool) -> ColumnType | None:
    """Return the type of `column`, which `clean_cells` returned, or None if no kind can hold its values.

    `is_typed` is False for a text file or a workbook, in which numbers are strings too.
    """
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).casefold()))
    values, dtype = column.drop_nulls(), column.dtype
    if len(values) > SAMPLE_SIZE:
        # A single code shows that a column of digits does not hold numbers.
        codes = values.filter(values.str.contains(rf"{CODE}|^\pL")).head(1) if dtype == pl.String else values.clear()
        values = pl.concat([values.gather_every(len(values) // SAMPLE_SIZE), codes])
    if isinstance(dtype, pl.List | pl.Array):
        if dtype.inner.is_nested() or dtype.inner in (pl.Binary, pl.Object):
            return None
        is_vector = dtype.inner.is_float() or (isinstance(dtype, pl.Array) and dtype.inner.is_numeric())
        return ColumnType("vector" if is_vector and not TAGS_NAME.search(words) else "tags")
    if dtype == pl.Boolean:
        return ColumnType("boolean")
    if dtype in (pl.Date, pl.Datetime):
        return ColumnType("date")
    if dtype.is_numeric():
        return ColumnType(_infer_numeric_kind(values.cast(pl.String).str.replace(r"\.0+$", ""), words, False))
    return _infer_string_type(values, words, is_typed) if dtype == pl.String else None


def _infer_numeric_kind(numbers: pl.Series, words: str, is_typed_text: bool) -> AttributeKind:
    if FLAG_NAME.search(words) and numbers.is_in(["0", "1"]).all():
        return "boolean"
    if TIME_NAME.search(words) and len(times := numbers.filter(numbers != "0")):
        is_excel_date = "time" not in words and are_excel_dates(times.cast(pl.Float64, strict=False).fill_null(0))
        if is_excel_date or times.str.contains(NUMERIC_TIME).all():
            return "date"
    if not numbers.str.contains(r"^[+-]?\d+$").all() or (QUANTITY_NAME.search(words) and not CODE_NAME.search(words)):
        return "number"
    return "category" if is_typed_text or CODE_NAME.search(words) or numbers.str.contains(CODE).any() else "number"


def _infer_string_type(values: pl.Series, words: str, is_typed: bool) -> ColumnType:
    if TEXT_NAME.search(words) or values.is_empty():
        return ColumnType("text" if TEXT_NAME.search(words) else "category")
    if (kind := _infer_scalar_kind(clean_text(values).drop_nulls(), words, is_typed)) is not None:
        return ColumnType(kind)
    if values.str.contains(VECTOR_LITERAL).all() and is_mostly_true(values.str.contains(".", literal=True)):
        return ColumnType("vector")
    if is_mostly_true(values.str.contains(LIST_LITERAL)):
        return ColumnType("tags")
    if (separator := _find_tag_separator(values, words)) or TAGS_NAME.search(words):
        return ColumnType("tags", separator)
    min_word_count = MIN_TEXT_WORDS * (1 if values.n_unique() > len(values) / 2 else 2)
    is_text = _count_words(values) >= min_word_count and not CODE_NAME.search(words)
    return ColumnType("text" if is_text else "category")


def _infer_scalar_kind(values: pl.Series, words: str, is_typed: bool) -> AttributeKind | None:
    """Return the kind of strings that spell booleans, dates or numbers, or None for any others."""
    if values.is_empty():
        return None
    lower_values = values.str.to_lowercase()
    is_word = lower_values.is_in(list(BOOLEAN_WORDS)) & ~lower_values.is_in(["0", "1"])
    # A column of only F or only N may be a gender or a size.
    if is_word.all() and (FLAG_NAME.search(words) or values.n_unique() > 1 or len(values[0]) > 1):
        return "boolean"
    if is_mostly_true(values.str.contains(DATE)):
        return "date"
    numbers = strip_currency(values)
    is_number = find_numbers(numbers)
    # Sizes such as 40, 42 and XL are categories, whereas a price may have a few placeholders.
    if is_number.all() or (is_mostly_true(is_number) and QUANTITY_NAME.search(words)):
        if TAGS_NAME.search(words):
            return None
        has_currency = not numbers.equals(values)
        return "number" if has_currency else _infer_numeric_kind(numbers.filter(is_number), words, is_typed)
    return None


def _find_tag_separator(values: pl.Series, words: str) -> str | None:
    """Tags are short and recur, unlike the clauses of a sentence."""
    if words.endswith("token seq"):  # RecBole's lists.
        return " "
    for separator in TAG_SEPARATORS:
        if not (delimited_count := values.str.contains(separator, literal=True).sum()):
            continue
        tags = values.str.split(separator).explode().str.strip_chars()
        is_frequent = delimited_count >= MIN_DELIMITED_FRACTIONS[separator] * len(values)
        is_recurring = separator == "|" or tags.n_unique() < min(len(tags) / 2, 1.5 * values.n_unique())
        if TAGS_NAME.search(words) or (is_frequent and is_recurring and _count_words(tags) <= MAX_TAG_WORDS):
            return separator
    return None


def _count_words(values: pl.Series) -> float:
    """Return the mean number of words."""
    return int(values.str.count_matches(WORD).sum()) / len(values)
