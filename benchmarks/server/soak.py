"""A soak test of the server: no acknowledged event is lost or doubled, and memory is flat.

Clients write, read and delete on loopback, and check each response (soak_clients.py). Meanwhile the server folds, the
model is updated, refitted and rolled back, and processes are killed. The exit status is 1 after any violation.
"""

import argparse
import itertools
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
import psutil

import kinrec
from benchmarks.server.soak_clients import Ledger, SoakClient
from benchmarks.support.datasets import Benchmark, get_log
from benchmarks.support.processes import run_postgresql, run_server
from benchmarks.support.results import print_header, print_row
from kinrec.api.previous_model import get_previous_path
from kinrec.data.event_log import get_all_item_ids
from kinrec.serving.store import EventStore

CLIENT_COUNT, WORKER_COUNT, REPORTED_PERIOD_COUNT = 3, 2, 5
UPDATE_INTERVAL_SECONDS, KILL_INTERVAL_SECONDS, MAINTENANCE_PAUSE_SECONDS, SAMPLE_INTERVAL_SECONDS = 10, 20, 10, 2
FOLD_TIMEOUT_SECONDS = 300
MAX_PRINTED_LINES = 20
#: Parts of the command lines of the server's child processes.
WORKER_COMMAND, FOLD_COMMAND = "spawn_main", "kinrec.serving.folding"


@dataclass
class Soak:
    benchmark: Benchmark
    model_path: Path
    store_url: str
    fit_options: list[str]
    ledger: Ledger = field(default_factory=Ledger)
    is_stopped: threading.Event = field(default_factory=threading.Event)
    #: The name of each completed maintenance step and kill.
    actions: list[str] = field(default_factory=list)

    def fit_model(self, output_path: Path, *tables: object) -> None:
        inputs = *self.benchmark.build_input_arguments("train", "valid"), *tables
        run_command(
            "fit", *inputs, "--items", self.benchmark.get_path("items"), *self.fit_options, "--out", output_path
        )

    def export_events(self) -> str:
        """Return a table with every event sent so far, also those that are in flight or of deleted users."""
        self.ledger.get_event_frame().write_parquet(path := self.model_path.with_name("export.parquet"))
        return f"{self.benchmark.read_table('train')['domain'][0]}={path}"

    def maintain_model(self) -> None:
        def swap_in_refit() -> None:
            self.fit_model(new_path := self.model_path.with_name("new.kinrec"), self.store_url)
            new_path.replace(self.model_path)

        steps = itertools.cycle(
            {
                "update from an export": lambda: run_command("update", self.model_path, self.export_events()),
                "refit from an export": lambda: self.fit_model(self.model_path, self.export_events()),
                "rollback": lambda: run_command("rollback", self.model_path),
                "refit from the store, renamed into place": swap_in_refit,
            }.items()
        )
        while not self.is_stopped.wait(MAINTENANCE_PAUSE_SECONDS):
            name, run_step = next(steps)
            run_step()
            self.record_action(f"{name}{' (ended after the load)' * self.is_stopped.is_set()}")

    def kill_processes(self, server: psutil.Process) -> None:
        """The oldest worker is never killed, since that would hide a leak. The fold process is killed while it runs."""
        for command in itertools.cycle((WORKER_COMMAND, FOLD_COMMAND)):
            # A fold completes before each kill, or on a busy machine none would.
            fold_count = self.count_log_events()["fold"]
            self.is_stopped.wait(KILL_INTERVAL_SECONDS)
            while self.count_log_events()["fold"] == fold_count and not self.is_stopped.wait(SAMPLE_INTERVAL_SECONDS):
                pass
            while not (targets := find_kill_targets(server, command)) and not self.is_stopped.wait(0.2):
                pass
            if self.is_stopped.is_set():
                return
            targets[-1].kill()
            self.record_action(f"kill -9 of {'a worker' if command == WORKER_COMMAND else 'the fold process'}")

    def read_log(self) -> list[dict[str, str]]:
        """Return the server's log, without its requests."""
        lines = (
            line for line in self.model_path.with_suffix(".log").read_text().splitlines() if '"request"' not in line
        )
        return [json.loads(line) if line.endswith("}") else {"event": "other", "message": line} for line in lines]

    def count_log_events(self) -> Counter[str]:
        return Counter(record["event"] for record in self.read_log())

    def sample_memory(self, server: psutil.Process) -> list[list[float]]:
        """Return the PSS of all processes, the supervisor and the oldest worker, and the model's size, in MB."""
        samples = []
        while not self.is_stopped.wait(SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                processes = [server, *server.children(recursive=True)]
                sizes = {process: process.memory_full_info().pss for process in processes}
                worker_size = sizes[find_children(server, WORKER_COMMAND)[0]]
                sample = sum(sizes.values()), sizes[server], worker_size, self.model_path.stat().st_size
                samples.append([size / 1e6 for size in sample])
        return samples

    def record_action(self, name: str) -> None:
        self.actions.append(name)
        print(time.strftime("%X"), name, file=sys.stderr, flush=True)

    def wait_for_fold(self) -> kinrec.Recommender:
        deadline = time.monotonic() + FOLD_TIMEOUT_SECONDS
        with EventStore(self.store_url) as store:
            while time.monotonic() < deadline:
                model = kinrec.open(self.model_path)
                if model.snapshot.watermarks.get(store.store_id) == store.read_head().position:
                    return model
                time.sleep(SAMPLE_INTERVAL_SECONDS)
        raise TimeoutError(f"The store was not folded into the model within {FOLD_TIMEOUT_SECONDS} s.")

    def check_final_state(self, model: kinrec.Recommender) -> None:
        """Compare the number of events of each pair, in the model and in the store, with the number sent."""
        ledger, deleted_users = self.ledger, set(self.ledger.deleted_users)
        sent_pairs = ledger.get_event_frame().select("user", "item")
        all_pairs = pl.concat([self.benchmark.read_table("train", "valid").select("user", "item"), sent_pairs])
        stored = kinrec.load(self.store_url)
        for name, data, pairs in (
            ("model", model.snapshot.fitted_data, all_pairs),
            ("store", stored.fitted_data, sent_pairs),
        ):
            [items], [events] = data.items.values(), data.interactions.event_log.domains
            users = data.users.text.cast(pl.Int64)
            actual = Counter(zip(users[events.users], get_all_item_ids(items, events)[events.items], strict=True))
            expected = Counter(pairs.filter(~pl.col("user").is_in(deleted_users)).iter_rows())
            surplus = {pair: count for pair, count in (actual - expected).items() if pair[0] not in deleted_users}
            for kind, counts in ("lost", expected - actual), ("doubled", surplus):
                subject = f"the {name}, such as {list(counts)[:3]}"
                ledger.check_equal(f"{kind} events", sum(counts.values()), 0, subject)
            ledger.check_equal("deleted users", deleted_users & set(users), set(), f"the {name}")
        if (previous_path := get_previous_path(self.model_path)).exists():
            users = kinrec.open(previous_path).users.cast(pl.Int64)
            ledger.check_equal("deleted users", deleted_users & set(users), set(), "the previous model")
        for item, price in dict(ledger.prices).items():
            listed_items = model.recommend(anonymous=True, where=f"price = {price}")["item"].to_list()
            ledger.check_equal("items with a final price", listed_items, [item], price)


def run_command(*arguments: object) -> None:
    result = subprocess.run([sys.executable, "-m", "kinrec", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"kinrec {arguments[0]} failed: {result.stderr}")


def find_children(server: psutil.Process, command: str) -> list[psutil.Process]:
    """Return the child processes whose command line contains `command`, oldest first."""
    children = [child for child in server.children() if command in " ".join(child.cmdline())]
    return sorted(children, key=lambda child: (child.create_time(), child.pid))


def find_kill_targets(server: psutil.Process, command: str) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        children = find_children(server, command)
        if command == WORKER_COMMAND:
            return children[1:]
        return [child for child in children if child.status() == psutil.STATUS_RUNNING]
    return []


def print_report(soak: Soak, memory_samples: list[list[float]]) -> None:
    ledger = soak.ledger
    print_header("Quantity", "Count")
    print_row("acknowledged events", f"{len(ledger.events):,}")
    print_row("deleted users", len(ledger.deleted_users))
    for prefix, names in (
        ("", soak.actions),
        ("logged: ", soak.count_log_events()),
        ("requests: ", ledger.outcomes),
        ("checks: ", ledger.checks),
    ):
        for name, count in sorted(Counter(names).items()):
            print_row(f"{prefix}{name}", f"{count:,}")
    print_row("violations", len(ledger.violations))
    print_header("Period", "Median PSS, MB", "Net of the model's growth", "Supervisor", "Oldest worker", "Model file")
    medians = [np.median(samples, axis=0) for samples in np.array_split(memory_samples, REPORTED_PERIOD_COUNT)]
    for period, (total, *sizes) in enumerate(medians, 1):
        print_row(period, *(f"{size:,.0f}" for size in (total, total - sizes[-1] + medians[0][-1], *sizes)))
    messages = Counter(record.get("message") for record in soak.read_log() if record.get("level") != "info")
    print("\nWarnings of the server:", *messages.most_common(MAX_PRINTED_LINES), sep="\n")
    print("\nViolations:", *ledger.violations[: MAX_PRINTED_LINES // 2], sep="\n")
    print(*ledger.violations[MAX_PRINTED_LINES // 2 :][-MAX_PRINTED_LINES // 2 :], sep="\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", choices=("sqlite", "postgresql"), default="sqlite")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=100, help="the maximum number of events a second")
    parser.add_argument("--model", type=Path, help="a model of train and valid to start from, instead of fitting one")
    parser.add_argument("--fit-options", type=shlex.split, default=[], help="such as '--model knn'")
    parser.add_argument("--directory", type=Path, help="a new directory that keeps the model, the store and the log")
    parser.add_argument("--inject-faults", action="store_true", help="show that the final check can fail")


def run_suite(arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        directory = arguments.directory or Path(stack.enter_context(tempfile.TemporaryDirectory()), "soak")
        directory.mkdir()
        model_path = directory / "shop.kinrec"
        store_url = f"sqlite:///{model_path}.store"
        if arguments.store == "postgresql":
            store_url = stack.enter_context(run_postgresql()).get_url()
        soak = Soak(get_log("online-retail"), model_path, store_url, arguments.fit_options)
        if arguments.model:
            shutil.copyfile(arguments.model, model_path)
        else:
            soak.fit_model(model_path)
        pairs = soak.benchmark.load_dataset("train", "valid").to_frame().select("user", "item", "weight")
        command = "kinrec", "serve", model_path, "--port", "{port}", "--workers", WORKER_COUNT
        environment = {"KINREC_STORE": store_url, "KINREC_UPDATE_INTERVAL": str(UPDATE_INTERVAL_SECONDS)}
        log = stack.enter_context(model_path.with_suffix(".log").open("w"))
        port, server = stack.enter_context(run_server(*command, output=log, **environment))
        clients = [SoakClient(port, soak.ledger, index, CLIENT_COUNT, pairs) for index in range(CLIENT_COUNT)]
        clients[0].wait_for_server()
        with ThreadPoolExecutor(CLIENT_COUNT + 3) as executor:
            rate = arguments.rate / CLIENT_COUNT
            tasks = [executor.submit(client.run_until_stopped, rate, soak.is_stopped) for client in clients]
            tasks += [executor.submit(soak.maintain_model), executor.submit(soak.kill_processes, server)]
            tasks.append(executor.submit(soak.sample_memory, server))
            try:
                wait(tasks, arguments.seconds, FIRST_EXCEPTION)
            finally:
                soak.is_stopped.set()
        *_, memory_samples = [task.result() for task in tasks]
        if arguments.inject_faults:
            clients[0].inject_faults()
        soak.check_final_state(soak.wait_for_fold())
        print_report(soak, memory_samples)
    sys.exit(bool(soak.ledger.violations))
