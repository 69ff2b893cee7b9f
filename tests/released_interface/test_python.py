"""The Python calls that the first release documents must keep working."""

import inspect
import json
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
    TRAINING_KEYS,
    assert_contains,
    assert_rows,
    list_file_names,
    load_dataset,
)

import kinrec

PUBLIC_NAMES = (
    "CAL DASO IALS KNN Auto Checkup Comparison Dataset KinrecError ModelFileError Popular Recommender Split Tuned "
    "check compare fetch fit load open reproduce serve tune"
)
#: Per call: its positional parameters in order, and its keyword parameters. Those of `**kwargs` are tested by calls.
SIGNATURES = {
    "load": ("tables links", "columns dates decimal min_rating undirected"),
    "check": ("tables links", ""),
    "fit": ("data model", "seed device threads progress checkpoint resume cluster"),
    "open": ("path", ""),
    "serve": ("model host port", "workers titles columns"),
    "compare": ("data models", "negatives k seeds sources max_users refit folder device threads progress cluster"),
    "tune": ("data model", "trials seconds seed device threads progress cluster"),
    "reproduce": ("paper data out", "only quick device threads cluster"),
    "fetch": ("name categories", ""),
    "Split.of": ("data method seed", ""),
    "Split.given": ("train valid test links", ""),
    "Comparison.save": ("self path", ""),
    "Tuned.save": ("self path", ""),
    "Recommender.recommend": ("self users domain k", "history links basket only exclude keep_seen threads cluster"),
    "Recommender.stream": ("self users domain k", "history links basket only exclude keep_seen threads cluster"),
    "Recommender.score": ("self pairs", "threads"),
    "Recommender.similar": ("self items domain k", "to only exclude threads columns"),
    "Recommender.friends": ("self users k", "history links only exclude threads"),
    "Recommender.explain": ("self users items domain k", "reasons history links threads"),
    "Recommender.history": ("self users", ""),
    "Recommender.with_titles": ("self tables columns", ""),
    "Recommender.update": ("self tables links", "forget threads"),
    "Recommender.vectors": ("self domain", ""),
    "Recommender.export": ("self folder domain", ""),
    "Recommender.save": ("self path", ""),
}
NOTATION_KEYWORDS = {"columns": {"user": "user"}, "dates": "day-first", "decimal": "point"}


@pytest.mark.parametrize("class_name", ["Auto", "IALS", "KNN", "DASO", "CAL", "Popular"])
def test_a_model_class_accepts_its_settings(class_name):
    settings = SETTINGS[class_name.lower()]
    model = getattr(kinrec, class_name)(**settings)
    assert {key: getattr(model, key) for key in settings} == settings


def test_public_names_exist():
    assert_contains(kinrec.__all__, PUBLIC_NAMES)
    assert all(callable(getattr(kinrec, name)) for name in PUBLIC_NAMES.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_keeps_its_parameters(name):
    function = kinrec
    for attribute in name.split("."):
        function = getattr(function, attribute)
    signature, (positional, keywords) = inspect.signature(function), map(str.split, SIGNATURES[name])
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **dict.fromkeys(keywords))
    signature.bind(**dict.fromkeys(positional + keywords))


def test_load_check_and_fit_calls():
    tables = {"books": "books.csv", "movies": pl.read_parquet("movies.parquet")}
    options = {"links": "follows.csv", "min_rating": 3, "undirected": True, **NOTATION_KEYWORDS}
    data = kinrec.load(tables, **options)
    assert isinstance(data, kinrec.Dataset)
    assert "books" in data.summary()
    for checkup in kinrec.check(tables, **options), kinrec.check(data):
        assert isinstance(checkup, kinrec.Checkup)
        assert "books" in checkup.summary
        assert all(finding.level and finding.text for finding in (*checkup.findings, *checkup.serious))
    computing = {"seed": 1, "device": "cpu", "threads": 1, "progress": False, "cluster": None}
    model = kinrec.fit(data, model=kinrec.IALS(factors=4), checkpoint=None, resume=False, **computing)
    assert isinstance(model, kinrec.Recommender)
    assert kinrec.fit(kinrec.load("books.csv"), progress=False, factors=4).info()["model"] == "auto"
    assert kinrec.fit(kinrec.load("books.csv"), kinrec.Popular()).domains == ["items"]


def test_query_calls():
    model = kinrec.open("shop.kinrec")
    assert model.warm() is None
    lists = model.recommend(["u0", "movies-only", "links-only", "unknown"], "books")
    assert_rows(lists, LIST_COLUMNS)
    assert lists["basis"].unique(maintain_order=True).to_list() == ["history", "other-domains", "friends", "popular"]
    assert lists["rank"].to_list() == [*range(1, 11)] * 4
    new = {"history": {"books": "today.csv"}, "links": "new-follows.csv", "threads": 1, **NOTATION_KEYWORDS}
    arguments = {"users": "newcomer", "domain": "books", "k": 3, "only": Path("only.csv"), "exclude": ["b4"], **new}
    expected = model.recommend(keep_seen=True, **arguments)
    assert pl.concat(model.stream(keep_seen=True, **arguments)).equals(expected)
    model.stream(keep_seen=True, **arguments).write("lists.parquet")
    assert pl.read_parquet("lists.parquet")["item"].equals(expected["item"])
    assert_rows(model.recommend(basket=["b0", "b2"], domain="books"), "domain item rank score basis")
    assert_rows(model.score(lists.select("user", "domain", "item"), threads=1), "user domain item score")
    assert_rows(model.similar("m0", domain="movies", to="books", k=3, only=["b0", "b2"], exclude="b2"), SIMILAR_COLUMNS)
    assert_rows(model.friends("newcomer", k=3, only=["u2", "u4"], exclude="u4", **new), FRIEND_COLUMNS)
    assert_rows(model.explain("newcomer", "b4", domain="books", reasons=2, **new), REASON_COLUMNS)
    assert_contains(model.explain(model.users, k=3, reasons=20)["kind"], "item friend follower")
    assert_rows(model.history("u0"), "user domain item weight timestamp")
    assert_rows(model.with_titles({"books": "titles.csv"}).recommend("u0", "books"), f"{LIST_COLUMNS} title")


def test_update_export_and_info_calls():
    model = kinrec.open("shop.kinrec")
    updated = model.update({"books": "today.csv"}, links="new-follows.csv", forget=["u1"], **NOTATION_KEYWORDS)
    assert ("newcomer" in updated, "u1" in updated, "newcomer" in model, "u1" in model) == (True, False, False, True)
    users, items = vectors = model.vectors("books")
    assert_rows(users, "user domain vector")
    assert_rows(items, "domain item vector")
    assert vectors.users.equals(users)
    assert vectors.items.equals(items)
    model.export(folder="vectors", domain="books")
    assert_contains(list_file_names("vectors"), "users.parquet items.parquet")
    info = json.loads(json.dumps(updated.info()))
    assert_contains(info, INFO_KEYS)
    assert_contains(info["can"], "recommend similar friends explain update export")
    assert_contains(info["domains"]["books"], "items users interactions has_times")
    assert_contains(info["reading"], "columns dates decimal min_rating undirected")
    assert_contains(dir(updated.training), TRAINING_KEYS)
    assert (model.domains, len(model.users), len(info["updates"])) == (["books", "movies"], 62, 1)
    assert "ials" in model.summary()


class CustomModel:
    """The protocol that `compare` documents for a user's own model."""

    def fit(self, rows, links, seed):
        assert_contains(rows, "domain user item weight timestamp")
        if links is not None:
            assert_contains(links, "source target")
        self.items = rows.group_by("domain", "item").agg(score=pl.len())

    def recommend(self, users, domain, k):
        return users.to_frame("user").join(self.items.filter(domain=domain), how="cross")

    def score(self, pairs):
        return pairs.join(self.items, on=["domain", "item"], how="left", maintain_order="left")["score"]


def test_compare_and_tune_calls():
    data = load_dataset()
    for method in "random", "leave-one-out", "time", "cold-users":
        assert isinstance(kinrec.Split.of(data, method, seed=1), kinrec.Split)
    split = kinrec.Split.given("train.csv", "valid.csv", "test.csv", "follows.csv", min_rating=3, **NOTATION_KEYWORDS)
    tuned = kinrec.tune(split, "knn", trials=2, seconds=60, seed=1, progress=False, hedge=1)
    assert isinstance(tuned, kinrec.Tuned)
    assert isinstance(tuned.model, kinrec.KNN)
    assert tuned.record
    tuned.save("knn.json")
    assert_contains(json.loads(Path("knn.json").read_text()), "model settings")
    models = ["popular", tuned, CustomModel(), Path("lists.csv")]
    options = {"k": [5, 10], "seeds": 2, "max_users": 20, "refit": False, "folder": "runs", "progress": False}
    result = kinrec.compare(split, models, sources=True, **options)
    assert isinstance(result, kinrec.Comparison)
    assert_rows(result.metrics, METRIC_COLUMNS)
    assert_rows(result.sources, SOURCE_COLUMNS)
    assert_contains(result.metrics["metric"], "precision recall ndcg hit_rate mrr coverage novelty")
    assert result.runs
    for name in "report.json", "report.csv", "report.tex":
        result.save(name)
        assert Path(name).stat().st_size
    assert_rows(kinrec.compare(data, [CustomModel()], negatives=5, progress=False).metrics, METRIC_COLUMNS)


def test_errors_have_their_types():
    with pytest.raises(kinrec.KinrecError):
        kinrec.open("shop.kinrec").recommend(domain="absent")
    with pytest.raises(kinrec.ModelFileError):
        kinrec.open("books.csv")
    assert issubclass(kinrec.ModelFileError, kinrec.KinrecError)
