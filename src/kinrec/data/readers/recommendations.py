"""Reading tables of user-item pairs that refer to a model's domains, such as another library's recommendations."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from kinrec.data.ids import KEY_COLUMNS
from kinrec.data.read_options import ReadOptions
from kinrec.data.readers.columns import PAIR_SCHEMA, RECOMMENDATION_SCHEMA, ColumnSpec, TableSchema
from kinrec.data.readers.tables import Table, TableInput, read_table
from kinrec.utils.errors import KinrecError, build_unknown_name_error


def read_recommendations(
    table_input: TableInput, domains: Sequence[str], label: str, options: ReadOptions | None = None
) -> pl.DataFrame:
    """Return `domain, user, item, score`, best first. The order is by rank, or else by score, or else by row."""
    table = read_domain_table(table_input, domains, label, RECOMMENDATION_SCHEMA, options)
    rows, row_index = table.rows, pl.int_range(pl.len()).cast(pl.Float64)
    # An unnamed third column that counts each user's rows is a rank.
    is_rank = (
        table.header.get("rating", "").isdecimal()
        and rows.select((pl.col("rating") - row_index.over("user")).is_in([0.0, 1.0]).all()).item()
    )
    score = -pl.col("rank") if "rank" in rows else pl.col("rating") if "rating" in rows and not is_rank else -row_index
    rows = rows.select(pl.col(KEY_COLUMNS).cast(pl.String), score=score).drop_nulls()
    return rows.sort("score", descending=True, maintain_order=True).unique(
        KEY_COLUMNS, keep="first", maintain_order=True
    )


def read_domain_table(
    table_input: TableInput,
    domains: Sequence[str],
    label: str,
    schema: TableSchema = PAIR_SCHEMA,
    options: ReadOptions | None = None,
) -> Table:
    """Read a table whose rows each name one of `domains`. With one domain, the column is optional."""
    table = read_table(table_input, ColumnSpec(schema, options or ReadOptions()), label)
    if "domain" not in table.header and len(domains) > 1:
        raise KinrecError(f"{table.location} needs a domain column, as there are several: {', '.join(domains)}.")
    rows = table.rows.with_columns(
        domain=pl.col("domain").cast(pl.String) if "domain" in table.header else pl.lit(domains[0])
    )
    if unknown_names := sorted(set(rows["domain"].drop_nulls().unique()) - set(domains)):
        raise build_unknown_name_error(f"domain, as in {table.location},", unknown_names[0], domains)
    return replace(table, rows=rows)
