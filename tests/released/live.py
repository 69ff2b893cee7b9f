"""A served model and its event store: some changes are folded into the model, and later ones only in the store.

Recorded results depend on every value here. Add queries under new names, and never change an existing one.
"""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import polars as pl
from released.queries import END_TIME

import kinrec
from kinrec.serving.folding.file_update import fold_file
from kinrec.serving.overlay import Overlay
from kinrec.serving.store import Event, EventStore, ItemChange, Link
from kinrec.utils.files import get_file_signature

MODEL_NAME, STORE_NAME, RESULTS_NAME = "model.kinrec", "model.kinrec.store", "results.parquet"
#: The first was deleted before the fold, and the second after it.
DELETED_USERS = ["u100", "u101"]
USERS = ["u80", "u81", "u82", "early-visitor", "late-visitor", *DELETED_USERS]


def build_events(user, item_numbers):
    fields = {"domain": "books", "event": "view", "session": user, "timestamp": END_TIME + 60}
    return [Event(user, f"i{number}", id=f"{user}-{number}", **fields) for number in item_numbers]


FOLDED_EVENTS = [*build_events("early-visitor", [1, 9, 9000]), *build_events("u80", [8]), *build_events("u100", [4])]
LATER_EVENTS = [*build_events("late-visitor", [2, 10]), *build_events("u81", [17]), *build_events("u101", [5])]


def fold_store(directory, store):
    path = directory / MODEL_NAME
    return fold_file(path, get_file_signature(path), store, True, 1)


def run_queries(directory):
    """Return results by query name, before and after a fold. It changes the files in `directory`."""
    results = {}
    with EventStore(directory / STORE_NAME) as store:
        for stage in "overlaid", "folded":
            if stage == "folded":
                fold_store(directory, store)
            watcher = SimpleNamespace(current=SimpleNamespace(model=kinrec.open(directory / MODEL_NAME)))
            live = Overlay(watcher, store).get_model()
            for name, where in ("recommend", None), ("where", "price > 100"):
                request = kinrec.QueryRequest(users=USERS, domain="books", where=where)
                results[f"{name}-{stage}"] = live.execute_request(request).collect()
            results[f"history-{stage}"] = pl.concat(map(live.read_history, USERS))
    return results


def write_fixture(output_directory, model):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model.save(directory / MODEL_NAME)
        with EventStore(directory / STORE_NAME) as store:
            store.add_events(FOLDED_EVENTS, [Link("early-visitor", "u80")])
            store.add_items([ItemChange("i9000", "books", {"title": "A new book", "price": 200.0})])
            store.delete_user(DELETED_USERS[0])
            fold_store(directory, store)
            store.add_events(LATER_EVENTS, [Link("u82", "u81")])
            store.add_items([ItemChange("i3", "books", {"price": 300.0})])
            store.delete_user(DELETED_USERS[1])
        output_directory.mkdir()
        for name in MODEL_NAME, STORE_NAME:
            shutil.copyfile(directory / name, output_directory / name)
        frames = [frame.with_columns(query=pl.lit(query)) for query, frame in run_queries(directory).items()]
    pl.concat(frames, how="diagonal_relaxed").write_parquet(output_directory / RESULTS_NAME, statistics=False)
