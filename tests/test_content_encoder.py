"""The encoding of attribute tables, and the numerical routines on it."""

import sys
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import kinrec
from kinrec.kernels.affinity import compute_block_products
from kinrec.kernels.runtime import CsrArrays
from kinrec.scoring.content.blocks import NumberBlock, TokenBlock, VectorBlock
from kinrec.scoring.content.encoder import ContentEncoder
from kinrec.scoring.content.regression import compute_item_basis, fit_ridge
from kinrec.scoring.content.tokens import tokenize_ancestors, tokenize_text


def compute_cosines(block, values):
    vectors = block.encode(values).toarray()
    return vectors @ vectors.T


def load_table(items):
    events = pl.DataFrame({"user": ["a", "b"] * 2, "item": items["item"].head(4)})
    return kinrec.load(events, items=items).interactions.attributes.items[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Câmara dos DEPUTADOS, 2013!", {"camara", "dos", "deputad", "2013"}),
        ("東京都 TV", {"東京", "京都", "都", "tv"}),
        ("हिन्दी भाषा", {"हिन्दी", "भाषा"}),
        ("", set()),
    ],
)
def test_text_is_tokenized_in_any_script(text, expected):
    assert set(tokenize_text(pl.Series([text]))[0]) == expected


def test_paths_and_codes_have_ancestors():
    ancestors = tokenize_ancestors(pl.Series(["tv.oled.large", "100510", "tv"])).list.drop_nulls()
    assert ancestors.to_list() == [["tv.", "tv.oled."], ["1005", "10"], []]


def test_unknown_tokens_count_toward_the_norm_and_gaps_are_empty():
    block = TokenBlock.from_values(pl.Series("title", ["red hat", "blue hat", "red bag"]), "text")
    norms = compute_cosines(block, pl.Series(["red hat", "red hat deluxe", "deluxe", None])).diagonal()
    assert norms[0] == pytest.approx(1)
    assert 0 < norms[1] < 0.5
    assert norms[2:].tolist() == [0, 0]


def test_close_numbers_are_similar_at_any_scale():
    block = NumberBlock.from_values(pl.Series("price", 10.0 ** np.arange(0, 12, 0.1)))
    cosines = compute_cosines(block, pl.Series([10.0, 13.0, 1e9, 1e30, None, np.nan]))
    assert cosines[0, 1] > 0.9
    assert cosines[0, 2] == 0
    assert cosines.diagonal()[3:] == pytest.approx([1, 0, 0])


def test_vectors_are_centered_and_keep_their_clusters():
    vectors = 5 + np.repeat(np.eye(2, 100), 10, axis=0) + np.random.default_rng(0).normal(0, 0.01, (20, 100))
    values = pl.Series("vector", vectors.astype(np.float32)).extend_constant(None, 1)
    cosines = compute_cosines(VectorBlock.from_values(values), values)
    assert cosines[0, 1] > 0.9
    assert cosines[0, 10] < -0.9
    assert not cosines[20].any()


def test_every_kind_is_encoded_and_constant_columns_are_not():
    columns = {
        "item": list("abcd"),
        "brand": ["x", "y", None, "x"],
        "tags": [["p", "q"], [], None, ["q"]],
        "price": [1.0, 2.0, None, 4.0],
        "in_stock": [True, False, None, True],
        "released": [datetime(2020, 1, 1), datetime(2021, 1, 1), None, datetime(2022, 1, 1)],
        "title": ["red hat", "blue hat", None, "red bag"],
    }
    table = load_table(pl.DataFrame(columns | {"shop": "same", "empty": pl.Series([None] * 4, dtype=pl.String)}))
    encoder = ContentEncoder.from_table(table)
    vectors = encoder.encode(table)
    assert [block.name for block in encoder.blocks] == list(columns)[1:]
    assert encoder.sum_blocks(vectors.power(2), np.ones(vectors.shape[1]))[:, 0] == pytest.approx(1)
    assert vectors[[2]].nnz == 0
    assert (encoder.encode(table, np.array([3, 0])) != vectors[[3, 0]]).nnz == 0


def test_text_model_errors_name_their_cause(tmp_path, monkeypatch):
    table = load_table(pl.DataFrame({"item": list("abcd"), "title": ["red hat", "blue hat", "bag", "red bag"]}))
    with pytest.raises(kinrec.KinrecError, match="Cannot load text_model"):
        ContentEncoder.from_table(table, str(tmp_path))
    monkeypatch.setitem(sys.modules, "model2vec", None)
    with pytest.raises(kinrec.KinrecError, match=r"kinrec\[text\]"):
        ContentEncoder.from_table(table, str(tmp_path))


def create_random_matrix(row_count, column_count):
    return sparse.random_array((row_count, column_count), density=0.3, format="csr", dtype=np.float32, rng=0)


def test_block_products_equal_the_dense_computation():
    history, vectors, block_indices = (
        create_random_matrix(4, 9),
        create_random_matrix(9, 6),
        np.int32([0, 0, 1, 1, 1, 2]),
    )
    items, weights = np.tile(np.int32([5, 0, 7]), (4, 1)), np.stack([history.data, history.data**2], axis=1)
    histories = CsrArrays.from_matrix(history)._replace(data=weights)
    products, norms = compute_block_products(histories, CsrArrays.from_matrix(vectors), block_indices, items)
    for profile_index, block_index in np.ndindex(2, 3):
        block = vectors.toarray()[:, block_indices == block_index]
        profiles = history.power(profile_index + 1) @ block
        assert products[profile_index, block_index] == pytest.approx(profiles @ block[items[0]].T, abs=1e-6)
        assert norms[profile_index, block_index, :, 0] == pytest.approx(np.linalg.norm(profiles, axis=1), abs=1e-6)


def test_ridge_regression_equals_the_closed_form():
    rng, inputs = np.random.default_rng(0), create_random_matrix(30, 6)
    targets, weights, dense = rng.normal(size=(30, 2)), rng.random(30), inputs.toarray()
    deviations = targets - np.average(targets, axis=0, weights=weights)
    expected = np.linalg.solve((dense.T * weights) @ dense + 2 * np.eye(6), (dense.T * weights) @ deviations)
    assert fit_ridge(inputs, targets, weights, 2.0) == pytest.approx(expected, abs=1e-4)


def test_item_basis_spans_a_matrix_of_lower_rank():
    matrix = sparse.csr_array(create_random_matrix(20, 3) @ create_random_matrix(3, 15))
    basis, singular_values = compute_item_basis(matrix, 8)
    assert singular_values[:3] == pytest.approx(np.linalg.svd(matrix.toarray()).S[:3], abs=1e-4)
    assert matrix @ basis @ basis.T == pytest.approx(matrix.toarray(), abs=1e-4)
