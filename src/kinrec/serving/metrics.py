"""Prometheus metrics. No label contains text from a request.

With several workers, each counts in a file of a shared directory. The files outlive it, so no total ever decreases.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest, multiprocess
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kinrec.serving.hot_reload import LoadedModel
from kinrec.utils.files import write_atomically

MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

# Each has a label. One without would create a file in every process that imports this module, as each fold does.
REQUESTS = Counter("kinrec_requests", "Completed requests.", ["route", "status"], registry=None)
LATENCY = Histogram("kinrec_request_seconds", "Request latency.", ["route"], buckets=LATENCY_BUCKETS, registry=None)
LISTS = Counter("kinrec_lists", "Recommendation lists, by what they are based on.", ["basis"], registry=None)
EMPTY_LISTS = Counter("kinrec_empty_lists", "Recommendation lists without any item.", ["basis"], registry=None)
EVENTS = Counter("kinrec_events", "Posted events that were accepted, or were duplicates.", ["outcome"], registry=None)
DROPPED_LOG_LINES = Counter("kinrec_dropped_log_lines", "Lines that would have blocked.", ["event"], registry=None)

_fold_counts = {"succeeded": 0, "failed": 0}


def record_request(route: str, status_code: int, seconds: float) -> None:
    _get_series(REQUESTS, route, status_code).inc()
    _get_series(LATENCY, route).observe(seconds)


def record_lists(records: Iterable[Mapping[str, Any]]) -> None:
    """Count the lists of a /recommend response, each of which has `basis` and `items`."""
    for record in records:
        _get_series(LISTS, record["basis"]).inc()
        _get_series(EMPTY_LISTS, record["basis"]).inc(not record["items"])


def record_events(accepted_count: int, duplicate_count: int) -> None:
    _get_series(EVENTS, "accepted").inc(accepted_count)
    _get_series(EVENTS, "duplicate").inc(duplicate_count)


def record_fold(outcome: Literal["succeeded", "failed"]) -> None:
    """Call this in the process that runs `serve`. It is not a worker, so it publishes its counts in a file."""
    _fold_counts[outcome] += 1
    if path := _get_fold_counts_path():
        with suppress(OSError), write_atomically(path) as file:  # After a failure, the next call writes the counts.
            file.write(json.dumps(_fold_counts).encode())


def render_metrics(loaded: LoadedModel, event_lag: tuple[int, float] | None) -> bytes:
    """Return the metrics of all workers in the Prometheus text format.

    `event_lag` is the count of stored changes that `loaded` lacks and the age in seconds of the oldest, or None if the
    store cannot be read.
    """
    record_events(0, 0)  # Prometheus misses the first increase of a series that does not start at zero.
    registry = CollectorRegistry()
    if MULTIPROCESS_DIRECTORY_VARIABLE in os.environ:
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    else:
        ProcessCollector(registry=registry)
        for collector in REQUESTS, LATENCY, LISTS, EMPTY_LISTS, EVENTS, DROPPED_LOG_LINES:
            registry.register(collector)
    registry.register(StateCollector(loaded, event_lag))
    return generate_latest(registry)


class StateCollector(Collector):
    """The metrics that are read at the time of a scrape, rather than counted by the workers."""

    def __init__(self, loaded: LoadedModel, event_lag: tuple[int, float] | None) -> None:
        self._loaded, self._event_lag = loaded, event_lag

    def collect(self) -> Iterator[Metric]:
        loaded, lag = self._loaded, self._event_lag
        yield GaugeMetricFamily("kinrec_model_loaded_timestamp_seconds", "When the model was loaded.", loaded.loaded_at)
        yield GaugeMetricFamily("kinrec_model_stale", "1 if the model file is not the served model.", loaded.is_stale)
        yield GaugeMetricFamily("kinrec_store_up", "1 if the store can be read.", lag is not None)
        if lag is not None:
            yield GaugeMetricFamily("kinrec_pending_changes", "Stored changes that the model lacks.", lag[0])
            yield GaugeMetricFamily("kinrec_event_lag_seconds", "The age of the oldest pending change.", lag[1])
        folds = CounterMetricFamily("kinrec_folds", "Updates of the model from the store.", labels=["outcome"])
        path = _get_fold_counts_path()
        for outcome, count in (json.loads(path.read_bytes()) if path and path.exists() else _fold_counts).items():
            folds.add_metric([outcome], count)
        yield folds


@cache
def _get_series(metric: Counter | Histogram, *label_values: object) -> Any:
    """A cached `metric.labels`, which validates its arguments and takes a lock on each call."""
    return metric.labels(*label_values)


def _get_fold_counts_path() -> Path | None:
    directory = os.environ.get(MULTIPROCESS_DIRECTORY_VARIABLE)
    return Path(directory, "folds.json") if directory else None
