"""The server's latency and throughput on each store, beside Cornac's server.

Clients are closed-loop with persistent connections, and request the top 10 of a random user. They run in this process,
on the same cores as the server. Servers have their default settings, request logs included. kinrec reuses the list of a
repeated request, so k grows by one with each pass over the users, except in the one measurement of repeated requests.
"""

import argparse
import asyncio
import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, cycle, repeat
from pathlib import Path
from typing import Self
from urllib.parse import quote

import httpx
import numpy as np
import polars as pl
import psutil
import uvloop

import kinrec
from benchmarks.support.datasets import Benchmark, get_log
from benchmarks.support.metrics import K
from benchmarks.support.processes import run_postgresql, run_server
from benchmarks.support.results import print_header, print_row

LIST_CLIENT_COUNT, WRITE_CLIENT_COUNT, BATCH_SIZE = 16, 4, 100
FRESH_USER_COUNT, FRESH_EVENTS_PER_USER, WHERE = 200, 5, "price < 5"
KINREC_PATH, CORNAC_PATH = "/recommend?user={user}&k={k}", "/recommend?uid={user}&k={k}&remove_seen=true"
#: Unmeasured load after the first response, in which every worker starts.
WARMUP_SECONDS = 4
#: Unmeasured load, in which every worker sees most users.
CACHE_WARMUP_SECONDS = 8
#: The embedding dimension that `auto` chooses on online-retail.
CORNAC_EMBEDDING_DIM = 64
#: The start of each event id in a request template. It is replaced by a batch number of the same length.
ID_PLACEHOLDER = "@" * 12


@dataclass
class LoadGenerator:
    port: int
    requests: Iterator[bytes]
    client_count: int = 1
    #: Of the successful requests, in seconds.
    latencies: list[float] = field(default_factory=list)
    failure_count: int = 0
    requests_per_second: float = 0

    async def run(self, seconds: float) -> Self:
        start_time = time.perf_counter()
        await asyncio.gather(*(self._run_client(start_time + seconds) for _ in range(self.client_count)))
        self.requests_per_second = len(self.latencies) / (time.perf_counter() - start_time)
        return self

    async def _run_client(self, deadline: float) -> None:
        writer = None
        while (start_time := time.perf_counter()) < deadline:
            try:
                if writer is None or writer.is_closing():
                    reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                writer.write(next(self.requests))
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            except (OSError, asyncio.IncompleteReadError):
                headers = b"connection: close"
            if headers.startswith(b"http/1.1 2"):
                self.latencies.append(time.perf_counter() - start_time)
            else:
                self.failure_count += 1
            if writer and b"connection: close" in headers:
                writer.close()
        if writer:
            writer.close()

    def format_latencies(self) -> str:
        return " / ".join(f"{1000 * seconds:.1f}" for seconds in np.percentile(self.latencies, [50, 99]))


def run_load(seconds: float, *generators: LoadGenerator) -> list[LoadGenerator]:
    """Run `generators` at the same time."""

    async def run_all() -> list[LoadGenerator]:
        return await asyncio.gather(*(generator.run(seconds) for generator in generators))

    return uvloop.run(run_all())


def generate_get_requests(path_template: str, users: pl.Series, list_lengths: Iterable[int]) -> Iterator[bytes]:
    """Yield a request for each of `users` in random order, with each of `list_lengths` in turn."""
    shuffled_users = users.shuffle(0).to_list()
    for k in list_lengths:
        for user in shuffled_users:
            yield f"GET {path_template.format(user=user, k=k)} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def generate_event_requests(events: pl.DataFrame) -> Iterator[bytes]:
    """Yield batches of `events` without end. Each event has a new id, so none is a duplicate."""
    templates = []
    for batch in events.head(len(events) // BATCH_SIZE * BATCH_SIZE).iter_slices(BATCH_SIZE):
        entries = [event | {"id": f"{ID_PLACEHOLDER}-{index}"} for index, event in enumerate(batch.to_dicts())]
        body = json.dumps({"events": entries})
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        templates.append(f"POST /events HTTP/1.1\r\n{headers}\r\n\r\n{body}")
    for batch_number, template in zip(count(), cycle(templates)):
        yield template.replace(ID_PLACEHOLDER, str(batch_number).zfill(len(ID_PLACEHOLDER))).encode()


def measure_megabytes(server: psutil.Process) -> float:
    """Return the PSS of `server` and its workers, in which shared pages count once."""
    return sum(process.memory_full_info().pss for process in [server, *server.children(recursive=True)]) / 1e6


@contextmanager
def start_server(*command: object, **variables: str) -> Iterator[tuple[int, psutil.Process]]:
    """Like `run_server`, but log to a file, and yield only after a first response, when the model is loaded."""
    with tempfile.TemporaryFile("w+") as log_file, run_server(*command, output=log_file, **variables) as (port, server):
        while server.status() != psutil.STATUS_ZOMBIE:
            with suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                break
            time.sleep(0.2)
        else:
            log_file.seek(0)
            raise RuntimeError(f"The server exited:\n{log_file.read()}")
        yield port, server


def read_metric(client: httpx.Client, series: str) -> float:
    return float(client.get("/metrics").text.partition(f"\n{series} ")[2].split()[0])


@dataclass(frozen=True)
class LoadTest:
    log: Benchmark
    directory: Path
    seconds: float

    def measure_lists(self, port: int, server: psutil.Process, path_template: str) -> dict[str, object]:
        users = self.read_users()
        requests = generate_get_requests(path_template, users, count(K))
        repeated_requests = generate_get_requests(path_template, users, repeat(K))
        run_load(WARMUP_SECONDS, LoadGenerator(port, requests))
        [serial] = run_load(self.seconds, LoadGenerator(port, requests))
        [concurrent] = run_load(self.seconds, LoadGenerator(port, requests, LIST_CLIENT_COUNT))
        run_load(CACHE_WARMUP_SECONDS, LoadGenerator(port, repeated_requests, LIST_CLIENT_COUNT))
        [repeated] = run_load(self.seconds, LoadGenerator(port, repeated_requests, LIST_CLIENT_COUNT))
        return {
            "repeated_throughput": round(repeated.requests_per_second),
            "plain": serial.format_latencies(),
            "throughput": round(concurrent.requests_per_second),
            "megabytes": round(measure_megabytes(server)),
            "failure_count": serial.failure_count + concurrent.failure_count + repeated.failure_count,
        }

    def measure_kinrec(self, model_path: Path, workers: int, store_url: str) -> dict[str, object]:
        """An empty `store_url` selects the default store."""
        served_path = shutil.copy(model_path, tempfile.mkdtemp(dir=self.directory))
        users, events = self.read_users(), self.log.read_table("test").select("user", "item")
        fresh_users = users.sample(FRESH_USER_COUNT, seed=0)
        fresh_events = events.sample(FRESH_USER_COUNT * FRESH_EVENTS_PER_USER, seed=0).with_columns(
            user=pl.concat([fresh_users] * FRESH_EVENTS_PER_USER)
        )
        plain_requests = generate_get_requests(KINREC_PATH, users, count(K - 1, -1))
        fresh_requests = generate_get_requests(f"{KINREC_PATH}&where={quote(WHERE)}", fresh_users, repeat(K))
        command = "kinrec", "serve", served_path, "--port={port}", f"--workers={workers}"
        with (
            start_server(*command, KINREC_STORE=store_url) as (port, server),
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
        ):
            results = self.measure_lists(port, server, KINREC_PATH)
            client.post("/events", json={"events": fresh_events.to_dicts()}).raise_for_status()
            [fresh] = run_load(self.seconds, LoadGenerator(port, fresh_requests))
            assert read_metric(client, "kinrec_pending_changes"), "The fresh events were folded. Lower --seconds."
            writes, reads = run_load(
                self.seconds,
                LoadGenerator(port, generate_event_requests(events), WRITE_CLIENT_COUNT),
                LoadGenerator(port, plain_requests),
            )
            accepted_count = read_metric(client, 'kinrec_events_total{outcome="accepted"}')
            assert accepted_count == len(fresh_events) + BATCH_SIZE * len(writes.latencies)
        return results | {
            "fresh": fresh.format_latencies(),
            "events": round(BATCH_SIZE * writes.requests_per_second),
            "concurrent_lists": reads.format_latencies(),
            "failure_count": sum((load.failure_count for load in (fresh, writes, reads)), results["failure_count"]),
        }

    def measure_cornac(self, model_path: str, workers: int) -> dict[str, object]:
        command = "gunicorn", "--bind=127.0.0.1:{port}", f"--workers={workers}", "cornac.serving.app:app"
        variables = {"MODEL_PATH": model_path, "MODEL_CLASS": "cornac.models.BPR", "OMP_NUM_THREADS": str(2 // workers)}
        with start_server(*command, **variables) as server:
            return self.measure_lists(*server, CORNAC_PATH)

    def save_cornac_model(self) -> str:
        """Return the path of a BPR model. It trains briefly, because its latency does not depend on its accuracy."""
        import cornac

        pairs = self.log.read_table("train", "valid").select("user", "item").unique().cast(pl.String).rows()
        dataset = cornac.data.Dataset.from_uir([(*pair, 1) for pair in pairs])
        model = cornac.models.BPR(k=CORNAC_EMBEDDING_DIM, max_iter=10).fit(dataset)
        return str(model.save(str(self.directory), save_trainset=True))

    def read_users(self) -> pl.Series:
        return self.log.read_table("train")["user"].unique().sort()


COLUMNS = {
    "plain": "One client: median / p99, ms",
    "fresh": "With fresh events and `where`",
    "throughput": f"{LIST_CLIENT_COUNT} clients: requests/s",
    "repeated_throughput": "Repeated requests/s",
    "ratios": "× Cornac",
    "events": f"{WRITE_CLIENT_COUNT} writers: events/s",
    "concurrent_lists": "One client meanwhile, ms",
    "megabytes": "PSS, MB",
    "failure_count": "Failed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, help="a model of online-retail with attributes; by default one is fitted")
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each measurement")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], choices=[1, 2])


def run_suite(arguments: argparse.Namespace) -> None:
    log = get_log("online-retail")
    with tempfile.TemporaryDirectory() as directory, run_postgresql() as postgresql:
        load_test, model_path = LoadTest(log, Path(directory), arguments.seconds), arguments.model
        if model_path is None:
            dataset = kinrec.load(log.read_table("train", "valid"), items=log.read_table("items"))
            kinrec.fit(dataset).save(model_path := Path(directory, "retail.kinrec"))
        cornac_model_path = load_test.save_cornac_model()
        print_header("Server", "Workers", *COLUMNS.values())
        for workers in arguments.workers:
            peer_results = load_test.measure_cornac(cornac_model_path, workers)
            print_row("Cornac's BPR", workers, *(peer_results.get(key, "") for key in COLUMNS))
            for store_name, store_url in ("SQLite", ""), ("PostgreSQL", postgresql.create_database()):
                results = load_test.measure_kinrec(model_path, workers, store_url)
                ratios = (results[key] / peer_results[key] for key in ("throughput", "repeated_throughput"))
                results["ratios"] = " / ".join(f"{ratio:.1f}" for ratio in ratios)
                print_row(f"`auto`, {store_name}", workers, *(results[key] for key in COLUMNS))
