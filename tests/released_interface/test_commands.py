"""The commands that the first release documents must keep working."""

import io
import json
import shlex
from pathlib import Path

import polars as pl
import pytest
from released.interface import (
    FRIEND_COLUMNS,
    INFO_KEYS,
    LIST_COLUMNS,
    METRIC_COLUMNS,
    REASON_COLUMNS,
    SETTINGS,
    SIMILAR_COLUMNS,
    SOURCE_COLUMNS,
    assert_contains,
    assert_rows,
    list_file_names,
)

import kinrec

#: These still accept every released default, but have other defaults now.
RETUNED_MODELS = ("cal", "cal preset=paper", "daso", "daso preset=paper", "irgan")
# A trailing "=" marks an option that takes a value.
NOTATION = "--column= --dates= --decimal="
LOADING = f"--links= --min-rating= --undirected {NOTATION}"
COMPUTING = "--device= --threads= --cluster="
SPLITTING = "--split= --split-seed= --valid="
USER_SELECTION = f"--user= --users= --history= --links= {NOTATION}"
LISTING = "-k= --out= --threads="
FILTERING = "--only= --exclude="
OPTIONS = {
    "fit": f"--out= --model= --set= --seed= --resume {LOADING} {COMPUTING}",
    "recommend": f"--domain= --basket= --keep-seen --items= --cluster= {USER_SELECTION} {LISTING} {FILTERING}",
    "similar": f"--item= --domain= --to= --items= --column= {LISTING} {FILTERING}",
    "friends": f"{USER_SELECTION} {LISTING} {FILTERING}",
    "explain": f"--item= --domain= --reasons= --items= {USER_SELECTION} {LISTING}",
    "serve": "--host= --port= --workers= --items= --column=",
    "update": f"--links= --forget= --forget-users= --out= --threads= {NOTATION}",
    "export": "--out= --domain= --items= --column=",
    "info": "--json",
    "check": f"--strict {LOADING}",
    "compare": "--model= --lists= --test= --negatives= -k= --seeds= --sources --max-users= --no-refit --out= "
    f"--save-split= {SPLITTING} {LOADING} {COMPUTING}",
    "tune": f"--model= --out= --trials= --seconds= --set= --seed= {SPLITTING} {LOADING} {COMPUTING}",
    "reproduce": f"--data= --out= --only= --quick {COMPUTING}",
    "data list": "",
    "data fetch": "--out= --category= --by-category",
    "data amazon": "--out= --min-user-rows= --min-item-rows= --shared-users --no-shared-users",
    "models": "--json",
    "demo": "--tables= --report=",
}
TABLES = "books=books.csv movies=movies.parquet --links follows.csv"
NOTATION_ARGUMENTS = "--column user=user --dates day-first --decimal point"
NEW_ROWS = f"--history books=today.csv --links new-follows.csv {NOTATION_ARGUMENTS}"
FILTERS = "--only only.csv --exclude exclude.csv"


@pytest.fixture
def run_command(run):
    """Run a command line that must succeed, and return its standard output."""

    def run_line(line):
        status, output, errors = run(*shlex.split(line))
        assert not status, errors
        return output

    return run_line


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_accepts_its_options(run, command):
    """The parser rejects an unknown option, or a value for a flag, before `--help` ends the command."""
    arguments = []
    for option in OPTIONS[command].split():
        arguments += ["-k", "1"] if option == "-k=" else [f"{option}1" if option.endswith("=") else option]
    status, output, errors = run(*command.split(), *arguments, "--help")
    assert (status, "Usage:" in output) == (0, True), errors
    assert run(*command.split(), "--no-such-option", "--help")[0] == 2


@pytest.mark.parametrize(
    ("line", "columns"),
    [
        ("recommend shop.kinrec", LIST_COLUMNS),
        (f"recommend shop.kinrec --users users.csv --domain books -k 3 --keep-seen {FILTERS}", LIST_COLUMNS),
        (f"recommend shop.kinrec --user newcomer {NEW_ROWS} --items books=titles.csv", f"{LIST_COLUMNS} title"),
        ("recommend shop.kinrec --basket exclude.csv --domain books", "domain item rank score basis"),
        (f"similar shop.kinrec --item m0 --domain movies --to books -k 3 {FILTERS}", SIMILAR_COLUMNS),
        ("similar shop.kinrec --items books=titles.csv --column title=title", f"{SIMILAR_COLUMNS} title"),
        ("friends shop.kinrec --users users.csv --only users.csv --exclude blocked.csv -k 3", FRIEND_COLUMNS),
        (f"friends shop.kinrec --user newcomer {NEW_ROWS}", FRIEND_COLUMNS),
        ("explain shop.kinrec --users users.csv -k 2 --reasons 2 --items books=titles.csv", f"{REASON_COLUMNS} title"),
        (f"explain shop.kinrec --user newcomer --item b4 --domain books {NEW_ROWS}", REASON_COLUMNS),
    ],
)
def test_a_query_command_writes_its_columns(run_command, line, columns):
    assert_rows(pl.read_csv(io.StringIO(run_command(line))), columns)
    run_command(f"{line} --threads 1 --out result.parquet")
    assert_rows(pl.read_parquet("result.parquet"), columns)


def test_recommend_writes_every_output_format(run_command):
    for name in "lists.tsv", "lists.jsonl", "result.csv", "parts":
        run_command(f"recommend shop.kinrec --user u0 --out {name}")
    frames = pl.read_csv("lists.tsv", separator="\t"), pl.read_ndjson("lists.jsonl"), pl.read_csv("result.csv")
    for frame in *frames, pl.read_parquet("parts/*.parquet"):
        assert_rows(frame, LIST_COLUMNS)


def test_fit_update_export_and_info_commands(run_command):
    loading = f"{TABLES} --min-rating 3 --undirected {NOTATION_ARGUMENTS}"
    assert run_command(f"check {loading}")
    run_command("check books.csv --strict")
    run_command(f"fit {loading} --model knn --set neighbours=5 --seed 3 --device cpu --threads 1 --out knn.kinrec")
    info = json.loads(run_command("info knn.kinrec --json"))
    assert_contains(info, INFO_KEYS)
    assert (info["model"], info["settings"]["neighbours"], info["seed"]) == ("knn", 5, 3)
    assert "knn" in run_command("info knn.kinrec")
    run_command(f"update shop.kinrec books=today.csv --links new-follows.csv {NOTATION_ARGUMENTS} --out new.kinrec")
    run_command("update new.kinrec --forget u1 --forget-users blocked.csv --threads 1")
    assert [user in kinrec.open("new.kinrec") for user in ("newcomer", "u1", "u4")] == [True, False, False]
    run_command("export shop.kinrec --domain books --out vectors --items books=titles.csv --column title=title")
    assert_rows(pl.read_parquet("vectors/users.parquet"), "user domain vector")
    assert_rows(pl.read_parquet("vectors/items.parquet"), "domain item vector title")


def test_compare_and_tune_commands(run_command):
    splitting = "--split leave-one-out --split-seed 1"
    run_command(f"tune {TABLES} {splitting} --model knn --trials 2 --seconds 60 --set hedge=1 --seed 1 --out knn.json")
    run_command(f"fit {TABLES} --model knn.json --out knn.kinrec")
    options = "--sources -k 5 --seeds 2 --max-users 20 --no-refit --device cpu --threads 1"
    run_command(f"compare {TABLES} {splitting} --model popular --model knn.json {options} --out results")
    assert_contains(list_file_names("results"), "report.html results.json metrics.csv sources.csv tables.tex runs")
    assert_rows(pl.read_csv("results/metrics.csv"), METRIC_COLUMNS)
    assert_rows(pl.read_csv("results/sources.csv"), SOURCE_COLUMNS)
    run_command("compare train.csv --valid valid.csv --test test.csv --model popular,knn --lists theirs=lists.csv")
    run_command("compare books.csv --negatives 5 --save-split split")
    assert_contains([path.stem for path in Path("split").iterdir()], "train valid candidates")


def test_data_and_version_commands(run_command):
    for line in "data", "data list":
        assert all(name in run_command(line) for name in ("ciao", "epinions", "lastfm", "filmtrust", "douban"))
    run_command("data amazon books=amazon.csv --out amazon --min-user-rows 1 --min-item-rows 1 --no-shared-users")
    assert_contains(list_file_names("amazon"), "interactions.parquet SOURCE.txt")
    assert run_command("--version").startswith("kinrec ")


def test_an_error_has_exit_status_2(run):
    assert run("recommend", "shop.kinrec", "--domain", "absent")[0] == 2


@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_keeps_its_settings_and_defaults(run_command, name):
    [model] = json.loads(run_command(f"models '{name}' --json"))
    assert_contains(model, "name description default settings space")
    assert (model["name"], model["default"]) == (name.split()[0], name == "auto")
    defaults = {key: model["settings"][key]["default"] for key in SETTINGS[name]}
    assert name in RETUNED_MODELS or defaults == SETTINGS[name]
    words = [f"{key}={value}" for key, value in SETTINGS[name].items() if value not in (None, {})]
    run_command(f"models '{' '.join([model['name'], *words])}'")
