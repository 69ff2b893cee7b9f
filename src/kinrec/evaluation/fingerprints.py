"""Content hashes that identify the data of a run, for caches and tuned settings."""

import hashlib
import json
from collections.abc import Iterable, Mapping

import polars as pl

from kinrec.data.dataset import Dataset
from kinrec.data.event_log import get_all_item_ids
from kinrec.utils.arrays import IntArray


def hash_dataset(dataset: Dataset, partitions: Mapping[str, IntArray], test: pl.DataFrame | None) -> str:
    """`partitions` has the partition of each event by domain, and `test` the targets if they are to be covered."""
    rule = dataset.events.feedback_rule
    frames = [dataset.users.text.to_frame("user"), dataset.links, test]
    for name, domain in dataset.domains.items():
        frames.append(get_all_item_ids(domain.items, domain.events).to_frame("item"))
        frames.append(pl.DataFrame(domain.events.to_columns() | {"partitions": partitions[name]}))
    frames += [table.frame for table in (dataset.attributes.users, *dataset.attributes.items.values()) if table]
    event_options = [rule.target_weights, rule.seen_types] if rule.target_weights or rule.seen_types else []
    return hash_frames(frames, [*dataset.domains, *event_options])


def hash_frames(frames: Iterable[pl.DataFrame | None], header: object = None) -> str:
    """Return a hash of the contents of `frames`, and of the JSON-compatible `header`."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for frame in frames:
        is_nested = frame is not None and any(dtype.is_nested() for dtype in frame.dtypes)
        digest.update(
            json.dumps(None if frame is None else frame.write_ndjson() if is_nested else frame.write_csv()).encode()
        )
    return digest.hexdigest()[:16]
