"""The embedding tables and codes that a model has kept, as data frames with the caller's ids."""

from collections import defaultdict

import polars as pl

from kinrec.api.queries.context import QueryContext
from kinrec.utils.errors import KinrecError


def get_embedding_frames(context: QueryContext, domain_name: str | None) -> dict[str, pl.DataFrame]:
    """Return `user` or `item`, `vector` and, for a table that belongs to a domain, `domain`, by table name.

    A table of the social graph has `user`, and the suffix `_links` in its name. `domain_name` omits the tables of
    other domains.
    """
    snapshot, frames = context.snapshot, defaultdict[str, list[pl.DataFrame]](list)
    if not snapshot.embeddings:
        raise KinrecError(
            "The model has kept no embedding tables. Fit a model that trains in epochs, such as daso or cal, with "
            "keep_embeddings=true, and export before any update."
        )
    domain_indices = context.get_domain_indices(domain_name)
    for table in snapshot.embeddings:
        is_social = table.relation == len(snapshot.items)
        domain_index = None if is_social else table.relation
        if domain_index not in (None, *domain_indices):
            continue
        if table.entity == "item" and domain_index is not None:
            ids = context.item_ids[domain_index].alias("item")
        else:
            ids = snapshot.users.ids.alias("user")
        frame = pl.DataFrame([ids if table.indices is None else ids[table.indices], pl.Series("vector", table.vectors)])
        if domain_index is not None:
            frame.insert_column(0, pl.Series("domain", context.build_domain_column(domain_index, len(frame))))
        frames[table.name + "_links" * is_social].append(frame)
    return {name: pl.concat(parts) for name, parts in frames.items()}
