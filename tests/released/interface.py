"""What the first release documents for every interface: settings, columns and keys.

The expectations here and in tests/released_interface are copies, so an edit of the manual cannot weaken them. Later
versions may add columns, keys and options, so the tests assert presence only. Never remove or rename an entry.
"""

import json
from pathlib import Path

import polars as pl

import kinrec

#: The defaults that `kinrec models NAME --json` prints. A fit can use other values: null means that `fit` chooses;
#: `dim` and `factors` shrink on large data; with a warm start, `learning_rate` and `row_step` of the models that have a
#: `preset` shrink above 64 batches of users; and `warm_start=true` or `preset=paper` changes other defaults.
SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())
LIST_COLUMNS = "user domain item rank score basis"
SIMILAR_COLUMNS = "source_domain source domain item rank score"
FRIEND_COLUMNS = "user friend rank score basis"
REASON_COLUMNS = "user domain item rank kind reason_domain reason effect"
METRIC_COLUMNS = "model domain activity users metric k value low high seed_sd p_value split ranking"
SOURCE_COLUMNS = "model domain source metric k with without difference low high p_value split ranking"
TRAINING_KEYS = "model settings seed chosen quality curve contributions notes updates"
INFO_KEYS = f"format users domains links can reading {TRAINING_KEYS}"
IALS_SETTINGS = {"factors": 4, "regularization": 1, "alpha": 2, "link_weight": 0.5, "other_domain_weight": 0.5}


def assert_contains(actual, expected_names):
    """`actual` is a frame or a collection of names, and `expected_names` is separated by spaces."""
    names = actual.columns if isinstance(actual, pl.DataFrame) else actual
    assert set(expected_names.split()) - set(names) == set()


def list_file_names(directory):
    return [path.name for path in Path(directory).iterdir()]


def assert_rows(frame, expected_columns):
    assert_contains(frame, expected_columns)
    assert len(frame)


def load_dataset(directory=Path()):
    return kinrec.load(
        {"books": directory / "books.csv", "movies": directory / "movies.parquet"}, directory / "follows.csv"
    )
