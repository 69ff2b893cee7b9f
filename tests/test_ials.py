import numpy as np
import pytest
from scipy.sparse import csr_array
from synthetic_data import generate_follows, generate_purchases

import kinrec
from kinrec.data.interactions import InteractionMatrices
from kinrec.models.ials.factorization import factorize
from kinrec.models.ials.joint import JointMatrix
from kinrec.models.ials.loss import IALSLoss
from kinrec.models.ials.tuning import LossSearchSpace
from kinrec.training.context import FitContext


def generate_relation(rng, column_count, single_user_count=0):
    """Return a binary matrix of 20 users, whose last `single_user_count` columns each have one of 4 users."""
    dense_columns = rng.random((20, column_count)) < 0.3
    dense_columns[:2] = True
    return np.hstack([dense_columns, np.eye(20)[:, rng.integers(4, size=single_user_count)]]).astype(np.float32)


def test_factorization_is_a_stationary_point_of_the_joint_loss():
    rng = np.random.default_rng(0)
    books, films, links = (
        generate_relation(rng, 12, single_user_count=10),
        generate_relation(rng, 6),
        np.triu(generate_relation(rng, 20), 1),
    )
    interactions = InteractionMatrices((csr_array(books), csr_array(films)), csr_array(links))
    joint, loss = JointMatrix.from_interactions(interactions), IALSLoss(regularization=2.0, alpha=5.0, link_weight=0.25)
    assert joint.weights.shape[1] == 12 + 4 + 6 + 20

    result = factorize(joint, loss, factors=5, iterations=400, context=FitContext(interactions, threads=2))

    users, items = result.users.astype(float), np.vstack(result.items).astype(float)
    targets, weights = np.hstack([books, films, links + links.T]), np.repeat([1, 0.25], [28, 20])
    errors = np.where(targets, 5, 1) * (users @ items.T - targets)
    assert np.abs(users).max() > 0.1
    np.testing.assert_allclose((errors * weights) @ items + 2 * users, 0, atol=0.01)
    np.testing.assert_allclose(errors.T @ users + 2 * items, 0, atol=0.01)


def test_higher_interaction_weight_raises_the_score():
    purchases = generate_purchases("book")
    user, item = purchases.row(0)

    def compute_score(weight):
        data = kinrec.load(purchases.with_columns(weight=np.append(weight, np.ones(len(purchases) - 1))))
        model = kinrec.fit(data, "ials", factors=2, regularization=5, alpha=3)
        return model.recommend(user, only=item, keep_seen=True)["score"].item()

    assert compute_score(31) > compute_score(1) * 1.05


def test_explicit_settings_are_not_tuned_or_rescaled():
    model = kinrec.fit(
        kinrec.load(generate_purchases("book"), generate_follows()), "ials", factors=8, regularization=3, alpha=2
    )
    assert list(model.training.chosen) == ["link_weight"]


def test_coordinate_search_moves_in_both_directions_and_skips_explicit_params():
    def compute_objective(params):
        return -abs(params.alpha - 35) - abs(params.regularization - 0.11) + params.link_weight

    space = LossSearchSpace({"link_weight": 0.5})
    best, value = space.search_params(
        space.initial_params, ["alpha", "regularization", "link_weight"], compute_objective
    )
    assert (best.alpha, best.regularization, best.link_weight) == (35, 0.11, 0.5)
    assert value == pytest.approx(0.5)
