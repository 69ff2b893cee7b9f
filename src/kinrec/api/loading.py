"""Loading a dataset, in this process or on a cluster."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from kinrec.data.dataset import Dataset
from kinrec.data.input_tables import Tables
from kinrec.data.load import build_dataset
from kinrec.data.read_options import DateOrder, DecimalMark
from kinrec.data.readers.tables import TableInput
from kinrec.data.shards.parquet import ShardingError
from kinrec.utils.errors import KinrecError
from kinrec.utils.keywords import reject_unknown_keywords


@reject_unknown_keywords
def load(
    tables: Tables,
    links: TableInput | None = None,
    *,
    items: Tables | None = None,
    user_features: Tables | None = None,
    attribute: Mapping[str, str] | None = None,
    event: Mapping[str, float] | None = None,
    seen_event: str | Iterable[str] | None = None,
    columns: Mapping[str, str] | None = None,
    dates: DateOrder | None = None,
    decimal: DecimalMark | None = None,
    min_rating: float | None = None,
    undirected: bool = False,
    encoding: str | None = None,
    separator: str | None = None,
    cluster: str | None = None,
) -> Dataset:
    """Read events, links between users, and attributes.

    Args:
        tables: A table, a mapping from domain names to tables, or a list of either. Tables of the same domain are
            concatenated. A table is a path, a Polars, pandas or Arrow table, a SciPy sparse matrix, a NetworkX graph,
            or "DATABASE#TABLE" or "DATABASE#SELECT ...", where DATABASE is a SQLite or DuckDB file or a PostgreSQL URL.
        links: A table in which `source` follows `target`.
        items: Tables of `item`, optionally `domain`, and any attribute columns. Items without events join the catalog.
        user_features: A table of `user` and any attribute columns.
        attribute: The kind of a column whose inferred one is wrong, such as `{"size": "category"}`, or "ignore".
        event: The objective: the target weight of event types, such as `{"purchase": 1, "cart": 0.3}`. Other types are
            then input only. A negative weight makes a type negative. By default every positive event has the weight 1.
        seen_event: The event types that exclude an item from its user's lists. By default all do. Negative events
            always do.
        columns: The column of each role whose name is not recognized, such as `{"user": "kunde"}`. For a table without
            a header, its number from 1.
        dates: "day-first", "month-first" or "year-first", for a column whose dates are ambiguous.
        decimal: "point" or "comma", for a column whose numbers are ambiguous.
        min_rating: The lowest positive rating. Lower and missing ratings only mark their item as seen. By default,
            ratings in the upper half of their scale are positive, and a pair's latest rating counts.
        undirected: Whether each link also holds from `target` to `source`.
        encoding: The encoding of text files. By default it is detected.
        separator: The field separator of text files. By default it is detected.
        cluster: "local", or the address of a Ray cluster whose workers read the events, if these are Parquet files.
            The result then keeps them in memory-mapped temporary files.
    """
    data = _build_dataset(**locals())
    if errors := [finding.text for finding in data.findings if finding.level == "error"]:
        raise KinrecError(errors[0])
    return data


def _build_dataset(cluster: str | None, **arguments: Any) -> Dataset:
    if cluster is not None:
        from kinrec.training.cluster import connect_workers

        try:
            with connect_workers(cluster, None) as workers:
                return build_dataset(workers=workers, **arguments)
        except ShardingError as error:
            if str(error):
                logging.getLogger("kinrec").warning("%s The calling process reads the tables instead.", error)
    return build_dataset(**arguments)
