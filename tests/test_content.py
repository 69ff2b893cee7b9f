"""Attributes in `auto`: new items, new users and explanations, on a shop whose users each prefer one category."""

import numpy as np
import polars as pl
import pytest
from synthetic_data import compute_own_group_fraction

import kinrec
from kinrec.scoring.content import pretrained

CATEGORIES = ("hat", "bag", "pen", "cup")
START_TIME, DURATION = 1_600_000_000, 100 * 86_400
USERS = [f"{category}-user-{number}" for category in CATEGORIES for number in range(3)]
FAST_SETTINGS = {"factors": 16, "folds": 1, "max_trees": 0, "popularity_prior": False}


def build_items(numbers):
    rows = [(f"{category}-{number}", category, float(number % 7)) for category in CATEGORIES for number in numbers]
    return pl.DataFrame(rows, schema=["item", "category", "price"], orient="row")


def generate_events(is_feed=False):
    """In a feed, each item has events only shortly after it is published. Otherwise all are available throughout."""
    rng, rows = np.random.default_rng(0), []
    for category in CATEGORIES:
        for user_number in range(40):
            for number in rng.choice(50, 10, replace=False):
                time = (number + rng.random()) / 50 if is_feed else rng.random()
                rows.append(
                    (f"{category}-user-{user_number}", f"{category}-{number}", START_TIME + int(time * DURATION))
                )
    return pl.DataFrame(rows, schema=["user", "item", "timestamp"], orient="row")


def fit_model(events, items, user_features=None, **settings):
    return kinrec.fit(kinrec.load(events, items=items, user_features=user_features), **FAST_SETTINGS | settings)


NEW_ITEMS, UNSOLD_ITEMS = build_items(range(100, 105)), build_items(range(200, 260))


@pytest.fixture(scope="module", params=["timed", "untimed"])
def shop(request):
    """Its item table has items that never sold, and its user table users without events."""
    events = generate_events() if request.param == "timed" else generate_events().drop("timestamp")
    users = [(f"{category}-user-{number}", category) for category in CATEGORIES for number in range(42)]
    user_features = pl.DataFrame(users, schema=["user", "club"], orient="row")
    return fit_model(events, pl.concat([build_items(range(50)), UNSOLD_ITEMS]), user_features)


@pytest.fixture(scope="module")
def updated_shop(shop):
    return shop.update(items=NEW_ITEMS)


def test_added_items_are_ranked_by_the_users_affinity(updated_shop):
    lists = updated_shop.recommend(USERS, k=5, only=NEW_ITEMS["item"])
    assert len(lists) == 5 * len(USERS)
    assert compute_own_group_fraction(lists) == 1


def test_unsold_items_rank_after_all_others_and_can_be_listed(shop):
    items = shop.recommend(USERS[0], k=1000)["item"]
    assert items.is_in(UNSOLD_ITEMS["item"].implode()).to_list() == [False] * 190 + [True] * 240
    assert compute_own_group_fraction(shop.recommend(USERS, only=UNSOLD_ITEMS["item"])) == 1


def test_many_added_items_do_not_displace_items_with_events(shop):
    added_items = build_items(range(1000, 1500))
    lists = shop.update(items=added_items).recommend(USERS)
    assert not lists["item"].is_in(added_items["item"].implode()).any()


def test_new_item_in_a_basket_retrieves_its_category(updated_shop):
    for category in CATEGORIES:
        items = updated_shop.recommend(basket=[f"{category}-100"], k=5)["item"]
        assert items.str.starts_with(category).all()
        assert f"{category}-100" not in items


def test_changed_attributes_apply_at_once(updated_shop):
    model = updated_shop.update(items=pl.DataFrame({"item": ["bag-100"], "category": ["hat"]}))
    assert model.recommend("hat-user-0", k=1, only=["bag-100", "bag-101", "pen-100"])["item"][0] == "bag-100"


def test_user_without_events_is_served_by_features(shop):
    lists = shop.recommend([f"{category}-user-41" for category in CATEGORIES], k=5)
    assert set(lists["basis"]) == {"content"}
    assert compute_own_group_fraction(lists) == 1


def test_explanation_names_the_attribute(updated_shop):
    reasons = updated_shop.explain("hat-user-0", "hat-100").filter(kind="attribute")
    assert reasons["reason"][0] == "category = hat"


def test_scores_agree_across_batches_pairs_and_saving(updated_shop, tmp_path):
    options = {"k": 30, "only": [*NEW_ITEMS["item"], *UNSOLD_ITEMS["item"][::20], "hat-1", "bag-1"]}
    lists = updated_shop.recommend(USERS, **options)
    assert updated_shop.recommend(USERS[0], **options).equals(lists.filter(user=USERS[0]))
    assert updated_shop.score(lists.select("user", "item"))["score"].to_numpy() == pytest.approx(
        lists["score"], abs=1e-4
    )
    updated_shop.save(tmp_path / "shop.kinrec")
    assert kinrec.open(tmp_path / "shop.kinrec").recommend(USERS, **options).equals(lists)


def test_fresh_article_surfaces_and_an_old_unread_one_does_not():
    published = (START_TIME + pl.col("item").str.extract(r"(\d+)").cast(int) * DURATION // 50).alias("published")
    unread = pl.DataFrame({"item": ["hat-unread"], "category": ["hat"], "price": [1.0], "published": [START_TIME]})
    items = pl.concat([build_items(range(51)).with_columns(published), unread])
    top_items = fit_model(generate_events(is_feed=True), items).recommend("hat-user-0", k=10)["item"]
    assert "hat-50" in top_items
    assert "hat-unread" not in top_items


def test_shuffled_attributes_change_no_list():
    events, items = generate_events().drop("timestamp"), build_items(range(50)).with_columns(pl.col("item").shuffle(0))
    user_features = events.select("user").unique(maintain_order=True).with_columns(club=pl.int_range(160) % 3 == 0)
    assert fit_model(events, items, user_features).recommend(USERS).equals(fit_model(events, None).recommend(USERS))


def test_domains_may_have_different_attributes_or_none():
    events = generate_events().drop("timestamp")
    tables = {"shop": events, "outlet": events.gather_every(3), "other": events.gather_every(4)}
    items = {"shop": build_items(range(50)), "outlet": build_items(range(50)).rename({"category": "aisle"})}
    model = fit_model(tables, items).update(items={"outlet": NEW_ITEMS.rename({"category": "aisle"})})
    assert compute_own_group_fraction(model.recommend(USERS, "outlet", 3, only=NEW_ITEMS["item"])) == 1
    assert len(model.recommend(USERS, "other")) == 10 * len(USERS)


def test_tiny_log_ranks_new_items_by_the_prior_weights():
    events = pl.DataFrame({"user": ["hat-user", "hat-user", "bag-user"], "item": ["hat-0", "hat-1", "bag-0"]})
    model = kinrec.fit(kinrec.load(events, items=build_items(range(2)))).update(items=NEW_ITEMS)
    assert compute_own_group_fraction(model.recommend(k=1, only=NEW_ITEMS["item"])) == 1


def test_text_model_matches_synonyms_and_only_new_texts_need_it(tmp_path, monkeypatch):
    from model2vec import StaticModel
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[UNK]", *CATEGORIES, "cap", "tote", "quill", "mug"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    StaticModel(np.vstack([np.zeros(4), np.eye(4), np.eye(4)], dtype=np.float32), tokenizer).save_pretrained(
        tmp_path / "text"
    )
    items = build_items(range(50)).select("item", title="category")
    model = fit_model(
        generate_events().drop("timestamp").filter(pl.col("user").is_in(USERS)),
        items,
        text_model=str(tmp_path / "text"),
    )
    new_items = build_items([100]).select("item", title=pl.Series(words[5:]))
    model.update(items=new_items).save(tmp_path / "model.kinrec")
    monkeypatch.setattr(pretrained, "_load_text_model", None)
    model = kinrec.open(tmp_path / "model.kinrec").update(pl.DataFrame({"user": ["cup-user-0"], "item": ["cup-1"]}))
    assert compute_own_group_fraction(model.recommend(USERS, k=1, only=new_items["item"])) == 1


def test_forgotten_item_leaves_no_token_in_the_file(tmp_path):
    events = pl.DataFrame({"user": ["a", "a", "b"], "item": ["hat-0", "hat-1", "bag-0"]})
    items = pl.DataFrame({"item": ["hat-0", "hat-1", "bag-0"], "title": ["red hat", "secret hat", "red bag"]})
    kinrec.fit(kinrec.load(events, items=items)).update(forget_item="hat-1").save(tmp_path / "model.kinrec")
    assert b"secret" not in (tmp_path / "model.kinrec").read_bytes()


def test_text_model_without_text_is_an_error():
    with pytest.raises(kinrec.KinrecError, match="no item attribute is of the kind text"):
        fit_model(pl.DataFrame({"user": ["a"], "item": ["hat-0"]}), build_items([0]), text_model="unused")
