"""FSDP2, tensor parallelism and distributed checkpoints, in real process groups. support/ranks.py has the checks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_ranks_agree_with_one_process(tmp_path, device, ranks):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""

    def run(rank):
        command = [sys.executable, "-m", "support.ranks", tmp_path, str(rank), str(ranks), device]
        return subprocess.run(
            command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300
        )

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(run, range(ranks)))
    assert not any(done.returncode for done in results), "\n".join(
        done.stdout + done.stderr[-3000:] for done in results
    )
    assert [done.stdout.count("passed") for done in results] == [24] * ranks
