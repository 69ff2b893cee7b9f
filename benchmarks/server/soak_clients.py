"""The clients of the soak test. Each has its own users and items, so it knows what every response must contain."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np
import polars as pl

BATCH_SIZE, USERS_PER_BATCH, READS_PER_BATCH = 20, 4, 4
#: The probabilities that a batch has a new user or is sent twice, or that a deletion or a price change follows it.
NEW_USER_PROBABILITY, RESEND_PROBABILITY, DELETION_PROBABILITY, PRICE_PROBABILITY = 0.2, 0.1, 0.01, 0.01
REQUEST_TIMEOUT_SECONDS, RETRY_TIMEOUT_SECONDS, RETRY_DELAY_SECONDS = 60, 300, 0.2
#: Larger than every id and price in the data.
FIRST_NEW_NUMBER = 10**6


@dataclass
class Ledger:
    """What the clients have sent and observed. Its lists are only appended to, which threads can do concurrently."""

    #: `user, item, timestamp, quantity` of each event, from when it is first sent, as in a shop's own database.
    events: list[tuple[int, str, int, int]] = field(default_factory=list)
    deleted_users: list[int] = field(default_factory=list)
    prices: list[tuple[str, float]] = field(default_factory=list)
    #: The HTTP status of each attempt, or the name of its transport error.
    outcomes: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)

    def get_event_frame(self) -> pl.DataFrame:
        schema = {"user": pl.Int64, "item": pl.String, "timestamp": pl.Int64, "quantity": pl.Int64}
        return pl.DataFrame(self.events.copy(), schema, orient="row")

    def check_equal(self, name: str, actual: object, expected: object, subject: object) -> None:
        self.checks.append(name)
        if actual != expected:
            self.violations.append(f"{time.strftime('%X')} {name} of {subject}: {actual}, but expected {expected}")


class SoakClient:
    def __init__(self, port: int, ledger: Ledger, index: int, count: int, pairs: pl.DataFrame) -> None:
        """This is client `index` of `count`. `pairs` has `user, item, weight` of the model's positive pairs."""
        # Without keep-alive, each request may reach another worker.
        self._http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"connection": "close"},
            timeout=REQUEST_TIMEOUT_SECONDS,
            trust_env=False,
        )
        self._ledger, self._rng = ledger, np.random.default_rng(index)
        self._numbers = iter(range(FIRST_NEW_NUMBER + index, 2**31, count))
        self._weights = Counter({(user, item): weight for user, item, weight in pairs.iter_rows()})
        self._users = pairs["user"].unique().sort().to_list()[index::count]
        self._own_items = pairs["item"].unique().sort().to_list()[index::count]
        self._popular_items = pairs["item"]

    def wait_for_server(self) -> None:
        self._get("/health")

    def run_until_stopped(self, events_per_second: float, is_stopped: threading.Event) -> None:
        """A batch that is late is not made up for, so the load is bounded."""
        next_time = 0.0
        while not is_stopped.wait(max(next_time - time.monotonic(), 0)):
            next_time = time.monotonic() + BATCH_SIZE / events_per_second
            self._post_batch(events := self._create_batch())
            if self._rng.random() < RESEND_PROBABILITY:
                accepted_count = self._post_batch(events)["accepted"]
                self._ledger.check_equal("events accepted again", accepted_count, 0, events[0]["id"])
            self._check_visible(events[-1]["user"], events[-1]["item"])
            for _ in range(READS_PER_BATCH):
                self._get(
                    "/recommend", user=self._choose_value(self._users), where=self._choose_value(["price < 5", None])
                )
            if self._rng.random() < DELETION_PROBABILITY:
                self._delete_user(events[0]["user"])
                self._check_deleted(events[0]["user"])
            if self._rng.random() < PRICE_PROBABILITY:
                self._change_price(self._choose_value(self._own_items))
            if self._ledger.deleted_users:
                self._check_deleted(self._choose_value(self._ledger.deleted_users))

    def inject_faults(self) -> None:
        """Record a batch and a deletion without sending them, and send a batch again with other ids."""
        self._create_batch()
        self._post_batch(events := self._create_batch())
        self._post_batch([event | {"id": f"{event['id']}-again"} for event in events])
        self._ledger.deleted_users.append(self._choose_value(self._users))

    def _create_batch(self) -> list[dict[str, Any]]:
        """Half of the events leave their time to the server. Two are equal but for their ids."""
        users, timestamp = [self._choose_value(self._users) for _ in range(USERS_PER_BATCH)], int(time.time())
        if self._rng.random() < NEW_USER_PROBABILITY:
            users[0] = next(self._numbers)
            self._users.append(users[0])
        rows = [
            (
                users[index % USERS_PER_BATCH],
                self._choose_value(self._popular_items),
                timestamp,
                self._choose_value([1, 2, 6]),
            )
            for index in range(BATCH_SIZE - 1)
        ]
        rows.append(self._choose_value(rows))
        self._ledger.events.extend(rows)
        events = []
        for user, item, _, quantity in rows:
            self._weights[user, item] += quantity
            event = {"user": user, "item": item, "weight": quantity, "id": f"e{next(self._numbers)}"}
            events.append(event | self._choose_value([{}, {"timestamp": timestamp}]))
        return events

    def _post_batch(self, events: list[dict[str, Any]]) -> dict[str, Any]:
        return self._send_request("POST", "/events", json={"events": events})

    def _check_visible(self, user: int, item: str) -> None:
        """A pair's weight is the sum over its events, so it shows a lost event and a doubled one."""
        listed_items = self._get("/recommend", user=user, only=item)["items"]
        self._ledger.check_equal("list of seen items", listed_items, [], f"user {user}")
        history = self._get("/history", user=user, k=10 * BATCH_SIZE)
        weights = [row["weight"] for row in history["rows"] if row["item"] == item]
        subject = f"user {user} and item {item} in model {history['model_id']}"
        self._ledger.check_equal("weight", weights, [self._weights[user, item]], subject)

    def _delete_user(self, user: int) -> None:
        self._users.remove(user)
        self._send_request("DELETE", f"/users/{user}")
        self._ledger.deleted_users.append(user)

    def _check_deleted(self, user: int) -> None:
        response = self._get("/recommend", user=user)
        subject = f"user {user} in model {response['model_id']}"
        self._ledger.check_equal("basis after deletion", response["basis"], "popular", subject)

    def _change_price(self, item: str) -> None:
        price = float(next(self._numbers))
        self._send_request("POST", "/items", json={"items": [{"item": item, "price": price}]})
        self._ledger.prices.append((item, price))
        listed_items = [row["item"] for row in self._get("/recommend", where=f"price = {price}")["items"]]
        self._ledger.check_equal("items with a new price", listed_items, [item], price)

    def _get(self, path: str, **parameters: object) -> dict[str, Any]:
        return self._send_request(
            "GET", path, params={key: value for key, value in parameters.items() if value is not None}
        )

    def _send_request(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        """Repeat the request until it succeeds. Only a transport error and the status 503 are no violation."""
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                response = self._http.request(method, path, **arguments)
            except httpx.TransportError as error:
                self._ledger.outcomes.append(type(error).__name__)
            else:
                self._ledger.outcomes.append(str(response.status_code))
                if response.is_success:
                    return response.json()
                if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    self._ledger.violations.append(f"{method} {path}: {response.status_code} {response.text:.200}")
            time.sleep(RETRY_DELAY_SECONDS)
        raise TimeoutError(f"{method} {path} did not succeed within {RETRY_TIMEOUT_SECONDS} s.")

    def _choose_value(self, values: Any) -> Any:
        return values[int(self._rng.integers(len(values)))]
