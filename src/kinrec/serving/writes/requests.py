"""The schemas of the write routes."""

from collections.abc import Sequence
from typing import Annotated

from fastapi.exceptions import RequestValidationError
from pydantic import ConfigDict, Field

from kinrec.serving.requests import FreshRows, Id, Interaction, Link, Schema, Text

#: Larger values are errors of the sender, and would dominate or overflow a model's single-precision sums.
MAX_WEIGHT, MAX_RATING = 1e9, 1e6


class PostedEvent(Interaction):
    domain: Text | None = Field(None, description="Required if the model has several, unless one alone has the item.")
    weight: Annotated[float, Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT)] | None = None
    rating: Annotated[float, Field(ge=-MAX_RATING, le=MAX_RATING)] | None = None
    timestamp: float | Text | None = Field(None, description="A date or a Unix time. By default, the time of receipt.")
    id: Id | None = Field(None, description="An idempotency key: events with one id count once.")


class EventsBody(Schema):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"events": [{"user": "ana", "item": "b17", "event": "purchase", "id": "e1"}]}]}
    )

    events: FreshRows[PostedEvent] = Field([], description="Only user and item are required.")
    links: FreshRows[Link] = Field([], description="Each source follows its target.")


class PostedItem(Schema):
    """Every other field is an attribute. null clears its value, and omitted attributes keep theirs."""

    model_config = ConfigDict(extra="allow")

    item: Id
    domain: Text | None = Field(None, description="Required if the model has several, unless one alone has the item.")


class ItemsBody(Schema):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"items": [{"item": "b17", "price": 9.5, "in_stock": False}]}]}
    )

    items: FreshRows[PostedItem]


def build_field_error(location: Sequence[str | int], message: str) -> RequestValidationError:
    """`location` is the path of the field, as in ("body", "events", 3, "timestamp")."""
    return RequestValidationError([{"loc": location, "msg": message}])
