"""Splitting attribute values into tokens. Each tokenizer maps a column to one list of strings per row."""

from collections.abc import Callable

import polars as pl

#: Only the start of a long text is read.
MAX_TEXT_LENGTH = 5000
#: Words are truncated to this length, which merges most inflected forms without a stemmer for each language.
MAX_WORD_LENGTH = 7
#: Scripts that are written without spaces. Their tokens are overlapping pairs of characters.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
PATH_SEPARATORS, MAX_PATH_DEPTH = "./>|:", 3


def tokenize_values(column: pl.Series) -> pl.Series:
    """A category or a boolean is one token, and each tag of a list is one."""
    if isinstance(column.dtype, pl.List):
        return column.cast(pl.List(pl.String))
    return column.cast(pl.String).to_frame().select(pl.concat_list(pl.first())).to_series()


def tokenize_ancestors(column: pl.Series) -> pl.Series:
    """Return the proper prefixes of a path, as `tv` for `tv.oled`, or of a numeric code, as 10 and 1005 for 100510."""
    value, part = pl.first().cast(pl.String), f"[^{PATH_SEPARATORS}]+[{PATH_SEPARATORS}]+"
    paths = [value.str.extract(f"^((?:{part}){{{depth}}})") for depth in range(1, MAX_PATH_DEPTH + 1)]
    codes = [value.str.extract(rf"^(\d+)\d{{{suffix_length}}}$") for suffix_length in (2, 4)]
    return column.to_frame().select(pl.concat_list(*paths, *codes)).to_series()


def tokenize_text(column: pl.Series) -> pl.Series:
    """Return the words of each text, in lower case and without accents."""
    text = column.cast(pl.String).str.head(MAX_TEXT_LENGTH).str.normalize("NFKD").str.to_lowercase()
    text = text.str.replace_all("[\u0300-\u036f]", "").str.normalize("NFC")
    words = pl.first().str.extract_all(rf"[\w--[{UNSPACED_SCRIPTS}]]+")
    pair = f"[{UNSPACED_SCRIPTS}]{{1,2}}"
    shifted_runs = pl.first().str.replace_all(f"[{UNSPACED_SCRIPTS}]([{UNSPACED_SCRIPTS}]*)", " ${1}")
    tokens = pl.concat_list(
        words.list.eval(pl.element().str.head(MAX_WORD_LENGTH)),
        pl.first().str.extract_all(pair),
        shifted_runs.str.extract_all(pair),
    )
    return text.to_frame().select(tokens).to_series()


#: A model file stores a tokenizer's name, so its output must not change.
TOKENIZERS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "values": tokenize_values,
    "ancestors": tokenize_ancestors,
    "text": tokenize_text,
}
