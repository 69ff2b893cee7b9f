import json
import os
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import pytrec_eval
from external_models import Constant, OwnGroup
from polars.testing import assert_frame_equal
from scipy import stats
from synthetic_data import FAST_SETTINGS, build_table, generate_follows, generate_purchases

import kinrec
from kinrec.data.splits import TRAIN, VALID
from kinrec.evaluation import model_adapters
from kinrec.evaluation.split import SPLIT_METHODS
from kinrec.evaluation.statistics import apply_holm_correction, compute_bootstrap_interval, compute_paired_p_value
from kinrec.models import MODELS, create_model

BOOKS, FILMS = generate_purchases("book"), generate_purchases("film", seed=1)
TIMES = np.random.default_rng(0).permutation(len(BOOKS))
SHOP = kinrec.load(
    {"books": BOOKS.with_columns(timestamp=TIMES), "films": FILMS.with_columns(timestamp=TIMES)}, generate_follows()
)
SPLIT = kinrec.Split.of(SHOP, "leave-one-out")
IALS = "ials factors=4"


def get_metric(comparison, metric, k=10, column="value", **filters):
    return comparison.metrics.filter(metric=metric, k=k, **{"activity": "all"} | filters)[column].to_list()


@cache
def build_random_comparison():
    """Return train, test, recommendations and comparison, with 1 to 12 test items and 0 to 24 ranks per user."""
    rng = np.random.default_rng(0)
    test = build_table(
        [(f"u{user}", f"i{item}") for user in range(60) for item in rng.choice(40, user % 12 + 1, False)]
    )
    train = build_table([("other", f"i{item}") for item in range(35)])
    ranked_items = [
        (f"u{u}", f"i{item}", rank + 1) for u in range(60) for rank, item in enumerate(rng.permutation(40)[: u % 25])
    ]
    recommendations = build_table(ranked_items, ("user", "item", "rank"))
    return (
        train,
        test,
        recommendations,
        kinrec.compare(kinrec.Split.given(train, test=test), recommendations.reverse(), k=(3, 5, 10, 20)),
    )


@pytest.mark.parametrize("k", [3, 10, 20])
def test_metrics_agree_with_trec_eval(k):
    _, test, recommendations, comparison = build_random_comparison()
    relevant = {user: dict.fromkeys(items, 1) for user, items in test.group_by("user").agg("item").rows()}
    top_items = recommendations.filter(pl.col("rank") <= k).group_by("user").agg("item", -pl.col("rank")).rows()
    trec_names = {
        "ndcg": f"ndcg_cut_{k}",
        "recall": f"recall_{k}",
        "precision": f"P_{k}",
        "hit_rate": f"success_{k}",
        "mrr": "recip_rank",
    }
    trec_results = pytrec_eval.RelevanceEvaluator(relevant, set(trec_names.values())).evaluate(
        {user: dict(zip(items, scores, strict=True)) for user, items, scores in top_items}
    )
    for metric, trec_name in trec_names.items():
        assert get_metric(comparison, metric, k) == [
            pytest.approx(sum(user[trec_name] for user in trec_results.values()) / 60)
        ]


def test_metrics_agree_with_external_scorer():
    if not (script := os.environ.get("KINREC_TEST_SCORER")):
        pytest.skip("KINREC_TEST_SCORER is not set to a script that defines score(recommendations, test, train)")
    *tables, comparison = build_random_comparison()
    train, test, recommendations = (table.with_columns(domain=pl.lit("items")) for table in tables)
    for name, expected in runpy.run_path(script)["score"](recommendations, test, train)["items"].items():
        metric, k = name.split("@")
        assert get_metric(comparison, metric, int(k)) == [pytest.approx(expected)]


def test_coverage_novelty_and_activity_match_worked_example():
    train = build_table(
        [("a", "x"), ("b", "x"), ("c", "x"), ("d", "x"), ("d", "y"), ("d", "z"), ("c", "z"), ("d", "w")]
    )
    split = kinrec.Split.given(train, test=build_table([("a", "y"), ("new", "w")]))
    comparison = kinrec.compare(split, build_table([("a", "x"), ("a", "y"), ("a", "z"), ("new", "x")]), k=2)
    assert get_metric(comparison, "coverage", 2) == [3 / 4]
    assert get_metric(comparison, "novelty", 2) == [((2 + 1) / 2 + 0) / 2]
    assert get_metric(comparison, "mrr", 2, activity="1-4 rows") == [1]  # The seen item x is removed.
    assert get_metric(comparison, "mrr", 2, activity="0 rows") == [0]
    assert "items: 3 users have no test interaction, and are skipped." in comparison.notes


def test_perfect_list_longer_than_k_has_ndcg_1():
    train, test, *_ = build_random_comparison()
    assert get_metric(kinrec.compare(kinrec.Split.given(train, test=test), test, k=3), "ndcg", 3) == [pytest.approx(1)]


@pytest.mark.parametrize(("method", "relevant_count"), [("leave-one-out", 1), ("cold-users", 2)])
def test_constant_scores_give_random_recall_in_sampled_ranking(method, relevant_count):
    pairs = build_table([(user, item) for user in range(4000) for item in (user % 50, 50 + user % 49)])
    comparison = kinrec.compare(kinrec.Split.of(kinrec.load(pairs), method), Constant(), negatives=40 - relevant_count)
    assert get_metric(comparison, "recall") == [pytest.approx(10 / 40, abs=0.04)]


@pytest.mark.parametrize("method", SPLIT_METHODS)
@pytest.mark.parametrize(("negatives", "ranking"), [(None, "full catalogue"), (15, "15 sampled negatives")])
def test_every_split_works_with_every_ranking_and_outputs_name_both(method, negatives, ranking, tmp_path):
    split = kinrec.Split.of(SHOP, method)
    comparison = kinrec.compare(split, ["popular", IALS, OwnGroup()], negatives=negatives, k=10)
    popular, ials, oracle = np.reshape(get_metric(comparison, "recall"), (2, -1)).mean(axis=0)[:3]
    assert min(ials, oracle) > popular
    assert comparison.metrics.select("split", "ranking").unique().rows() == [(split.name, ranking)]
    for suffix in ".json", ".csv", ".tex":
        comparison.save(path := tmp_path / f"out{suffix}")
        assert split.name in path.read_text()
        assert ranking in path.read_text()


@pytest.mark.parametrize("refit", [True, False])
def test_sampling_every_negative_equals_full_ranking(refit):
    full, sampled = (kinrec.compare(SPLIT, IALS, negatives=count, refit=refit).metrics for count in (None, 100))
    assert_frame_equal(full.drop("ranking"), sampled.drop("ranking"))


@pytest.mark.parametrize("refit", [True, False])
def test_fit_ignores_test_set_and_trains_on_validation_set_only_with_refit(refit, monkeypatch):
    fitted, train = [], model_adapters.train_recommender
    monkeypatch.setattr(model_adapters, "train_recommender", lambda *args: fitted.append(train(*args)) or fitted[-1])
    for test in SPLIT.test, SPLIT.test.with_columns(item="new " + pl.col("item")):
        split = kinrec.Split.given(SPLIT.get_partition_frame(TRAIN), SPLIT.get_partition_frame(VALID), test)
        kinrec.compare(split, ["bpr dim=4 max_epochs=50", "popular"], refit=refit)
    assert_frame_equal(fitted[0].recommend(), fitted[2].recommend(), check_exact=True)
    assert fitted[1].recommend("nobody", k=100)["score"].sum() == 160 * (4 if refit else 3)


def test_ablation_separates_useful_from_useless_relations():
    sources = kinrec.compare(SPLIT, OwnGroup(), sources=True).sources.filter(metric="ndcg", k=10, domain="books")
    links, films = sources.rows(named=True)
    assert (links["source"], films["source"]) == ("links", "domain films")
    assert 0 < links["low"] < links["difference"] < links["high"]
    assert links["difference"] == pytest.approx(links["with"] - links["without"])
    assert (links["p_value"] < 0.001, films["difference"], films["p_value"]) == (True, 0, 1)


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.requires])
def test_model_runs_when_its_required_relation_is_ablated(name):
    split = SPLIT.select_relations(["books"], links=True)
    comparison = kinrec.compare(split, create_model(name, FAST_SETTINGS[name] | {"epochs": 1}), sources=True)
    assert [run["without"] for run in comparison.runs] == [None, "links"]
    assert comparison.sources.filter(metric="ndcg")["without"].min() > 0


def test_metrics_have_mean_and_standard_deviation_over_seeds():
    model = "bpr dim=4 epochs=3"
    per_seed = [get_metric(kinrec.compare(SPLIT, model, seeds=[seed]), "ndcg")[0] for seed in (0, 1)]
    combined = kinrec.compare(SPLIT, model, seeds=2)
    assert get_metric(combined, "ndcg")[0] == pytest.approx(np.mean(per_seed))
    assert get_metric(combined, "ndcg", column="seed_sd")[0] == pytest.approx(np.std(per_seed, ddof=1))


def test_each_model_is_tested_against_the_best():
    p_values = get_metric(
        kinrec.compare(SPLIT, {"a": Constant(), "b": OwnGroup(), "c": OwnGroup()}), "ndcg", column="p_value"
    )
    assert (p_values[0] < 0.001, p_values[1], p_values[2]) == (True, None, 1)


def test_statistics_agree_with_scipy():
    values = np.random.default_rng(0).exponential(size=(400, 2)) - [1, 0.8]
    np.testing.assert_allclose(compute_paired_p_value(values), stats.ttest_1samp(values, 0).pvalue)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    np.testing.assert_allclose(compute_bootstrap_interval(values), expected, atol=0.015)
    np.testing.assert_allclose(apply_holm_correction(np.array([0.04, 0.01, 0.03])), [0.06, 0.03, 0.06])


def test_interrupted_comparison_resumes_and_changed_one_reruns(tmp_path, monkeypatch):
    trained, train = [], model_adapters.train_recommender

    def train_or_interrupt(data, model, context):
        trained.append(model.name)
        if trained == ["popular", "ials"]:
            raise KeyboardInterrupt
        return train(data, model, context)

    def compare(split=SPLIT, model=IALS, **options):
        return kinrec.compare(split, ["popular", model], folder=tmp_path, **options)

    monkeypatch.setattr(model_adapters, "train_recommender", train_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        compare()
    resumed = compare()
    assert trained == ["popular", "ials", "ials"]
    assert_frame_equal(resumed.metrics, kinrec.compare(SPLIT, ["popular", IALS]).metrics)
    trained[:] = ["start"]
    compare(model="ials factors=5"), compare(kinrec.Split.of(SHOP, "random")), compare(negatives=5), compare(seeds=[1])
    assert len(trained) == 1 + 7
    for path in (tmp_path / "runs").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert_frame_equal(compare().metrics, resumed.metrics)


def test_results_record_configuration_and_cost(tmp_path):
    kinrec.compare(SPLIT, "bpr dim=4 max_epochs=50", max_users=30).save(tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    [run] = results["runs"]
    assert (run["settings"]["dim"], run["seed"], run["fingerprint"]) == (4, 0, SPLIT.fingerprint)
    assert run["versions"]["polars"] == pl.__version__
    assert [epoch for epoch, _ in run["curve"]] == [0, 25, 50]
    assert run["fit_seconds"] > 0 <= run["memory_mb"]
    assert (run["ranking"], results["metrics"][0]["users"]) == ("full catalogue, 30 sampled users", 30)
    assert any("max_epochs" in note for note in results["notes"])


def test_time_split_does_not_reward_recommending_earlier_purchases():
    # Everyone buys their own staple at the start and at the end, and one new item at the end.
    staples = [(user, f"staple-{user % 10}") for user in range(100)]
    filler = [(user, f"filler-{(user + offset) % 40}") for offset in range(17) for user in range(100)]
    new_items = [(user, f"filler-{(user + 20) % 40}") for user in range(100)]
    events = build_table(staples + filler + staples + new_items).with_columns(timestamp=1.7e9 + pl.int_range(pl.len()))
    models = {"staples": build_table(staples), "new": build_table(new_items)}
    comparison = kinrec.compare(kinrec.Split.of(kinrec.load(events), "time"), models)
    assert get_metric(comparison, "ndcg")[:2] == [0, 1]
    assert "Test interactions left out because the user has already seen the item: 100." in comparison.notes


def test_external_model_gets_positive_pairs_and_low_rated_items_are_removed_from_its_lists():
    class FirstItems:
        def fit(self, rows, links, seed):
            assert rows.columns == ["domain", "user", "item", "weight", "timestamp"]
            assert rows.filter(user="ana").select("item", "weight").rows() == [("d", 2)]

        def recommend(self, users, domain, k):
            return build_table([("ana", item) for item in "abc"[:k]])

    columns = "user", "item", "rating"
    ratings = [("ana", "a", 1), ("ana", "b", 1), ("ana", "d", 5), ("ana", "d", 5), *(("bo", item, 5) for item in "abc")]
    split = kinrec.Split.given(build_table(ratings, columns), test=build_table([("ana", "c", 5)], columns))
    assert get_metric(kinrec.compare(split, [FirstItems(), "popular"], k=1), "hit_rate", 1) == [1, 1]


@pytest.fixture
def hide_pytorch(monkeypatch):
    monkeypatch.setattr("kinrec.models.base.find_spec", lambda name: None)


def test_default_models_that_need_pytorch_are_skipped_without_it(hide_pytorch, monkeypatch):
    train = model_adapters.train_recommender  # Only the selection is tested, so every fit is the cheapest one.
    monkeypatch.setattr(
        model_adapters, "train_recommender", lambda data, _, context: train(data, kinrec.Popular(), context)
    )
    comparison = kinrec.compare(SPLIT)
    assert [run["label"] for run in comparison.runs] == ["popular", "auto", "ials"]
    assert any("daso and cal" in note and "kinrec[neural]" in note for note in comparison.notes)


@pytest.mark.parametrize("command", [["compare"], ["tune", "--out", "daso.json"]])
def test_missing_pytorch_is_reported_before_tables_are_read(run, hide_pytorch, command):
    status, _, error = run(*command, "absent.csv", "--model", "daso")
    assert (status, "kinrec[neural]" in error) == (2, True)


def test_command_reads_tables_with_encoding_and_separator(run):
    Path("rows.txt").write_bytes(BOOKS.with_columns(pl.col("item") + "ж").write_csv(separator="~").encode("koi8-r"))
    assert run("compare", "rows.txt", "--encoding", "koi8-r", "--separator", "~", "--save-split", "split")[0] == 0
    assert pl.read_parquet("split/test.parquet")["item"].str.ends_with("ж").all()


@pytest.fixture
def input_files(run):
    SHOP.to_frame().write_csv("rows.csv")
    generate_follows().write_csv("follows.csv")


def test_command_accepts_names_objects_and_lists_and_writes_every_format(run, input_files):
    arguments = "rows.csv", "--links", "follows.csv", "--split", "leave-one-out", "--negatives", 9
    assert run("compare", *arguments, "--save-split", "split")[0] == 0
    candidates = pl.read_parquet("split/candidates.parquet")
    external_model = OwnGroup()
    external_model.fit(candidates, generate_follows(), 0)
    candidates.with_columns(score=external_model.score(candidates)).write_csv("external.csv")
    models = "--model", f"popular,{IALS}", "--model", "external_models:OwnGroup", "--lists", "mine=external.csv"
    status, out, _ = run("compare", *arguments, *models, "--sources", "--out", "results")
    assert status == 0
    assert all(word in out for word in ("9 sampled negatives", "leave one out", "helps", "Novelty", "Added memory"))
    assert {path.suffix for path in Path("results").iterdir()} == {"", ".json", ".csv", ".tex", ".html"}
    ndcg_values = pl.read_csv("results/metrics.csv").filter(metric="ndcg", k=10, activity="all", domain="books")[
        "value"
    ]
    assert ndcg_values[2] == ndcg_values[3] > ndcg_values[0]

    partitions = "split/train.parquet", "--valid", "split/valid.parquet", "--test", "split/test.parquet"
    run("compare", *partitions, "--links", "split/links.parquet", "--negatives", 9, "--model", IALS, "--out", "again")
    reloaded = pl.read_csv("again/metrics.csv").filter(metric="ndcg", k=10, activity="all", domain="books")
    assert reloaded["value"].to_list() == [ndcg_values[1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--model", "popular,sbpr"), "needs links"),
        (("--model", "bpr dim"), "KEY=VALUE"),
        (("--model", "bpr,bpr"), "Two models"),
        (("--model", "nowhere:Model"), "Cannot import"),
        (("--model", "builtins:object"), "needs the method fit"),
        (("--model", "follows.csv.json"), "Cannot read"),
        (("--lists", "follows.csv"), "no user column"),
        (("--lists", "rows.csv", "--negatives", "9"), "--save-split"),
        (("--negatives", "0"), "negatives must be"),
        (("-k", "0"), "k must be"),
        (("--seeds", "0"), "seeds must be"),
        (("--split", "time", "--test", "rows.csv"), "either --split"),
        (("--save-split", "."), "exists already"),
    ],
)
def test_invalid_argument_fails_before_any_run(run, input_files, arguments, message):
    status, out, error = run("compare", "rows.csv", "--out", "results", *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not Path("results").exists()
