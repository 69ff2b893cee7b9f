"""`Workers` on Ray tasks and Ray Train. Ray schedules the tasks, and retries those whose process dies.

Values are sent as pickled bytes. Ray's zero-copy arrays are read-only, and Numba would recompile kernels for them.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any

import ray
from ray import cloudpickle

from kinrec.training import distributed
from kinrec.utils.errors import KinrecError
from kinrec.utils.workers import PendingResult, Result, Workers

MAX_RETRIES = 3
#: Every rank applies the whole of each optimizer step, so more ranks would only add synchronization.
MAX_WORLD_SIZE = 8


class RayWorkers(Workers):
    is_remote = True

    def __init__(self, threads: int | None, use_gpu: bool) -> None:
        """`threads` is for each task. By default it is half the CPUs of the smallest node."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self.threads = cpu_count = threads or max(int(min((node["CPU"] for node in nodes), default=1)) // 2, 1)
        self._resources = {"CPU": cpu_count} | ({"GPU": 1} if use_gpu else {})
        self.count = sum(
            int(min(node.get(name, 0) // amount for name, amount in self._resources.items())) for node in nodes
        )
        if not self.count:
            raise KinrecError(f"No node of the cluster has {cpu_count} CPU threads{' and a GPU' * use_gpu}.")
        make_remote = ray.remote(num_cpus=cpu_count, num_gpus=int(use_gpu), max_retries=MAX_RETRIES)
        self._task, self._scatter_task = make_remote(_run_task), make_remote(_run_scatter_task)
        # A lambda is pickled by value, so this also runs on a node without kinrec.
        remote_version = _wait_for_task(ray.remote(lambda: version("kinrec")).remote())
        if remote_version != version("kinrec"):
            raise KinrecError(
                f"The cluster has kinrec {remote_version}, but this process has {version('kinrec')}. "
                "Install the same version on both."
            )

    def create_submitter(self, function: Callable[..., Result]) -> Callable[..., PendingResult[Result]]:
        function_reference = ray.put(cloudpickle.dumps(function))

        def submit_task(*arguments: Any) -> PendingResult[Result]:
            handles = [argument for argument in arguments if isinstance(argument, ray.ObjectRef)]
            values = cloudpickle.dumps(arguments[: len(arguments) - len(handles)])
            # Ray does not resolve a reference inside a list, so the worker can cache the function.
            task = self._task.remote([function_reference], values, *handles)
            return lambda: _unpickle_outcome(_wait_for_task(task))

        return submit_task

    def scatter(
        self, function: Callable[[Any], tuple[Result, Sequence[Any]]], shards: Iterable[Any], piece_count: int
    ) -> Iterator[tuple[Result, Sequence[Any]]]:
        """The pieces are in Ray's object store, which spills them to disk, and recomputes those of a lost node."""
        function_reference = ray.put(cloudpickle.dumps(function))
        remote_function = self._scatter_task.options(num_returns=1 + piece_count)

        def submit_task(shard: Any) -> PendingResult[tuple[Result, Sequence[Any]]]:
            outcome, *handles = remote_function.remote([function_reference], cloudpickle.dumps(shard), piece_count)
            return lambda: (_unpickle_outcome(_wait_for_task(outcome)), handles)

        return self._run_in_order(submit_task, zip(shards))

    def run_data_parallel(self, function: Callable[[], Result]) -> Result:
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchConfig, TorchTrainer

        world_size, function_reference = min(self.count, MAX_WORLD_SIZE), ray.put(cloudpickle.dumps(function))
        with tempfile.TemporaryDirectory(prefix="kinrec-") as directory:
            trainer = TorchTrainer(
                partial(_run_rank, function_reference),
                torch_config=TorchConfig(backend="gloo"),
                scaling_config=ScalingConfig(
                    num_workers=world_size, use_gpu="GPU" in self._resources, resources_per_worker=self._resources
                ),
                run_config=RunConfig(storage_path=directory, failure_config=FailureConfig(max_failures=MAX_RETRIES)),
            )
            try:
                result: Result = _unpickle_outcome(trainer.fit().return_value)
            except TrainingFailedError as error:
                raise KinrecError(f"Training on the cluster failed: {str(error).strip().splitlines()[-1]}") from error
        return result


def _run_task(function_references: list[Any], arguments: bytes, *pieces: bytes) -> bytes:
    function = _fetch_function(function_references[0])
    return _pickle_outcome(lambda: function(*pickle.loads(arguments), *map(_unpickle_outcome, pieces)))


def _run_scatter_task(function_references: list[Any], shard: bytes, piece_count: int) -> list[bytes]:
    try:
        result, pieces = _fetch_function(function_references[0])(pickle.loads(shard))
    except KinrecError as error:
        result, pieces = error, [error] * piece_count
    return [cloudpickle.dumps(value) for value in (result, *pieces)]


def _run_rank(function_reference: Any) -> bytes:
    with distributed.join_process_group() as rank:
        function = pickle.loads(ray.get(function_reference))
        return _pickle_outcome(function if rank == 0 else lambda: bool(function()))  # Only rank 0 sends its result.


@lru_cache(maxsize=1)
def _fetch_function(reference: Any) -> Any:
    return pickle.loads(ray.get(reference))


def _pickle_outcome(function: Callable[[], Any]) -> bytes:
    """Pickle the result of `function`, or its KinrecError, which then reaches the caller unwrapped and unretried."""
    try:
        return bytes(cloudpickle.dumps(function()))
    except KinrecError as error:
        return pickle.dumps(error)


def _unpickle_outcome(outcome: bytes) -> Any:
    if isinstance(value := pickle.loads(outcome), KinrecError):
        raise value
    return value


def _wait_for_task(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        raise KinrecError(f"A task failed on the cluster: {str(error).strip().splitlines()[-1]}") from error
