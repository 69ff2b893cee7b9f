import io
import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table, generate_follows, generate_purchases

import kinrec
from kinrec.models import DEFAULT_MODEL, MODELS

FIT_ARGUMENTS = ("fit", "books=books.csv", "films=films.parquet", "--links", "follows.jsonl", "--set", "factors=4")


@pytest.fixture(scope="module")
def fit_cache():
    return {}


@pytest.fixture
def shop(run, fit_cache):
    """Write the tables and `shop.kinrec` to the working directory, and return the stderr of `fit`, which runs once."""
    generate_purchases("book").write_csv("books.csv")
    generate_purchases("film").write_parquet("films.parquet")
    generate_follows().write_ndjson("follows.jsonl")
    if not fit_cache:
        status, stdout, summary = run(*FIT_ARGUMENTS, "--out", "shop.kinrec")
        assert (status, stdout) == (0, "")
        fit_cache.update(summary=summary, file=Path("shop.kinrec").read_bytes())
    Path("shop.kinrec").write_bytes(fit_cache["file"])
    return fit_cache["summary"]


def test_fit_prints_the_dataset_and_training_summaries(shop):
    data = kinrec.load({"books": "books.csv", "films": "films.parquet"}, "follows.jsonl")
    assert data.summary() in shop
    assert kinrec.open("shop.kinrec").summary() in shop
    assert "books: 400 interactions" in shop


@pytest.mark.parametrize(
    ("file_name", "read_table"), [("a.csv", pl.read_csv), ("a.parquet", pl.read_parquet), ("a.jsonl", pl.read_ndjson)]
)
def test_cli_output_equals_python_result(run, shop, file_name, read_table):
    assert run("recommend", "shop.kinrec", "--out", file_name) == (0, "", "")
    data = kinrec.load({"books": "books.csv", "films": "films.parquet"}, "follows.jsonl")
    assert_frame_equal(read_table(file_name), kinrec.fit(data, factors=4).recommend(), check_dtypes=False)


def test_piped_output_is_csv_for_the_selected_users_and_filters(run, shop):
    Path("users.csv").write_text("user\nred-2\n")
    Path("only.csv").write_text("item\nblue-book-1\nblue-book-2\n")
    Path("exclude.csv").write_text("blue-book-1\n")
    filters = "--only", "only.csv", "--exclude", "exclude.csv", "--domain", "books", "-k", 5
    status, stdout, _ = run("recommend", "shop.kinrec", "--user", "red-1", "--users", "users.csv", *filters)
    assert status == 0
    assert pl.read_csv(io.StringIO(stdout)).select("user", "item").rows() == [
        ("red-1", "blue-book-2"),
        ("red-2", "blue-book-2"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fit", "nowhere.csv", "--out", "new"), "Cannot read nowhere.csv"),
        (("fit", "~$books.csv", "--out", "new"), "Cannot read ~$books.csv"),
        (("fit", "books.csv", "--out", "x" * 300), "too long"),
        (("fit", "books.csv", "--out", "books.csv"), "one of the inputs"),
        (("fit", "*.csv", "--out", "books.csv"), "one of the inputs"),
        (("fit", ".", "--out", "films.parquet"), "one of the inputs"),
        (("fit", "books=", "--out", "new"), "NAME=PATH"),
        (("fit", "books.csv", "--out", "no/new"), "does not exist"),
        (("fit", "books.csv", "--out", "."), "not a regular file"),
        (("check", "books.csv", "--min-rating", "3"), "no table has a rating"),
        (("recommend", "shop.kinrec", "--items", "books.csv", "--out", "books.csv"), "one of the inputs"),
        (("fit", "books.csv", "--model", "daso", "--out", "shop.kinrec"), "needs links"),
        (("fit", "books.csv", "--model", "svd", "--out", "new"), "no model 'svd'"),
        (("fit", "books.csv", "--set", "factors", "--out", "new"), "KEY=VALUE"),
        (("fit", "books.csv", "--set", "factors=many", "--out", "new"), "factors=many"),
        (("fit", "books.csv", "--set", "seed=1", "--out", "new"), "no auto setting 'seed'"),
        (("recommend", "books.csv"), "not a kinrec model"),
        (("recommend", "nowhere.kinrec"), "No such file"),
        (("recommend", "shop.kinrec", "--domain", "book", "--out", "new.csv"), "Did you mean 'books'"),
        (("recommend", "shop.kinrec", "-k", "0"), "k must be"),
        (("recommend", "shop.kinrec", "--user", ""), "--user needs an id"),
        (("recommend", "shop.kinrec", "--out", "new.xlsx"), "Cannot tell the format"),
        (("recommend", "shop.kinrec", "--history", "books=books.csv", "--out", "books.csv"), "one of the inputs"),
        (("similar", "shop.kinrec", "--encoding", "klingon"), "'klingon'"),
        (("models", "svd"), "no model 'svd'"),
    ],
)
def test_user_error_exits_2_with_one_message_and_modifies_no_file(run, shop, arguments, message):
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    status, stdout, error = run(*arguments)
    assert (status, stdout, error.count("\n")) == (2, "", 1)
    assert message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files


@pytest.mark.parametrize(
    ("ids", "prefix"),
    [
        (["=1+1", "=A1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "-A1", "+1-2", "-1\n+1"], "'"),
        (["@ana", "-12", "+4915112345", "-1.5e+3", "a=b", "-_x9Q", "1-2"], ""),
    ],
)
def test_csv_escapes_only_spreadsheet_formulas_and_warns(run, ids, prefix):
    build_table([("a", item) for item in ids]).write_parquet("rows.parquet")
    run("fit", "rows.parquet", "--model", "popular", "--out", "model")
    _, stdout, stderr = run("recommend", "model", "--keep-seen")
    assert set(pl.read_csv(stdout.encode(), infer_schema=False)["item"]) == {prefix + item for item in ids}
    assert ("look like formulas" in stderr) == bool(prefix)


def test_items_option_adds_titles_per_domain_without_changing_lists(run, shop):
    Path("books.txt").write_text("red-book-1 A Study in Scarlet\nred-book-2 Dune\n")
    Path("films.csv").write_text("id,artist,title\nred-film-1,x,=Heat\nred-film-1,x,Another\n")
    Path("only.csv").write_text("item\nred-book-1\nred-film-1\nred-film-2\ngone\n")
    request = "recommend", "shop.kinrec", "--user", "blue-1", "--only", "only.csv"
    _, stdout, stderr = run(*request, "--items", "books=books.txt", "--items", "films.csv")
    lists = pl.read_csv(stdout.encode())
    assert dict(lists.select("item", "title").rows()) == {
        "red-book-1": "A Study in Scarlet",
        "red-film-1": "'=Heat",
        "red-film-2": None,
    }
    assert_frame_equal(lists.drop("title"), pl.read_csv(run(*request)[1].encode()))
    assert "items in only that the model lacks: 1" in stderr
    assert "a title for none" in run(*request, "--items", "films=books.txt")[2]


def test_titles_for_an_id_in_several_domains_require_a_domain():
    model = kinrec.fit(kinrec.load({"a": build_table([("u", 1)]), "b": build_table([("u", 1)])}), "popular")
    titles = build_table([(1, "One")], ("item", "name"))
    assert model.with_titles({"b": titles}).recommend(keep_seen=True)["title"].to_list() == [None, "One"]
    with pytest.raises(kinrec.KinrecError, match="in several domains"):
        model.with_titles(titles)


def test_load_options_apply_to_every_command(run):
    rows = generate_purchases("book", range(99)).with_columns(
        rating=pl.int_range(pl.len()) % 5 + 1, date=pl.lit("01/02/2024")
    )
    rows.write_csv("rows.csv")
    generate_follows().write_csv("follows.csv")
    arguments = "rows.csv", "--links", "follows.csv", "--min-rating", 2, "--undirected"
    for command in (
        ("check",),
        ("fit", "--model", "popular", "--out", "m"),
        ("compare", "--model", "popular", "--out", "c"),
    ):
        assert "--dates day-first" in run(*command, *arguments)[2]
        assert run(*command, *arguments, "--dates", "day-first")[0] == 0
    read_options = kinrec.open("m").info()["reading"]
    assert (read_options["min_rating"], read_options["undirected"], read_options["dates"]) == (2, True, "day-first")
    assert run("tune", *arguments, "--dates", "day-first", "--model", "knn", "--trials", 1, "--out", "knn.json")[0] == 0


def test_encoding_and_separator_apply_to_every_table(run):
    def write_table(name, text):
        Path(name).write_text(text, "cp850")

    options = "--encoding", "cp850", "--separator", "~"
    write_table("rows.txt", "user~item\nJosé~café\nZoë~café\nZoë~thé\nZoë~maté\n")
    write_table("new.txt", "user~item\nAndré~café\n")
    write_table("exclude.txt", "item~note\nmaté~épuisé\n")
    write_table("titles.txt", "item~title\nthé~Thé glacé\n")
    assert run("fit", "rows.txt", "--model", "knn", "--out", "fitted", *options)[0] == 0
    assert kinrec.open("fitted").users.to_list() == ["José", "Zoë"]
    # This model stores no encoding or separator, so only the options can supply them.
    rows = build_table([("Zoë", "café"), ("Zoë", "thé"), ("Zoë", "maté"), ("José", "café")])
    kinrec.fit(kinrec.load(rows), "knn").save("model")
    for query in ("recommend", "--user", "André", "--history", "new.txt"), ("similar", "--item", "café"):
        _, stdout, stderr = run(*query, "model", "--exclude", "exclude.txt", "--items", "titles.txt", *options)
        assert (pl.read_csv(stdout.encode()).select("item", "title").rows(), stderr) == ([("thé", "Thé glacé")], "")
    assert run("update", "model", "new.txt", *options)[0] == 0
    assert "André" in kinrec.open("model")


def test_domain_names_are_escaped_in_terminal_reports(run):
    name = "[red]a\x1b]0;b\x07\u202e"
    pl.concat(
        [
            generate_purchases("book").with_columns(domain=pl.lit(name)),
            generate_purchases("film", range(40, 80)).with_columns(domain=pl.lit("x")),
        ]
    ).write_csv("rows.csv")
    for command in ("check",), ("fit", "--model", "popular", "--out", "m"), ("compare", "--model", "popular"):
        printed = "".join(run(*command, "rows.csv")[1:])
        assert r"[red]a\x1b]0;b\x07\u202e" in printed
        assert not set(printed) & set("\x1b\x07\u202e")


def test_ids_are_escaped_in_csv_and_terminal_output(run, monkeypatch):
    items = ["-5", "=1+1", "[bold]x\x1b[2J\ny"]
    build_table([("a", item) for item in items]).write_parquet("a=b.parquet")
    run("fit", "a=b.parquet", "--model", "popular", "--out", "model")
    request = "recommend", "model", "--keep-seen"
    assert "1 cells look like formulas" in run(*request, "--out", "lists.csv")[2]
    assert pl.read_csv("lists.csv")["item"].to_list() == ["-5", "'=1+1", items[2]]
    run(*request, "--out", "lists.jsonl")
    assert pl.read_ndjson("lists.jsonl")["item"].to_list() == items
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert r"[bold]x\x1b[2J\ny" in run(*request)[1]


def test_models_lists_every_model_and_describes_every_setting(run):
    models = json.loads(run("models", "--json")[1])
    assert [model["name"] for model in models] == list(MODELS)
    assert all(setting["description"] for model in models for setting in model["settings"].values())
    assert "cycle_weight" in run("models", "daso")[1]
    assert f"[default: {DEFAULT_MODEL}]" in " ".join(run("fit", "--help")[1].split())


def test_cli_import_loads_no_heavy_library():
    script = "import sys, kinrec.cli; assert not {'torch', 'numba', 'polars', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
