"""The samplers on the CPU and on the training device agree, and row subsampling follows its parameter."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from test_top_k import DEVICES

from kinrec.kernels import sampling, sampling_torch
from kinrec.kernels.runtime import CsrArrays
from kinrec.kernels.sampling import NO_COLUMN
from kinrec.kernels.sparse_product import gather_product_entries
from kinrec.training.matrices import DeviceMatrix

#: Row 0 is empty, row 1 is full, and the others are random.
MASK = np.random.default_rng(0).random((8, 9)) < np.array([0, 1, 0.2, 0.2, 0.5, 0.5, 0.8, 0.8])[:, None]
MATRIX = csr_array(MASK.astype(np.float32))


@pytest.mark.parametrize("device", DEVICES)
def test_both_implementations_map_ranks_to_the_same_absent_columns(device):
    rows, expected = np.nonzero(~MASK)
    ranks = ((~MASK).cumsum(1) - 1)[rows, expected][:, None]
    device_columns = sampling_torch.get_absent_columns(
        DeviceMatrix(MATRIX, torch.device(device)), *(torch.tensor(array, device=device) for array in (rows, ranks))
    )
    assert sampling.get_absent_columns(MATRIX, rows, ranks)[:, 0].tolist() == expected.tolist()
    assert device_columns[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("function_name", "support"), [("sample_positives", MASK), ("sample_negatives", ~MASK)])
def test_both_implementations_sample_uniformly_from_the_same_columns(function_name, support, device):
    torch.manual_seed(0)
    rows, count = np.arange(8)[::-1].copy(), 5000
    host_samples = getattr(sampling, function_name)(MATRIX, rows, count, np.random.default_rng(0))
    device_samples = getattr(sampling_torch, function_name)(
        DeviceMatrix(MATRIX, torch.device(device)), torch.tensor(rows, device=device), count
    )
    for samples in host_samples, device_samples.cpu().numpy():
        for row, row_samples in zip(rows, samples, strict=True):
            columns, counts = np.unique(row_samples, return_counts=True)
            assert columns.tolist() == (np.flatnonzero(support[row]).tolist() or [NO_COLUMN])
            np.testing.assert_allclose(counts / count, 1 / len(columns), atol=0.03)


def test_distinct_negatives_are_absent_unique_and_as_many_as_possible():
    rows, columns = sampling.sample_distinct_negatives(MATRIX, 4, np.random.default_rng(0))
    assert not MASK[rows, columns].any()
    assert len(set(zip(rows, columns, strict=True))) == len(rows)
    assert np.bincount(rows, minlength=8).tolist() == np.minimum((~MASK).sum(1), 4).tolist()


@pytest.mark.parametrize(("max_row_entries", "expected_count"), [(100, 100), (50, 50), (10, 10)])
def test_max_row_entries_bounds_the_entries_that_a_product_reads(max_row_entries, expected_count):
    left, right = (CsrArrays.from_matrix(csr_array(np.ones(shape, np.float32))) for shape in ((1, 1), (1, 100)))
    values = gather_product_entries(
        left.replace_values(left.data[:, None]), right, 100, np.arange(100, dtype=np.int32)[None], max_row_entries
    )
    assert np.count_nonzero(values) == expected_count
