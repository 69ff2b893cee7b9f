"""Parsing and validating the values of `max_per`, `boost`, `diversity` and `offset`."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

from kinrec.utils.errors import KinrecError

Number = TypeVar("Number", int, float)
#: A mapping, or one or several strings KEY=NUMBER.
Assignments: TypeAlias = Mapping[str, Number] | str | Sequence[str]

MAX_ASSIGNMENTS = 16
MAX_BOOST_FACTOR = 1e12
MAX_CAP = 2**31 - 1


def parse_caps(max_per: Assignments[int] | None) -> dict[str, int]:
    """Return the cap of each column. Of several for one column, the lowest applies."""
    caps: dict[str, int] = {}
    for column, cap in _parse_assignments("max_per", max_per, "COLUMN=N", int):
        if not isinstance(cap, Integral) or cap < 1:
            message = f"max_per must be a positive integer for {column!r}, got {cap!r}."
            raise KinrecError(message).with_argument("max_per")
        caps[column] = min(int(cap), caps.get(column, MAX_CAP))
    return caps


def parse_boosts(boost: Assignments[float] | None) -> list[tuple[str, float]]:
    boosts = _parse_assignments("boost", boost, "EXPRESSION=FACTOR", float)
    for expression, factor in boosts:
        if not isinstance(factor, Real) or not 1 / MAX_BOOST_FACTOR <= float(factor) <= MAX_BOOST_FACTOR:
            raise KinrecError(
                f"The boost factor of {expression[:200]!r} must be from 1e-12 to 1e12, got {factor!r}. "
                "A factor below 1 demotes items, and where removes them."
            ).with_argument("boost")
    return [(expression, float(factor)) for expression, factor in boosts]


def check_diversity(diversity: object) -> None:
    if not isinstance(diversity, Real) or not 0 <= float(diversity) <= 1:
        raise KinrecError(f"diversity must be a number from 0 to 1, got {diversity!r}.").with_argument("diversity")


def check_offset(offset: object) -> None:
    if not isinstance(offset, Integral) or offset < 0:
        raise KinrecError(f"offset must be an integer of at least 0, got {offset!r}.").with_argument("offset")


def _parse_assignments(
    name: str, value: object, expected_form: str, parse_number: Callable[[str], Any]
) -> list[tuple[str, Any]]:
    """Return pairs of key and number. A string is split at its last "=", since an expression can contain others."""
    if value is None:
        return []
    if isinstance(value, Mapping):
        pairs = [(str(key), number) for key, number in value.items()]
    else:
        pairs = []
        for text in value if isinstance(value, list | tuple) else [value]:
            key, _, number = str(text).rpartition("=")
            try:
                pairs.append((key.strip(), parse_number(number if key.strip() else "")))
            except ValueError:
                message = f"{name} must have the form {expected_form}, got {str(text)[:200]!r}."
                raise KinrecError(message).with_argument(name) from None
    if len(pairs) > MAX_ASSIGNMENTS:
        raise KinrecError(f"{name} has {len(pairs):,} entries, but the limit is {MAX_ASSIGNMENTS}.").with_argument(name)
    return pairs
