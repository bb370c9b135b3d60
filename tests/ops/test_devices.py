"""GPUs that we can't use, memory that a GPU shares, and copies to one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import _grpokern
import grpokern
from chat_model import save_chat_model
from grpokern._base import device as _device
from grpokern._cli import main
from grpokern._models import loading

GIB = 1 << 30


@pytest.fixture
def t4(monkeypatch):
    describe = _grpokern.describe

    def refuse(backend, *args):
        if backend == "cuda":
            raise grpokern.UnsupportedError("cuda:0 is sm_75, and grpokern needs sm_80 or newer")
        return describe(backend, *args)

    monkeypatch.setattr(_grpokern, "backends", lambda: ("cpu", "cuda"))
    monkeypatch.setattr(_grpokern, "describe", refuse)
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, current_device=lambda: 0)
    monkeypatch.setattr(loading, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))


@pytest.mark.parametrize("command", ["generate hi", "train --data arithmetic", "eval --data arithmetic", "profile"])
def test_an_old_gpu_is_refused_before_the_model_loads(t4, command, start, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "AutoModelForCausalLM", None)
    assert main([*command.split(), "--model", start]) == 1
    assert "is sm_75, and grpokern needs sm_80 or newer. To use the CPU, pass --device cpu" in capsys.readouterr().err


def test_generate_takes_a_device(t4, tmp_path, capsys):
    command = ["generate", "hi", "--model", save_chat_model(tmp_path), "--max-new-tokens", "2", "--device"]
    assert main([*command, "cpu"]) == 0
    assert [main([*command, "gpu"]), main([*command, "cuda:1"])] == [1, 1]
    errors = capsys.readouterr().err
    assert "must be cpu, cuda or cuda:N, not 'gpu'" in errors and "torch sees 1 GPUs" in errors


def test_info_names_an_old_gpu(t4, capsys):
    assert main(["info"]) == 0
    assert "cuda:0: not usable: cuda:0 is sm_75" in capsys.readouterr().out


def test_info_launches_a_kernel(gpu, monkeypatch, capsys):
    main(["info"])
    assert "cuda:0: usable: " in capsys.readouterr().out
    monkeypatch.setattr(_grpokern, "logprob_forward", lambda *_: None)
    main(["info"])
    assert "cuda:0: not usable: a kernel ran and gave a wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(("shared", "fraction", "expected"), [(False, 1.0, 5), (True, 1.0, 103), (True, 0.5, 63)])
def test_shared_memory_counts_the_file_cache_as_free(monkeypatch, shared, fraction, expected):
    stats = {"reserved_bytes": {"all": {"current": 4 * GIB}}, "allocated_bytes": {"all": {"current": GIB}}}
    properties = SimpleNamespace(is_integrated=shared, total_memory=128 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * GIB, 128 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: stats)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    assert _device.available_bytes(torch.device("cuda", 0)) == expected * GIB


def test_uploads_that_wait_behind_other_work_keep_their_bytes(gpu):
    """Each step's tables are freed when it is made, and there are more of them than staging slots."""
    cache = grpokern.KVCache(1, 1, 64, 4096, dtype=gpu.dtype, device=gpu.device)
    values = torch.randn(200, 1, 1, 64, device=gpu.device).to(gpu.dtype)
    sequences = [cache.add() for _ in values]
    torch.cuda._sleep(200_000_000)
    steps = [cache.step([sequence], q_heads=1) for sequence in sequences]
    for step, v in zip(steps, values, strict=True):
        grpokern.ops.decode_attention(v, v, v, step, 0)
    assert torch.equal(torch.cat([cache.read(sequence)[1] for sequence in sequences]), values)


def test_a_step_cannot_be_planned_inside_a_graph(gpu):
    cache = grpokern.KVCache(1, 1, 64, 64, dtype=gpu.dtype, device=gpu.device)
    sequence = cache.add()
    with pytest.raises(ValueError, match="a CUDA graph can't capture it"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        cache.step([sequence], q_heads=1)


ATTEND = """
import torch, grpokern
ones = torch.ones(8, 1, 64, dtype=torch.bfloat16).cuda()
print(grpokern.ops.dualkv_attention(ones, ones, ones, grpokern.ops.Layout([8], [-1])).cpu().sum().item())
"""


def test_a_hopper_kernel_built_for_another_chip_traps(gpu):
    if torch.cuda.get_device_capability() != (9, 0) or gpu.dtype != torch.bfloat16:
        pytest.skip("GPU test skipped: it needs a Hopper GPU, and runs in bfloat16")
    environment = os.environ | {"CUDA_FORCE_PTX_JIT": "1"}  # the PTX is sm_80's
    result = subprocess.run([sys.executable, "-c", ATTEND], env=environment, capture_output=True, text=True)
    if "portable" in gpu.name:
        assert result.stdout == "512.0\n", result.stderr
    else:
        assert not result.stdout and "launch failure" in result.stderr, result.stderr
