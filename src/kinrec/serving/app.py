"""The ASGI application: query and write routes, the page, health and metrics, inside the middleware."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import Response
from fastapi.applications import FastAPI  # OpenTelemetry's auto-instrumentation replaces `fastapi.FastAPI`.
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware

from kinrec.kernels.runtime import single_threaded_blas
from kinrec.serving import responses
from kinrec.serving.admission import BodyLimitMiddleware
from kinrec.serving.config import ServerConfig
from kinrec.serving.console_files import create_static_router
from kinrec.serving.console_routes import create_console_router
from kinrec.serving.errors import handle_exception
from kinrec.serving.hot_reload import LoadedModel, Watcher
from kinrec.serving.instrumentation import InstrumentationMiddleware
from kinrec.serving.metrics import render_metrics
from kinrec.serving.middleware import AuthMiddleware
from kinrec.serving.overlay import Overlay
from kinrec.serving.routes import QueryRunner, create_query_router
from kinrec.serving.store import EventStore
from kinrec.serving.store_access import open_store
from kinrec.serving.writes.routes import create_write_router
from kinrec.utils.errors import KinrecError

SECURITY_SCHEMES = {"bearer": {"type": "http", "scheme": "bearer"}}


def create_app(
    watcher: Watcher[LoadedModel],
    config: ServerConfig,
    has_parent_reload_failed: Callable[[], bool] = lambda: False,
) -> FastAPI:
    """Create the application that serves `watcher.current`. It must run on `LimitedHttpProtocol`."""
    overlay = Overlay(watcher, store := open_store(config))
    app = FastAPI(
        title="kinrec",
        version=version("kinrec"),
        lifespan=partial(_configure_process, store),
        # FastAPI's documentation pages load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        # OpenTelemetry spans and logs would contain URLs and validation errors, and so user ids.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    error_schema = {"model": responses.ErrorResponse}
    runner = QueryRunner(overlay)
    for router in create_query_router(runner), create_console_router(runner), create_write_router(overlay):
        app.include_router(router, responses={"4XX": error_schema, 503: error_schema})

    @app.get("/health")
    async def get_health() -> responses.HealthResponse:
        """The server responds only once the model is loaded and warmed up."""
        loaded, store_status = watcher.current, await asyncio.to_thread(overlay.reader.read_status)
        is_degraded = watcher.error_message or has_parent_reload_failed() or store_status == "unavailable"
        return responses.HealthResponse(
            status="degraded" if is_degraded else "ok",
            model=loaded.model.training.model,
            loaded_at=loaded.loaded_at,
            stale=loaded.is_stale,
            store=store_status,
            **responses.describe_model(loaded.model),
        )

    @app.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        event_lag = await asyncio.to_thread(overlay.get_model().read_lag)
        return Response(render_metrics(watcher.current, event_lag), media_type=CONTENT_TYPE_LATEST)

    app.include_router(create_static_router())
    for exception_type in KinrecError, RequestValidationError, HTTPException:
        app.add_exception_handler(exception_type, handle_exception)
    # The middleware that is added last sees a request first.
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(AuthMiddleware, token=config.token)
    if config.token:
        schema: dict[str, Any] = app.openapi()
        schema["components"]["securitySchemes"], schema["security"] = SECURITY_SCHEMES, [{"bearer": []}]
        schema["paths"]["/health"]["get"]["security"] = []
    else:  # Otherwise any web page could read the responses through DNS rebinding.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", "[::1]", config.host])
    app.add_middleware(InstrumentationMiddleware, get_model=lambda: watcher.current, log_requests=config.log_requests)
    return app


@asynccontextmanager
async def _configure_process(store: EventStore | None, _: FastAPI) -> AsyncIterator[None]:
    notes_logger = logging.getLogger("kinrec.api.queries")  # A query's notes go to the client instead.
    notes_logger.disabled = True
    with single_threaded_blas, store or nullcontext():
        yield
    notes_logger.disabled = False
