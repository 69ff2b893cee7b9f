"""Evaluating the expressions of `where`, `boost` and the standing rule on the items' attributes."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import polars as pl

from kinrec.api.queries.sql import parse_condition
from kinrec.data.attributes import Attributes
from kinrec.data.ids import Vocabulary
from kinrec.utils.arrays import BoolArray
from kinrec.utils.errors import KinrecError, attach_argument_name

MAX_CACHED_EXPRESSIONS = 64
#: A cached mask expires after at most this many seconds, because an expression can call NOW().
CACHE_SECONDS = 60


@dataclass(frozen=True, eq=False)
class ItemExpressions:
    items: Mapping[str, Vocabulary]
    attributes: Attributes

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle without the caches."""
        return type(self), (self.items, self.attributes)

    @cached_property
    def frames(self) -> list[pl.DataFrame]:
        """Per domain, `item`, `domain` and the attributes. A column that only other domains have is null."""
        frames = []
        for domain, (name, ids) in enumerate(self.items.items()):
            table = self.attributes.items.get(domain)
            columns = {"item": ids.text, "domain": pl.Series([name]).new_from_index(0, len(ids))}
            frames.append(pl.DataFrame(columns | (table.frame.to_dict() if table is not None else {})))
        schema = {name: dtype for frame in frames for name, dtype in frame.schema.items()}
        return [
            frame.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in schema.items() if name not in frame)
            for frame in frames
        ]

    def get_mask(self, expression: str, domain: int) -> BoolArray:
        """Return whether each item meets `expression`, with shape (items,). Null does not. Do not modify the result."""
        if not isinstance(expression, str) or not expression.strip():
            raise KinrecError(f"Expected a SQL expression such as \"category = 'tv'\", got {expression!r}.")
        return self._get_domain_masks(expression, int(time.time() // CACHE_SECONDS))(domain)

    @cached_property
    def _get_domain_masks(self) -> Callable[[str, int], Callable[[int], BoolArray]]:
        """A cache by expression and period, of caches by domain, so that no domain evicts another's mask."""

        @lru_cache(MAX_CACHED_EXPRESSIONS)
        def create_domain_cache(expression: str, _period: int) -> Callable[[int], BoolArray]:
            return lru_cache(None)(lambda domain: _evaluate_condition(expression, self.frames[domain]))

        return create_domain_cache


def check_expression(expression: str, items: Mapping[str, Vocabulary], attributes: Attributes) -> None:
    """Raise KinrecError unless `expression` is a valid standing rule, which at least one item meets."""
    expressions = ItemExpressions(items, attributes)
    with attach_argument_name("where"):
        if not sum(expressions.get_mask(expression, domain).sum() for domain in range(len(items))):
            raise KinrecError(f"No item meets {expression!r}, so every list would be empty.")


def _evaluate_condition(text: str, frame: pl.DataFrame) -> BoolArray:
    condition, quoted_text = None, repr(text[:200])
    try:
        condition = parse_condition(text, frame.schema)
        result = frame.select(condition).to_series()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, UnicodeError) as error:
        if condition is None and isinstance(error, pl.exceptions.SQLInterfaceError):
            raise KinrecError(f"{quoted_text} is not a valid SQL expression.") from None
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise KinrecError(f"Cannot evaluate {quoted_text}: {cause}.{_describe_columns(condition, frame)}") from None
    if result.dtype != pl.Boolean:
        raise KinrecError(f"{quoted_text} must be true or false for an item.{_describe_columns(condition, frame)}")
    return np.broadcast_to(result.fill_null(False).to_numpy(), len(frame))


def _describe_columns(condition: pl.Expr | None, frame: pl.DataFrame) -> str:
    names = dict.fromkeys([] if condition is None else condition.meta.root_names())
    return "".join(f" The column {name!r} has the type {frame.schema[name].base_type()}." for name in names)
