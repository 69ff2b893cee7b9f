"""Runs one model on one protocol, measures its cost, and caches the result so that an experiment can resume."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil

from kinrec.evaluation.model_adapters import BuiltinModelAdapter, ModelAdapter
from kinrec.evaluation.protocol import EvaluationProtocol, partition_by_domain
from kinrec.evaluation.versions import get_library_versions
from kinrec.scoring import FactorScorer, QueryBatch
from kinrec.training.context import Device, FitContext
from kinrec.training.progress import Progress, iterate_without_progress
from kinrec.utils.arrays import create_empty_matrix
from kinrec.utils.files import write_atomically
from kinrec.utils.task_cache import TaskCache
from kinrec.utils.workers import LOCAL_WORKERS, PendingResult, Workers

#: The key of the run record in the metadata of a cached Parquet file.
RECORD_METADATA_KEY = "kinrec"
MEMORY_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Run:
    #: `domain, user, item, rank`.
    recommendations: pl.DataFrame
    #: The configuration that reproduces the run, its training results, and its time and memory.
    record: dict[str, Any]

    def get_recommendations(self, domain: str) -> pl.DataFrame:
        return self._recommendations_by_domain.get(domain, self.recommendations.clear())

    @cached_property
    def _recommendations_by_domain(self) -> dict[str, pl.DataFrame]:
        return partition_by_domain(self.recommendations)


@dataclass(frozen=True)
class Runner:
    #: Finished runs are cached in its subdirectory `runs`. None disables the cache.
    output_directory: Path | None = None
    threads: int = 1
    device: Device = "auto"
    progress: Progress = iterate_without_progress
    workers: Workers = LOCAL_WORKERS
    #: By `id(protocol)`, so that a worker receives each protocol once. The reference prevents reuse of the id.
    _submitters: dict[int, tuple[EvaluationProtocol, Callable[..., PendingResult[Run]]]] = field(default_factory=dict)

    def submit_run(self, adapter: ModelAdapter, protocol: EvaluationProtocol, seed: int) -> PendingResult[Run]:
        """Schedule a run unless it is cached, and return a function that blocks until its result is available."""
        config = adapter.config | protocol.config | {"seed": seed, "versions": get_library_versions()}
        context = FitContext(
            protocol.split.dataset.interactions, seed, self.threads, self.device, self.progress, workers=self.workers
        )
        if not adapter.is_trainable:  # Its input file may exist on this machine only.
            return partial(_execute_run, protocol, context, adapter, config)
        if id(protocol) not in self._submitters:
            submitter = self.workers.create_submitter(partial(_execute_run, protocol, context.for_worker()))
            self._submitters[id(protocol)] = protocol, submitter
        submit = partial(self._submitters[id(protocol)][1], adapter, config)
        if not (self.output_directory and adapter.is_cacheable):
            return submit()
        return self._cache.submit_once(config, submit)

    @cached_property
    def _cache(self) -> TaskCache[Run]:
        assert self.output_directory
        return TaskCache(self.output_directory / "runs", ".parquet", _read_cached_run, _write_cached_run)


def _write_cached_run(path: Path, run: Run) -> None:
    with write_atomically(path) as file:
        run.recommendations.write_parquet(file, metadata={RECORD_METADATA_KEY: json.dumps(run.record)})


def _read_cached_run(path: Path) -> Run | None:
    """Return None if the file is missing or corrupt, so that the run is repeated."""
    try:
        content = path.read_bytes()
        return Run(pl.read_parquet(content), json.loads(pl.read_parquet_metadata(content)[RECORD_METADATA_KEY]))
    except (OSError, KeyError, ValueError, pl.exceptions.PolarsError):
        return None


def _execute_run(
    protocol: EvaluationProtocol, context: FitContext, adapter: ModelAdapter, config: dict[str, Any]
) -> Run:
    context = replace(context, seed=config["seed"])
    _warm_up(adapter, protocol)
    with _monitor_memory() as memory:
        start_time = time.perf_counter()
        result = adapter.fit(protocol, context)
        fit_end_time = time.perf_counter()
        recommendations = protocol.rank_scores(result.compute_scores())
        end_time = time.perf_counter()
    cost = {
        "fit_seconds": fit_end_time - start_time,
        "rank_seconds": end_time - fit_end_time,
        "memory_mb": (memory.peak_bytes - memory.initial_bytes) / 1e6,
    }
    training = {"chosen": result.best_params, "curve": result.learning_curve, "cut_short": result.hit_epoch_limit}
    training |= {"learning_curves": result.learning_curves, "ignores_history": result.ignores_history}
    hardware = {"threads": context.threads, "device": context.device}
    return Run(recommendations, config | training | hardware | (cost if adapter.is_trainable else dict.fromkeys(cost)))


def _warm_up(adapter: ModelAdapter, protocol: EvaluationProtocol) -> None:
    """Initialize the state that all runs share, so that it does not count towards the cost of the first run."""
    _ = protocol.candidates if protocol.negatives else protocol.users
    if isinstance(adapter, BuiltinModelAdapter):
        empty_matrix = create_empty_matrix(1, 1)
        FactorScorer.from_popularity([empty_matrix]).select_top_k(QueryBatch(0, np.arange(1), empty_matrix), None, 1)
        if adapter.model.requires_torch:
            import_module("torch._dynamo")  # Optimizers import this on first use, which takes seconds.


@dataclass
class _MemoryUsage:
    """The resident set size of this process."""

    initial_bytes: int
    peak_bytes: int


@contextmanager
def _monitor_memory() -> Iterator[_MemoryUsage]:
    process, stop_event = psutil.Process(), threading.Event()
    initial_bytes = process.memory_info().rss
    usage = _MemoryUsage(initial_bytes, initial_bytes)

    def poll_memory() -> None:
        while not stop_event.wait(MEMORY_POLL_SECONDS):
            usage.peak_bytes = max(usage.peak_bytes, process.memory_info().rss)

    monitor_thread = threading.Thread(target=poll_memory, daemon=True)
    monitor_thread.start()
    try:
        yield usage
    finally:
        stop_event.set()
        monitor_thread.join()
