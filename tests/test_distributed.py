"""Two ranks of a real process group, on loopback."""

import os
import subprocess
import sys

import pytest

RANK_SCRIPT = """
import os, sys, time
from datetime import timedelta
import torch
from kinrec.training import distributed
from kinrec.utils.errors import KinrecError

rank, store = int(sys.argv[1]), torch.distributed.FileStore(sys.argv[2], 2)
store.set(f"started {rank}", "")
store.wait(["started 0", "started 1"])
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=2))

def compute_slowly():
    time.sleep(2.5)
    return "result"

def raise_error():
    raise KinrecError("error")

with distributed.join_process_group():
    print(distributed.run_on_rank_zero(compute_slowly))
    try:
        distributed.run_on_rank_zero(raise_error)
    except KinrecError as error:
        print(error, flush=True)
    try:
        distributed.run_on_rank_zero(lambda: os._exit(0))
    except RuntimeError:
        print("disconnected")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The loopback interface is named as on Linux.")
def test_a_rank_outwaits_the_group_timeout_for_rank_zero_but_not_its_exit(tmp_path):
    command, environment = [sys.executable, "-c", RANK_SCRIPT], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path / "store"], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0].split() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [["result", "error"], ["result", "error", "disconnected"]]
