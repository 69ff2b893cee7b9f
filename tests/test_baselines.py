"""Each baseline against its paper. test_contract.py has the behavior that all models have in common."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array
from synthetic_data import fit_quickly, generate_follows, generate_purchases
from torch.nn.functional import logsigmoid, softplus

import kinrec
from kinrec.data.interactions import InteractionMatrices
from kinrec.kernels import pair_network
from kinrec.kernels.sampling import NO_COLUMN, sample_negatives, sample_social_items
from kinrec.kernels.sgd import run_pairwise_sgd, run_pointwise_sgd
from kinrec.models import create_model
from kinrec.models.baselines.autoencoders.darec import reverse_gradient
from kinrec.models.baselines.factors.deepsor_trainer import embed_graph
from kinrec.models.baselines.pairs.conet import CoNetwork
from kinrec.models.baselines.pairs.tower import LabeledPairs
from kinrec.training.context import FitContext
from kinrec.training.matrices import UserBatch
from kinrec.utils.arrays import create_empty_matrix

BOOKS, FILMS = generate_purchases("book"), generate_purchases("film", seed=1)
DATASET = kinrec.load({"books": BOOKS, "films": FILMS}, generate_follows())
ONE_DOMAIN = InteractionMatrices(DATASET.interactions.domains[:1], DATASET.interactions.social_graph)


def build_matrix(rows):
    return csr_array(np.array(rows, np.float32))


def create_trainer(name, interactions, **settings):
    return create_model(name, settings).create_trainer(interactions, None, FitContext(interactions, device="cpu"))


def generate_tables(*row_counts):
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=shape).astype(np.float32) for shape in [*((count, 4) for count in row_counts), row_counts[-1]]
    ]


@given(st.lists(st.booleans(), min_size=1, max_size=8))
def test_negatives_are_uniform_over_unobserved_items(row):
    negatives = sample_negatives(build_matrix([row]), np.zeros(1, np.int32), 4000, np.random.default_rng(0))
    columns, counts = np.unique(negatives, return_counts=True)
    assert columns.tolist() == (np.flatnonzero(np.logical_not(row)).tolist() or [NO_COLUMN])
    assert counts.min() > 0.8 * counts.max()


def test_sbpr_samples_friend_only_items_with_their_friend_counts():
    matrix = build_matrix([[1, 0, 0, 0], [1, 1, 1, 0], [0, 1, 0, 0]])
    rng, links = np.random.default_rng(0), build_matrix([[0, 1, 1], [0, 0, 0], [0, 0, 0]])
    draws = [np.array(sample_social_items(matrix, links, rng)) for _ in range(100)]
    assert {(social, friend_count) for social, friend_count, _ in (draw[:, 0] for draw in draws)} == {(1, 2), (2, 1)}
    assert np.mean([draw[2, 0] == 3 for draw in draws]) > 0.7
    assert all((draw[0, 1:] == NO_COLUMN).all() for draw in draws)


def test_pairwise_step_follows_the_gradient_of_the_scaled_bpr_loss():
    tables = generate_tables(1, 2)
    users, items, bias = tensors = [torch.tensor(table, requires_grad=True) for table in tables]
    scores = items @ users[0] + bias
    (-logsigmoid(0.5 * (scores[0] - scores[1])) + 0.1 / 2 * sum(tensor.square().sum() for tensor in tensors)).backward()
    zero = np.zeros(1, np.int32)
    run_pairwise_sgd(*tables, zero, zero, zero + 1, np.float32([0.5]), 0.01, 0.1)
    for table, tensor in zip(tables, tensors, strict=True):
        np.testing.assert_allclose(table, (tensor - 0.01 * tensor.grad).detach(), atol=1e-6)


@pytest.mark.parametrize("logistic", [False, True])
@pytest.mark.parametrize("label", [0, 1])
def test_pointwise_step_follows_the_gradient_of_its_loss(logistic, label):
    tables = generate_tables(1, 1)
    users, items, bias = (torch.tensor(table, requires_grad=True) for table in tables)
    score = users[0] @ items[0] + bias[0]
    (softplus(score) - label * score if logistic else (score - label) ** 2 / 2).backward()
    columns = np.int32([[0, NO_COLUMN] if label else [NO_COLUMN, 0]])
    run_pointwise_sgd(*tables, np.zeros(1, np.int32), columns, 0.01, 0.0, logistic)
    for table, tensor in zip(tables, (users, items), strict=False):
        np.testing.assert_allclose(table, (tensor - 0.01 * tensor.grad).detach(), atol=1e-6)


def test_socialmf_moves_users_toward_friends_and_leaves_isolated_users():
    interactions = InteractionMatrices(
        (create_empty_matrix(4, 2),), build_matrix([[0, 1, 1, 0], [0] * 4, [0] * 4, [0] * 4])
    )
    trainer = create_trainer("socialmf", interactions, social_weight=1e6)
    isolated_embedding = trainer.users[3].copy()
    for _ in range(10):
        trainer.train_epoch(np.random.default_rng(0))
    np.testing.assert_allclose(trainer.users[0], trainer.users[1:3].mean(axis=0), atol=1e-6)
    np.testing.assert_array_equal(trainer.users[3], isolated_embedding)


def test_graph_embedding_clusters_users_by_group():
    embeddings = embed_graph(DATASET.interactions.social_graph, 5, np.random.default_rng(0))
    nearest = (embeddings @ embeddings.T - 1e9 * np.eye(len(embeddings))).argmax(axis=1)
    is_red = DATASET.users.text.str.starts_with("red").to_numpy()
    assert (is_red[nearest] == is_red).all()


def test_graphrec_masks_targets_in_every_aggregation(monkeypatch):
    trainer, seen = create_trainer("graphrec", ONE_DOMAIN, dim=4).trainer, {"pairs": set()}

    def record_calls(name, build_pairs):
        original = getattr(trainer, name)

        def call_and_record(ids, edges):
            seen["pairs"].update(build_pairs(ids[edges.row_indices].tolist(), edges.columns.tolist()))
            return original(ids, edges)

        monkeypatch.setattr(trainer, name, call_and_record)

    record_calls("_aggregate_items", zip)
    record_calls("_aggregate_users", lambda items, users: zip(users, items, strict=True))
    from_samples = LabeledPairs.from_samples
    monkeypatch.setattr(
        LabeledPairs, "from_samples", lambda *args: seen.update(targets=args[:2]) or from_samples(*args)
    )
    trainer.step(UserBatch.from_indices(np.arange(80), trainer.device), np.random.default_rng(0))
    targets = set(zip(*(ids.tolist() for ids in seen["targets"]), strict=True))
    assert len(targets) > 50
    assert len(seen["pairs"]) + len(targets) == len(BOOKS)
    assert not targets & seen["pairs"]


def test_conet_scores_match_towers_with_shared_cross_connections():
    torch.manual_seed(0)
    network = CoNetwork(InteractionMatrices(DATASET.interactions.domains), 4)
    for weights in network.parameters():
        torch.nn.init.normal_(weights)
    user, item, context_item = torch.randn(3, 1, 4)
    with torch.no_grad():
        values = [torch.cat([user, context_item], 1), torch.cat([user, item], 1)]
        for layer in network.layers:
            values = [
                (
                    values[index] @ layer.tower_weights[index, :-1]
                    + layer.tower_weights[index, -1]
                    + values[1 - index] @ layer.cross_weights
                ).relu()
                for index in (0, 1)
            ]
        expected = values[1] @ network.outputs[1, :-1] + network.outputs[1, -1]
        exported = network.build_tower(1, user, [context_item, torch.randn(1, 4)], item).to_pair_network()
    scores = pair_network.score_pairs(exported.users, exported.items, exported.layers, build_matrix([[1]]))
    assert scores[0] == pytest.approx(expected.item(), rel=1e-4)


def test_blockwise_network_top_k_matches_dense_scores(monkeypatch):
    monkeypatch.setattr(pair_network, "ITEM_BLOCK", 7)
    rng = np.random.default_rng(0)
    users, items, inner, last = (
        rng.normal(size=shape).astype(np.float32) for shape in [(40, 6), (50, 6), (7, 9), (10, 1)]
    )
    hidden = np.maximum(np.maximum(users[:, None] + items, 0) @ inner[:-1] + inner[-1], 0)
    seen, allowed_items = rng.random((40, 50)) < 0.3, np.arange(5, 50)
    expected = np.where(seen | (np.arange(50) < 5), -np.inf, (hidden @ last[:-1] + last[-1])[..., 0])
    best, scores = pair_network.select_top_k(
        users, items, [inner, last], build_matrix(seen), allowed_items, 4, threads=2
    )
    np.testing.assert_allclose(scores, -np.sort(-expected)[:, :4], atol=1e-4)
    np.testing.assert_allclose(scores, np.take_along_axis(expected, best, 1), atol=1e-4)


def test_gradient_reversal_preserves_values_and_negates_the_gradient():
    values = torch.tensor([1.0, -2.0], requires_grad=True)
    outputs = reverse_gradient(values, 0.5)
    outputs.sum().backward()
    assert outputs.tolist() == [1, -2]
    assert values.grad.tolist() == [-0.5, -0.5]


def test_aae_plus_plus_equals_cal_without_cross_reconstruction():
    settings = {"preset": "paper", "dim": 8, "epochs": 2, "regularization": 16}
    aae_plus_plus, cal_without_cross = (
        kinrec.fit(DATASET, "aae++", **settings),
        kinrec.fit(DATASET, "cal", cross_weight=0, **settings),
    )
    assert_frame_equal(aae_plus_plus.recommend(), cal_without_cross.recommend(), check_exact=True)
    assert not aae_plus_plus.recommend().equals(kinrec.fit(DATASET, "cal", **settings).recommend())


@pytest.mark.parametrize(
    ("name", "reads_links"),
    [("bpr", False), ("irgan", False), ("pmf", False), ("mlp", False), ("cdae", False), ("aae", False)]
    + [(name, True) for name in ("sbpr", "socialmf", "deepsor", "graphrec", "cmf", "conet", "darec", "aae+", "aae++")],
)
def test_links_change_exactly_the_models_that_read_them(name, reads_links):
    first, second = (
        fit_quickly(kinrec.load(BOOKS, generate_follows(seed=seed)), name, epochs=2).recommend() for seed in (0, 1)
    )
    assert first.equals(second) != reads_links
