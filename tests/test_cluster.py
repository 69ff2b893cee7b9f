"""A real Ray cluster of two nodes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import cache

import polars as pl
import pytest
from cluster_support import assert_equal_datasets, is_mapped
from fitted_models import get_fitted_model
from polars.testing import assert_frame_equal
from servers import find_free_port, wait_until
from synthetic_data import generate_purchases

import kinrec
from kinrec.data.sources.synthetic import generate_shop
from kinrec.training.cluster import connection

# Ray leaves files and processes to the garbage collector, and emits deprecation warnings.
pytestmark = pytest.mark.filterwarnings("ignore")
RAY_ENVIRONMENT = (
    connection.NO_TELEMETRY_ENVIRONMENT
    | connection.LOOPBACK_ENVIRONMENT
    | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}
)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in RAY_ENVIRONMENT.items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 200_000_000}
        nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            nodes.add_node(**node)
            ray.init(nodes.address, log_to_driver=False)
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
            yield nodes.address
        finally:
            ray.shutdown()
            nodes.shutdown()


@cache
def create_split():
    shop = generate_shop(1500)
    return kinrec.Split.of(kinrec.load(shop.purchases, shop.follows))


def compute_ndcg(model):
    comparison = kinrec.compare(create_split(), {"lists": model.recommend()}, k=10)
    return comparison.filter_primary_metric(comparison.metrics)["value"].mean()


def test_both_nodes_run_tasks(cluster):
    import ray

    def get_node_id(_):
        time.sleep(0.3)
        return ray.get_runtime_context().get_node_id()

    with connection.connect_workers(cluster, None) as workers:
        assert workers.count == 2
        node_ids = set()
        wait_until(lambda: node_ids.update(workers.map(get_node_id, range(4))) or len(node_ids) == 2)


@pytest.mark.parametrize(
    "model", [pytest.param("ials factors=16", marks=pytest.mark.slow), "auto factors=16 folds=1 max_trees=10"]
)
def test_a_sharded_fit_gives_the_lists_of_one_machine(cluster, model, monkeypatch):
    from kinrec.training.cluster.ray_workers import RayWorkers

    submitted, create_submitter = [], RayWorkers.create_submitter
    monkeypatch.setattr(
        RayWorkers,
        "create_submitter",
        lambda self, function: submitted.append(function) or create_submitter(self, function),
    )
    distributed, local = (
        kinrec.fit(create_split().dataset, model, threads=1, cluster=address) for address in (cluster, None)
    )
    assert_frame_equal(distributed.recommend(), local.recommend(), check_exact=True)
    # iALS distributes its row solves, and auto also its similar items and its features.
    assert len({function.func for function in submitted}) == (3 if "auto" in model else 1)


def test_workers_load_the_dataset_of_one_machine_from_their_shards(cluster, run, monkeypatch):
    monkeypatch.setattr("kinrec.data.shards.parquet.MIN_SHARD_ROWS", 1)
    monkeypatch.setattr("kinrec.data.shards.parquet.MIN_PIECE_ROWS", 400)
    generate_shop(60).events.write_parquet("events.parquet")
    data = kinrec.load("events.parquet", cluster=cluster)
    assert is_mapped(data.events.domains[0].items)
    assert_equal_datasets(data, kinrec.load("events.parquet"))
    assert run("fit", "events.parquet", "--model", "popular", "--cluster", cluster, "--out", "model")[0] == 0
    assert_frame_equal(kinrec.open("model").recommend(), kinrec.fit(data, "popular").recommend())


def test_the_command_writes_the_lists_of_one_machine_as_parquet_parts(cluster, run, tmp_path):
    get_fitted_model("auto").save("model")
    assert run("recommend", "model", "--cluster", cluster, "--out", "lists")[0] == 0
    assert len(list((tmp_path / "lists").iterdir())) == 4
    assert_frame_equal(pl.read_parquet("lists"), get_fitted_model("auto").recommend(), check_exact=True)
    assert "exists already" in run("recommend", "model", "--cluster", cluster, "--out", "lists")[2]


def test_killing_a_worker_mid_job_loses_and_repeats_no_output(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("kinrec.api.queries.batches.BATCH_ROWS", 200)
    lists, marker = get_fitted_model("ials").stream(), tmp_path / "killed"
    compute_frame = lists.compute_frame

    def build_frame_or_die_once(shard):
        rows = compute_frame(shard)
        if shard.start > 30 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    lists.compute_frame = build_frame_or_die_once
    lists.distribute_batches(cluster, None)
    lists.write(tmp_path / "lists")
    assert marker.exists()
    assert_frame_equal(pl.read_parquet(tmp_path / "lists"), get_fitted_model("ials").recommend(), check_exact=True)


def test_compare_and_tune_distribute_their_runs(cluster, tmp_path):
    models = ["popular", "knn", "bpr dim=4 max_epochs=5"]
    distributed = kinrec.compare(create_split(), models, threads=1, folder=tmp_path, cluster=cluster)
    assert_frame_equal(distributed.metrics, kinrec.compare(create_split(), models, threads=1).metrics, check_exact=True)
    assert len(list(tmp_path.glob("runs/*.parquet"))) == 3
    trials = [
        kinrec.tune(create_split(), "knn", trials=4, threads=1, cluster=address).record["trials"]
        for address in (cluster, None)
    ]
    assert trials[0] == trials[1]  # The first few are drawn at random.


def test_cluster_errors_propagate_as_kinrec_error(cluster):
    with pytest.raises(kinrec.KinrecError, match=r"^bpr .*: Training diverged"):
        kinrec.compare(create_split(), ["bpr learning_rate=1e30"], cluster=cluster)
    with pytest.raises(kinrec.KinrecError, match="No node of the cluster has 1 CPU threads and a GPU"):
        kinrec.fit(create_split().dataset, "daso", device="cuda", cluster=cluster)


@pytest.mark.parametrize("name", ["daso", pytest.param("cal", marks=pytest.mark.slow)])
def test_data_parallel_training_is_as_accurate(cluster, name):
    warm_start = {"ials.alpha": 5, "ials.regularization": 10, "ials.link_weight": 0.3}
    settings = {"dim": 16, "threads": 1, "device": "cpu", "epochs": 6, "batch_size": 256, "candidates": 0, **warm_start}
    settings["validation_curve"] = False
    # On so little data, the noise of dropout alone is more than 2%. The blend with iALS would double the dimension.
    settings |= {"dropout": 0, "joint_share": 0} if name == "cal" else {}
    distributed, local = (
        kinrec.fit(create_split().dataset, name, cluster=address, **settings) for address in (cluster, None)
    )
    untrained = kinrec.fit(create_split().dataset, name, **settings | {"epochs": 0})
    assert compute_ndcg(distributed) == pytest.approx(compute_ndcg(local), rel=0.02)
    embeddings = [model.vectors("books").users["vector"].to_numpy() for model in (distributed, local, untrained)]
    assert 0 < abs(embeddings[0] - embeddings[1]).mean() < abs(embeddings[0] - embeddings[2]).mean()


@pytest.mark.parametrize("address", ["closed", "nonsense", "127.0.0.1:99999", ""])
def test_an_unreachable_cluster_is_a_kinrec_error(address, run, tmp_path):
    generate_purchases("book").write_csv("books.csv")
    address = f"127.0.0.1:{find_free_port()}" if address == "closed" else address
    status, _, stderr = run("fit", "books.csv", "--cluster", address, "--out", "model")
    assert (status, "Cannot reach the cluster" in stderr, (tmp_path / "model").exists()) == (2, True, False)


def test_a_port_that_does_not_answer_is_a_kinrec_error(monkeypatch):
    monkeypatch.setattr(connection, "PROBE_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent_server, pytest.raises(kinrec.KinrecError, match="timed out"):
        get_fitted_model("ials").recommend(cluster=f"127.0.0.1:{silent_server.getsockname()[1]}")


LOCAL_CLUSTER_SCRIPT = """
import json, psutil
from kinrec.training.cluster import connect_workers

with connect_workers("local", 1) as workers:
    assert list(workers.map(abs, [-1, -2])) == [1, 2]
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    print(json.dumps([connection.laddr.ip for connection in connections if connection.status == "LISTEN"]))
"""


def test_a_local_cluster_listens_on_loopback_only(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(tmp_path)
    }
    result = subprocess.run(
        [sys.executable, "-c", LOCAL_CLUSTER_SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    assert {address.removeprefix("::ffff:") for address in json.loads(result.stdout.splitlines()[-1])} == {"127.0.0.1"}
