"""CAL's mathematics, against dense formulas and synthetic user groups."""

from math import log

import numpy as np
import pytest
import torch
from synthetic_data import (
    GROUPS,
    build_table,
    compute_own_group_fraction,
    generate_follows,
    generate_purchases,
    get_group_users,
)
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, softplus

import kinrec
from kinrec.models.cal.ensemble import blend_with_ials
from kinrec.models.cal.likelihoods import compute_softplus_sums
from kinrec.scoring import Factors
from kinrec.scoring.fold_in import PooledFoldIn
from kinrec.training.context import FitContext
from kinrec.training.matrices import UserBatch

# Users 0-29 have books, and 10-39 have films.
BOOKS, FILMS = generate_purchases("book", range(30)), generate_purchases("film", range(10, 40), seed=1)
COLD_START_USERS = [user for group in GROUPS for user in get_group_users(group, range(30, 40))]


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def data():
    return kinrec.load({"books": BOOKS, "films": FILMS})


def create_trainer(data, preset="paper", dim=6, **settings):
    """Return a trainer from a random start. The paper preset gets weights large enough to distinguish formulas."""
    trainer = kinrec.CAL(preset=preset, warm_start=False, dim=dim, **settings).create_trainer(
        data.interactions, None, FitContext(data.interactions, device="cpu")
    )
    if preset == "paper":
        for weights in trainer.autoencoder.parameters():
            nn.init.normal_(weights, std=0.4)
    return trainer


def build_full_batch(trainer):
    return UserBatch.from_indices(trainer.users, trainer.device)


def encode_dense(trainer, relation, histories):
    encoder, user_embeddings = trainer.autoencoder.encoders[relation], trainer.autoencoder.user_embeddings.weight
    return encoder.layer(torch.tanh(histories @ encoder.items.weight + encoder.bias)) + user_embeddings


def decode_dense(trainer, relation, codes):
    decoder = trainer.autoencoder.decoders[relation]
    return (
        torch.tanh(decoder.layer(codes)) @ decoder.output_layer.embeddings.weight.T + decoder.output_layer.bias.weight.T
    )


def compute_reconstruction_loss(trainer, rng=None):
    users = build_full_batch(trainer)
    own_loss, cross_loss = trainer.compute_reconstruction_loss(trainer.encode(users), users, rng)
    return (own_loss + trainer.config.cross_weight * cross_loss).item()


def test_reconstruction_loss_matches_equation_13_over_observed_relations():
    data = kinrec.load({"books": BOOKS, "films": FILMS}, generate_follows(range(5, 35)))
    trainer, expected = create_trainer(data, cross_weight=0.5), 0
    matrices = [torch.as_tensor(matrix.toarray()) for matrix in data.interactions.relations]
    for source, inputs in enumerate(matrices):
        for target, targets in enumerate(matrices):
            has_both = inputs.any(1) & targets.any(1)
            scores = decode_dense(trainer, target, encode_dense(trainer, source, inputs))
            term = binary_cross_entropy_with_logits(scores[has_both], targets[has_both], reduction="sum")
            expected += term.item() * (1 if source == target else 0.5)
    assert compute_reconstruction_loss(trainer) == pytest.approx(expected, rel=1e-5)


def test_softmax_likelihood_contrasts_each_positive_with_all_negatives(data):
    trainer, expected = create_trainer(data, likelihood="softmax", cross_weight=0), 0
    for relation, matrix in enumerate(data.interactions.relations):
        histories = torch.as_tensor(matrix.toarray())
        scores = decode_dense(trainer, relation, encode_dense(trainer, relation, histories))
        expected += (histories * ((scores.exp() * (1 - histories)).sum(1, keepdim=True).log() - scores)).sum().item()
    assert compute_reconstruction_loss(trainer) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("likelihood", ["bernoulli", "softmax"])
def test_sampled_candidates_estimate_the_full_reconstruction_loss(data, likelihood):
    full = create_trainer(data, likelihood=likelihood)
    torch.manual_seed(0)
    sampled, rng = create_trainer(data, likelihood=likelihood, candidates=12), np.random.default_rng(0)
    estimates = [compute_reconstruction_loss(sampled, rng) for _ in range(80)]
    assert np.std(estimates) > 0
    assert np.mean(estimates) == pytest.approx(compute_reconstruction_loss(full), rel=0.02)


@pytest.mark.parametrize(("saturating", "per_code"), [(True, log(1 / 4)), (False, -log(3 / 4))])
def test_adversarial_losses_match_worked_values(data, saturating, per_code):
    trainer = create_trainer(data, saturating=saturating)
    trainer.discriminators = [lambda vectors: vectors[:, :1]] * 2
    codes = trainer.encode(build_full_batch(trainer))
    codes.vectors.data.fill_(log(3))  # D outputs 3/4 for every code, and 1/5 for every sample of the prior.
    prior = torch.full_like(codes.vectors, log(1 / 4))
    assert trainer.compute_discriminator_loss(codes, prior).item() == pytest.approx(-120 * (log(1 / 5) + log(1 / 4)))
    assert trainer.compute_generator_loss(codes).item() == pytest.approx(120 * per_code)


def test_adversarial_loss_moves_codes_toward_the_prior(data):
    def compute_mean_code_norm(weight):
        settings = {"discriminator_rate": 0.1, "learning_rate": 0.03, "regularization": 0, "saturating": False}
        trainer, rng = create_trainer(data, dim=2, adversarial_weight=weight, **settings), np.random.default_rng(0)
        trainer.autoencoder.user_embeddings.weight.data += 3
        for _ in range(60):
            trainer.step(build_full_batch(trainer), rng)
        return trainer.encode(build_full_batch(trainer)).vectors.mean((0, 1)).norm().item()

    assert compute_mean_code_norm(100) < compute_mean_code_norm(0) / 3


def test_fused_softplus_sum_has_the_value_and_gradients_of_autograd():
    hidden, items, bias = (torch.randn(*shape, dtype=torch.float64) for shape in ((3, 4), (5, 4), (5, 1)))
    inputs = hidden.requires_grad_(), items.requires_grad_(), bias.requires_grad_(), torch.rand(5, dtype=torch.float64)
    torch.testing.assert_close(compute_softplus_sums(*inputs), softplus(hidden @ items.T + bias.T) @ inputs[-1])
    assert torch.autograd.gradcheck(compute_softplus_sums, inputs)


def test_weight_decay_is_the_regularization_per_user_and_skips_biases(data):
    trainer = create_trainer(data, regularization=60)
    names = {parameter: name for name, parameter in trainer.autoencoder.named_parameters()}
    for group in trainer.optimizer.dense_optimizer.param_groups:
        for parameter in group["params"]:
            assert group["weight_decay"] == (0 if "bias" in names[parameter] else 60 / len(trainer.users))


def test_cosine_loss_contrasts_masked_interactions_with_unseen_items(data):
    trainer = create_trainer(data, "default", candidates=0, sharpness=3, transfer_weight=0.25)
    users, layers = build_full_batch(trainer), trainer.autoencoder.output_layers
    codes, expected = trainer.encode(users, corrupt=True), torch.zeros(2)
    matrices = [torch.as_tensor(matrix.toarray()) for matrix in data.interactions.relations]
    inputs = [x.masked_scatter(x > 0, mask.float()) for x, mask in zip(matrices, codes.input_masks, strict=True)]
    sums = [x @ layer.embeddings.weight for x, layer in zip(inputs, layers, strict=True)]
    for target, layer in enumerate(layers):
        for term, vectors in enumerate([sums[target] + 0.25 * sums[1 - target], sums[1 - target]]):
            scores = 3 * normalize(vectors) @ layer.embeddings.weight.T + layer.bias.weight.T
            log_normalizers = (scores.exp() * (1 - matrices[target])).sum(1, keepdim=True).log()
            expected[term] += ((matrices[target] - inputs[target]) * (log_normalizers - scores)).sum()
    torch.testing.assert_close(torch.stack(trainer.compute_reconstruction_loss(codes, users, None)), expected)


def test_cosine_training_keeps_unit_vectors_and_reports_every_loss_term(data):
    trainer = create_trainer(data, "default")
    losses = trainer.train_epoch(np.random.default_rng(0)).compute_means()
    assert set(losses) == {"reconstruction", "cross_reconstruction", "generator", "discriminator"}
    for layer in trainer.autoencoder.output_layers:
        np.testing.assert_allclose(layer.embeddings.weight.detach().norm(dim=1), 1, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"warm_start": False}, {"likelihood": "softmax"}, {"preset": "paper"}])
def test_fold_in_reproduces_the_stored_autoencoder_embeddings(data, settings):
    scorer = kinrec.CAL(dim=8, epochs=2, **settings).fit(FitContext(data.interactions, device="cpu")).scorer
    for factors in scorer.domains:
        embeddings = factors.fold_in.compute_embeddings(np.arange(len(factors.users)), data.interactions, 1)
        assert embeddings.shape == factors.users.shape
        np.testing.assert_allclose(embeddings[:, :8], factors.users[:, :8], atol=1e-4)


def test_blend_is_the_weighted_mean_of_the_scores(data):
    matrix, rng = data.interactions.domains[0], np.random.default_rng(0)
    fold_in = PooledFoldIn((), np.ones(0), 1)
    own, ials = (
        Factors(
            *(rng.random(shape, np.float32) for shape in ((matrix.shape[0], 3), (matrix.shape[1], 3), matrix.shape[1])),
            fold_in,
        )
        for _ in range(2)
    )
    blend, ials_scores = blend_with_ials(own, ials, matrix, mean_score=9, ials_share=0.25), ials.users @ ials.items.T
    expected = (
        0.75 * (own.users @ own.items.T + own.bias) + 0.25 * 9 * ials_scores / ials_scores[matrix.nonzero()].mean()
    )
    np.testing.assert_allclose(blend.users @ blend.items.T + blend.bias, expected, rtol=1e-5)


@pytest.mark.parametrize(("setting", "value"), [("sparse", False), ("normalize_input", False), ("regularization", 1)])
def test_settings_of_the_two_layer_networks_select_them(setting, value):
    assert kinrec.CAL(**{setting: value}).likelihood == "softmax"
    with pytest.raises(kinrec.KinrecError, match=setting):
        kinrec.CAL(likelihood="cosine", **{setting: value})


def test_input_dropout_preserves_the_expected_sum(data):
    trainer = create_trainer(data)
    for encoder in trainer.autoencoder.encoders:
        encoder.forward = lambda histories: torch.stack([histories.totals, histories.indptr.diff()], 1).repeat(1, 3)
    trainer.autoencoder.user_embeddings.weight.data.zero_()
    draws = [trainer.encode(build_full_batch(trainer), corrupt=True) for _ in range(20)]
    total, count = torch.cat([codes.vectors[codes.is_observed] for codes in draws]).mean(0)[:2].tolist()
    assert (total, count) == pytest.approx((5, 2.5), rel=0.05)


def test_domain_decodes_its_own_code_or_the_mean_of_the_others(data):
    trainer = create_trainer(data)
    books, films = (torch.as_tensor(matrix.toarray()) for matrix in data.interactions.domains)
    codes = torch.where(books.any(1, keepdim=True), encode_dense(trainer, 0, books), encode_dense(trainer, 1, films))
    factors = trainer.build_scorer().domains[0]
    np.testing.assert_allclose(
        factors.users @ factors.items.T + factors.bias, decode_dense(trainer, 0, codes).detach(), atol=1e-5
    )


@pytest.mark.parametrize("weight", ["adversarial_weight", "cross_weight"])
def test_every_loss_term_changes_the_default_scores(data, weight):
    default, without = (
        kinrec.fit(data, "cal", dim=8, epochs=3, threads=1, **overrides).recommend() for overrides in ({}, {weight: 0})
    )
    assert not default["score"].equals(without["score"])


@pytest.mark.parametrize(
    "load_arguments",
    [{"tables": {"books": BOOKS, "films": FILMS}}, {"tables": {"books": BOOKS}, "links": generate_follows()}],
)
@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "paper", "epochs": 25, "validation_curve": False, "learning_rate": 0.01, "regularization": 1},
        {"warm_start": False},
    ],
)
def test_random_start_recovers_user_groups_from_the_other_relation_alone(load_arguments, settings):
    model = kinrec.fit(kinrec.load(**load_arguments), "cal", dim=16, threads=1, popularity_prior=False, **settings)
    assert compute_own_group_fraction(model.recommend(COLD_START_USERS, "books", k=3)) > 0.9


def test_joint_share_is_high_when_only_the_other_domain_separates_groups():
    rng, users = np.random.default_rng(0), np.arange(600)
    films = [(user, f"{user % 20}-{item}") for user in users for item in rng.choice(8, 6, replace=False)]
    # One in three of a user's books belongs to their group.
    books = [(user, f"{user % 20}-{rng.integers(2)}") for user in users]
    books += [(user, f"{rng.integers(20)}-{rng.integers(2)}") for user in users.repeat(2)]
    data = kinrec.load({"books": build_table(books), "films": build_table(films)})
    settings = {
        "likelihood": "softmax",
        "threads": 1,
        "dim": 24,
        "epochs": 0,
        "ials.regularization": 3,
        "ials.alpha": 5,
    }
    tuned = kinrec.fit(data, "cal", **settings)
    assert tuned.training.chosen["joint_share"] > 0.5
    explicit = kinrec.fit(data, "cal", joint_share=tuned.training.chosen["joint_share"], **settings)
    assert explicit.recommend().equals(tuned.recommend())
