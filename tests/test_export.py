import io
import json

import faiss
import numpy as np
import polars as pl
import pytest
from fitted_models import BOOKS, get_fitted_model

import kinrec


@pytest.mark.parametrize("name", ["ials", "daso", "cal", "bpr", "cdae"])
def test_faiss_search_over_exported_vectors_equals_recommend(name, run):
    get_fitted_model(name).save("model")
    assert run("export", "model", "--out", "vectors")[0] == 0
    for domain in "books", "films":
        users, items = (pl.read_parquet(f"vectors/{kind}.parquet").filter(domain=domain) for kind in ("users", "items"))
        index = faiss.IndexFlatIP(items["vector"].dtype.size)
        index.add(items["vector"].to_numpy())
        scores, indices = index.search(users["vector"].to_numpy(), 5)
        lists = (
            get_fitted_model(name).recommend(domain=domain, k=5, keep_seen=True).filter(pl.col("basis") != "popular")
        )
        assert lists["user"].gather_every(5).to_list() == users["user"].to_list()
        assert lists["item"].to_list() == items["item"].gather(indices.ravel()).to_list()
        np.testing.assert_allclose(scores.ravel(), lists["score"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["auto", "knn", "popular", "mlp"])
def test_export_of_a_non_factor_model_raises(name, tmp_path):
    with pytest.raises(kinrec.KinrecError, match="Fit a factor model"):
        get_fitted_model(name).export(tmp_path / "vectors")
    assert not (tmp_path / "vectors").exists()


def test_info_reports_contents_and_training_record(run):
    get_fitted_model("daso").save("model")
    info, text = json.loads(run("info", "model", "--json")[1]), run("info", "model")[1]
    assert info == json.loads(json.dumps(get_fitted_model("daso").info()))
    assert info["domains"]["books"] == {"items": 24, "users": 60, "interactions": len(BOOKS), "has_times": False}
    assert (info["model"], info["users"], info["settings"]["dim"]) == ("daso", 81, 16)
    for expected in "model: daso", "books: 300 interactions of 60 users with 24 items", "dim=16", "update, export":
        assert expected in text
    assert get_fitted_model("bpr").info()["can"] == ["recommend", "similar", "export"]


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        ("similar --item red-film-1 --to books -k 3", lambda model: model.similar("red-film-1", to="books", k=3)),
        ("friends --user red-1 --user blue-2", lambda model: model.friends(["red-1", "blue-2"])),
        ("explain --user red-1 -k 2 --reasons 2", lambda model: model.explain("red-1", k=2, reasons=2)),
    ],
)
def test_query_commands_print_and_write_the_python_result(arguments, call, run):
    get_fitted_model("auto").save("model")
    (verb, *options), expected = arguments.split(), call(get_fitted_model("auto"))
    assert pl.read_csv(io.StringIO(run(verb, "model", *options)[1]), schema=expected.schema).equals(expected)
    assert run(verb, "model", *options, "--out", "out.parquet")[0] == 0
    assert pl.read_parquet("out.parquet").equals(expected)
