"""Finding users and items by id or name, and reading their attributes.

There is no index to build or to hold: ids are sorted, and names are scanned.
"""

import json
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl

from kinrec.api.queries.context import QueryContext
from kinrec.api.recommender import Recommender
from kinrec.data.attributes import AttributeTable
from kinrec.data.ids import UNKNOWN_INDEX, Vocabulary, clean_ids
from kinrec.data.interactions import SOCIAL_GRAPH_INDEX
from kinrec.data.readers.columns import normalize_name

#: Patterns for normalized column names. The first group of which a user table has any column gives the name.
USER_NAME_PATTERNS = (
    ("(full|display|customer)?name",),
    ("(first|given)name", "(last|family|sur)name"),
    ("(user|nick|screen)name|login|handle",),
    ("email(address)?",),
)
#: A scan stops after the first block of this many rows that completes the results.
SCAN_BLOCK_ROWS = 500_000
#: Latin, Greek and Cyrillic letters with accents.
ACCENTED_CODE_POINTS = (*range(0xC0, 0x500), *range(0x1E00, 0x1F00))

#: JSON-compatible `user, name, interaction_count, attributes`, or `domain, item, title, attributes`.
Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class NamedIds:
    """The users of a model, or its items of one domain."""

    context: QueryContext
    #: A domain index, or SOCIAL_GRAPH_INDEX for users.
    relation: int
    vocabulary: Vocabulary
    #: Aligned with `vocabulary`, as is `attributes`. A name is the values of these columns, joined by spaces.
    name_columns: Sequence[pl.Series]
    attributes: AttributeTable | None

    @classmethod
    def from_users(cls, model: Recommender) -> Self:
        table = model.snapshot.attributes.users
        name_columns = [] if table is None else _find_name_columns(table)
        return cls(model._context, SOCIAL_GRAPH_INDEX, model.snapshot.users, name_columns, table)

    @classmethod
    def from_items(cls, model: Recommender, domain: str) -> Self:
        context, snapshot = model._context, model.snapshot
        [index] = context.get_domain_indices(domain)
        titles = [context.titles[index]] if context.titles and context.titles[index].count() else []
        return cls(context, index, snapshot.items[domain], titles, snapshot.attributes.items.get(index))

    def find_records(self, ids: Sequence[str | int]) -> list[Record | None]:
        """Return the record of each of `ids`, or None for an unknown id."""
        indices = self._find_indices(ids)
        records = iter(self._build_records([index for index in indices if index != UNKNOWN_INDEX]))
        return [None if index == UNKNOWN_INDEX else next(records) for index in indices]

    def search_records(self, text: str, k: int) -> list[Record]:
        """Return at most `k` matches: the id `text`, then names with all its words, then ids that start with it.

        Without names, the words are matched in the ids. A blank `text` gives a sample that spans the ids.
        """
        id_count, hidden_count = len(self.vocabulary), len(self.context.hidden_indices.get(self.relation, ()))
        if text := text.strip():
            matches = self._match_text(text, k + hidden_count)
        else:
            matches = [number * id_count // k for number in range(k if id_count else 0)]
        indices = np.array(list(dict.fromkeys(matches)), int)
        return self._build_records(indices[self.context.get_visible_mask(self.relation, indices)][:k].tolist())

    def _match_text(self, text: str, k: int) -> list[int]:
        ids, start = self.vocabulary.text, bisect_left(self.vocabulary.text, text)
        columns = self.name_columns or ([] if self.vocabulary.has_integer_ids else [ids])
        is_user_number = self.relation == SOCIAL_GRAPH_INDEX and self.vocabulary.has_integer_ids and text.isdigit()
        return [
            *(index for index in self._find_indices([text]) if index != UNKNOWN_INDEX),
            *([] if is_user_number else _match_words(columns, text, k)),
            *(index for index, other in enumerate(ids[start : start + k], start) if other.startswith(text)),
        ]

    def _find_indices(self, ids: Sequence[str | int]) -> list[int]:
        text = clean_ids(pl.Series(list(map(str, ids)), dtype=pl.String), "ids")
        return list(map(int, self.vocabulary.find_indices(text)))

    def _build_records(self, indices: list[int]) -> list[Record]:
        records, matrices = list[Record](), self.context.snapshot.interactions.domains
        for index, attributes in zip(indices, self._get_attributes(indices), strict=True):
            id_ = self.vocabulary.ids[index]
            name = " ".join(filter(None, (column[index] for column in self.name_columns))) or None
            if self.relation == SOCIAL_GRAPH_INDEX:
                count = sum(int(matrix.indptr[index + 1] - matrix.indptr[index]) for matrix in matrices)
                record = {"user": id_, "name": name, "interaction_count": count}
            else:
                record = {"domain": self.context.domains[self.relation], "item": id_, "title": name}
            records.append(record | {"attributes": attributes})
        return records

    def _get_attributes(self, indices: list[int]) -> list[dict[str, Any]]:
        """Vectors and missing values are left out."""
        table = self.attributes
        if table is None or not (names := [name for name, kind in table.kinds.items() if kind != "vector"]):
            return [{} for _ in indices]
        rows = json.loads(pl.DataFrame([table.frame[name].gather(indices) for name in names]).write_json())
        return [{name: value for name, value in row.items() if value is not None} for row in rows]


def _find_name_columns(table: AttributeTable) -> list[pl.Series]:
    names = [name for name, kind in table.kinds.items() if kind in ("text", "category")]
    for patterns in USER_NAME_PATTERNS:
        if matches := [name for pattern in patterns for name in names if re.fullmatch(pattern, normalize_name(name))]:
            return [table.frame[name] for name in matches[: len(patterns)]]
    return []


def _match_words(columns: Sequence[pl.Series], text: str, k: int) -> list[int]:
    """Return at most `k` rows in which each word of `text` is part of some column.

    Rows in which the longest word of `text` starts a word come first, and then shorter rows.
    """
    if not columns:
        return []
    frame, matches = pl.DataFrame({str(number): column for number, column in enumerate(columns)}), list[int]()
    names, words = pl.col(frame.columns), sorted(text.split(), key=len, reverse=True)
    starts_word = pl.any_horizontal(names.str.contains(f"(^| ){_build_pattern(words[0])}"))
    sort_keys = [~starts_word, pl.sum_horizontal(names.str.len_bytes()), pl.col("index")]
    for start in range(0, len(frame), SCAN_BLOCK_ROWS):
        rows = frame.slice(start, SCAN_BLOCK_ROWS).with_row_index(offset=start)
        for word in words:  # The longest word usually leaves the fewest rows for the others.
            rows = rows.filter(pl.any_horizontal(names.str.contains(_build_pattern(word))))
        matches += rows.bottom_k(k, by=sort_keys)["index"].to_list()
        if len(matches) >= k:
            break
    return matches[:k]


def _build_pattern(word: str) -> str:
    """Return a regular expression that matches `word` in any case, and its plain letters also with accents."""
    variants, characters = _get_accented_variants(), unicodedata.normalize("NFC", word)
    return "(?i)" + "".join(f"[{pl.escape_regex(char)}{variants.get(char.lower(), '')}]" for char in characters)


@cache
def _get_accented_variants() -> dict[str, str]:
    variants = defaultdict[str, str](str)
    for character in map(chr, ACCENTED_CODE_POINTS):
        if len(decomposed := unicodedata.normalize("NFD", character)) > 1:
            variants[decomposed[0].lower()] += character
    return dict(variants)
