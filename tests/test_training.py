"""The losses, candidate sampler and optimizer that DASO and CAL are built from."""

from math import e, log

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from torch import tensor

from kinrec.training import losses
from kinrec.training.batches import EXCLUDED_LOG_WEIGHT, CandidateSampler, split_user_batches
from kinrec.training.embeddings import EmbeddingTable, OutputLayer
from kinrec.training.matrices import DeviceMatrix, UserBatch, to_sparse_rows
from kinrec.training.optimizers import DenseSparseOptimizer

CPU = torch.device("cpu")


def test_softmax_loss_matches_a_worked_example():
    # The probabilities are 1/8, 2/8 and 5/8, and the first two columns are positive.
    loss = losses.compute_softmax_loss(tensor([[1.0, 2, 5]]).log(), tensor([log(2)]), tensor([2.0]))
    assert loss.item() == pytest.approx(-log(1 / 8) - log(2 / 8))


def test_batches_contain_every_user_once():
    batches = split_user_batches(np.arange(10), 4, np.random.default_rng(0))
    assert [len(batch) for batch in batches] == [4, 3, 3]
    assert sorted(np.concatenate(batches)) == list(range(10))


@pytest.fixture
def power_law_matrix():
    rng = np.random.default_rng(0)
    return csr_array((rng.random((60, 60)) < 0.9 / np.arange(1, 61)).astype(np.float32))


def test_weighted_sums_over_sampled_candidates_are_unbiased(power_law_matrix):
    rng, users = np.random.default_rng(0), np.arange(4)
    values = torch.as_tensor(rng.uniform(1, e, (4, 60)))
    sampler = CandidateSampler(DeviceMatrix(power_law_matrix, CPU), 20, exclude_positives=True, exclude_self=True)
    samples = [sampler.sample(UserBatch.from_indices(users, CPU), rng) for _ in range(2000)]
    assert {len(sample.sampled_columns) for sample in samples} == {20}
    assert sampler.probabilities[0] == 1
    estimates = [(values[:, sample.sampled_columns] * sample.log_weight.exp()).sum(1) for sample in samples]
    is_candidate = (power_law_matrix[users].toarray() == 0) & (np.eye(4, 60) == 0)
    np.testing.assert_allclose(torch.stack(estimates).mean(0), (values.numpy() * is_candidate).sum(1), rtol=0.02)


def test_a_user_without_candidates_has_zero_weight():
    sampler = CandidateSampler(DeviceMatrix(csr_array(np.array([[1.0, 1], [1, 0]])), CPU), 0, exclude_positives=True)
    sample = sampler.sample(UserBatch.from_indices(np.arange(2), CPU), np.random.default_rng(0))
    assert (sample.log_weight == EXCLUDED_LOG_WEIGHT).tolist() == [[True, True], [True, False]]
    assert sample.weights.tolist() == [0, 1]


@pytest.mark.parametrize("sparse", [True, False])
def test_the_output_layers_scoring_methods_agree(power_law_matrix, sparse):
    torch.manual_seed(0)
    embeddings, bias, users = torch.randn(60, 3), torch.randn(60), torch.randn(60, 3)
    layer, expected = OutputLayer(embeddings, bias, sparse), users @ embeddings.T + bias
    columns, positives = torch.randint(60, (60, 2)), to_sparse_rows(power_law_matrix, CPU)
    torch.testing.assert_close(layer.score_candidates(users, None), expected)
    torch.testing.assert_close(layer.score_pairs(users, columns), expected.gather(1, columns))
    expected_sums = (expected * tensor(power_law_matrix.toarray())).sum(1)
    torch.testing.assert_close(layer.sum_positive_scores(users, positives), expected_sums)


@pytest.mark.parametrize(
    ("preserve_norm", "expected_row"), [(False, [4.7, -0.4]), (True, [5 / 1.01**0.5, -0.5 / 1.01**0.5])]
)
def test_a_sparse_step_updates_only_the_rows_that_were_looked_up(preserve_norm, expected_row):
    table = EmbeddingTable(tensor([[5.0, 0], [0, 5]]), sparse=True)
    optimizer = DenseSparseOptimizer(table, torch.optim.SGD, 1.0, row_step=0.1, preserve_norm=preserve_norm)
    optimizer.step((table(tensor([0, 0])) * tensor([[6.0, 0], [0, 8]])).sum())
    torch.testing.assert_close(table.weight.data, tensor([expected_row, [0, 5]]))
