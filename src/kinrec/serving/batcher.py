"""Dynamic batching: concurrent unfiltered requests are ranked together, at a fraction of the cost."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from kinrec.api.recommender import Recommender
from kinrec.data.ids import MAX_SCALAR_IDS
from kinrec.serving.list_cache import Record
from kinrec.serving.overlay import Overlay


class RequestBatcher:
    """A batch is whatever arrived while the previous one was running, so batching adds no latency."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        #: For each model, domain and k, the pending result of each user.
        self._pending: dict[tuple[Recommender, str, int], dict[str, asyncio.Future[Record]]] = {}
        self._thread_pool = ThreadPoolExecutor(1)
        self._task: asyncio.Task[None] | None = None

    async def recommend(self, model: Recommender, user: str, domain: str, k: int) -> Record:
        """Return the recommendations of `user`, who must be in `model`."""
        futures = self._pending.setdefault((model, domain, k), {})
        future = futures.setdefault(user, asyncio.get_running_loop().create_future())
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._process_batches())
        return await asyncio.shield(future)

    async def _process_batches(self) -> None:
        while self._pending:
            key = next(iter(self._pending))
            futures = self._pending.pop(key)
            batch = {user: futures.pop(user) for user in list(islice(futures, MAX_SCALAR_IDS))}
            if futures:
                self._pending[key] = futures
            try:
                records = await asyncio.wrap_future(self._thread_pool.submit(self._compute_records, list(batch), *key))
            except Exception as error:
                for future in batch.values():
                    future.set_exception(error)
            else:
                for future, record in zip(batch.values(), records, strict=True):
                    future.set_result(record)

    def _compute_records(self, users: list[str], model: Recommender, domain: str, k: int) -> list[Record]:
        """A batch reads the store once, after all its requests have arrived."""
        return self._overlay.get_model(model).recommend_records(users, domain, k)
