"""Seconds for the fit and the lists of `ials`, beside `implicit` at the same loss."""

import argparse
from functools import partial
from itertools import count

import numpy as np

import kinrec
from benchmarks.peers.implicit_models import configure_implicit, create_als, fit_implicit, stack_matrices
from benchmarks.support.datasets import Benchmark, get_benchmark
from benchmarks.support.epochs import create_context
from benchmarks.support.metrics import K
from benchmarks.support.results import print_header, print_row
from benchmarks.support.timing import measure_median
from kinrec.kernels.runtime import split_range
from kinrec.scoring import FactorScorer
from kinrec.utils.arrays import FloatArray, SparseMatrix, get_row_indices

#: By benchmark, the regularization and alpha with which both libraries are timed.
ALS_PARAMS = {"douban-book": (100, 10), "gowalla": (100, 30), "epinions": (300, 40)}
QUERY_USER_COUNT = 4096


def compute_als_loss(
    matrix: SparseMatrix, users: FloatArray, items: FloatArray, regularization: float, alpha: float
) -> float:
    """Return the iALS objective of the embeddings `users` and `items`, with shapes (users, dim) and (items, dim)."""
    users, items, row_indices = users.astype(float), items.astype(float), get_row_indices(matrix)
    loss = np.sum((users.T @ users) * (items.T @ items)) + regularization * (np.sum(users**2) + np.sum(items**2))
    for block in split_range(matrix.nnz, 50_000):
        scores = np.einsum("ef,ef->e", users[row_indices[block]], items[matrix.indices[block]])
        loss += np.sum(alpha * (1 - scores) ** 2 - scores**2)
    return float(loss)


def compare_with_implicit(benchmark: Benchmark, regularization: float, alpha: float) -> None:
    """Print the times of both libraries, with as many kinrec iterations as it takes to reach the loss of `implicit`."""
    dataset = kinrec.load(benchmark.read_table("train", "valid"))
    [matrix], peer_matrix = dataset.interactions.domains, stack_matrices(dataset)
    fit_peer = partial(fit_implicit, partial(create_als, regularization, alpha), peer_matrix)
    with configure_implicit():
        peer_fit_seconds, peer = measure_median(fit_peer), fit_peer()
    peer_loss = compute_als_loss(matrix, peer.user_factors, peer.item_factors, regularization, alpha)
    context = create_context(dataset.interactions)
    for iterations in count(1):
        model = kinrec.IALS(factors=peer.factors, regularization=regularization, alpha=alpha, iterations=iterations)
        scorer = model.fit(context).scorer
        assert isinstance(scorer, FactorScorer)
        [factors] = scorer.domains
        if compute_als_loss(matrix, factors.users, factors.items, regularization, alpha) <= peer_loss:
            break
    fit_seconds, recommender = measure_median(lambda: kinrec.fit(dataset, model)), kinrec.fit(dataset, model)
    user_indices = np.arange(min(QUERY_USER_COUNT, len(dataset.users)))
    peer_query_seconds = measure_median(lambda: peer.recommend(user_indices, peer_matrix[user_indices], N=K))
    query_seconds = measure_median(lambda: recommender.recommend(recommender.users[user_indices], k=K))
    cells = []
    for peer_seconds, seconds in (peer_fit_seconds, fit_seconds), (peer_query_seconds, query_seconds):
        cells += [f"{peer_seconds:.2f}", f"{seconds:.2f}", f"{peer_seconds / seconds:.1f}×"]
    print_row(benchmark.name, iterations, *cells)


def run_suite(arguments: argparse.Namespace) -> None:
    print_header(
        "Benchmark",
        "Iterations to match",
        "Fit: `implicit`",
        "kinrec",
        "Ratio",
        "Top 10: `implicit`",
        "kinrec",
        "Ratio",
    )
    for name, params in ALS_PARAMS.items():
        compare_with_implicit(get_benchmark(name), *params)
