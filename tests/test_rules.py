"""The rules of a query: where, max_per, diversity, boost, offset, exclusions of single users, and the standing rule."""

from datetime import datetime
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_data import build_table, fit_quickly

import kinrec
from kinrec import KinrecError

ITEM_COUNT, CATEGORY_SIZE = 320, 160
#: Items 0 to 159 are bags, and the others are split over four categories. "new" and "future" have no events.
ITEMS = pl.DataFrame(
    [
        {
            "item": f"i{number}",
            "title": f"Item {number}",
            "category": "bags" if number < CATEGORY_SIZE else f"other-{number % 4}",
            "brand": None if number % 10 == 9 else f"brand-{number % 7}",
            "tags": [f"tag-{number % 3}", f"tag-{3 + number % 5}"],
            "price": float(number),
            "published": datetime(2020, 1, 1),
        }
        for number in range(ITEM_COUNT)
    ]
    + [
        {"item": "new", "title": "New", "category": "bags", "published": datetime(2020, 1, 1)},
        {"item": "future", "title": "Future", "category": "bags", "published": datetime(2200, 1, 1)},
    ]
)
USERS = ["u0", "u1", "u2", "unknown"]
RULES = [
    {},
    {"where": "price >= 20"},
    {"max_per": {"brand": 30, "tags": 70}},
    {"diversity": 0.5},
    {"boost": {"category = 'other-1'": 3, "price < 50": 0.5}},
    {"max_per": "category=45", "diversity": 0.3, "boost": "brand = 'brand-1'=2", "exclude": ["i5"]},
]
each_model = pytest.mark.parametrize("name", ["auto", "ials", "knn", "trending"])


def generate_events():
    """Return events in which even users have bags, odd users have other items, and every item has a user."""
    rng = np.random.default_rng(0)
    pairs = [
        (user, user % 2 * CATEGORY_SIZE + item)
        for user in range(160)
        for item in {user // 2, 80 + user // 2, *(rng.random(8) ** 2 * CATEGORY_SIZE).astype(int)}
    ]
    return build_table([(f"u{user}", f"i{item}") for user, item in pairs])


EVENTS = generate_events()


@cache
def get_model(name):
    return fit_quickly(kinrec.load(EVENTS, items=ITEMS), name, threads=1)


def add_attributes(lists):
    return lists.join(ITEMS.drop("title"), on="item", maintain_order="left")


@each_model
def test_where_gives_full_lists_of_matching_items_with_stored_titles(name):
    lists = get_model(name).recommend(USERS, where="category = 'other-1' AND brand <> 'brand-0'")
    assert len(lists) == 10 * len(USERS)
    assert set(add_attributes(lists)["category"]) == {"other-1"}
    assert set(add_attributes(lists)["brand"]).isdisjoint({"brand-0", None})
    assert (lists["title"] == "Item " + lists["item"].str.slice(1)).all()


@each_model
def test_max_per_fills_a_list_from_beyond_the_first_candidates(name):
    lists = add_attributes(get_model(name).recommend(USERS, k=12, max_per={"category": 2}))
    assert lists.group_by("user", "category").len()["len"].to_list() == [2] * 5 * len(USERS)


def test_max_per_keeps_the_best_items_and_caps_each_tag_but_not_nulls():
    model = get_model("ials")
    ranking = add_attributes(model.recommend("u0", k=1000))
    expected = ranking.filter(pl.col("brand").is_null() | (pl.int_range(pl.len()).over("brand") < 2))
    assert model.recommend("u0", k=1000, max_per="brand=2")["item"].to_list() == expected["item"].to_list()
    tags = add_attributes(model.recommend("u0", k=1000, max_per="tags=2"))["tags"].explode()
    assert tags.value_counts()["count"].max() == 2


@pytest.mark.parametrize("name", ["auto", "ials"])
@pytest.mark.parametrize("rules", RULES, ids=lambda rules: "+".join(rules))
def test_pages_concatenate_to_one_long_list(name, rules):
    model = get_model(name)
    for query, subject in (model.recommend, "u0"), (model.similar, "i0"):
        expected = query(subject, k=300, **rules)
        pages = [query(subject, k=k, offset=offset, **rules) for offset, k in ((0, 10), (10, 130), (140, 160))]
        assert_frame_equal(pl.concat(pages), expected)
        assert expected["item"].is_unique().all()
        assert len(expected) > 140
        assert "diversity" in rules or expected["score"].is_sorted(descending=True)
    assert model.recommend("u0", offset=10**12, **rules).is_empty()


@pytest.mark.parametrize("name", ["auto", "knn"])
def test_rules_give_a_user_the_same_list_alone_and_in_a_batch(name):
    model, rules = get_model(name), RULES[-1] | {"max_per": "category=2"}
    assert_frame_equal(pl.concat(model.recommend(user, **rules) for user in USERS), model.recommend(USERS, **rules))
    neighbors = pl.concat(model.similar(item, **rules) for item in ("i0", "i200"))
    assert_frame_equal(neighbors, model.similar(["i0", "i200"], **rules))


@each_model
def test_boost_lifts_the_last_item_and_demotes_the_first(name):
    model = get_model(name)
    ranking = model.recommend("u0", k=1000, where="price >= 0")["item"]
    assert model.recommend("u0", boost={f"item = '{ranking[-1]}'": 1e12})["item"][0] == ranking[-1]
    assert ranking[0] not in model.recommend("u0", boost={f"item = '{ranking[0]}'": 1e-6})["item"]
    assert model.recommend("u0", boost="price < 99=1")["item"].equals(model.recommend("u0")["item"])


def test_boost_adds_its_log_to_the_unfiltered_scores_of_auto():
    model = get_model("auto")
    boosted = model.recommend("u0", where="price >= 3", boost="tags = 'tag-1'=2")
    expected = model.score(boosted)["score"] + np.log(2) * add_attributes(boosted)["tags"].list.contains("tag-1").cast(
        int
    )
    assert boosted["score"].to_list() == pytest.approx(expected.to_list(), abs=1e-4)


def test_boosts_multiply_a_positive_score():
    model = get_model("trending")
    [(item, score)] = model.recommend("unknown", k=1).select("item", "score").rows()
    boosted = model.recommend("unknown", k=1, boost=[f"item = '{item}'=2", "true=3"])
    assert boosted["score"][0] == pytest.approx(6 * score, rel=1e-3)


@each_model
def test_diversity_keeps_the_first_item_and_varies_the_attributes(name):
    plain, diverse = (add_attributes(get_model(name).recommend(k=7, diversity=value)) for value in (0, 0.9))
    assert_frame_equal(plain.filter(rank=1), diverse.filter(rank=1))
    assert diverse.n_unique(["user", "brand"]) > plain.n_unique(["user", "brand"])


def test_diversity_without_attributes_mixes_taste_groups():
    model = kinrec.fit(kinrec.load(EVENTS), "knn", threads=1)
    basket = ["i0", "i1", "i2", "i160"]
    plain, diverse = (add_attributes(model.recommend(basket=basket, k=4, diversity=value)) for value in (0, 1))
    assert (diverse["category"] != "bags").sum() > (plain["category"] != "bags").sum()


@each_model
def test_exclusion_with_a_user_applies_to_that_user_only(name):
    model = get_model(name)
    first, second = model.recommend("u0", k=2, keep_seen=True)["item"]
    exclude = build_table([("u0", first), (None, second), ("unknown", "i1"), ("other", "i2")])
    lists = model.recommend(USERS, k=1000, exclude=exclude, keep_seen=True)
    all_pairs = model.recommend(USERS, k=1000, keep_seen=True).select("user", "item").rows()
    expected = {("u0", first), ("unknown", "i1"), *((user, second) for user in USERS)}
    assert set(all_pairs) - set(lists.select("user", "item").rows()) == expected
    assert_frame_equal(
        model.recommend(
            USERS, k=1000, exclude={"u0": first, "u1": [], "unknown": ["i1"], None: [second]}, keep_seen=True
        ),
        lists,
    )


@each_model
def test_items_without_events_need_a_content_model_and_unpublished_items_are_never_listed(name):
    model = get_model(name)
    expected = ["new"] if model._snapshot.scorer.scores_new_items(0) else []
    assert model.recommend("u0", only=["new", "future"])["item"].to_list() == expected
    assert "future" not in model.similar("i0", k=1000)["item"]
    lists = model.recommend(basket=["new"])
    assert len(lists) == 10
    assert set(lists["basis"]) == {"history" if expected else "popular"}


def test_standing_rule_applies_to_every_query_until_it_is_removed(tmp_path):
    get_model("ials").update(where="price >= 100").save(tmp_path / "model")
    model = kinrec.open(tmp_path / "model")
    for lists in model.recommend(USERS, k=1000), model.similar("i0", k=1000), model.recommend("u0", only="i100"):
        assert add_attributes(lists)["price"].min() == 100
    assert model.recommend("u0", where="price < 100").is_empty()
    assert_frame_equal(model.update(where="").recommend(USERS), get_model("ials").recommend(USERS))


def test_explain_covers_the_list_that_the_rules_give():
    model, rules = get_model("ials"), {"k": 3, "where": "price < 100", "max_per": "brand=1", "offset": 1}
    explained = model.explain("u0", **rules)["item"].unique(maintain_order=True)
    assert explained.to_list() == model.recommend("u0", **rules)["item"].to_list()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"where": "prize < 5"}, "no column 'prize'. Did you mean 'price'"),
        ({"boost": "prize < 5=2"}, "no column 'prize'"),
        ({"boost": "price < 5"}, "EXPRESSION=FACTOR"),
        ({"boost": {"price < 5": 0}}, "from 1e-12"),
        ({"boost": {"price < 5": float("nan")}}, "from 1e-12"),
        ({"max_per": "colour=2"}, "no column 'colour'"),
        ({"max_per": {"brand": 0}}, "positive integer"),
        ({"max_per": 2}, "COLUMN=N"),
        ({"diversity": 1.5}, "from 0 to 1"),
        ({"offset": -1}, "at least 0"),
        ({"kind": "alike"}, "no kind 'alike'"),
    ],
)
def test_invalid_rule_raises_and_names_its_argument(rules, message):
    with pytest.raises(KinrecError, match=message) as error:
        get_model("trending").similar("i0", **rules)
    assert [error.value.argument] == list(rules)


@pytest.mark.parametrize(("verb", "option", "subject"), [("recommend", "--user", "u0"), ("similar", "--item", "i0")])
def test_command_applies_the_same_rules_as_python(run, verb, option, subject):
    get_model("ials").save("model")
    rules = {"where": "price > 9", "max_per": "brand=2", "diversity": 0.4, "boost": "tags = 'tag-1'=2", "offset": 2}
    options = [text for name, value in rules.items() for text in ("--" + name.replace("_", "-"), str(value))]
    assert run(verb, "model", option, subject, *options, "--out", "lists.parquet")[0] == 0
    assert_frame_equal(pl.read_parquet("lists.parquet"), getattr(get_model("ials"), verb)(subject, **rules))
