"""The write routes: each validates its input against the served model, and responds once the store has it."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Path, Request
from starlette.exceptions import HTTPException

from kinrec.serving.admission import QueryExecutor
from kinrec.serving.event_rules import drop_forgotten_items, drop_forgotten_rows
from kinrec.serving.metrics import record_events
from kinrec.serving.overlay import LiveModel, Overlay
from kinrec.serving.protocol import get_disconnect_check
from kinrec.serving.responses import DeletionResponse, EventsResponse, ItemsResponse, describe_model
from kinrec.serving.routes import JsonObject
from kinrec.serving.store import EventStore, StoreError
from kinrec.serving.writes.event_validation import parse_events, parse_links
from kinrec.serving.writes.id_validation import parse_ids
from kinrec.serving.writes.item_validation import parse_items
from kinrec.serving.writes.requests import EventsBody, ItemsBody

RETRY_HEADERS = {"retry-after": "1"}
READ_ONLY_MESSAGE = "The model's directory is read-only. To accept writes, start the server with --store PATH or URL."


def create_write_router(overlay: Overlay) -> APIRouter:
    router, executor = APIRouter(), QueryExecutor(thread_count=1)  # The store admits one writer at a time.

    async def run_write(request: Request, handler: Callable[..., JsonObject], argument: object) -> JsonObject:
        if (store := overlay.reader.store) is None:
            raise HTTPException(409, READ_ONLY_MESSAGE)

        def write() -> JsonObject:
            live = overlay.get_model()
            return handler(live, store, argument) | describe_model(live.model)

        try:
            return await executor.run(write, get_disconnect_check(request.scope))
        except StoreError as error:
            raise HTTPException(503, str(error), RETRY_HEADERS) from None

    @router.post("/events", response_model=EventsResponse)
    async def add_events(request: Request, body: EventsBody) -> JsonObject:
        """Store events and links. They shape their users' next lists, and join the model at its next update."""
        return await run_write(request, _add_events, body)

    @router.post("/items", response_model=ItemsResponse)
    async def add_items(request: Request, body: ItemsBody) -> JsonObject:
        """Store new items and changes of attributes. Changes apply to rules at once, and new items after an update."""
        return await run_write(request, _add_items, body)

    @router.delete("/users/{id:path}", response_model=DeletionResponse)
    async def delete_user(request: Request, user: Annotated[str, Path(alias="id", examples=["ana"])]) -> JsonObject:
        """Remove a user from the store and from every response at once, and from the model at its next update."""
        return await run_write(request, _delete_user, user)

    return router


def _add_events(live: LiveModel, store: EventStore, batch: EventsBody) -> JsonObject:
    snapshot, pending = live.model.snapshot, live.read_pending_changes()
    events, links = parse_events(batch, snapshot, pending), parse_links(batch, snapshot)
    # The store recognizes a deleted user only as the user of an event, not as its item.
    tombstones = store.build_tombstones(pending.deletions) if snapshot.user_item_domains else None
    result = store.add_events(*drop_forgotten_rows(snapshot, events, links, tombstones), live.watermark)
    record_events(result.accepted, result.duplicates)
    return result._replace(forgotten=len(events) + len(links) - result.accepted - result.duplicates)._asdict()


def _add_items(live: LiveModel, store: EventStore, batch: ItemsBody) -> JsonObject:
    snapshot = live.model.snapshot
    changes = drop_forgotten_items(snapshot, parse_items(batch, snapshot, live.read_pending_changes()))
    store.add_items(changes, live.watermark)
    return {"accepted": len(changes), "forgotten": len(batch.items) - len(changes)}


def _delete_user(live: LiveModel, store: EventStore, user: str) -> JsonObject:
    [user] = parse_ids([user], lambda _: ("path", "id"), missing_ids={""})
    user_item_domains = [live.model.domains[domain] for domain in live.model.snapshot.user_item_domains]
    store.delete_user(user, user_item_domains, watermark=live.watermark)
    return {"deleted": True}
