"""The options that control how input tables are parsed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, get_args

from kinrec.data.attributes import AttributeKind
from kinrec.utils.errors import KinrecError, build_unknown_name_error

DateOrder: TypeAlias = Literal["day-first", "month-first", "year-first"]
DecimalMark: TypeAlias = Literal["point", "comma"]

#: The roles that `columns` can assign.
ROLES = (
    *("user", "item", "domain", "weight", "rating", "timestamp", "event", "session", "label"),
    *("source", "target", "title", "published"),
)
#: The kind with which `attribute` drops a column.
IGNORED_KIND = "ignore"
#: Separators that are awkward to type in a shell.
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class ParseOptions(TypedDict, total=False):
    """The options of `kinrec.load` that describe a table's format."""

    columns: Mapping[str, str] | None
    dates: DateOrder | None
    decimal: DecimalMark | None
    encoding: str | None
    separator: str | None


class StoredOptions(ParseOptions, total=False):
    """The options of `kinrec.load` that `ReadOptions` holds."""

    min_rating: float | None
    undirected: bool
    attribute: Mapping[str, str] | None


class LoadOptions(StoredOptions, total=False):
    #: Tables, as for the events.
    items: Any
    user_features: Any
    event: Mapping[str, float] | None
    seen_event: str | Iterable[str] | None


@dataclass(frozen=True)
class ReadOptions:
    """The validated options of `kinrec.load`. A model stores them and parses later tables with them."""

    columns: Mapping[str, str] = field(default_factory=dict)
    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    min_rating: float | None = None
    undirected: bool = False
    encoding: str | None = None
    separator: str | None = None
    #: The kind of each attribute column whose kind is not inferred.
    attribute: Mapping[str, str] = field(default_factory=dict)

    def with_options(self, **options: Unpack[StoredOptions]) -> Self:
        """Return a copy with `options` validated and applied. An option that is None keeps its current value."""
        columns = {role: str(name) for role, name in (options.pop("columns", None) or {}).items()}
        for role in columns.keys() - set(ROLES):
            raise build_unknown_name_error("column role", role, ROLES)
        for description, value, choices in (
            ("date order", options.get("dates"), get_args(DateOrder)),
            ("decimal mark", options.get("decimal"), get_args(DecimalMark)),
        ):
            if value not in (None, *choices):
                raise build_unknown_name_error(description, str(value), choices)
        if (kinds := options.get("attribute")) is not None:
            options["attribute"] = _check_attribute_kinds(kinds)
        if (min_rating := options.get("min_rating")) is not None:
            if not (isinstance(min_rating, Real) and math.isfinite(min_rating)):
                raise KinrecError(f"min_rating must be a finite number, got {min_rating!r}.")
            options["min_rating"] = float(min_rating)
        if (encoding := options.get("encoding")) is not None:
            _check_encoding(encoding)
        if (separator := options.get("separator")) is not None:
            if not isinstance(separator, str) or not separator or set(separator) & set('"\r\n'):
                raise KinrecError(f"separator must be text without quotes or line breaks, got {separator!r}.")
            options["separator"] = SEPARATOR_NAMES.get(separator, separator)
        overrides = {name: value for name, value in options.items() if value is not None}
        return replace(self, columns={**self.columns, **columns}, **overrides)  # type: ignore[arg-type]


def _check_attribute_kinds(kinds: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(kinds, Mapping):
        raise KinrecError(f"attribute must map column names to kinds, as in {{'size': 'category'}}, got {kinds!r}.")
    choices = (*get_args(AttributeKind), IGNORED_KIND)
    for kind in kinds.values():
        if kind not in choices:
            raise build_unknown_name_error("attribute kind", str(kind), choices)
    return {str(name): kind for name, kind in kinds.items()}


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise KinrecError(f"encoding must name a text encoding, such as utf-8 or cp1252, got {encoding!r}.") from None
