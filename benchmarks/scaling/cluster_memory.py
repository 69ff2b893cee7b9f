"""The calling process's peak memory, with and without a Ray cluster of two nodes on loopback. It needs Linux.

Anonymous memory is what the process must own. Resident memory adds the mapped pages of files, which the kernel
reclaims when memory is short, and of Ray's object store.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import polars as pl
import psutil

from benchmarks.support.generated_log import EVENTS_PER_USER, generate_log
from benchmarks.support.processes import compile_kernels
from benchmarks.support.results import print_header, print_row
from kinrec.training.cluster.connection import LOOPBACK_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT

SAMPLE_SECONDS, OBJECT_STORE_BYTES = 0.01, 500_000_000
LOAD_SCRIPT = "import kinrec, sys; kinrec.load('events', items='items.parquet', cluster=(sys.argv[2:] or [None])[0])"


class CallerUsage(NamedTuple):
    seconds: float
    anonymous_bytes: int
    resident_bytes: int


@contextmanager
def start_cluster() -> Iterator[str]:
    """Yield the address of two nodes, each with one CPU and its own object store."""
    authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ.update(NO_TELEMETRY_ENVIRONMENT | LOOPBACK_ENVIRONMENT | authentication)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        yield cluster.address
    finally:
        cluster.shutdown()


def measure_caller(directory: Path, *arguments: str) -> CallerUsage:
    """Run Python with `arguments` in `directory`, and sample the memory of that process alone."""
    start_time, anonymous_bytes, resident_bytes = time.perf_counter(), 0, 0
    with psutil.Popen(
        [sys.executable, *arguments], cwd=directory, stderr=subprocess.STDOUT, stdout=sys.stderr
    ) as caller:
        while caller.poll() is None:
            memory = caller.memory_info()
            anonymous_bytes = max(anonymous_bytes, memory.rss - memory.shared)
            resident_bytes = max(resident_bytes, memory.rss)
            time.sleep(SAMPLE_SECONDS)
    if caller.returncode:
        raise subprocess.CalledProcessError(caller.returncode, arguments)
    usage = CallerUsage(time.perf_counter() - start_time, anonymous_bytes, resident_bytes)
    print(*arguments[2:], usage, file=sys.stderr, flush=True)
    return usage


def measure_jobs(directory: Path, cluster: str | None, arguments: argparse.Namespace) -> dict[str, CallerUsage]:
    suffix, options = ("cluster", ["--cluster", cluster]) if cluster else ("local", [])
    model_path, command = f"{suffix}.kinrec", ["-m", "kinrec"]
    fit_options = ["--items", "items.parquet", "--model", arguments.model, "--out", model_path]
    jobs = {
        "load": ["-c", LOAD_SCRIPT],
        "fit": [*command, "fit", "events", *fit_options],
        "recommend": [*command, "recommend", model_path, "--users", "users.parquet", "--out", f"{suffix}-lists"],
    }
    return {name: measure_caller(directory, *jobs[name], *options) for name in arguments.jobs}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--events", type=int, nargs=2, default=[4_000_000, 16_000_000], help="the two sizes")
    parser.add_argument("--model", default="auto max_events=1000000")
    parser.add_argument("--users", type=int, default=100_000, help="the number of users who get lists")
    parser.add_argument("--jobs", nargs="+", choices=("load", "fit", "recommend"), default=["load", "fit", "recommend"])


def run_suite(arguments: argparse.Namespace) -> None:
    compile_kernels()
    usages = {}
    with start_cluster() as address:
        for event_count in arguments.events:
            with tempfile.TemporaryDirectory() as name:
                generate_log(directory := Path(name), event_count)
                user_count = min(arguments.users, event_count // EVENTS_PER_USER)
                pl.DataFrame({"user": range(user_count)}).write_parquet(directory / "users.parquet")
                for cluster in None, address:
                    usages[event_count, cluster] = measure_jobs(directory, cluster, arguments)
    sizes, added_events = (
        " / ".join(f"{count / 1e6:g}M" for count in arguments.events),
        arguments.events[1] - arguments.events[0],
    )
    print_header(
        "Job", "Cluster", f"Seconds, {sizes}", "Anonymous MB", "Bytes an event", "Resident MB", "Bytes an event"
    )
    for job, cluster in product(arguments.jobs, (None, address)):
        seconds, *memories = zip(*(usages[event_count, cluster][job] for event_count in arguments.events), strict=True)
        cells = [f"{seconds[0]:.0f} / {seconds[1]:.0f}"]
        for small, large in memories:
            cells += [f"{small / 1e6:,.0f} / {large / 1e6:,.0f}", f"{(large - small) / added_events:.1f}"]
        print_row(f"`{job}`", "yes" if cluster else "no", *cells)
