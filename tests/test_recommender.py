"""The Python interface: the accepted forms of users, items and settings, and argument validation."""

import inspect
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from synthetic_data import build_table, generate_follows, generate_purchases

import kinrec
from kinrec import KinrecError


@pytest.fixture(scope="module")
def data():
    rows = [(1, 10, "a"), (2, 11, "a"), (3, 12, "a"), (1, 12, "b"), (2, 10, "b"), (3, 11, "b")]
    return kinrec.load(build_table(rows, ("user", "item", "domain")))


@pytest.fixture(scope="module")
def model(data):
    return kinrec.fit(data, kinrec.IALS(factors=2))


@pytest.mark.parametrize(
    "users",
    [
        [2, 1], ["2", "1"], ["2", 1.0], (2, 1, 2), np.array([2, 1]), pl.Series([2, 1]), pd.Series([2.0, None, 1.0]),
        pd.DataFrame({"user_id": [2, 1]}), range(2, 0, -1), {2: 0, 1: 0}.keys(), [np.int64(2), np.int64(1)],
    ],
)  # fmt: skip
def test_users_in_any_container_keep_their_order_and_dtype(model, users):
    assert model.recommend(users, "a", k=1).select("user", "basis").rows() == [(2, "history"), (1, "history")]


def test_unknown_string_id_does_not_affect_integer_ids(model):
    assert model.recommend([1, "01"], "a", k=1).select("user", "basis").rows() == [("1", "history"), ("01", "popular")]


def test_float_like_id_is_found_in_a_single_user_query():
    model = kinrec.fit(kinrec.load(build_table([("1.0", "x"), ("1.5", "y")])), factors=2)
    assert model.recommend("1.0").select("user", "item").rows() == [("1.0", "y")]


def test_filter_applies_to_every_domain_unless_it_has_a_domain_column(model):
    assert model.recommend(1, only=[11]).select("domain", "item").rows() == [("a", 11), ("b", 11)]
    only = build_table([(11, "b")], ("item", "domain"))
    assert model.recommend(1, only=only).select("domain", "item").rows() == [("b", 11)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"domain": "c"}, "no domain 'c'.*a, b"),
        ({"users": object()}, "users must be ids or a table"),
        ({"exclude": build_table([(11, "B")], ("item", "domain"))}, "no domain.*'B'"),
        ({"threads": 0}, "threads"),
    ],
)
def test_invalid_query_argument_raises(model, arguments, message):
    with pytest.raises(KinrecError, match=message):
        model.stream(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "dasso"}, "Did you mean 'daso'"),
        ({"factor": 3}, "Did you mean 'factors'"),
        ({"factors": 0}, "factors=0: Input should be greater"),
        ({"model": "ials", "alpha": float("nan")}, "alpha=nan"),
        ({"model": kinrec.IALS}, "an instance"),
        ({"model": kinrec.IALS(), "factors": 2}, "Pass factors to kinrec.IALS"),
        ({"model": "cal", "ials.alfa": 2}, "Did you mean 'alpha'"),
        ({"model": "cal", "ials": "3", "ials.alpha": 2}, "ials=3"),
        ({"seed": -1}, "seed"),
        ({"device": "gpu"}, "no device 'gpu'"),
    ],
)
def test_invalid_fit_argument_raises(data, arguments, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.fit(data, **arguments)


@pytest.mark.parametrize("name", [name for name in kinrec.__all__ if name.islower()])
def test_unknown_keyword_of_a_public_function_is_named(data, name):
    function = getattr(kinrec, name)
    arguments = {"fit": [data], "tune": [data, "knn"]}.get(name, [])
    with pytest.raises(KinrecError, match="diversty"):
        function(*arguments, diversty=1)


@pytest.mark.parametrize("class_name", ["Recommender", "Dataset", "Split", "Comparison", "Tuned"])
def test_unknown_keyword_of_a_public_method_is_named(model, class_name):
    public_class = getattr(kinrec, class_name)
    methods = [(name, getattr(public_class, name)) for name in vars(public_class) if not name.startswith("_")]
    methods = [(name, method) for name, method in methods if inspect.isfunction(method) or inspect.ismethod(method)]
    assert methods
    for name, method in methods:
        arguments = [model, None] if name in ("explain", "with_titles") else [model]
        with pytest.raises(KinrecError, match="diversty"):
            method(*arguments, diversty=1)


def test_misspelled_keyword_gets_a_suggestion_and_is_a_type_error(model):
    with pytest.raises(TypeError, match=r"no recommend argument 'keepseen'. Did you mean 'keep_seen'"):
        model.recommend(keepseen=True)


def test_cuda_without_a_gpu_raises(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(KinrecError, match="no CUDA GPU"):
        kinrec.fit(data, device="cuda")


def test_cuda_without_pytorch_names_the_install_command(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(KinrecError, match=r"pip install 'kinrec\[neural\]'"):
        kinrec.fit(data, "popular", device="cuda")


def test_explicit_setting_overrides_the_paper_preset():
    settings = kinrec.DASO(preset="paper", cycle_weight=3)
    assert (settings.dim, settings.warm_start, settings.cycle_weight) == (64, False, 3)


def test_fit_restores_torch_threads_and_rng_state():
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    with torch.no_grad():
        kinrec.fit(kinrec.load(generate_purchases("book"), generate_follows()), kinrec.CAL(dim=4, epochs=1), threads=1)
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)
