"""A query in a forked process returns its lists, or raises at once. Each script runs in a fresh interpreter."""

import os
import subprocess
import sys

import pytest
from synthetic_data import generate_purchases

import kinrec

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="The platform has no fork")

PRELUDE = """
import multiprocessing

def run_in_fork(code):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(evaluate, [code]).get(100))

def evaluate(code):
    import kinrec
    try:
        return eval(code, {**globals(), "kinrec": kinrec})
    except kinrec.KinrecError as error:
        return "names spawn" if "spawn" in str(error) else error
"""
OPEN_AND_RECOMMEND = "run_in_fork(\"len(kinrec.open('model').recommend(k=2))\")"


@pytest.fixture
def run_script(tmp_path):
    generate_purchases("book").write_csv(tmp_path / "books.csv")
    kinrec.fit(kinrec.load(tmp_path / "books.csv"), "popular").save(tmp_path / "model")

    def run_lines(*lines):
        command = [sys.executable, "-c", "\n".join([PRELUDE, *lines])]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()

    return run_lines


def test_calls_in_a_fork_of_a_warm_process_raise_and_name_spawn(run_script):
    calls = [
        "model.recommend(['red-1', 'nobody'])", "model.similar()", "model.history('red-1')", "model.warm()",
        "model.score('books.csv')", "model.update(forget='red-1')", "batches.collect()", "kinrec.open('model')",
        "kinrec.fit(data, 'popular')", "kinrec.load('books.csv')", "kinrec.check('books.csv')",
    ]  # fmt: skip
    output = run_script(
        "import kinrec",
        "model = kinrec.fit(data := kinrec.load('books.csv'), 'popular')",
        "model.warm(); batches = model.stream()",
        *(f"run_in_fork({call!r})" for call in calls),
        "print(len(model.recommend(k=2)))",
    )
    assert output == ["names spawn"] * len(calls) + ["160"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's threads")
def test_a_fork_works_until_the_parent_has_used_polars(run_script):
    output = run_script(
        "import polars",
        OPEN_AND_RECOMMEND,
        "polars.read_csv('books.csv').sort('item')",
        OPEN_AND_RECOMMEND,
    )
    assert output == ["160", "names spawn"]
