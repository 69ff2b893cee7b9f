"""Training on a GPU. Without one, the CPU runs the GPU's static-shape code path."""

import subprocess
import sys
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fitted_models import get_fitted_model, load_shop
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from synthetic_data import compute_own_group_fraction, fit_quickly
from torch.utils._python_dispatch import TorchDispatchMode

from kinrec import KinrecError
from kinrec.data.interactions import InteractionMatrices
from kinrec.models import MODELS, parse_model
from kinrec.scoring import QueryBatch
from kinrec.training import shapes
from kinrec.training.batches import BatchTrainer
from kinrec.training.context import FitContext
from kinrec.training.device_top_k import DeviceScorer
from kinrec.training.devices import get_device
from kinrec.training.loop import WeightAveragingTrainer
from kinrec.training.matrices import DeviceMatrix, UserBatch
from kinrec.utils.arrays import take_rows

CPU = torch.device("cpu")
VARIANTS = [name for name, model in MODELS.items() if "row_step" in model.model_fields]
VARIANTS += ["daso preset=paper", "cal preset=paper"]
for_each_network = pytest.mark.parametrize("variant", VARIANTS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture
def static_shapes(monkeypatch):
    monkeypatch.setattr(shapes, "uses_static_shapes", lambda tensor: True)


def create_trainer(variant, device="cpu", matrices=None, **settings):
    model, matrices = parse_model(variant, {"dim": 8} | settings), matrices or load_shop().interactions
    matrices = InteractionMatrices(matrices.domains[:1], matrices.social_graph) if model.per_domain else matrices
    trainer = model.create_trainer(matrices, None, FitContext(matrices, device=device))
    return trainer.trainer if isinstance(trainer, WeightAveragingTrainer) else trainer


class TransferRecorder(TorchDispatchMode):
    """Records the operations that on a GPU would copy from the host, or synchronize with it for a value or a size."""

    def __init__(self):
        super().__init__()
        self.upload_count, self.synchronizations, self.operation_count = 0, [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, options = operation.overloadpacket.__name__, options or {}
        self.operation_count += 1
        if name == "lift_fresh":
            self.upload_count += arguments[0].ndim > 0
        elif name.startswith("index") and isinstance(arguments[1], list):
            self.synchronizations += [name for index in arguments[1] if index is not None and index.dtype == torch.bool]
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            self.synchronizations += [] if options.get("output_size") is not None else [name]
        return operation(*arguments, **options)


def record_epoch(variant, **settings):
    trainer, rng = create_trainer(variant, **settings), np.random.default_rng(0)
    trainer.train_epoch(rng)
    with TransferRecorder() as recorder:
        trainer.train_epoch(rng)
    return recorder


@for_each_network
def test_a_step_neither_synchronizes_with_the_device_nor_copies_to_it(variant, static_shapes):
    recorder = record_epoch(variant, batch_size=16, **({"pretrain_epochs": 0} if variant == "irgan" else {}))
    assert recorder.operation_count > 500
    assert recorder.upload_count <= 3  # The epoch's batch order, for each matrix.
    assert recorder.synchronizations == []


def test_the_recorder_detects_the_synchronizations_of_dynamic_shapes():
    assert {"nonzero", "_local_scalar_dense"} <= set(record_epoch("cal").synchronizations)


@pytest.mark.parametrize("variant", ["daso", "cal", "darec", "conet"])
def test_padding_changes_no_weight(variant, monkeypatch):
    def train_one_epoch():
        torch.manual_seed(0)
        trainer = create_trainer(variant)
        trainer.train_epoch(np.random.default_rng(0))
        return trainer.get_state()

    expected = train_one_epoch()
    monkeypatch.setattr(shapes, "uses_static_shapes", lambda tensor: True)
    torch.testing.assert_close(train_one_epoch(), expected, atol=2e-3, rtol=1e-2)


@pytest.mark.slow
def test_graphrec_learns_with_padding(static_shapes):
    assert compute_own_group_fraction(fit_quickly(load_shop(), "graphrec").recommend(k=3).filter(basis="history")) > 0.8


@pytest.mark.parametrize("variant", ["daso", "cal"])
def test_the_tensors_of_a_step_do_not_grow_with_the_user_and_item_count(variant):
    def measure_largest_tensor(size):
        entries = np.ones(2048, np.float32), np.divmod(np.arange(2048) * 4, 64)
        matrix = csr_array(entries, shape=(size, size))
        matrices, sizes = InteractionMatrices((matrix,), matrix), []
        trainer = create_trainer(variant, matrices=matrices, warm_start=False)

        class SizeRecorder(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, arguments=(), options=None):
                result = operation(*arguments, **options or {})
                is_new = isinstance(result, torch.Tensor) and not operation._schema.returns[0].alias_info
                sizes.append(result.numel() if is_new else 0)
                return result

        with SizeRecorder():
            trainer.step(UserBatch.from_indices(np.arange(32), CPU), np.random.default_rng(0))
        return max(sizes)

    assert measure_largest_tensor(200_000) < 2 * measure_largest_tensor(1000) < 200_000


@given(seed=st.integers(0, 2**32), density=st.sampled_from([0.1, 0.5, 0.95]))
def test_a_device_matrix_selects_and_subsamples_its_entries(seed, density):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dense = (rng.random((6, 5)) < density) * rng.uniform(1, 2, (6, 5)).astype(np.float32)
    dense[0, 0] = 1
    matrix, users = DeviceMatrix(csr_array(dense), CPU), UserBatch.from_indices(rng.permutation(6), CPU)
    rows, subsample, expected = matrix.take_rows(users), matrix.subsample_rows(users.ids, 2), dense[users.host]
    assert (csr_array((rows.weights, rows.columns, rows.indptr), shape=dense.shape).toarray() == expected).all()
    assert (matrix.contains_entries(users.ids[:, None], torch.arange(5)).numpy() == (expected > 0)).all()
    assert matrix.select_active_users(users)[0].ids.tolist() == [user for user in users.host if dense[user].any()]
    for index, row in enumerate(expected):
        stored, sampled = set(np.flatnonzero(row)), subsample.columns[subsample.row_indices == index].tolist()
        assert len(set(sampled) & stored) == len(sampled) == min(len(stored), 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", ["daso", "mlp"])
def test_the_device_scorer_gives_the_lists_of_the_wrapped_scorer(name, device):
    snapshot, users, allowed_mask = get_fitted_model(name)._snapshot, np.arange(1, 20), np.arange(24) % 3 > 0
    query = QueryBatch(0, users, take_rows(snapshot.interactions.domains[0], users))
    actual, expected = (
        scorer.select_top_k(query, allowed_mask, 15)
        for scorer in (DeviceScorer(snapshot.scorer, torch.device(device)), snapshot.scorer)
    )
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)
    assert (actual[0] == expected[0]).mean() > 0.98


@needs_gpu
@for_each_network
def test_a_gpu_fit_is_as_accurate_as_a_cpu_fit_and_opens_without_torch(variant, tmp_path):
    on_gpu, on_cpu = (fit_quickly(load_shop(), variant, device=device) for device in ("cuda", "cpu"))
    assert compute_own_group_fraction(on_gpu.recommend(k=3)) == pytest.approx(
        compute_own_group_fraction(on_cpu.recommend(k=3)), abs=0.2
    )
    on_gpu.save(tmp_path / "model")
    script = "import kinrec, sys; kinrec.open('model').recommend(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@needs_gpu
@pytest.mark.parametrize("name", ["daso", "cal"])
def test_cuda_reports_no_synchronization_in_a_step(name):
    trainer, rng = create_trainer(name, "cuda"), np.random.default_rng(0)
    trainer.step(users := UserBatch.from_indices(trainer.users, trainer.device), rng)
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(users, rng)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.build_scorer().is_finite


@needs_gpu
def test_a_gpu_fit_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("kinrec.training.checkpoint.MAX_WRITE_TIME_FRACTION", 1e9)
    settings = {"device": "cuda", "epochs": 3, "checkpoint": tmp_path / "checkpoint"}
    expected = fit_quickly(load_shop(), "cal", **settings).recommend(k=1)
    monkeypatch.delattr(BatchTrainer, "train_epoch")  # The checkpoint holds every epoch.
    actual = fit_quickly(load_shop(), "cal", resume=True, **settings).recommend(k=1)
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-4)


@needs_gpu
def test_exhausting_gpu_memory_is_a_kinrec_error(monkeypatch):
    monkeypatch.setattr(BatchTrainer, "train_epoch", lambda self, rng: torch.empty(2**40, device=self.device))
    with pytest.raises(KinrecError, match="GPU ran out of memory"):
        fit_quickly(load_shop(), "daso", device="cuda")


BUSY_ERROR = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging, ...")


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), KinrecError, "Lower batch_size"),
        (RuntimeError("CUDA error: out of memory"), KinrecError, "Lower batch_size"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), KinrecError, "out of memory"),
        (BUSY_ERROR, KinrecError, "Set device to cpu or auto"),
        (RuntimeError("shape mismatch"), RuntimeError, "shape mismatch"),
    ],
)
def test_only_cuda_resource_errors_become_kinrec_errors(error, expected_type, expected_message, monkeypatch):
    monkeypatch.setattr(BatchTrainer, "train_epoch", Mock(side_effect=error))
    with pytest.raises(expected_type, match=expected_message):
        fit_quickly(load_shop(), "cdae", device="cpu")


def simulate_gpu(monkeypatch, memory_readings):
    """Each of `memory_readings` is a result of `mem_get_info`, (free bytes, total bytes), or an error."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=memory_readings))
    for name in "memory_reserved", "memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda: 0)


@pytest.mark.parametrize("memory_reading", [(10**8, 10**10), BUSY_ERROR, RuntimeError("CUDA error: out of memory")])
def test_device_auto_selects_the_cpu_when_the_gpu_is_busy(memory_reading, monkeypatch, caplog):
    simulate_gpu(monkeypatch, [memory_reading])
    assert get_device(FitContext(load_shop().interactions, device="auto")) == CPU
    assert "GPU is busy" in caplog.text


def test_device_auto_stays_on_a_gpu_that_the_fit_itself_fills(monkeypatch):
    simulate_gpu(monkeypatch, [(10**10, 10**10), (0, 10**10)])
    context = FitContext(load_shop().interactions, device="auto")
    assert [get_device(context).type for _ in range(2)] == ["cuda", "cuda"]
