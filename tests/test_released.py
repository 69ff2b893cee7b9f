"""Model files of every released format must give the results that were recorded when they were saved."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from released import live, write
from released.queries import SUITES, Queries, run_basic_queries

import kinrec
from kinrec.serving.store import EventStore

FILES = sorted(Path(__file__).with_name("released").glob("*/*.kinrec"))
LIVE_DIRECTORIES = sorted(Path(__file__).with_name("released").glob(f"*/{write.LIVE_FIXTURE}"))
#: A format that no release has written yet can still change, so it has no fixtures.
RELEASED_FORMATS = (1, 2)
#: Columns whose values identify one ranked list, and those that identify an entry of it.
LIST_COLUMNS = ("user", "source_domain", "source", "domain", "basis")
ENTRY_COLUMNS = ("item", "friend", "kind", "reason_domain", "reason")
#: Relative to the largest score of a list. An update solves for vectors again, which amplifies rounding errors.
TOLERANCES = {"lists": 1e-4, "similar": 1e-4, "forget": 1e-4, "update": 1e-3}
#: Scores of `auto` are discontinuous at tree thresholds and at the candidate cutoff, where another CPU can round to the
#: other side. This many lists of a suite may differ; every query has more lists than that.
MAX_AUTO_MISMATCHES = 1


def parametrize_files(results_suffix=".kinrec", directory_pattern="*"):
    paths = [
        path for path in FILES if path.with_suffix(results_suffix).exists() and path.parent.match(directory_pattern)
    ]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name} {path.stem}")


def is_same_list(actual, expected, tolerance):
    """Whether scores agree rank by rank, and entries differ only among near-tied scores."""
    if len(actual) != len(expected):
        return False
    value_column = "effect" if "effect" in expected.columns else "score"
    actual_values, values = (frame[value_column].cast(pl.Float64).to_numpy() for frame in (actual, expected))
    # An effect is a difference of two scores, so its error does not shrink with its size.
    margin = tolerance * max(np.nanmax(np.abs(values), initial=0), 1 if value_column == "effect" else 1e-3)
    if not np.allclose(actual_values, values, rtol=0, atol=margin, equal_nan=True):
        return False
    columns = [name for name in ENTRY_COLUMNS if name in expected.columns]
    actual_entries, entries = actual.select(columns).rows(), expected.select(columns).rows()
    if "rank" not in expected.columns or np.array_equal(values, values.round()):
        return actual_entries == entries  # Unranked rows keep their order, and tied counts are ordered by id.
    if actual["rank"].to_list() != expected["rank"].to_list() or len(set(actual_entries)) != len(entries):
        return False
    value_by_entry = dict(zip(entries, values, strict=True))
    # An entry that was not recorded must be tied with the last one, at the cutoff k.
    return all(
        abs(value_by_entry.get(entry, values[-1]) - value) <= 2 * margin
        for entry, value in zip(actual_entries, values, strict=True)
    )


def find_mismatches(query, actual, expected, tolerance):
    """A description of each list of `actual` that differs from `expected`. Columns that were added are ignored."""
    expected = expected.select(column for column in expected if column.null_count() < len(column))
    actual = actual.select(expected.columns)
    if query.startswith("history"):
        assert_frame_equal(actual, expected, check_dtypes=False, check_exact=True)
        return []
    keys = [name for name in (*LIST_COLUMNS, *["item"] * query.startswith("explain")) if name in expected.columns]
    actual_lists, lists = (frame.partition_by(keys, as_dict=True) for frame in (actual, expected))
    empty = expected.clear()
    mismatches = [
        f"{query} {key}: expected {lists.get(key, empty)}, got {actual_lists.get(key, empty)}"
        for key in lists | actual_lists
        if not is_same_list(actual_lists.get(key, empty), lists.get(key, empty), tolerance)
    ]
    if not mismatches and not query.startswith("explain"):
        assert list(actual_lists) == list(lists), f"{query}: the order of the lists differs"
    return mismatches


def assert_recorded_results(path, suite, model=None):
    model = model or kinrec.open(path)
    results = SUITES[suite](Queries(model))
    recorded = pl.read_parquet(path.with_suffix(".parquet")).filter(suite=suite)
    mismatches = [
        mismatch
        for (query,), expected in recorded.partition_by("query", as_dict=True).items()
        for mismatch in find_mismatches(query, results[query], expected.drop("suite", "query"), TOLERANCES[suite])
    ]
    limit = MAX_AUTO_MISMATCHES if model.info()["model"] == "auto" else 0
    assert len(mismatches) <= limit, f"{len(mismatches)} lists differ:\n" + "\n".join(mismatches[:3])


def test_every_released_format_has_its_files():
    expected = {f"format-{number}" for number in RELEASED_FORMATS}
    assert write.get_current_format() <= max(RELEASED_FORMATS) + 1
    assert {path.parent.name for path in FILES} == expected
    assert all(path.with_suffix(".csv").exists() or path.with_suffix(".parquet").exists() for path in FILES)
    assert {path.parent.name for path in LIVE_DIRECTORIES} == expected - {"format-1"}
    if (current_name := f"format-{write.get_current_format()}") in expected:
        assert {path.stem for path in FILES if path.parent.name == current_name} >= set(write.FIXTURES)


def test_the_writer_refuses_to_overwrite(tmp_path):
    (existing := tmp_path / "popular-counts.parquet").write_text("recorded")
    with pytest.raises(SystemExit, match="Refusing to overwrite"):
        write.write_fixtures(tmp_path, ["knn-timed", "popular-counts"])
    assert (list(tmp_path.iterdir()), existing.read_text()) == ([existing], "recorded")


@parametrize_files(".csv")
def test_basic_queries_give_the_recorded_results(path):
    expected = pl.read_csv(path.with_suffix(".csv"))
    actual = run_basic_queries(kinrec.open(path)).select(expected.columns)
    assert_frame_equal(actual, expected, check_dtypes=False, abs_tol=1e-3)


@parametrize_files(".parquet")
def test_queries_give_the_recorded_results(path):
    assert_recorded_results(path, "lists")


@parametrize_files(".parquet", "format-[!1]")
def test_similar_gives_the_recorded_results(path):
    assert_recorded_results(path, "similar")


@parametrize_files(".parquet", "format-1")
def test_similar_answers_the_recorded_queries_with_items_that_share_users(path):
    """The release of format 1 ranked by embeddings alone, so its recorded order is not the expected one."""
    model = kinrec.open(path)
    results = SUITES["similar"](Queries(model))
    recorded = pl.read_parquet(path.with_suffix(".parquet")).filter(suite="similar")
    histories = model.history(model.users).select("domain", "item", "user").cast(pl.String)
    item_users = {key: set(frame["user"]) for key, frame in histories.group_by("domain", "item")}
    for (query,), expected in recorded.partition_by("query", as_dict=True).items():
        assert set(results[query]["source"].cast(pl.String)) >= set(expected["source"].cast(pl.String))
        first_neighbors = results[query].filter(rank=1).select("source_domain", "source", "domain", "item", "basis")
        for source_domain, source, domain, item, basis in first_neighbors.cast(pl.String).rows():
            assert bool(item_users[source_domain, source] & item_users[domain, item]) == (basis == "shared-users")


@parametrize_files(".parquet")
def test_an_update_with_new_rows_gives_the_recorded_results(path):
    assert_recorded_results(path, "update")


@parametrize_files(".parquet")
def test_an_update_with_forget_gives_the_recorded_results(path):
    assert_recorded_results(path, "forget")


@parametrize_files(".parquet", "format-1")
def test_saving_in_the_current_format_keeps_the_results(path, tmp_path):
    kinrec.open(path).save(tmp_path / "saved.kinrec")
    assert_recorded_results(path, "lists", kinrec.open(tmp_path / "saved.kinrec"))


@parametrize_files()
def test_a_released_file_can_be_updated_and_saved_again(path, tmp_path):
    model = kinrec.open(path)
    removed_user, new_user, rows = model.users[0], 777_777, None
    if "update" in model.info()["can"]:
        item = model.recommend([removed_user], model.domains[0], k=1)["item"]
        rows = {model.domains[0]: pl.DataFrame({"user": [new_user], "item": item})}
    model.update(rows, forget=[removed_user]).save(tmp_path / "updated.kinrec")
    updated = kinrec.open(tmp_path / "updated.kinrec")
    assert (removed_user in model, removed_user in updated, new_user in updated) == (True, False, bool(rows))


@pytest.fixture(params=LIVE_DIRECTORIES, ids=lambda path: path.parent.name)
def live_directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "live")


def test_a_store_gives_the_recorded_results_before_and_after_a_fold(live_directory):
    results, recorded = live.run_queries(live_directory), pl.read_parquet(live_directory / live.RESULTS_NAME)
    assert set(recorded["query"]) == set(results)
    for (query,), expected in recorded.partition_by("query", as_dict=True, include_key=False).items():
        assert find_mismatches(query, results[query], expected, TOLERANCES["update"]) == []
    for stage in "overlaid", "folded":
        assert set(results[f"history-{stage}"]["user"]) == set(live.USERS) - set(live.DELETED_USERS)
        assert set(results[f"where-{stage}"]["item"]) == {"i3", "i9000"}


def test_a_store_keeps_its_event_ids_and_deletions_and_can_be_refitted_from(live_directory):
    events, store_path = [*live.FOLDED_EVENTS, *live.LATER_EVENTS], live_directory / live.STORE_NAME
    late_events = [event for user in live.DELETED_USERS for event in live.build_events(user, [6])]
    with EventStore(store_path) as store:
        assert store.add_events([*events, *late_events]) == (0, len(events), len(late_events))
    expected = [(event.user, event.item) for event in events if event.user not in live.DELETED_USERS]
    assert sorted(kinrec.load(store_path).to_frame().select("user", "item").rows()) == sorted(expected)
