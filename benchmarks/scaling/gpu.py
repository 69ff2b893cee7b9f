"""Seconds for a DASO and a CAL epoch on a GPU, beside two CPU threads."""

import argparse
import time
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import torch

import kinrec
from benchmarks.support.generated import generate_benchmark
from benchmarks.support.metrics import compute_geometric_mean, compute_ndcg
from benchmarks.support.results import print_header, print_row
from kinrec.training.batches import BatchTrainer

#: Fixed, so that no fit searches for them.
WARM_START = {"ials.alpha": 5, "ials.regularization": 10, "ials.link_weight": 0.3}


def measure_epoch(data: kinrec.Dataset, model_name: str, **settings: object) -> tuple[float, kinrec.Recommender]:
    """Return the seconds of the second epoch, as the first includes CUDA's initialization, and the model after it."""
    durations, train_epoch = [], BatchTrainer.train_epoch

    def time_epoch(trainer: BatchTrainer, rng: np.random.Generator) -> None:
        start_time = time.perf_counter()
        train_epoch(trainer, rng)
        if trainer.device.type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)

    with patch.object(BatchTrainer, "train_epoch", time_epoch):
        model = kinrec.fit(data, model_name, epochs=2, validation_curve=False, threads=2, **WARM_START, **settings)
    return durations[-1], model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="the directory for the generated data")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[512, 8192])
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"])


def run_suite(arguments: argparse.Namespace) -> None:
    generate_benchmark(arguments.directory, arguments.rows)
    data = kinrec.load(arguments.directory / "train.parquet", arguments.directory / "links.parquet")
    test = pl.read_parquet(arguments.directory / "test.parquet")
    print_header("Model", "Batch size", "Device", "Seconds", "NDCG@10")
    for name, batch_size, device in product(("daso", "cal"), arguments.batch_sizes, arguments.devices):
        seconds, model = measure_epoch(data, name, dim=arguments.dim, batch_size=batch_size, device=device)
        accuracy = compute_geometric_mean(compute_ndcg(model.recommend(test["user"].unique()), test).values())
        print_row(name, batch_size, device, f"{seconds:.2f}", f"{accuracy:.4f}")
