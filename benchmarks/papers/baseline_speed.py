"""The speed of `bpr`, `cdae` and evaluation on ciao, beside RecBole, Cornac and `implicit`."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import cornac
import numpy as np
from implicit.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix

import kinrec
from benchmarks.support.datasets import get_benchmark
from benchmarks.support.epochs import create_context, measure_epoch
from benchmarks.support.metrics import K
from benchmarks.support.results import print_header, print_row
from benchmarks.support.timing import time_call
from kinrec.data.interactions import InteractionMatrices
from kinrec.data.splits import TRAIN, VALID
from kinrec.evaluation.evaluator import Evaluator
from kinrec.evaluation.model_adapters import BuiltinModelAdapter
from kinrec.evaluation.protocol import EvaluationProtocol
from kinrec.kernels.runtime import resolve_thread_count
from kinrec.models import create_model
from kinrec.models.warm_start import WarmStartModel
from kinrec.scoring import Factors, FactorScorer

EMBEDDING_DIM = 64
#: Every library is run with each (learning rate, regularization) pair for each epoch count.
HYPERPARAMETERS, EPOCH_COUNTS = ((0.05, 0.005), (0.1, 0.015)), (25, 100, 400)
RECBOLE_LABELS = {"bpr": "A BPR epoch", "cdae": "A CDAE epoch", "evaluation": "Full-ranking evaluation"}

#: Takes the training matrices, the learning rate, the regularization and the epoch count.
TrainFunction = Callable[[InteractionMatrices, float, float, int], Factors]


def measure_recbole(split: kinrec.Split, python_path: Path) -> dict[str, float]:
    """Return seconds by key of `RECBOLE_LABELS`. `python_path` is an interpreter that has RecBole."""
    partitions = {
        "train": split.get_partition_frame(TRAIN),
        "valid": split.get_partition_frame(VALID),
        "test": split.test,
    }
    with tempfile.TemporaryDirectory() as directory:
        (dataset_directory := Path(directory, "interactions")).mkdir()
        for name, interactions in partitions.items():
            pairs = interactions.select("user", "item").rename({"user": "user_id:token", "item": "item_id:token"})
            pairs.write_csv(dataset_directory / f"interactions.{name}.inter", separator="\t")
        script = Path(__file__).resolve().parents[1] / "peers/recbole_seconds.py"
        output = subprocess.check_output([python_path.absolute(), "-W", "ignore", script], cwd=directory)
    return json.loads(output.splitlines()[-1])


def measure_kinrec(split: kinrec.Split) -> dict[str, float]:
    """Return seconds by key of `RECBOLE_LABELS`."""
    context, seconds = create_context(split.get_interactions(TRAIN)), {}
    for name in "bpr", "cdae":
        model = create_model(name, {"dim": EMBEDDING_DIM})
        assert isinstance(model, WarmStartModel)
        seconds[name] = measure_epoch(model, context, 5)
    protocol = EvaluationProtocol(split, K, refit=False)
    evaluator = Evaluator(protocol, *protocol.users)
    # The scorer is new, so it has no cached index. It is trained long, because early embeddings are easier to prune.
    result = BuiltinModelAdapter(
        create_model("bpr", {"dim": EMBEDDING_DIM, "epochs": 200, "validation_curve": False})
    ).fit(protocol, context)
    _, seconds["evaluation"] = time_call(
        lambda: evaluator.compute_metrics(protocol.rank_scores(result.compute_scores()), [K])
    )
    return seconds


def compare_with_recbole(split: kinrec.Split, python_path: Path) -> None:
    recbole_seconds, kinrec_seconds = measure_recbole(split, python_path), measure_kinrec(split)
    print_header("Seconds for", "RecBole", "kinrec", "Ratio")
    for name, label in RECBOLE_LABELS.items():
        ratio = recbole_seconds[name] / kinrec_seconds[name]
        print_row(label, f"{recbole_seconds[name]:.2f}", f"{kinrec_seconds[name]:.3f}", f"{ratio:.0f}×")


def train_kinrec(train: InteractionMatrices, learning_rate: float, regularization: float, epochs: int) -> Factors:
    settings = {
        "dim": EMBEDDING_DIM,
        "learning_rate": learning_rate,
        "regularization": regularization,
        "epochs": epochs,
        "validation_curve": False,
    }
    scorer = create_model("bpr", settings).fit(create_context(train)).scorer
    assert isinstance(scorer, FactorScorer)
    return scorer.domains[0]


def train_cornac(train: InteractionMatrices, learning_rate: float, regularization: float, epochs: int) -> Factors:
    [matrix] = train.domains
    users, items = ({index: index for index in range(size)} for size in matrix.shape)
    dataset = cornac.data.Dataset(len(users), len(items), users, items, (*matrix.nonzero(), np.ones(matrix.nnz)))
    # With a seed, Cornac would use one thread.
    model = cornac.models.BPR(k=EMBEDDING_DIM, max_iter=epochs, learning_rate=learning_rate, lambda_reg=regularization)
    model.fit(dataset)
    return Factors(model.u_factors, model.i_factors, model.i_biases)


def train_implicit(train: InteractionMatrices, learning_rate: float, regularization: float, epochs: int) -> Factors:
    model = BayesianPersonalizedRanking(EMBEDDING_DIM, learning_rate, regularization, iterations=epochs, random_state=0)
    model.fit(csr_matrix(train.domains[0]), show_progress=False)
    return Factors(model.user_factors, model.item_factors, np.zeros(len(model.item_factors), np.float32))


def compare_time_to_accuracy(split: kinrec.Split) -> None:
    """Print the seconds that each library's BPR needs to reach the lower of its and kinrec's best NDCG."""
    validation = split.build_validation_set(resolve_thread_count(None))
    assert validation

    def run_grid(train_model: TrainFunction) -> list[tuple[float, float]]:
        """Return (validation NDCG, seconds) per grid point."""
        grid = product(HYPERPARAMETERS, EPOCH_COUNTS)
        runs = (time_call(partial(train_model, validation.train, *params, epochs)) for params, epochs in grid)
        return [(validation.evaluate_ndcg(FactorScorer((factors,))), seconds) for factors, seconds in runs]

    train_kinrec(validation.train, *HYPERPARAMETERS[0], 1)  # Compiles the kernels.
    kinrec_runs = run_grid(train_kinrec)
    print_header("BPR of", "Best NDCG", "kinrec's", "Seconds to the lower NDCG", "kinrec's", "Ratio")
    for name, train_model in ("Cornac", train_cornac), ("`implicit`", train_implicit):
        peer_runs = run_grid(train_model)
        best_ndcgs = max(peer_runs)[0], max(kinrec_runs)[0]
        peer_seconds, kinrec_seconds = (
            min(seconds for ndcg, seconds in runs if ndcg >= min(best_ndcgs)) for runs in (peer_runs, kinrec_runs)
        )
        cells = f"{peer_seconds:.1f}", f"{kinrec_seconds:.1f}", f"{peer_seconds / kinrec_seconds:.1f}×"
        print_row(name, *(f"{ndcg:.4f}" for ndcg in best_ndcgs), *cells)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recbole", type=Path, metavar="PYTHON", help="the interpreter of an environment with RecBole")
    parser.add_argument("--skip-bpr", action="store_true", help="skip Cornac and implicit")


def run_suite(arguments: argparse.Namespace) -> None:
    split = kinrec.Split.given(*map(get_benchmark("ciao").read_table, ("train", "valid", "test")))
    if arguments.recbole:
        compare_with_recbole(split, arguments.recbole)
    if not arguments.skip_bpr:
        compare_time_to_accuracy(split)
