"""Small synthetic datasets: two groups of users with disjoint sets of items."""

import numpy as np
import polars as pl

import kinrec
from kinrec.models import MODELS

GROUPS = ("red", "blue")
#: Settings that keep each model's fit short.
FAST_SETTINGS = {
    **{name: {"factors": 16} for name in ("auto", "ials")},
    **{name: {"dim": 16, "max_epochs": 3} for name in ("daso", "cal")},
    **{name: {"dim": 8, "max_epochs": 50} for name in ("bpr", "sbpr", "pmf", "cmf", "socialmf")},
    "deepsor": {"dim": 8, "max_epochs": 30, "walks": 2},
    "irgan": {"dim": 8, "max_epochs": 30, "patience": 30, "check_every": 10},
    **{name: {"max_epochs": 8} for name in ("mlp", "conet")},
    "graphrec": {"max_epochs": 20, "patience": 20, "averaging": 0, "dim": 32},
    **{name: {"max_epochs": 6} for name in ("cdae", "aae", "aae+", "aae++", "darec")},
}


def fit_quickly(data, name, **settings):
    return kinrec.fit(data, name, **FAST_SETTINGS.get(name.split()[0], {}) | settings)


def fit_minimally(data, name, **settings):
    """Fit with at most two epochs or folds, for a test of a property that does not depend on accuracy."""
    limits = dict.fromkeys(MODELS[name.split()[0]].model_fields.keys() & {"max_epochs", "folds"}, 2)
    return fit_quickly(data, name, **limits | settings)


def get_group_users(group, user_numbers=range(40)):
    return [f"{group}-{number}" for number in user_numbers]


def generate_purchases(item_type, user_numbers=range(40), seed=0):
    """Return a table in which each user has 5 of their group's 12 items of `item_type`."""
    rng = np.random.default_rng(seed)
    rows = [
        (user, f"{group}-{item_type}-{item}")
        for group in GROUPS
        for user in get_group_users(group, user_numbers)
        for item in rng.choice(12, 5, replace=False)
    ]
    return build_table(rows)


def generate_follows(user_numbers=range(40), followee_count=20, seed=0):
    """Return a table in which each user follows 6 of the first `followee_count` users of their group."""
    rng = np.random.default_rng(seed)
    rows = [
        (user, f"{group}-{other}")
        for group in GROUPS
        for user in get_group_users(group, user_numbers)
        for other in rng.choice(followee_count, 6, replace=False)
    ]
    return build_table(rows, ("source", "target"))


def build_table(rows, columns=("user", "item")):
    return pl.DataFrame(rows, schema=list(columns), orient="row")


def get_events(data, domain="items"):
    rows, items = data.domains[domain].interactions, data.domains[domain].items
    return list(zip(data.users.ids[rows["user"]], items.ids[rows["item"]], rows["weight"], strict=True))


def write_file(directory, text, name="rows.csv", encoding="utf-8"):
    (directory / name).write_bytes(text.encode(encoding))
    return directory / name


def compute_own_group_fraction(recommendations, query_column="user", result_column="item"):
    """Return the fraction of rows in which `result_column` is in the same group as `query_column`."""
    groups = recommendations.select(pl.col(query_column, result_column).str.split("-").list.first())
    return (groups[query_column] == groups[result_column]).mean()
