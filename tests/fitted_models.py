"""A synthetic shop dataset, and a cache of each model fitted on it."""

from functools import cache

import polars as pl
from synthetic_data import GROUPS, build_table, fit_quickly, generate_follows, generate_purchases, get_group_users

import kinrec
from kinrec.models import MODELS

#: The models that fold in fresh interactions.
FOLD_IN_MODELS = ("auto", "ials", "knn", "daso", "cal")

# Users 0-29 have books, 0-34 have films, and 0-39 follow others.
BOOKS, FILMS, FOLLOWS = (
    generate_purchases("book", range(30)),
    generate_purchases("film", range(35), seed=1),
    generate_follows(),
)
MOST_FOLLOWED_USER = build_table([("red-0", "admired")], ("source", "target"))


def load_shop():
    return kinrec.load({"books": BOOKS, "films": FILMS}, links=pl.concat([FOLLOWS, MOST_FOLLOWED_USER]))


@cache
def get_fitted_model(name):
    return fit_quickly(load_shop(), name)


def list_models_with_setting(setting):
    return [name for name, model in MODELS.items() if setting in model.model_fields]


def get_users_of_both_groups(user_numbers):
    return [user for group in GROUPS for user in get_group_users(group, user_numbers)]
