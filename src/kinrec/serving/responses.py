"""Response schemas, for OpenAPI. Ids are integers if the model was fitted on integer ids."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kinrec.api.recommender import Recommender

Id = str | int
Basis = Annotated[
    str, Field(description="What the result is based on.", examples=["history", "other-domains", "friends", "popular"])
]


class ModelResponse(BaseModel):
    """The fields that identify the model that responded."""

    model_id: str = Field(description="New with each fit and each `kinrec update`.", examples=["3f9c2a71d04b"])
    fitted_at: str | None = Field(description="In ISO 8601. It is null for a model file of format 1.")
    data_range: list[str] | list[float] | None = Field(description="The times of the first and the last event.")


def describe_model(model: Recommender) -> dict[str, Any]:
    """Return the fields of `ModelResponse`."""
    identity = model.snapshot.identity
    return {"model_id": identity.id, "fitted_at": identity.fitted_at, "data_range": model.snapshot.data_range}


class QueryResponse(ModelResponse):
    notes: dict[str, int] = Field({}, description="Counts of the input that the model could not use, by reason.")
    unknown_ids: dict[str, list[str]] = Field({}, description="The first unknown ids of each filter.")


class RankedItem(BaseModel):
    item: Id
    rank: int
    score: float
    title: str | None = None


class RecommendationList(BaseModel):
    user: Id | None
    domain: str
    basis: Basis
    items: list[RankedItem]


class RecommendResponse(RecommendationList, QueryResponse):
    pass


class BatchRecommendResponse(QueryResponse):
    lists: list[RecommendationList]


class SimilarItem(RankedItem):
    domain: str
    basis: str = Field("", description="What the similarity is based on.", examples=["shared-users", "embeddings"])


class SimilarResponse(QueryResponse):
    items: list[SimilarItem]


class RankedFriend(BaseModel):
    friend: Id
    rank: int
    score: float
    basis: Basis


class FriendsResponse(QueryResponse):
    friends: list[RankedFriend]


class Attribution(BaseModel):
    domain: str
    item: Id
    rank: int
    kind: Literal["item", "friend", "follower", "attribute"]
    reason_domain: str | None
    reason: Id
    effect: float
    title: str | None = None
    reason_title: str | None = None


class ExplainResponse(QueryResponse):
    reasons: list[Attribution]


class HistoryEntry(BaseModel):
    domain: str
    item: Id
    weight: float
    timestamp: float | None
    title: str | None = None


class HistoryResponse(ModelResponse):
    rows: list[HistoryEntry]
    counts: dict[str, int] = Field(description="The user's interaction count in each domain where it is not zero.")


class UsersResponse(ModelResponse):
    users: list[Id]


class EventsResponse(ModelResponse):
    accepted: int = Field(description="The number of events and links that were stored.")
    duplicates: int = Field(description="The number of events whose id was posted before, or earlier in the batch.")
    forgotten: int = Field(description="The number that were left out because their user or item had been deleted.")


class ItemsResponse(ModelResponse):
    accepted: int = Field(description="The number of entries that were stored.")
    forgotten: int = Field(description="The number that were left out because the model has forgotten their item.")


class DeletionResponse(ModelResponse):
    deleted: bool = Field(description="Always true, also for an unknown user: their earlier events stay out.")


class HealthResponse(ModelResponse):
    status: Literal["ok", "degraded"] = Field(description="degraded while the store, a reload or an update fails.")
    model: str
    loaded_at: float
    stale: bool = Field(description="Whether the model file has changed since the served model was loaded.")
    store: Literal["ok", "unavailable", "none"] = Field(description="none if the model's directory is read-only.")


class ErrorDetail(BaseModel):
    loc: list[str | int]
    msg: str


class ErrorResponse(BaseModel):
    detail: list[ErrorDetail]
