"""Link prediction: NDCG@10 on a held-out tenth of the edges, against Adamic-Adar.

Edges are held out independently, or in pairs with their reverse, so that reciprocity cannot predict them.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.sparse import csr_array, diags_array

import kinrec
from benchmarks.support.datasets import get_benchmark
from benchmarks.support.metrics import K, compute_ndcg
from benchmarks.support.results import print_header, print_row

HOLDOUT_FRACTION = 0.1


def split_edges(edges: pl.DataFrame, in_pairs: bool, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the training and the held-out edges. With `in_pairs`, an edge and its reverse are on the same side."""
    undirected_key = pl.struct(low=pl.min_horizontal("source", "target"), high=pl.max_horizontal("source", "target"))
    key = undirected_key if in_pairs else pl.struct("source", "target")
    group_indices = edges.select(key.rank("dense") - 1).to_series().to_numpy()
    holdout_mask = (np.random.default_rng(seed).random(len(edges)) < HOLDOUT_FRACTION)[group_indices]
    return edges.filter(~holdout_mask), edges.filter(holdout_mask)


def recommend_by_adamic_adar(dataset: kinrec.Dataset) -> Iterator[pl.DataFrame]:
    """Yield recommendations from undirected paths, then from two kinds of directed path. In-degree breaks ties."""
    followees, neighbors = dataset.interactions.followees, dataset.interactions.undirected_neighbors
    followers, user_ids = csr_array(followees.T), dataset.users.ids
    degree_weights = diags_array(1 / np.log(np.maximum(neighbors.sum(axis=1), 2)))
    user_indices, positions = np.divmod(np.arange(len(user_ids) * K), K)
    for first_hop, second_hop in (neighbors, neighbors), (followees, followees), (followees, followers):
        scores = (first_hop @ degree_weights @ second_hop).toarray()
        scores += 1e-9 * followees.sum(axis=0)
        scores[followees.nonzero()] = scores[np.diag_indices(len(user_ids))] = -1
        friend_ids = user_ids.gather(np.argsort(-scores, axis=1)[:, :K].ravel())
        yield pl.DataFrame({"user": user_ids.gather(user_indices), "friend": friend_ids, "rank": positions + 1})


def compute_link_ndcg(recommendations: pl.DataFrame, holdout_edges: pl.DataFrame) -> float:
    holdout = holdout_edges.select(user="source", item="target", domain=pl.lit(""))
    return compute_ndcg(recommendations.with_columns(item="friend", domain=pl.lit("")), holdout)[""]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=["ciao", "lastfm"])
    parser.add_argument("--models", nargs="+", default=["auto", "knn", "ials", "daso", "cal"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--threads", type=int)


def run_suite(arguments: argparse.Namespace) -> None:
    print_header("Benchmark", "Held out", "Adamic-Adar", *arguments.models)
    for name in arguments.only:
        benchmark = get_benchmark(name)
        for in_pairs in False, True:
            train_edges, holdout_edges = split_edges(benchmark.read_table("links"), in_pairs, arguments.seed)
            dataset = kinrec.load(benchmark.read_table("train", "valid"), train_edges)
            peer_ndcg = max(compute_link_ndcg(frame, holdout_edges) for frame in recommend_by_adamic_adar(dataset))
            models = (kinrec.fit(dataset, model_name, threads=arguments.threads) for model_name in arguments.models)
            ndcgs = (compute_link_ndcg(model.friends(holdout_edges["source"], K), holdout_edges) for model in models)
            cells = (f"{ndcg:.4f} ({ndcg / peer_ndcg:.2f}×)" for ndcg in ndcgs)
            print_row(name, "In pairs" if in_pairs else "Independently", f"{peer_ndcg:.4f}", *cells)
