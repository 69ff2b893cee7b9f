"""The routes that find users and items by name, and return their attributes."""

from collections import defaultdict
from itertools import chain, islice, zip_longest
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from kinrec.api.search import NamedIds
from kinrec.serving import responses
from kinrec.serving.overlay import LiveModel
from kinrec.serving.requests import Id, ItemReference, Schema
from kinrec.serving.routes import JsonObject, QueryRunner, resolve_single_domain

MAX_SEARCH_LENGTH, MAX_SEARCH_K, MAX_LOOKUP_IDS = 200, 100, 1000


class SearchQuery(Schema):
    text: str = Field("", max_length=MAX_SEARCH_LENGTH, description="An id, its start, or parts of a name.")
    k: int = Field(20, ge=1, le=MAX_SEARCH_K, description="The maximum number of results.")


class LookupBody(Schema):
    users: list[Id] = Field([], max_length=MAX_LOOKUP_IDS, fail_fast=True)
    items: list[ItemReference] = Field([], max_length=MAX_LOOKUP_IDS, fail_fast=True)


class UserRecord(BaseModel):
    user: responses.Id
    name: str | None
    interaction_count: int = Field(description="As of the model's latest update.")
    attributes: dict[str, Any]


class ItemRecord(BaseModel):
    domain: str
    item: responses.Id
    title: str | None
    attributes: dict[str, Any] = Field(description="Without vectors and missing values.")


class UserSearchResponse(responses.ModelResponse):
    users: list[UserRecord]


class ItemSearchResponse(responses.ModelResponse):
    items: list[ItemRecord]


class LookupResponse(responses.ModelResponse):
    users: list[UserRecord | None]
    items: list[ItemRecord | None]


def create_console_router(runner: QueryRunner) -> APIRouter:
    router = APIRouter()

    @router.get("/search/users", response_model=UserSearchResponse)
    async def search_users(request: Request, query: Annotated[SearchQuery, Query()]) -> JSONResponse:
        """Users by id, or by the name in their features, whatever its case and accents. Without text, a sample."""
        return await runner.run(request, _search_users, query)

    @router.get("/search/items", response_model=ItemSearchResponse)
    async def search_items(request: Request, query: Annotated[SearchQuery, Query()]) -> JSONResponse:
        """Items of every domain by id, or by title, whatever its case and accents. Without text, a sample."""
        return await runner.run(request, _search_items, query)

    @router.post("/lookup", response_model=LookupResponse)
    async def look_up_ids(request: Request, body: LookupBody) -> JSONResponse:
        """The names and attributes of users and items, in the order of the request. An unknown id gives null."""
        return await runner.run(request, _look_up_ids, body)

    return router


def _search_users(live: LiveModel, query: SearchQuery) -> JsonObject:
    return {"users": NamedIds.from_users(live.read_model()).search_records(query.text, query.k)}


def _search_items(live: LiveModel, query: SearchQuery) -> JsonObject:
    model = live.read_model()
    matches = [NamedIds.from_items(model, domain).search_records(query.text, query.k) for domain in model.domains]
    interleaved_matches = filter(None, chain.from_iterable(zip_longest(*matches)))
    return {"items": list(islice(interleaved_matches, query.k))}


def _look_up_ids(live: LiveModel, body: LookupBody) -> JsonObject:
    model, ids_by_domain = live.read_model(), defaultdict(list)
    domains = [resolve_single_domain(model, entry.domain) for entry in body.items]
    for domain, entry in zip(domains, body.items, strict=True):
        ids_by_domain[domain].append(entry.item)
    records = {name: iter(NamedIds.from_items(model, name).find_records(ids)) for name, ids in ids_by_domain.items()}
    users = NamedIds.from_users(model).find_records(body.users)
    return {"users": users, "items": [next(records[domain]) for domain in domains]}
