"""`kinrec check`, and the warnings that `fit` reports."""

import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from synthetic_data import build_table, generate_follows, generate_purchases

import kinrec
from kinrec import KinrecError

BOOKS, FILMS, FOLLOWS = generate_purchases("book"), generate_purchases("film", seed=1), generate_follows()
USER = pl.col("user")


def format_findings(*arguments):
    return "\n".join(map(str, kinrec.check(*arguments).findings))


def generate_random_rows(user_count, item_count, row_count, seed=0):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {"user": rng.integers(user_count, size=row_count), "item": rng.integers(item_count, size=row_count)}
    )


def test_valid_tables_get_statistics_and_no_finding():
    checkup = kinrec.check({"books": BOOKS, "films": generate_purchases("film", range(20, 50))}, FOLLOWS)
    assert checkup.findings == ()
    for expected in (
        "books: 400 interactions of 80 users with 24 items",
        "books: sparsity 79.167%",
        "films: user overlap: 40 (66.7%) are in another domain, and 40 (66.7%) are in the links",
        "links: user overlap: 80 of 80 (100.0%) have interactions",
        "Found nothing serious",
    ):
        assert expected in str(checkup)


@pytest.mark.parametrize(
    ("reformatted_user", "cause"),
    [
        (USER.str.to_uppercase(), "letter case"),
        ("shop:" + USER, "a prefix"),
        (USER + "@example.org", "a suffix"),
        (USER.str.replace("-", "-00"), "zeros"),
        (pl.when(USER.str.ends_with("1")).then(USER).otherwise(USER.str.to_titlecase()), "letter case"),
    ],
)
def test_id_format_mismatch_is_diagnosed_in_any_table(reformatted_user, cause):
    changed = FILMS.with_columns(user=reformatted_user)
    for tables in {"books": BOOKS, "films": changed}, [FILMS, changed], {"a": BOOKS, "b": changed, "c": FILMS}:
        assert f"The likely cause is {cause}" in format_findings(tables)
    assert f"The likely cause is {cause}" in format_findings(changed, FOLLOWS)


def test_swapped_columns_are_an_error_only_without_any_match():
    swapped = FILMS.select(user="item", item="user")
    assert "Error: " in format_findings({"books": BOOKS, "films": swapped})
    assert "swapped" in format_findings([FILMS, swapped])
    with pytest.raises(KinrecError, match=r"share 0 users.*swapped"):
        kinrec.load({"books": BOOKS, "films": swapped})
    with_one_match = pl.concat([swapped, build_table([("red-0", "x")])])
    assert "share 1 users" in format_findings({"books": BOOKS, "films": with_one_match})
    assert "swapped" in format_findings({"books": BOOKS, "films": with_one_match})


def test_swapped_numeric_columns_are_detected_within_a_domain():
    assert "swapped" in format_findings([generate_random_rows(90, 200, 900), generate_random_rows(200, 90, 900)])


def test_tables_of_one_domain_may_hold_different_users():
    rows = generate_random_rows(200, 150, 900)
    assert format_findings([rows.filter(USER < 100), rows.filter(USER >= 100)]) == ""


def test_disjoint_users_are_reported_without_a_cause():
    assert "share 0 users, of 80 and 80. With so little" in format_findings(
        {"a": BOOKS, "b": generate_purchases("film", range(40, 80))}
    )


def test_links_whose_targets_are_items_are_detected():
    assert "0 of the 24 targets of the links" in format_findings(
        BOOKS, BOOKS.rename({"user": "source", "item": "target"})
    )


@pytest.mark.parametrize("seed", range(5))
def test_only_shuffled_links_are_reported_as_without_signal(seed):
    links = generate_follows(seed=seed)
    assert format_findings(BOOKS, links) == ""
    assert "no signal" in format_findings(BOOKS, links.with_columns(pl.col("target").shuffle(seed)))


def test_duplicate_items_are_detected_and_named():
    books, films = generate_random_rows(300, 400, 2500), generate_random_rows(300, 400, 2500, seed=1)
    assert format_findings({"books": books, "films": films}) == ""
    duplicates = books.filter(pl.col("item") < 10).with_columns(pl.col("item") + 1000)
    assert "have a duplicate in another domain" in (
        report := format_findings({"books": books, "films": pl.concat([films, duplicates])})
    )
    assert "in books and '100" in report


@pytest.mark.parametrize(
    ("tables", "finding"),
    [
        (generate_random_rows(10**9, 50, 2000), "Note: items: nearly every user has one interaction"),
        (
            [generate_random_rows(500, 900, 2000), generate_random_rows(1, 900, 400)],
            "Note: items: the user '0' has 14% of the interactions",
        ),
        (BOOKS.with_columns(user=pl.when(pl.int_range(pl.len()) < 20).then(USER)), "Warning: The table: 380 of 400"),
        (build_table([("Ana", "x"), ("ana", "x")]), "Note: 2 user ids, such as 'Ana'"),
        ({"a": BOOKS.with_columns(timestamp=45_000), "b": FILMS.with_columns(timestamp=9e7)}, "different units"),
    ],
)
def test_degenerate_data_is_reported(tables, finding):
    assert finding in format_findings(tables)


@pytest.mark.parametrize("partitions", [["train"], ["train", "valid", "test"]])
@pytest.mark.parametrize(("name", "has_duplicates"), [("amazon-sport-cloth", True), ("douban-book-music", False)])
def test_duplicate_items_are_detected_in_benchmarks(name, has_duplicates, partitions):
    if not (directory := os.environ.get("KINREC_TEST_BENCHMARKS")):
        pytest.skip("KINREC_TEST_BENCHMARKS names no directory of the benchmarks")
    assert (
        "duplicate" in format_findings([Path(directory, name, f"{partition}.parquet") for partition in partitions])
    ) == has_duplicates


def test_check_command_reports_and_fit_repeats_warnings(run):
    BOOKS.write_csv("books.csv")
    FOLLOWS.write_csv("real.csv")
    FOLLOWS.with_columns(pl.col("target").shuffle(0)).write_csv("shuffled.csv")
    assert run("check", "books.csv", "--links", "real.csv", "--strict")[0] == 0
    status, report, _ = run("check", "books.csv", "--links", "shuffled.csv")
    warning = report.splitlines()[-1]
    assert (status, run("check", "books.csv", "--links", "shuffled.csv", "--strict")[0]) == (0, 1)
    assert warning.startswith("Warning: The links carry next to no signal")
    status, _, error_output = run("fit", "books.csv", "--links", "shuffled.csv", "--model", "popular", "--out", "model")
    assert (status, error_output.splitlines()[0]) == (0, warning)


@pytest.mark.parametrize("prefix", ["", "person-"])
def test_items_that_are_users_are_detected_and_never_recommended_to_themselves(prefix, tmp_path):
    rows = generate_random_rows(40, 40, 400).filter(pl.col("item") != USER)
    rows = rows.select((prefix + pl.all().cast(pl.String)).name.keep())
    assert "kinrec friends" in format_findings(rows)
    kinrec.fit(kinrec.load(rows), "knn").save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model")
    assert model.recommend(k=40).filter(pl.col("item") == USER).is_empty()
    assert (
        f"{prefix}7" not in model.update(forget=f"{prefix}7").update(rows[1:]).recommend(k=40, keep_seen=True)["item"]
    )


@pytest.mark.parametrize("seed", range(5))
def test_independently_numbered_items_are_not_taken_for_users(seed):
    assert kinrec.load(generate_random_rows(200, 150, 3000, seed)).events.user_item_domains == ()
