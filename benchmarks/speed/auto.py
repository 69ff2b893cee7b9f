"""The fit, the lists and the file of `auto` on generated data, beside the ALS of `implicit`."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from scipy.sparse import save_npz

import kinrec
from benchmarks.peers.implicit_models import configure_implicit, create_als, fit_implicit, stack_matrices
from benchmarks.support.generated import generate_table
from benchmarks.support.metrics import K
from benchmarks.support.processes import compile_kernels, measure_command
from benchmarks.support.results import print_header, print_row
from benchmarks.support.timing import measure_median, time_call

#: The rows, users and items of the generated table on which the default model is timed.
GENERATED_SIZES = (2_000_000, 150_000, 50_000)
#: Prints the list of the first user, from the files of a model and of its training matrix.
PEER_QUERY_SCRIPT = """
import sys
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import load_npz
print(AlternatingLeastSquares.load(sys.argv[1]).recommend(0, load_npz(sys.argv[2])[0]))
"""


def measure_peer_queries(dataset: kinrec.Dataset, directory: Path) -> list[float]:
    """Return the figures of `run_suite` for the ALS of `implicit`. Its files include the training matrix."""
    matrix, paths = stack_matrices(dataset), (directory / "als.npz", directory / "matrix.npz")
    with configure_implicit():
        model, fit_seconds = time_call(partial(fit_implicit, partial(create_als, 100, 30), matrix))
        _, query_seconds = time_call(lambda: model.recommend(np.arange(matrix.shape[0]), matrix, N=K))
    model.save(paths[0])
    save_npz(paths[1], matrix, compressed=False)
    command = [sys.executable, "-c", PEER_QUERY_SCRIPT, *paths]
    command_seconds = measure_median(lambda: subprocess.run(command, check=True, capture_output=True))
    return [fit_seconds, query_seconds, sum(path.stat().st_size for path in paths) / 1e6, command_seconds]


def run_suite(arguments: argparse.Namespace) -> None:
    compile_kernels()
    dataset = kinrec.load(generate_table(*GENERATED_SIZES))
    with tempfile.TemporaryDirectory() as directory:
        peer_figures, path = measure_peer_queries(dataset, Path(directory)), Path(directory, "auto.kinrec")
        recommender, fit_seconds = time_call(lambda: kinrec.fit(dataset))
        recommender.save(path)
        command = "recommend", path, "--user", recommender.users[0]
        measure_command(*command)
        command_seconds = median(measure_command(*command).seconds for _ in range(3))
        figures = fit_seconds, time_call(recommender.recommend)[1], path.stat().st_size / 1e6, command_seconds
    labels = "Fit, seconds", "Lists for all users, seconds", "File, MB", "One list from a new process, seconds"
    print_header("Generated table", "`implicit` ALS", "`auto`", "Ratio")
    for label, peer_figure, figure in zip(labels, peer_figures, figures, strict=True):
        print_row(label, f"{peer_figure:.3g}", f"{figure:.3g}", f"{peer_figure / figure:.2f}×")
