"""Assigning roles to a table's columns, and checking each inferred role against the column's values."""

import re
from collections.abc import Iterator
from itertools import product

import polars as pl

from kinrec.data.feedback import Reason, classify_type
from kinrec.data.rating_scales import are_small_counts
from kinrec.data.readers.columns import GOODS, INTERACTION_SCHEMA, ColumnSpec, is_same_name, normalize_name
from kinrec.data.readers.numbers import cast_numbers, clean_text
from kinrec.data.readers.raw_table import RawTable

SAMPLE_SIZE, MAX_EVENT_TYPES = 10_000, 50
MONTH = "(?i:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
DATE = rf"^\d{{1,4}}([-/]\d\d?[-/]|\.\d\d?\.)\d{{1,4}}([ T]|$)|^(\d\d?[ -])?{MONTH}\w*[ -]\d+,? ?\d\d"
NUMERIC_TIME = r"^([89]|1\d)\d{8}(\d{3}){0,3}(\.\d+)?$|^1\.\d+e\+?1[58]$|^(19|20)\d\d[01]\d[0-3]\d$"
#: Other names of a time column, if its values are times. Dates that describe the user or the item are excluded.
TIME_NAME = (
    r"(?!.*(birth|releas|publi|sign|join|regist|first|expir|launch|updat|modif)).*(date|day|time|stamp|edat|edon)"
)
STATUS_NAME = "(order|financial|payment|transaction|purchase|booking|delivery)?status"
#: Less specific names of feedback columns, which have a role only if their values fit it: the role, the name pattern,
#: and whether the column counts in a table that has other feedback, where it may describe something else.
FEEDBACK_NAMES = (
    ("rating", rf"(reviews?|my|user|overall|num|item|{GOODS})?(rating|score|stars?)(value|given|\d+)?", True),
    ("event", "type|(activity|transaction|reaction|swipe|engagement)(type)?|interaction|verb", True),
    ("label", f"{STATUS_NAME}|(is|was)?(return|refund|cancell?|dislike|hate|skipp?|hidden)(e?d)?(flag)?", True),
    ("label", "(is|has|was|did|would)?(click|like|purchase|bought|convert|watch|recommend|upvote)(e?d)?(flag)?", False),
    (
        "label",
        "thumbs?(up)?|vote|feedback|reaction|sentiment|y|target|response|outcome|reward|interaction|value",
        False,
    ),
    ("event", "thumbs?|vote|feedback|sentiment|response|outcome", False),
    ("rating", "rate|vote|feedback|bewertung", False),
)
#: Words of the positive event types. A column named `type` without such words describes the item.
POSITIVE_TYPE = "(?i)purchas|buy|bought|order|sale|transaction|like|love|rat(e|ing)|share|comment|follow|favou?rite"
#: Columns that exports fill in every row, for use where the preferred id column is often empty.
FALLBACK_NAME = "userpseudoid|anonymousid|distinctid|lineitemname|(user|customer)?email"
#: Words for a user or an item in other languages. They mark a header, but assign no role.
FOREIGN_NAME = (
    "(id)?(kunden?|(be)?nutzer|artikel|produkt|cliente|usuario|producto|produit|utilisateur|用户|商品)(id|nr)?"
)


def format_option(role: str, name: str = "NAME") -> str:
    return f"--column {role}={name} (in Python, columns={{{role!r}: {name if name.isupper() else repr(name)}}})"


def is_explicit(role: str, name: str, spec: ColumnSpec) -> bool:
    return bool(spec.options.columns.get(role)) and is_same_name(spec.options.columns[role], name)


def assign_roles(table: RawTable, spec: ColumnSpec, errors: list[str]) -> dict[str, int]:
    """Return the index of each role's column, and append a message to `errors` for each role that is unclear."""
    indices: dict[str, int] = {}
    if not table.has_header:
        return _assign_by_position(table, spec, errors)
    for role in spec.roles:
        groups = [
            [index for index in group if index not in indices.values()]
            for group in spec.find_candidates(role, table.names)
        ]
        matches, *others = [group for group in groups if group] or [[]]
        if role == "timestamp" and not matches:
            named = (index for index, name in enumerate(table.names) if re.fullmatch(TIME_NAME, normalize_name(name)))
            matches = [index for index in named if index not in indices.values() and _has_times(_sample(table, index))][
                :1
            ]
        if len(matches) == 1 and not is_explicit(role, table.names[matches[0]], spec):
            matches = _check_name_match(table, spec, role, matches[0], [index for group in others for index in group])
        if len(matches) > 1 and role not in ("event", "session", "label"):
            names = " and ".join(repr(table.names[index]) for index in matches[:5])
            errors.append(f"the columns {names} could each be the {role}. Choose one with {format_option(role)}.")
        elif matches:
            indices[role] = matches[0]
        elif role in spec.schema.required:
            names = ", ".join(repr(name[:40]) for name in table.names[:30])
            errors.append(f"found no {role} column among {names}. Name it with {format_option(role)}.")
    if spec.schema is INTERACTION_SCHEMA:
        _assign_feedback_roles(table, spec, indices)
    return indices


def _assign_feedback_roles(table: RawTable, spec: ColumnSpec, indices: dict[str, int]) -> None:
    """Add to `indices` the unused columns that match FEEDBACK_NAMES."""
    for (role, pattern, is_additional), (index, name) in product(FEEDBACK_NAMES, enumerate(table.names)):
        if role in indices or role not in spec.roles or index in indices.values():
            continue
        is_allowed = is_additional or indices.keys().isdisjoint(("weight", "rating", "event", "label"))
        if is_allowed and re.fullmatch(pattern, normalize_name(name)) and _fits_role(table, index, role):
            indices[role] = index


def _fits_role(table: RawTable, index: int, role: str) -> bool:
    """Return whether the values of the column `index` can be those of the feedback role `role`."""
    values, name = _sample(table, index), normalize_name(table.names[index])
    numbers = cast_numbers(values)
    if role == "rating":  # An item's average rating has other fractions.
        return len(values) > 0 and bool(((numbers.abs() <= 10) & (numbers % 0.5 == 0)).fill_null(False).all())
    if role == "label" and not re.fullmatch(STATUS_NAME, name):
        return bool(numbers.is_in([-1.0, 0.0, 1.0]).fill_null(False).all()) and len(values) > 0
    if not 0 < values.n_unique() <= MAX_EVENT_TYPES or not values.str.contains(r"^\D{1,25}$").all():
        return False
    known_types = [value for value in values.unique() if classify_type(value) != Reason.DEFAULT]
    return name != "type" or (values.is_in(known_types) | values.str.contains(POSITIVE_TYPE)).sum() > len(values) / 2


def _check_name_match(table: RawTable, spec: ColumnSpec, role: str, index: int, others: list[int]) -> list[int]:
    """Return the columns that may have `role`, given that `index` has the best name and `others` have lesser ones."""
    names = [normalize_name(name) for name in table.names]
    if role == "event":
        return [index] if _sample(table, index).n_unique() <= MAX_EVENT_TYPES else []
    if role == "label":
        return [index] if cast_numbers(_sample(table, index)).is_in([-1.0, 0.0, 1.0]).fill_null(False).all() else []
    if spec.schema.is_list and names[index] == "id":  # It may number the rows of a table of requests.
        counts = [spec.count_known(_sample(table, column).to_list()) for column in range(len(names))]
        minimum = 1 if role == "user" else counts[index] + 1
        return [column for column, count in enumerate(counts) if column == index or count >= minimum]
    if names[index] == "itemid" and "productid" in names:  # In an order export, the former is the line item.
        return [index, names.index("productid")]
    if not others or role not in spec.schema.required or names[index] == role or spec.schema is not INTERACTION_SCHEMA:
        return [index]
    values, row_count = _sample(table, index), len(table.read_column(index)[:SAMPLE_SIZE])
    for other in others if len(values) < 0.95 * row_count else ():
        if len(_sample(table, other)) > len(values) and re.fullmatch(FALLBACK_NAME, names[other]):
            return [other]
    if len(values) < row_count / 2:
        return [index, *(other for other in others if len(_sample(table, other)) > 2 * len(values))]
    is_row_key = len(values) >= 10 and values.is_unique().all()
    return [
        index,
        *(other for other in others if is_row_key and 1 < _sample(table, other).n_unique() < len(values) / 2),
    ]


def _assign_by_position(table: RawTable, spec: ColumnSpec, errors: list[str]) -> dict[str, int]:
    """Each role has the column that the caller numbered, or else its default position."""
    required, width = spec.schema.required, len(table.names)
    indices = {role: index for role, index in spec.explicit_indices.items() if role in required or index < width}
    if width < len(required):
        errors.append(f"expected the columns {' and '.join(required)}, but found one column. Set --separator.")
    elif not all(0 <= index < width for index in indices.values()) or len(set(indices.values())) < len(indices):
        errors.append(f"it has {width} columns. Give each role another number from 1 to {width}.")
        return {}
    for position, default_role in enumerate(required + spec.schema.positional):
        free = [index for index in range(width) if index not in indices.values()]
        if default_role in required and default_role not in indices:
            if not free:
                errors.append(f"no column is left for the {default_role}.")
                return {}
            indices[default_role] = position if position in free else free[0]
        elif position in free and default_role in spec.roles and default_role not in spec.explicit_indices:
            is_inferred = spec.schema is INTERACTION_SCHEMA and (default_role == "rating" or "timestamp" in indices)
            role = _infer_role(_sample(table, position), spec) if is_inferred else default_role
            if role in spec.roles and role not in indices:
                indices[role] = position
    if required[-1] in ("item", "target") and not spec.schema.is_list and not spec.has_numbered_ids:
        errors.extend(_check_positional_ids(table, {role: indices[role] for role in required}))
    return indices


def _infer_role(values: pl.Series, spec: ColumnSpec) -> str:
    """Return the role of an unnamed column after the user and the item, or an empty string if it has none."""
    if _has_times(values):
        return "timestamp"
    if 2 * len(numbers := cast_numbers(values).drop_nulls()) <= len(values) > 0:
        return "event" if values.n_unique() <= MAX_EVENT_TYPES and values.str.contains(r"^[\pL_-]+$").all() else ""
    has_large_counts = (numbers.abs() > 10).sum() > (len(numbers) > 1) + len(numbers) // 100
    has_counts = has_large_counts or are_small_counts(numbers.to_numpy())
    return "weight" if has_counts and spec.options.min_rating is None else "rating"


def _check_positional_ids(table: RawTable, indices: dict[str, int]) -> Iterator[str]:
    samples = {role: _sample(table, index) for role, index in indices.items()}
    for role, values in samples.items():
        if len(values) > 2 and values.str.contains(rf"^\d\.\d$|{DATE}").all() and not values.str.ends_with(".0").all():
            problem = f"column {indices[role] + 1} has values such as {values[0]!r}, so it is not the {role}."
            yield f"{problem} Number the {role} with {format_option(role, 'NUMBER')}."
    if all(len(ids) and ids[:1].str.contains(r"^\pL\D*$")[0] and ids.is_unique()[0] for ids in samples.values()):
        for ids in samples.values():  # The first row's words never recur, whereas other ids recur or contain digits.
            is_outlier = (len(ids) > 2 and ids[1:].str.contains(r"\d").all()) or 5 * ids.is_unique().sum() < len(ids)
            if is_outlier or re.fullmatch(FOREIGN_NAME, normalize_name(ids[0])):
                names = " ".join(f"--column {role}={values[0]}" for role, values in samples.items())
                numbers = " ".join(f"--column {role}={index + 1}" for role, index in indices.items())
                yield f"the first row looks like a header. If it is one, set {names}; if it is data, set {numbers}."
                return


def _sample(table: RawTable, index: int) -> pl.Series:
    """Return the column's non-missing values in the first SAMPLE_SIZE rows, as strings."""
    column = table.read_column(index)[:SAMPLE_SIZE]
    is_scalar = not column.dtype.is_nested() and column.dtype not in (pl.Object, pl.Binary, pl.Duration)
    return clean_text(column).drop_nulls() if is_scalar else pl.Series(dtype=pl.String)


def _has_times(values: pl.Series) -> bool:
    return values.str.contains(f"{NUMERIC_TIME}|{DATE}").sum() > len(values) / 2
