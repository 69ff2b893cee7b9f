"""The latest events of a long log, which bound the time and the memory of what is computed from it."""

from dataclasses import replace

import numpy as np

from kinrec.data.event_log import DomainEvents
from kinrec.data.interactions import InteractionMatrices

DEFAULT_MAX_EVENTS = 30_000_000
#: The start of a window is estimated on about this many events.
TIME_SAMPLE_SIZE = 1_000_000


def select_latest_events(
    interactions: InteractionMatrices, max_events: int = DEFAULT_MAX_EVENTS
) -> InteractionMatrices:
    """Return about the latest `max_events` events, with the same indices, or `interactions` if it has no more.

    Only the largest domains are cut, to equal sizes. A domain without timestamps is never cut.
    """
    if not interactions.timestamps or len(log := interactions.event_log) <= max_events:
        return interactions
    sizes = np.sort([len(log.domains[domain]) for domain in interactions.timestamps])
    quota = int(((max_events - sizes.cumsum() + sizes) / np.arange(len(sizes), 0, -1)).max())
    domains = tuple(
        _take_latest_events(events, quota) if domain in interactions.timestamps else events
        for domain, events in enumerate(log.domains)
    )
    is_cut = sum(map(len, domains)) < len(log)
    return interactions.replace_events(replace(log, domains=domains)) if is_cut else interactions


def _take_latest_events(events: DomainEvents, count: int) -> DomainEvents:
    """Simultaneous events stay together. A window without a positive pair could not be fitted, so it is not cut."""
    if events.times is None or len(events) <= count:
        return events
    sample = events.times[:: len(events) // TIME_SAMPLE_SIZE + 1]
    latest = events.filter(events.times >= np.quantile(sample, 1 - count / len(events), method="higher"))
    return latest if latest.pairs.matrix.nnz else events
