"""Running a request: resolve it, then call the function of its verb."""

from collections.abc import Callable
from functools import partial

import polars as pl

from kinrec.api.queries.batches import ResultBatches
from kinrec.api.queries.context import QueryContext
from kinrec.api.queries.distribution import FileQuery, FrameFunction, OpenedFile
from kinrec.api.queries.explanations import explain_recommendations
from kinrec.api.queries.friends import recommend_friends
from kinrec.api.queries.recommendations import recommend_items
from kinrec.api.queries.request import QueryRequest, Verb
from kinrec.api.queries.resolution import ResolvedQuery, resolve_request
from kinrec.api.queries.similar import find_similar_items
from kinrec.api.routing import ScorerRouter
from kinrec.persistence.snapshot import ModelSnapshot
from kinrec.utils.errors import KinrecError

VERB_FUNCTIONS: dict[Verb, Callable[[QueryContext, ResolvedQuery], ResultBatches]] = {
    "recommend": recommend_items,
    "similar": find_similar_items,
    "friends": recommend_friends,
    "explain": explain_recommendations,
}


def execute_request(context: QueryContext, request: QueryRequest, file: OpenedFile | None = None) -> ResultBatches:
    """`file` holds the model of `context`, so that the workers of a cluster need no copy of it."""
    if not isinstance(request, QueryRequest):
        raise KinrecError(f"request must be a kinrec.QueryRequest, got {type(request).__name__}.")
    query = resolve_request(context, request)
    batches = VERB_FUNCTIONS[request.verb](context, query)
    if request.cluster is not None:
        file_query = FileQuery(file, partial(_bind_model, query, context.given_titles)) if file else None
        batches.distribute_batches(request.cluster, request.threads, file_query)
    return batches


def _bind_model(query: ResolvedQuery, given_titles: list[pl.Series] | None, snapshot: ModelSnapshot) -> FrameFunction:
    context = QueryContext(ScorerRouter(snapshot, snapshot.interactions), given_titles)
    return recommend_items(context, query).compute_frame
