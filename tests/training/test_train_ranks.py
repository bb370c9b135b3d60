"""The loop under torchrun, on two CPU ranks. One launch makes all the runs of train_ranks.py."""

import os
import subprocess
import sys

import pytest
import torch

import train_ranks
from runs import assert_same_run, records


@pytest.fixture(scope="module")
def launched(start, tmp_path_factory):
    """The folder of the runs, and what each rank saved."""
    folder = tmp_path_factory.mktemp("train_ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*torchrun, train_ranks.__file__, start, folder], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-8000:]
    return folder, [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", train_ranks.CASES)
def test_two_ranks_make_the_run_of_one(launched, config, tmp_path, name):
    folder, (first, second) = launched
    torch.testing.assert_close(first[name], second[name], atol=0, rtol=0)
    gradients, _ = train_ranks.run_case(name, config.model, config.out)
    torch.testing.assert_close(first[name][0], gradients, atol=1e-4, rtol=1e-3)
    assert any(part.any() for step in gradients for part in step) == (name != "no mixed group")
    assert records(folder / name, "samples") == records(tmp_path / "run", "samples")
    for log in "metrics", "eval":
        expected = [pytest.approx(row, abs=1e-4, rel=1e-3) for row in records(tmp_path / "run", log)]
        assert records(folder / name, log) == expected


@pytest.mark.parametrize("name", ["uneven", "papers"])
def test_two_ranks_resume(launched, name):
    assert_same_run(launched[0] / f"{name} resumed", launched[0] / name)
    assert name != "papers" or all(row["sampling_rounds"] > 1 for row in records(launched[0] / name))


@pytest.mark.parametrize(
    ("name", "rank", "message"),
    [
        ("reward", 1, "ZeroDivisionError: division by zero"),
        ("update", 1, "RuntimeError: broken"),
        ("folder", 0, "FileExistsError: out "),
    ],
)
def test_an_error_on_one_rank_stops_both(launched, name, rank, message):
    results = launched[1]
    assert results[rank][name].startswith(message)
    assert results[1 - rank][name].startswith(f"ChildProcessError: rank {rank} failed with {message}")


def test_ranks_must_have_the_same_settings(launched):
    assert {result["settings"] for result in launched[1]} == {"ValueError: seed is 0 on rank 0 and 1 on rank 1"}
