"""DASO's mathematics, on cases small enough to compute exactly."""

from math import log

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from synthetic_data import GROUPS, compute_own_group_fraction, generate_follows, generate_purchases, get_group_users
from torch import nn, tensor

import kinrec
from kinrec.data.interactions import InteractionMatrices
from kinrec.models.daso import softmax
from kinrec.models.daso.columns import ColumnGroups
from kinrec.models.daso.game import Game, Round
from kinrec.models.daso.trainer import DASOTrainer
from kinrec.training.batches import CandidateSampler
from kinrec.training.context import FitContext
from kinrec.training.embeddings import EmbeddingTable, OutputLayer
from kinrec.training.matrices import DeviceMatrix, UserBatch

CPU = torch.device("cpu")
IALS_PARAMS = {"ials.alpha": 5, "ials.regularization": 3, "ials.link_weight": 0.3}
USER_EMBEDDING = torch.ones(1, 1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def data():
    return kinrec.load(generate_purchases("book", range(30)), generate_follows())


def create_trainer(interactions, **settings):
    torch.manual_seed(0)
    model = kinrec.DASO(**{"warm_start": False, "dim": 4, "averaging": 0} | settings)
    return model.create_trainer(interactions, None, FitContext(interactions, device="cpu"))


def build_output_layer(scores):
    """Return an output layer that gives `scores` to USER_EMBEDDING."""
    return OutputLayer(torch.as_tensor(scores)[:, None], torch.zeros(len(scores)), sparse=False)


def build_round(generator, discriminator, candidate_count=0, rng=None, **settings):
    """Return a round for one user, whose only positive is the first item."""
    positives = csr_array(np.eye(1, len(generator.embeddings.weight)))
    sampler = CandidateSampler(DeviceMatrix(positives, CPU), candidate_count, exclude_positives=False)
    game = Game(False, 1.0, sampler, generator, discriminator, EmbeddingTable(USER_EMBEDDING, sparse=False))
    return Round(
        game, kinrec.DASO(preset="paper", **settings), UserBatch.from_indices(np.arange(1), CPU), USER_EMBEDDING, rng
    )


def compute_generator_gradient(generator, discriminator, **settings):
    loss = build_round(generator, discriminator, **settings).compute_generator_loss()
    return torch.autograd.grad(loss, generator.embeddings.weight)[0][:, 0]


def test_round_losses_match_worked_values():
    # G gives the probabilities 1/4 and 3/4, and D the probabilities 4/5 and 1/2.
    round_ = build_round(build_output_layer([0.0, log(3)]), build_output_layer([log(4), 0.0]), expected_reward=True)
    assert round_.compute_likelihood_loss().item() == pytest.approx(-log(1 / 4))
    value = log(4 / 5) + 1 / 4 * log(1 / 5) + 3 / 4 * log(1 / 2)
    assert round_.compute_discriminator_loss().item() == pytest.approx(-value)


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"expected_reward": True}, 1e-6), ({"expected_reward": False, "samples": 4096}, 0.02)]
)
def test_policy_gradient_equals_the_gradient_of_the_expected_value(settings, tolerance):
    scores, discriminator_scores = tensor([0.5, -1, 0, 1], requires_grad=True), tensor([2.0, 1, -2, 0])
    value = scores.softmax(0) @ torch.log(1 - discriminator_scores.sigmoid())  # Equation 4.
    [exact] = torch.autograd.grad(value, scores)
    actual = compute_generator_gradient(
        build_output_layer(scores.detach()), build_output_layer(discriminator_scores), **settings
    )
    assert exact.abs().max() > 0.3
    torch.testing.assert_close(actual, exact, atol=tolerance, rtol=0)


@pytest.mark.parametrize("block_size", [7, 10_000])
def test_hand_derived_gradients_equal_those_of_autograd(block_size, monkeypatch):
    monkeypatch.setattr(softmax, "BLOCK_SIZE", block_size)
    logits, *factors = inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 8), (3, 2), (8, 2), (8,)]]
    weights, scores = tensor([0.5, 0, 2]), softmax.PairScores(*factors)
    expected = weights @ (logits.softmax(1) * nn.functional.softplus(factors[0] @ factors[1].T + factors[2])).sum(1)
    policy = softmax.Policy(logits.clone(), weights)
    loss, reward = policy.compute_generated_loss(scores), policy.compute_expected_reward(scores, standardize=False)
    torch.testing.assert_close([loss, reward], [expected, expected])
    torch.testing.assert_close(
        torch.autograd.grad(3 * (loss + reward), inputs), torch.autograd.grad(3 * expected, inputs)
    )


def test_reward_standardization_preserves_the_gradient_direction():
    generator, discriminator = build_output_layer(torch.randn(9)), build_output_layer(torch.randn(9))
    raw_gradient, standardized_gradient = (
        compute_generator_gradient(generator, discriminator, expected_reward=True, standardize_reward=flag)
        for flag in (False, True)
    )
    assert torch.cosine_similarity(raw_gradient, standardized_gradient, dim=0) == pytest.approx(1, abs=1e-5)


def test_sampled_candidates_estimate_the_full_losses_and_gradient():
    generator, discriminator = build_output_layer(torch.randn(200) / 2), build_output_layer(torch.randn(200))
    sampled_settings = {"candidate_count": 50, "rng": np.random.default_rng(0), "expected_reward": True}
    full = build_round(generator, discriminator, expected_reward=True)
    rounds = [build_round(generator, discriminator, **sampled_settings) for _ in range(60)]
    for loss in Round.compute_likelihood_loss, Round.compute_discriminator_loss:
        assert np.mean([loss(round_).item() for round_ in rounds]) == pytest.approx(loss(full).item(), rel=0.03)
    estimate = sum(compute_generator_gradient(generator, discriminator, **sampled_settings) for _ in range(100)) / 100
    exact = compute_generator_gradient(generator, discriminator, expected_reward=True)
    assert (estimate - exact).norm() < 0.25 * exact.norm()


def test_cycle_loss_matches_a_worked_value(data):
    trainer, sides = create_trainer(data.interactions, dim=2), (tensor([[3.0, 4]]), tensor([[0.0, 1]]))
    assert trainer.compute_cycle_loss(*sides).item() == 0  # Both mappings start as the identity.
    trainer.generators.social_to_item = nn.Linear(2, 2, bias=False)
    trainer.generators.social_to_item.weight.data = 3 * torch.eye(2)
    assert trainer.compute_cycle_loss(*sides).item() == pytest.approx(2 * 5 + 2 * 1)


def test_cycle_loss_trains_only_the_mappings(data):
    trainer = create_trainer(data.interactions, preset="paper", adversarial_weight=0)
    changed_names = get_changed_parameters(trainer)
    assert len(changed_names) == 2 * 8
    assert all("social_to_item" in name or "item_to_social" in name for name in changed_names)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_social_game_excludes_the_user_from_their_own_candidates(data, preset):
    trainer = create_trainer(data.interactions, preset=preset)
    users, self_aligned_queries = (
        UserBatch.from_indices(np.arange(80), CPU),
        100 * trainer.generators.social_side.weight,
    )
    round_ = Round(trainer.games[-1], trainer.config, users, self_aligned_queries, np.random.default_rng(0))
    assert round_.policy.probabilities.diagonal().max() == 0


def get_changed_parameters(trainer):
    """Take two steps, since a mapping that starts as the identity passes no gradient to its inner layers in one."""
    players = nn.ModuleList([trainer.generators, trainer.discriminators])
    before = {name: weights.clone() for name, weights in players.named_parameters()}
    for seed in range(2):
        trainer.step(UserBatch.from_indices(trainer.users, CPU), np.random.default_rng(seed))
    return [name for name, weights in players.named_parameters() if not torch.equal(weights, before[name])]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_adversarial_loss_alone_trains_every_parameter(data, preset):
    settings = {"likelihood_weight": 0, "cycle_weight": 0, "generator_l2": 0, "discriminator_l2": 0}
    trainer = create_trainer(data.interactions, preset=preset, **settings)
    assert len(get_changed_parameters(trainer)) == 6 + 4 + 2 * 8


def test_item_side_l2_scale_shrinks_only_the_social_queries(data):
    def compute_norms(scale):
        torch.manual_seed(0)
        trainer = create_trainer(data.interactions, preset="paper", item_side_l2_scale=scale)
        trainer.step(UserBatch.from_indices(trainer.users, CPU), np.random.default_rng(0))
        return trainer.generators.item_side.weight.norm(), trainer.generators.social_side.weight.norm()

    (free_item_side, free_social_side), (item_side, social_side) = compute_norms(0), compute_norms(1000)
    assert item_side < free_item_side
    assert social_side == free_social_side


def test_paper_preset_keeps_what_the_paper_prints():
    printed = {"warm_start": False, "pretrain_epochs": 0, "likelihood_weight": 0, "adversarial_weight": 1}
    printed |= {"social_weight": 1, "cycle_weight": 100, "candidates": 0, "min_item_users": 0, "sparse": False}
    printed |= {"cosine": False, "history_weight": 0, "friend_weight": 0, "standardize_reward": False}
    printed |= {"unseen_only": False, "activity_power": 0, "weigh_entries": False, "popularity_prior": False}
    assert kinrec.DASO(preset="paper").model_dump(include=set(printed)) == printed


@pytest.mark.parametrize("variant", ["daso preset=paper", "daso warm_start=false", "irgan"])
def test_a_random_start_recovers_user_groups(data, variant):
    model = kinrec.fit(data, variant, dim=8, epochs=40, validation_curve=False, threads=1)
    assert compute_own_group_fraction(model.recommend(k=3).filter(basis="history")) > 0.9


#: User 0 alone has items 0 to 2, and user 1 item 3. Item 4 has two users, item 5 three, and item 6 none.
LONG_TAIL = csr_array(np.array([[1, 1, 1, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1, 0]], np.float32))


@pytest.mark.parametrize(("min_item_users", "expected_sizes"), [(0, [3, 3, 3, 1, 1, 1, 1]), (3, [4, 4, 4, 4, 1, 1, 1])])
def test_rare_items_share_a_column(min_item_users, expected_sizes):
    groups = ColumnGroups.from_interactions(LONG_TAIL, min_item_users)
    assert groups.sizes[groups.item_columns].tolist() == expected_sizes


def test_sharing_a_column_between_the_items_of_one_user_is_exact(monkeypatch):
    interactions = InteractionMatrices((LONG_TAIL,), csr_array(1 - np.eye(3, dtype=np.float32)))
    shared = create_trainer(interactions, preset="paper")
    monkeypatch.setattr(ColumnGroups, "from_interactions", lambda matrix, _: ColumnGroups(np.arange(matrix.shape[1])))
    separate, columns = create_trainer(interactions, preset="paper"), shared.relations[0].groups.item_columns
    for name in "generators", "discriminators":
        weights, prefix = getattr(shared, name).state_dict(), "registered_output_layers.0"
        weights[f"{prefix}.embeddings.weight"] = weights[f"{prefix}.embeddings.weight"][columns]
        del weights[f"{prefix}.bias.weight"]
        getattr(separate, name).load_state_dict(weights, strict=False)

    def train(trainer):
        for seed in range(5):
            trainer.train_epoch(np.random.default_rng(seed))
        [factors] = trainer.build_scorer().domains
        return factors.users @ factors.items.T + factors.bias

    np.testing.assert_allclose(train(shared), train(separate), atol=1e-3)


def test_cosine_softmax_embeds_a_rare_item_at_the_mean_of_its_users():
    interactions = InteractionMatrices((LONG_TAIL,), csr_array(1 - np.eye(3, dtype=np.float32)))
    [factors] = create_trainer(interactions, min_item_users=2, sharpness=4).build_scorer().domains
    user_directions = factors.users / 4
    np.testing.assert_allclose(factors.items[[0, 3]], 0.25 * user_directions[:2], atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(factors.items[4:], axis=1), [1, 1, 0], atol=1e-6)


def test_a_user_with_only_rare_items_and_no_links_is_scored_by_the_biases():
    interactions = InteractionMatrices(
        (csr_array(np.array([[1, 0], [1, 0], [0, 1]], np.float32)),), csr_array((3, 3), dtype=np.float32)
    )
    [factors] = create_trainer(interactions, min_item_users=2).build_scorer().domains
    assert factors.users.any(axis=1).tolist() == [True, True, False]


def test_a_subclass_can_replace_a_loss(data):
    class FrozenTrainer(DASOTrainer):
        def compute_generator_loss(self, round_):
            return 0 * super().compute_generator_loss(round_)

    config = kinrec.DASO(preset="paper", dim=4, generator_l2=0, cycle_weight=0)
    changed_names = get_changed_parameters(FrozenTrainer(config, data.interactions, None, CPU))
    assert len(changed_names) == 5  # The discriminators' three tables and two biases.


@pytest.mark.parametrize("weight", ["likelihood_weight", "adversarial_weight", "social_weight", "cycle_weight"])
def test_every_loss_term_changes_the_default_scores(data, weight):
    default, without = (
        kinrec.fit(data, "daso", dim=8, epochs=3, validation_curve=False, **IALS_PARAMS | overrides).recommend()
        for overrides in ({}, {weight: 0})
    )
    assert not default["score"].equals(without["score"])


@pytest.mark.parametrize("setting", ["social_weight", "friend_weight"])
def test_links_recover_the_groups_of_users_without_interactions(setting):
    data = kinrec.load(generate_purchases("book", range(30)), generate_follows(followee_count=40))
    cold_start_users = [user for group in GROUPS for user in get_group_users(group, range(30, 40))]
    settings = {"warm_start": False, "dim": 16, "epochs": 20, "validation_curve": False, "threads": 1}

    def compute_accuracy(weight):
        model = kinrec.fit(data, "daso", **settings | {"social_weight": 0, "friend_weight": 0, setting: weight})
        return compute_own_group_fraction(model.recommend(cold_start_users, k=3))

    assert compute_accuracy(1) > 0.85
    assert compute_accuracy(0) < 0.7
