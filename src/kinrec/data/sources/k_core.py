"""The k-core filter that papers apply to their data."""

import polars as pl

from kinrec.utils.errors import KinrecError


def filter_k_core(rows: pl.DataFrame, min_user_rows: int, min_item_rows: int, shared_users: bool) -> pl.DataFrame:
    """Return the largest subset of `rows` (`domain, user, item`) that meets every minimum within each domain."""
    domain_count = rows["domain"].n_unique()
    is_kept = (pl.col("item").n_unique().over("domain", "user") >= min_user_rows) & (
        pl.col("user").n_unique().over("domain", "item") >= min_item_rows
    )
    if shared_users:
        is_kept &= pl.col("domain").n_unique().over("user") == domain_count
    while len(filtered := rows.filter(is_kept)) < len(rows):
        rows = filtered
    if rows.is_empty() or rows["domain"].n_unique() < domain_count:
        raise KinrecError(
            "The filters leave a domain without rows. Lower the minimum counts, or set --no-shared-users."
        )
    return rows
