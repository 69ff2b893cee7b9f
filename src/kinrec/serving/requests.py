"""Request schemas with their limits, and their conversion to `QueryRequest`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, StrictInt, with_config

from kinrec.api.queries.request import NeighborKind, QueryRequest
from kinrec.data.read_options import ROLES, ParseOptions
from kinrec.utils.errors import KinrecError
from kinrec.utils.limits import MAX_ID_BYTES, MAX_ROWS

MAX_K, MAX_EXPLAIN_K, MAX_OFFSET = 1000, 50, 10_000
MAX_USERS, MAX_FRESH_ROWS, MAX_FILTER_IDS = 1000, 10_000, 100_000
#: JSON fields have fixed names, whatever the columns of the fit were called.
PARSE_OPTIONS = ParseOptions(columns={role: role for role in ROLES})
SCHEMA_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)

Element = TypeVar("Element")

Text = Annotated[str, Field(max_length=MAX_ID_BYTES, pattern=r"\S")]
Id = Text | Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)]
K = Annotated[int, Field(ge=1, le=MAX_K, description="The maximum length of a list.")]
FreshRows = Annotated[list[Element], Field(max_length=MAX_FRESH_ROWS, fail_fast=True)]
Filter = Annotated[list[Element], Field(max_length=MAX_FILTER_IDS, fail_fast=True)]


class Schema(BaseModel):
    model_config = SCHEMA_CONFIG


# A request can hold 200,000 of these, and a dataclass with slots takes a tenth of the memory of a BaseModel.
@with_config(SCHEMA_CONFIG)
@dataclass(slots=True)
class ItemReference:
    item: Id
    domain: Text | None = None


@with_config(SCHEMA_CONFIG)
@dataclass(slots=True)
class Exclusion(ItemReference):
    #: If set, the item is excluded for this user only.
    user: Id | None = None


class Interaction(Schema):
    user: Id
    item: Id
    domain: Text | None = None
    weight: float | None = None
    rating: float | None = None
    label: bool | None = Field(None, description="Binary feedback, such as clicked or liked.")
    timestamp: float | Text | None = None
    event: Text | None = Field(None, description="The event type, such as view or purchase.")
    session: Id | None = Field(None, description="The session, basket or order.")


class Link(Schema):
    source: Id
    target: Id


class UrlFilters(Schema):
    k: K = 10
    only: list[Text] | None = Field(None, description="The ids that may be listed. Repeat it for several.")
    exclude: list[Text] | None = Field(None, description="The ids that must not be listed. Repeat it for several.")

    def build_options(self) -> dict[str, Any]:
        """Return these fields as keywords of `QueryRequest`."""
        return {"k": self.k, "only": self.only, "exclude": self.exclude, "threads": 1}


class BodyFilters(Schema):
    k: K = 10
    only: Filter[Id | ItemReference] | None = Field(None, description="The items that may be listed.")
    exclude: Filter[Id | Exclusion] | None = Field(None, description="The items that must not be listed.")

    def build_options(self) -> dict[str, Any]:
        """Return these fields as keywords of `QueryRequest`."""
        only, exclude = _build_item_table(self.only), _build_item_table(self.exclude)
        return {"k": self.k, "only": only, "exclude": exclude, "threads": 1, "parse_options": PARSE_OPTIONS}


class Rules(Schema):
    where: str | None = Field(None, description="A SQL condition on an item's attributes.", examples=["price < 500"])
    max_per: list[str] | None = Field(None, description="Caps, each as COLUMN=N.", examples=[["brand=2"]])
    diversity: float = Field(0, ge=0, le=1, description="How strongly to demote items that resemble earlier ones.")
    boost: list[str] | None = Field(None, description="Boosts, each as EXPRESSION=FACTOR.", examples=[["on_sale=2"]])
    offset: int = Field(0, ge=0, le=MAX_OFFSET, description="The number of leading items to skip.")


class BodyRules(Rules):
    max_per: dict[str, StrictInt] | list[str] | str | None = Field(None, examples=[{"brand": 2}])  # type: ignore[assignment]
    boost: dict[str, float] | list[str] | str | None = Field(None, examples=[{"on_sale": 2}])  # type: ignore[assignment]


class RecommendOptions(Schema):
    anonymous: bool = Field(False, description="One list for a user without an id. A request without users implies it.")
    keep_seen: bool = Field(False, description="Also list items from the user's history.")
    seen_only: bool = Field(False, description="List only items from the user's history.")
    seen_event: list[Text] | None = Field(None, description="The event types that make an item seen.")


class RecommendQuery(UrlFilters, Rules, RecommendOptions):
    user: Text | None = Field(None, description="Omit it for an anonymous user.")
    domain: Text | None = Field(None, description="Required if the model has several.")
    basket: list[Text] | None = Field(None, description="The user's latest items, oldest first. Repeat it for several.")

    @property
    def is_plain(self) -> bool:
        return self.model_fields_set <= {"user", "domain", "k"}

    def build_request(self) -> QueryRequest:
        options = self.build_options() | _get_fields(self, Rules, RecommendOptions)
        options["anonymous"] |= self.user is None
        return QueryRequest(users=self.user, domain=self.domain, basket=self.basket, **options)


class RecommendBody(BodyFilters, BodyRules, RecommendOptions):
    users: list[Id] | None = Field(
        None, max_length=MAX_USERS, fail_fast=True, description="Omit for an anonymous user."
    )
    domain: Text | None = Field(None, description="By default, every domain.")
    history: FreshRows[Interaction] | None = Field(None, description="Interactions that the model lacks.")
    links: FreshRows[Link] | None = Field(None, description="Links that the model lacks: source follows target.")
    basket: FreshRows[Id | ItemReference] | None = Field(None, description="Each user's latest items, oldest first.")
    seen_event: list[Text] | Text | None = None  # type: ignore[assignment]

    def build_request(self) -> QueryRequest:
        if self.users is None and (self.history or self.links):
            raise KinrecError("With history or links, users is required.").with_argument("users")
        if len(self.users or ()) * len(self.basket or ()) > MAX_FRESH_ROWS:
            raise KinrecError(f"users × basket must be at most {MAX_FRESH_ROWS:,}.").with_argument("basket")
        options = self.build_options() | _get_fields(self, Rules, RecommendOptions)
        options["anonymous"] |= self.users is None
        return QueryRequest(
            users=_convert_ids(self.users),
            domain=self.domain,
            history=_build_tables(self.history) if self.history else None,
            links=_build_tables(self.links)[0] if self.links else None,
            basket=_build_item_table(self.basket),
            **options,
        )


class SimilarOptions(Schema):
    domain: Text | None = Field(None, description="The item's domain. Required if its id is in several.")
    to: Text | None = Field(None, description="The domain of the results. By default, the item's own.")
    kind: NeighborKind = Field("similar", description="Substitutes, or complements from orders and sessions.")


class SimilarQuery(UrlFilters, Rules, SimilarOptions):
    item: Text

    def build_request(self) -> QueryRequest:
        options = self.build_options() | _get_fields(self, Rules, SimilarOptions)
        return QueryRequest("similar", items=self.item, **options)


class SimilarBody(BodyFilters, BodyRules, SimilarOptions):
    item: Id

    def build_request(self) -> QueryRequest:
        options = self.build_options() | _get_fields(self, Rules, SimilarOptions)
        return QueryRequest("similar", items=str(self.item), **options)


class FriendsQuery(UrlFilters):
    user: Text

    def build_request(self) -> QueryRequest:
        return QueryRequest("friends", users=self.user, **self.build_options())


class FriendsBody(Schema):
    user: Id
    k: K = 10
    only: Filter[Id] | None = Field(None, description="The users that may be listed.")
    exclude: Filter[Id] | None = Field(None, description="The users that must not be listed.")

    def build_request(self) -> QueryRequest:
        only, exclude = _convert_ids(self.only), _convert_ids(self.exclude)
        return QueryRequest("friends", users=str(self.user), k=self.k, only=only, exclude=exclude, threads=1)


class ExplainQuery(Schema):
    user: Text
    item: Text | None = Field(None, description="By default, each of the user's top k items.")
    domain: Text | None = Field(None, description="Required without item, if the model has several.")
    k: int = Field(10, ge=1, le=MAX_EXPLAIN_K)
    reasons: int = Field(3, ge=1, le=MAX_EXPLAIN_K, description="The maximum number of reasons for an item.")

    def build_request(self) -> QueryRequest:
        return QueryRequest(
            "explain", users=self.user, items=self.item, domain=self.domain, k=self.k, reasons=self.reasons, threads=1
        )


class ExplainBody(Schema):
    user: Id | None = Field(None, description="Omit it for an anonymous user.")
    items: list[Id] = Field(min_length=1, max_length=MAX_EXPLAIN_K, fail_fast=True)
    domain: Text | None = Field(None, description="That of items. Required if one of their ids is in several.")
    basket: FreshRows[Id | ItemReference] | None = Field(None, description="The latest items, oldest first.")
    reasons: int = Field(3, ge=1, le=MAX_EXPLAIN_K, description="The maximum number of reasons for an item.")

    def build_request(self) -> QueryRequest:
        return QueryRequest(
            "explain",
            users=None if self.user is None else str(self.user),
            items=list(map(str, self.items)),
            domain=self.domain,
            basket=_build_item_table(self.basket or ([] if self.user is None else None)),
            reasons=self.reasons,
            parse_options=PARSE_OPTIONS,
            threads=1,
        )


class HistoryQuery(Schema):
    user: Text
    k: int = Field(100, ge=1, le=MAX_K, description="The maximum number of interactions for each domain.")
    offset: int = Field(0, ge=0, le=MAX_ROWS, description="The number of leading interactions to skip in each domain.")


class UsersQuery(Schema):
    prefix: str = Field("", max_length=MAX_ID_BYTES)
    k: K = 20


def _get_fields(request: Schema, *schemas: type[Schema]) -> dict[str, Any]:
    """Return the values of the fields that `request` inherits from `schemas`."""
    return {name: getattr(request, name) for schema in schemas for name in schema.model_fields}


def _convert_ids(ids: Sequence[str | int] | None) -> list[str] | None:
    return None if ids is None else list(map(str, ids))


def _build_tables(rows: Sequence[Schema]) -> list[pl.DataFrame]:
    """Build one table for each set of fields, so that an omitted field gets its default instead of a null."""
    rows_by_fields = defaultdict[tuple[str, ...], list[dict[str, Any]]](list)
    for row in rows:
        cells = {
            name: value if name in ("weight", "rating", "label") else str(value)
            for name, value in row
            if value is not None
        }
        rows_by_fields[tuple(cells)].append(cells)
    return [pl.DataFrame(group) for group in rows_by_fields.values()]


def _build_item_table(items: Sequence[str | int | ItemReference] | None) -> pl.DataFrame | None:
    if items is None:
        return None
    item_ids = [str(item.item if isinstance(item, ItemReference) else item) for item in items]
    domains = [item.domain if isinstance(item, ItemReference) else None for item in items]
    columns: dict[str, Sequence[str | None]] = {"item": item_ids, "domain": domains}
    user_ids = [item.user if isinstance(item, Exclusion) else None for item in items]
    if any(user is not None for user in user_ids):
        columns["user"] = [None if user is None else str(user) for user in user_ids]
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
