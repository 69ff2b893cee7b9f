"""The LightFM peer for new items: WARP on kinrec's own encoding of the attributes, tuned on the valid period."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import polars as pl
from lightfm import LightFM
from scipy import sparse

import kinrec
from benchmarks.support.datasets import import_tool
from benchmarks.support.metrics import K
from kinrec.scoring.content.encoder import ContentEncoder

#: The embedding dimension; whether a known item has an embedding of its own; and the age at which an event weighs
#: 1/e, as a fraction of all events.
SETTINGS = list(product((16, 64), (False, True), (0.15, np.inf)))
EPOCH_COUNTS = (1, 3, 8, 16)
#: A log with more events tries only the smaller dimension.
MAX_FULL_GRID_EVENTS = 200_000


def evaluate_epochs(
    items: pl.DataFrame, known: pl.DataFrame, period: pl.DataFrame, setting: tuple, epoch_counts: tuple[int, ...]
) -> Iterator[float]:
    """Yield the NDCG on the new items of `period` after each of `epoch_counts`."""
    tasks, (dim, has_identity, mean_lifetime) = import_tool("temporal_tasks"), setting
    targets, new_items = tasks.build_task("cold", known, period).targets, tasks.select_new_items(items, known, period)
    data = kinrec.load(known, items=pl.concat([items.join(known, on="item", how="semi"), new_items]))
    [(domain, catalog)], interactions = data.items.items(), data.interactions
    table, matrix = interactions.attributes.items[0], interactions.domains[0].tocoo()
    features = ContentEncoder.from_table(table, excluded_columns=["published"]).encode(table)
    if has_identity:
        features = sparse.hstack([features, sparse.diags_array(np.sign(matrix.sum(axis=0)))])
    features, ages = sparse.csr_matrix(features), 1 - interactions.timestamps[0].argsort().argsort() / matrix.nnz
    weights = sparse.coo_matrix((np.exp(-ages / mean_lifetime), matrix.coords), matrix.shape, np.float32)
    users = targets["user"].unique().sort()
    user_indices, item_indices = (
        vocabulary.get_indices(ids.cast(pl.String))
        for vocabulary, ids in ((data.users, users), (catalog, new_items["item"].shuffle(0)))
    )
    # Only items with events are sampled as negatives, as the new ones are added after the fit.
    known_indices = np.unique(matrix.col)
    weights = weights.tocsr()[:, known_indices].tocoo()
    model = LightFM(dim, loss="warp", random_state=0)
    for epoch_count in np.diff([0, *epoch_counts]):
        model.fit_partial(weights, item_features=features[known_indices], sample_weight=weights, epochs=epoch_count)
        biases, embeddings = model.get_item_representations(features[item_indices])
        order = np.argsort(-(model.user_embeddings[user_indices] @ embeddings.T + biases), axis=1)[:, :K]
        rows, positions = np.indices(order.shape).reshape(2, -1)
        lists = {"user": users.gather(rows), "item": catalog.ids.gather(item_indices[order.ravel()])}
        yield tasks.compute_ndcg(pl.DataFrame(lists | {"domain": domain, "rank": positions + 1}), targets)


def run_peer(items: pl.DataFrame, train: pl.DataFrame, valid: pl.DataFrame, test: pl.DataFrame) -> float:
    """Return the NDCG on `test` of the settings that are best on `valid`, fitted again on both earlier periods."""
    settings = SETTINGS if len(train) <= MAX_FULL_GRID_EVENTS else SETTINGS[: len(SETTINGS) // 2]
    ndcg = np.array([list(evaluate_epochs(items, train, valid, setting, EPOCH_COUNTS)) for setting in settings])
    setting_index, epoch_index = np.unravel_index(ndcg.argmax(), ndcg.shape)
    known = pl.concat([train, valid])
    return next(evaluate_epochs(items, known, test, settings[setting_index], (EPOCH_COUNTS[epoch_index],)))
