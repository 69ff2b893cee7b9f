"""Milliseconds for every verb through Python, the command and HTTP, on three sizes of data.

The model is `auto`, and the peer is the ALS of `implicit` with 128 factors, which takes indices instead of ids. A cell
is the mean after one untimed call, or a single call if that is slow. A command includes its process's startup. Each
request is for another user or item, so that none is served from the cache. `export` is of an `ials` model, and
`compare` of the baselines alone. The fit is timed through Python only on the tiny input.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
import polars as pl
import psutil

import kinrec
from benchmarks.peers.implicit_models import configure_implicit, create_als, fit_implicit, stack_matrices
from benchmarks.speed.verb_inputs import write_inputs
from benchmarks.support.metrics import K
from benchmarks.support.processes import run_server
from benchmarks.support.results import print_header, print_row
from benchmarks.support.timing import connect_client

EVENT_COUNTS = {"tiny": 5_000, "usual": 200_000, "large": 2_000_000}
INTERFACES = PYTHON, COMMAND, HTTP, PEER = "Python", "command", "HTTP", "`implicit`"
#: The number of users in a batch query, and of events or items in a write.
BATCH_SIZE = 100
#: A call is repeated for `MIN_SECONDS`, unless its first run takes over `MAX_REPEATED_SECONDS`.
MIN_SECONDS, MAX_REPEATED_SECONDS = 0.25, 3
RULES = {"where": "price < 30", "max_per": "brand=2", "diversity": 0.3}
#: With these, `ials` runs no hyperparameter search.
IALS_SETTINGS = {"regularization": 30, "alpha": 10, "link_weight": 0.3, "iterations": 1, "factors": 128}


def run_command(*arguments: object, **options: object) -> None:
    words = [*map(str, arguments), *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    result = subprocess.run([sys.executable, "-m", "kinrec", *words], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"kinrec {' '.join(words)} failed: {result.stderr}")


class Workload:
    """The measurements on the inputs in `directory`, which also receives the model and the outputs."""

    def __init__(self, directory: Path, use_cpu_time: bool) -> None:
        self.directory, self.use_cpu_time = directory, use_cpu_time
        self.events_path, self.model_path = directory / "events.parquet", directory / "model.kinrec"
        table_names = {"links": "links", "items": "items", "user_features": "users"}
        self.table_paths = {option: directory / f"{name}.parquet" for option, name in table_names.items()}
        events = pl.read_parquet(self.events_path)
        user_ids, item_ids = (events[name].unique().sort().shuffle(0) for name in ("user", "item"))
        self.users, self.items = cycle(user_ids), cycle(item_ids)
        self.batch_users, self.batch_items = user_ids.head(BATCH_SIZE), item_ids.head(BATCH_SIZE)
        self.new_events = events.tail(BATCH_SIZE).with_columns(pl.col("timestamp") + 3600)
        self.item_changes = self.batch_items.to_frame().with_columns(price=9.99)
        self.server: psutil.Process | None = None
        #: By verb and interface.
        self.seconds = defaultdict[str, dict[str, float]](dict)

    def read_clock(self) -> float:
        """Return the wall time, or the CPU time of this process, its finished commands and the server."""
        if not self.use_cpu_time:
            return time.perf_counter()
        server_seconds = sum(self.server.cpu_times()[:2]) if self.server else 0
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + server_seconds

    def measure_once(self, verb: str, interface: str, function: Callable[[], Any]) -> Any:
        start_time, result = self.read_clock(), function()
        self.seconds[verb][interface] = self.read_clock() - start_time
        return result

    def measure_calls(self, interface: str, functions: dict[str, Callable[[], object]]) -> None:
        for verb, function in functions.items():
            self.measure_once(verb, interface, function)
            if interface != COMMAND and self.seconds[verb][interface] < MAX_REPEATED_SECONDS:
                start_time, call_count = self.read_clock(), 0
                while (seconds := self.read_clock() - start_time) < MIN_SECONDS:
                    function()
                    call_count += 1
                self.seconds[verb][interface] = seconds / call_count

    def load_dataset(self) -> kinrec.Dataset:
        return kinrec.load(self.events_path, **self.table_paths)

    def measure_fit(self, include_python: bool) -> None:
        fit_options = {"out": self.model_path, **self.table_paths}
        self.measure_once("fit", COMMAND, partial(run_command, "fit", self.events_path, **fit_options))
        if include_python:
            self.measure_once("fit", PYTHON, lambda: kinrec.fit(self.load_dataset(), progress=False))

    def measure_python(self) -> None:
        model, dataset = kinrec.open(self.model_path), self.load_dataset()
        users, items = self.users, self.items
        ials_model = kinrec.fit(dataset, "ials", progress=False, **IALS_SETTINGS)
        ials_model.save(self.directory / "ials.kinrec")
        calls = {
            "open, or start the server": lambda: kinrec.open(self.model_path),
            "recommend": lambda: model.recommend(next(users)),
            "recommend, with rules": lambda: model.recommend(next(users), **RULES),
            "recommend, a basket": lambda: model.recommend(basket=[next(items), next(items)]),
            f"recommend, {BATCH_SIZE} users": lambda: model.recommend(self.batch_users),
            "similar": lambda: model.similar(next(items)),
            "together": lambda: model.similar(next(items), kind="together"),
            "friends": lambda: model.friends(next(users)),
            "explain": lambda: model.explain(next(users), k=1),
            "info": model.info,
            "export": lambda: ials_model.export(self.directory / "vectors"),
            "check": lambda: kinrec.check(self.events_path, **self.table_paths),
            "compare": lambda: kinrec.compare(self.load_dataset(), ["popular"], progress=False),
            f"add {BATCH_SIZE} events": lambda: model.update(self.new_events),
            f"change {BATCH_SIZE} items": lambda: model.update(items=self.item_changes),
            "delete a user": lambda: model.update(forget=next(users)),
        }
        self.measure_calls(PYTHON, calls)

    def measure_commands(self) -> None:
        def build_query(verb: str, **options: object) -> Callable[[], None]:
            return partial(run_command, verb, self.model_path, **options)

        def build_update(*arguments: object) -> Callable[[], None]:
            output_path = Path(tempfile.mkdtemp(dir=self.directory), "updated.kinrec")
            return partial(run_command, "update", self.model_path, *arguments, out=output_path)

        def write_table(name: str, table: pl.DataFrame) -> Path:
            table.write_parquet(path := self.directory / f"{name}.parquet")
            return path

        user, item = next(self.users), next(self.items)
        basket_path = write_table("basket", self.batch_items.head(2).to_frame())
        batch_path = write_table("batch", self.batch_users.to_frame())
        items_path = write_table("item-changes", self.item_changes)
        calls = {
            "recommend": build_query("recommend", user=user),
            "recommend, with rules": build_query("recommend", user=user, **RULES),
            "recommend, a basket": build_query("recommend", basket=basket_path),
            f"recommend, {BATCH_SIZE} users": build_query("recommend", users=batch_path),
            "similar": build_query("similar", item=item),
            "together": build_query("similar", item=item, kind="together"),
            "friends": build_query("friends", user=user),
            "explain": build_query("explain", user=user, k=1),
            "info": build_query("info"),
            "export": partial(run_command, "export", self.directory / "ials.kinrec", out=self.directory / "vectors"),
            "check": partial(run_command, "check", self.events_path, **self.table_paths),
            "compare": partial(run_command, "compare", self.events_path, model="popular", **self.table_paths),
            f"add {BATCH_SIZE} events": build_update(write_table("new-events", self.new_events)),
            f"change {BATCH_SIZE} items": build_update("--items", items_path),
            "delete a user": build_update("--forget", user),
        }
        self.measure_calls(COMMAND, calls)

    def measure_http(self) -> None:
        def send_query(route: str, **parameters: object) -> None:
            send_request(f"/{route}?{urlencode(parameters, doseq=True)}")

        def start_server() -> int:
            model_path = shutil.copy(self.model_path, tempfile.mkdtemp(dir=self.directory))
            port, self.server = stack.enter_context(run_server("kinrec", "serve", model_path, "--port={port}"))
            return port

        users, items, events = self.users, self.items, self.new_events.to_dicts()
        calls = {
            "recommend": lambda: send_query("recommend", user=next(users), k=next(list_lengths)),
            "recommend, with rules": lambda: send_query("recommend", user=next(users), **RULES),
            "recommend, a basket": lambda: send_query("recommend", basket=[next(items), next(items)]),
            f"recommend, {BATCH_SIZE} users": lambda: send_request("/recommend", {"users": self.batch_users.to_list()}),
            "similar": lambda: send_query("similar", item=next(items)),
            "together": lambda: send_query("similar", item=next(items), kind="together"),
            "friends": lambda: send_query("friends", user=next(users)),
            "explain": lambda: send_query("explain", user=next(users), k=1),
            "info": lambda: send_query("info"),
            "search users by name": lambda: send_query("search/users", text="corda lu"),
            "search items by title": lambda: send_query("search/items", text="corda lu"),
            f"add {BATCH_SIZE} events": lambda: send_request("/events", {"events": events}),
            f"change {BATCH_SIZE} items": lambda: send_request("/items", {"items": self.item_changes.to_dicts()}),
            "delete a user": lambda: send_request(f"/users/{next(users)}", method="DELETE"),
        }
        list_lengths = cycle(range(K - 3, K + 4))
        with ExitStack() as stack:
            port = self.measure_once("open, or start the server", HTTP, start_server)
            send_request = stack.enter_context(connect_client(port))
            self.measure_calls(HTTP, calls)
        self.server = None

    def measure_peer(self) -> None:
        matrix, rng = stack_matrices(self.load_dataset()), np.random.default_rng(0)
        users, items = (cycle(rng.permutation(count).tolist()) for count in matrix.shape)
        batch = rng.permutation(matrix.shape[0])[:BATCH_SIZE]
        calls = {
            "recommend": lambda: model.recommend(user := next(users), matrix[user], K),
            "recommend, a basket": lambda: model.recommend(0, matrix[next(users)], K, recalculate_user=True),
            f"recommend, {BATCH_SIZE} users": lambda: model.recommend(batch, matrix[batch], K),
            "similar": lambda: model.similar_items(next(items), K),
            "explain": lambda: model.explain(next(users), matrix, next(items)),
            f"add {BATCH_SIZE} events": lambda: model.partial_fit_users(batch, matrix[batch]),
        }
        with configure_implicit():
            model = self.measure_once("fit", PEER, partial(fit_implicit, partial(create_als, 30, 10), matrix))
            self.measure_calls(PEER, calls)


def format_milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{float(f'{1000 * seconds:.2g}'):,g}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", nargs="+", default=list(EVENT_COUNTS), choices=EVENT_COUNTS)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine that is not idle")
    parser.add_argument("--directory", type=Path, help="a new directory that keeps the inputs and the models")


def run_suite(arguments: argparse.Namespace) -> None:
    results = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for size in arguments.sizes:
            write_inputs(directory := Path(arguments.directory or temporary_directory, size), EVENT_COUNTS[size])
            workload = Workload(directory, arguments.cpu_time)
            if not results:  # Compiles the kernels, and loads them into this process.
                write_inputs(warmup_directory := Path(temporary_directory, "warmup"), EVENT_COUNTS["tiny"])
                kinrec.fit(
                    Workload(warmup_directory, False).load_dataset(), folds=1, max_trees=2, progress=False
                ).warm()
            workload.measure_fit(include_python=size == "tiny")
            workload.measure_python()
            workload.measure_commands()
            workload.measure_http()
            workload.measure_peer()
            results.append(workload.seconds)
    headers = ([f"{EVENT_COUNTS[size]:,} events: {PYTHON}", *INTERFACES[1:]] for size in arguments.sizes)
    print_header("Milliseconds", *(cell for cells in headers for cell in cells))
    for verb in results[0]:
        print_row(verb, *(format_milliseconds(seconds[verb].get(name)) for seconds in results for name in INTERFACES))
