"""The query routes: each builds a `QueryRequest`, executes it off the event loop, and returns JSON."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeAlias

import polars as pl
from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from kinrec.api.queries.batches import ResultBatches
from kinrec.api.recommender import Recommender
from kinrec.serving import requests, responses
from kinrec.serving.admission import QueryExecutor, check_connected
from kinrec.serving.batcher import RequestBatcher
from kinrec.serving.json_response import JSONResponse
from kinrec.serving.metrics import record_lists
from kinrec.serving.overlay import LiveModel, Overlay
from kinrec.serving.protocol import DisconnectCheck, get_disconnect_check
from kinrec.serving.responses import describe_model
from kinrec.utils.errors import KinrecError, attach_argument_name

#: Users × domains × k.
MAX_RESPONSE_ITEMS = 100_000
MAX_REPORTED_IDS = 100
#: An abandoned POST /recommend stops after at most this many more users.
CANCELLATION_BATCH_SIZE = 256
REPEATABLE_PARAMETERS = ("only", "exclude", "basket", "seen_event", "max_per", "boost")

JsonObject: TypeAlias = dict[str, Any]


class RecommendRoute(APIRoute):
    """GET /recommend, without FastAPI's inspection of the query schema, which takes a fifth of each request's time."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            parameters = request.query_params
            lists = {name: parameters.getlist(name) for name in REPEATABLE_PARAMETERS if name in parameters}
            try:
                query = requests.RecommendQuery.model_validate({**parameters, **lists})
            except ValidationError:
                return await default_handler(request)  # It reports the error as every other route does.
            response: Response = await self.endpoint(request, query)
            return response

        return handle_request


class QueryRunner:
    """Runs the handlers of all query routes on one bounded pool of threads."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay, self._executor = overlay, QueryExecutor()

    async def run(self, request: Request, handler: Callable[..., JsonObject], *arguments: object) -> JSONResponse:
        """Respond with the result of `handler(live_model, *arguments)` and the fields of `ModelResponse`."""

        def build_response() -> JSONResponse:
            live = self.overlay.get_model()
            return JSONResponse(handler(live, *arguments) | describe_model(live.model))

        return await self._executor.run(build_response, get_disconnect_check(request.scope))


def create_query_router(runner: QueryRunner) -> APIRouter:
    router, batcher, run_query = APIRouter(), RequestBatcher(runner.overlay), runner.run

    async def recommend(request: Request, query: Annotated[requests.RecommendQuery, Query()]) -> JSONResponse:
        """One user's top k items. An unknown or anonymous user gets trending items, unless there is a basket."""
        model = runner.overlay.get_model().model
        domain = resolve_single_domain(model, query.domain)
        if query.is_plain and query.user and query.user in model:
            record_lists([record := await batcher.recommend(model, query.user, domain, query.k)])
            return JSONResponse(record | describe_model(model))
        return await run_query(request, _recommend_for_user, query)

    router.add_api_route(
        "/recommend", recommend, response_model=responses.RecommendResponse, route_class_override=RecommendRoute
    )

    @router.post("/recommend", response_model=responses.BatchRecommendResponse)
    async def recommend_batch(request: Request, body: requests.RecommendBody) -> JSONResponse:
        """The top k items of many users, with interactions and links that apply to this request only."""
        return await run_query(request, _recommend_for_users, body, get_disconnect_check(request.scope))

    @router.get("/similar", response_model=responses.SimilarResponse)
    async def find_similar(request: Request, query: Annotated[requests.SimilarQuery, Query()]) -> JSONResponse:
        """The items most similar to one item, in its own domain or another."""
        return await run_query(request, _find_similar_items, query)

    @router.post("/similar", response_model=responses.SimilarResponse)
    async def find_similar_by_post(request: Request, body: requests.SimilarBody) -> JSONResponse:
        """Like GET /similar, for filters that are too long for a URL."""
        return await run_query(request, _find_similar_items, body)

    @router.get("/friends", response_model=responses.FriendsResponse)
    async def recommend_friends(request: Request, query: Annotated[requests.FriendsQuery, Query()]) -> JSONResponse:
        """People for a user to follow."""
        return await run_query(request, _recommend_friends, query)

    @router.post("/friends", response_model=responses.FriendsResponse)
    async def recommend_friends_by_post(request: Request, body: requests.FriendsBody) -> JSONResponse:
        """Like GET /friends, for filters that are too long for a URL."""
        return await run_query(request, _recommend_friends, body)

    @router.get("/explain", response_model=responses.ExplainResponse)
    async def explain(request: Request, query: Annotated[requests.ExplainQuery, Query()]) -> JSONResponse:
        """The user's interactions and links that contribute most to an item's score, or to each of their top k."""
        return await run_query(request, _explain_items, query)

    @router.post("/explain", response_model=responses.ExplainResponse)
    async def explain_by_post(request: Request, body: requests.ExplainBody) -> JSONResponse:
        """Like GET /explain, for several items and with a basket."""
        return await run_query(request, _explain_items, body)

    @router.get("/history", response_model=responses.HistoryResponse)
    async def get_history(request: Request, query: Annotated[requests.HistoryQuery, Query()]) -> JSONResponse:
        """A user's interactions, posted ones included, by descending time or else by descending weight."""
        return await run_query(request, _get_history, query)

    @router.get("/users", response_model=responses.UsersResponse)
    async def find_users(request: Request, query: Annotated[requests.UsersQuery, Query()]) -> JSONResponse:
        """The first k users whose ids start with a prefix."""
        return await run_query(request, _find_users, query)

    @router.get("/info", response_model=JsonObject)
    async def get_info(request: Request) -> JSONResponse:
        """The model's data, the queries that it supports, and how it was fitted."""
        return await run_query(request, lambda live: live.model.info())

    return router


def _recommend_for_user(live: LiveModel, query: requests.RecommendQuery) -> JsonObject:
    resolve_single_domain(live.model, query.domain)  # The model may have been reloaded while the query was queued.
    result = live.execute_request(query.build_request())
    [record] = result.iter_records()
    record_lists([record])
    return record | _report_unused_input(result)


def _recommend_for_users(live: LiveModel, body: requests.RecommendBody, is_disconnected: DisconnectCheck) -> JsonObject:
    with attach_argument_name("history" if body.history else "users"):
        result = live.execute_request(body.build_request())
    if (item_count := result.row_count + body.offset * len(body.users or ())) > MAX_RESPONSE_ITEMS:
        message = f"The request would rank {item_count:,} items, but the limit is {MAX_RESPONSE_ITEMS:,}."
        raise KinrecError(f"{message} Request fewer users, or a smaller k or offset.").with_argument("k")
    records = []
    for record in result.iter_records(CANCELLATION_BATCH_SIZE):
        check_connected(is_disconnected)
        records.append(record)
    record_lists(records)
    return {"lists": records, "notes": {}} | _report_unused_input(result)


def _find_similar_items(live: LiveModel, query: requests.SimilarQuery | requests.SimilarBody) -> JsonObject:
    return _format_rows(live.execute_request(query.build_request()), "items", ["source_domain", "source"])


def _recommend_friends(live: LiveModel, query: requests.FriendsQuery | requests.FriendsBody) -> JsonObject:
    return _format_rows(live.execute_request(query.build_request()), "friends", ["user"])


def _explain_items(live: LiveModel, query: requests.ExplainQuery | requests.ExplainBody) -> JsonObject:
    if isinstance(query, requests.ExplainQuery) and query.item is None:
        resolve_single_domain(live.model, query.domain)
    return _format_rows(live.execute_request(query.build_request()), "reasons", ["user"])


def _get_history(live: LiveModel, query: requests.HistoryQuery) -> JsonObject:
    interactions = live.read_history(query.user).drop("user")
    page = interactions.filter(
        pl.int_range(pl.len()).over("domain").is_between(query.offset, query.offset + query.k - 1)
    )
    return {"rows": page.to_dicts(), "counts": dict(interactions["domain"].value_counts().rows())}


def _find_users(live: LiveModel, query: requests.UsersQuery) -> JsonObject:
    user_ids = live.read_model().users
    return {"users": user_ids.filter(user_ids.cast(pl.String).str.starts_with(query.prefix))[: query.k].to_list()}


def _format_rows(result: ResultBatches, key: str, omitted_columns: list[str]) -> JsonObject:
    return {key: result.collect().drop(omitted_columns).to_dicts()} | _report_unused_input(result)


def _report_unused_input(result: ResultBatches) -> JsonObject:
    """Return the response fields `notes` and `unknown_ids`, each only if it is not empty."""
    unknown_ids = {label: ids[:MAX_REPORTED_IDS] for label, ids in result.unknown_ids.items()}
    return {name: value for name, value in (("notes", result.notes), ("unknown_ids", unknown_ids)) if value}


def resolve_single_domain(model: Recommender, domain: str | None) -> str:
    if domain is None and len(model.domains) > 1:
        raise KinrecError(f"domain is required. Choose from: {', '.join(model.domains)}.").with_argument("domain")
    return domain or model.domains[0]
