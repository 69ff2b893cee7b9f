"""Reading Python objects. They are recognized by their attributes, so that optional libraries are not imported."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from importlib import import_module
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import issparse

from kinrec.data.readers.columns import ColumnSpec
from kinrec.data.readers.raw_table import RawTable
from kinrec.utils.errors import KinrecError, require_extra

TABLE_PATH = re.compile(
    r"(?i)\.(csv|tsv|txt|dat|inter|parquet|pq|arrow|feather|jsonl?|xls.?|mat|mtx|gz|zip)(/|$)|\*"
    r"|\.(db3?|sqlite3?|store|duckdb|ddb)#|^(postgres(ql)?|sqlite|duckdb)(\+\w+)?://"
)
COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)
TABLE_TYPES = "a path, a Polars, pandas or Arrow table, a list of tuples or dicts, a sparse matrix or a NetworkX graph"


def is_table(value: Any) -> bool:
    if isinstance(value, str | os.PathLike | pl.DataFrame | pl.LazyFrame) or issparse(value):
        return True
    return hasattr(value, "itertuples") or hasattr(value, "is_directed") or _is_arrow(value) or _is_records(value)


def _is_arrow(value: object) -> bool:
    """A column can be a stream too, but it has no schema of named fields."""
    return hasattr(value, "__arrow_c_stream__") and (hasattr(value, "schema") or hasattr(value, "columns"))


def _is_records(value: object) -> bool:
    """Distinguish a list of rows, or a dict of columns, from a collection of tables, by the cells of its first row."""
    if isinstance(value, Mapping) and all(isinstance(column, list) and column for column in value.values()):
        value = [[column[0] for column in value.values()]]
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | Mapping)):
        return False
    cells = value[0].values() if isinstance(value[0], Mapping) else value[0]
    return not all(
        os.path.exists(cell) or TABLE_PATH.search(cell)  # noqa: PTH110 - Path.exists raises on long text
        if isinstance(cell, str)
        else is_table(cell) or isinstance(cell, list | tuple | Mapping)
        for cell in cells
    )


def read_object(value: Any, location: str, spec: ColumnSpec) -> RawTable:
    if not is_table(value):
        raise KinrecError(f"{location} must be {TABLE_TYPES}, not {type(value).__name__}.")
    if issparse(value):
        return read_sparse_matrix(value, location, spec)
    if hasattr(value, "is_directed"):
        return _read_graph(value, location, spec)
    if hasattr(value, "itertuples"):
        table = _read_pandas(value, location)
    elif isinstance(value, pl.DataFrame | pl.LazyFrame) or _is_arrow(value):
        table = RawTable.from_frame(
            value.collect() if isinstance(value, pl.LazyFrame) else pl.DataFrame(value), location
        )
    else:
        table = read_records(value, location)
    # A frame without a header still has default labels, which the caller may use in `columns`.
    labels = [name.removeprefix("column_") for name in table.names]
    has_default_labels = labels in ([str(index + first) for index in range(len(labels))] for first in (0, 1))
    return (
        table.drop_header()
        if has_default_labels and set(table.names).isdisjoint(spec.options.columns.values())
        else table
    )


def read_sparse_matrix(matrix: Any, location: str, spec: ColumnSpec, first_id: int = 0) -> RawTable:
    """Rows and columns are numbered from `first_id`, and values are weights."""
    if matrix.ndim != 2 or np.iscomplexobj(matrix):
        raise KinrecError(f"{location}: a matrix must have two dimensions and real values.")
    entries = matrix.tocoo()
    ids = {role: indices + first_id for role, indices in zip(spec.schema.required, entries.coords, strict=False)}
    return RawTable.from_frame(pl.DataFrame({**ids, "weight": entries.data.astype(np.float64)}), location)


def read_records(records: Any, location: str) -> RawTable:
    """Read a dict of columns, or a list of dicts, named tuples or tuples."""
    dict_rows = records if not isinstance(records, Mapping) and all(isinstance(row, Mapping) for row in records) else ()
    if not isinstance(records, Mapping):
        if not all(isinstance(row, list | tuple | Mapping) for row in records):
            raise KinrecError(f"{location}: every row of a list must be a tuple or a dict.")
        rows = [
            row if isinstance(row, Mapping) else getattr(row, "_asdict", dict)() or dict(enumerate(row))
            for row in records
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        records = {name: [row.get(name) for row in rows] for name in names}
    if len(set(map(len, columns := list(records.values())))) > 1:
        raise KinrecError(f"{location}: the columns differ in length.")
    return RawTable(location, list(map(str, records)), lambda index: _build_column(columns[index]), records=dict_rows)


def _build_column(cells: Sequence[Any]) -> pl.Series:
    """If any cell is a collection, every cell becomes a list, and a missing value null."""
    if not any(issubclass(cell_type, COLLECTION_TYPES) for cell_type in set(map(type, cells))):
        return pl.Series(cells, strict=False)

    def convert_cell(cell: Any) -> list[Any] | None:
        if isinstance(cell, COLLECTION_TYPES):
            return (
                cell.tolist()
                if isinstance(cell, np.ndarray)
                else sorted(cell, key=str)
                if isinstance(cell, Set)
                else list(cell)
            )
        return [cell] if isinstance(cell, str | int) else None

    lists = list(map(convert_cell, cells))
    element_types = {type(element) for elements in lists for element in elements or ()}
    dtype = pl.List(pl.Float64) if float in element_types and str not in element_types else None
    return pl.Series(lists, dtype=dtype, strict=False)


def _read_pandas(frame: Any, location: str) -> RawTable:
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)

    def read_column(index: int) -> pl.Series:
        values = frame.iloc[:, index]
        sample = values.dropna()[:100] if values.dtype == np.dtype(object) else ()
        if any(isinstance(cell, (*COLLECTION_TYPES, Mapping)) for cell in sample):
            return _build_column(values.where(values.notna(), None).tolist())
        if values.dtype in (object, "category"):
            values = values.astype(object).infer_objects().convert_dtypes()
        if str(values.dtype).startswith("period"):
            values = values.dt.to_timestamp()
        with require_extra("pandas"):
            import_module("pyarrow")  # Polars converts through it, but its own error does not name the extra.
        # A remaining object column may mix integers and strings, which Arrow rejects.
        return pl.Series(
            pl.from_pandas(values.astype("string") if values.dtype.name.startswith(("object", "interval")) else values)
        )

    return RawTable(location, list(map(str, frame.columns)), read_column)


def _read_graph(graph: Any, location: str, spec: ColumnSpec) -> RawTable:
    """Return a row for each edge, with its attributes as further columns."""
    edges, roles = list(graph.edges(data=True)), spec.schema.required
    if not graph.is_directed():
        edges += [(second, first, attributes) for first, second, attributes in edges if first != second]
        if "item" in roles:
            sides = dict(graph.nodes(data="bipartite"))
            if any({sides[first], sides[second]} != {0, 1} for first, second, _ in edges):
                raise KinrecError(
                    f"{location}: in an undirected graph, users cannot be told from items. Give users the attribute "
                    "bipartite=0 and items bipartite=1, or use a DiGraph. A graph of users alone goes in links=."
                )
            edges = [edge for edge in edges if sides[edge[0]] == 0]
    names = dict.fromkeys(name for edge in edges for name in edge[2] if name not in roles)
    # In NetworkX, an edge without a weight has the weight 1.
    attributes = {name: [edge[2].get(name, 1 if name == "weight" else None) for edge in edges] for name in names}
    ids = {role: [edge[index] for edge in edges] for index, role in enumerate(roles)}
    return read_records(ids | attributes, location)
