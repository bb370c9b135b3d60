import gc
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import _grpokern


class Target(NamedTuple):
    name: str
    device: torch.device
    dtype: torch.dtype


CPU = ["cpu-fp32", "cpu-bf16", "cpu-portable-fp32"]
CUDA = ["cuda-bf16", "cuda-fp16", "cuda-portable-bf16", "cuda-portable-fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave millions of objects, which every full garbage collection would otherwise walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


def select(name, monkeypatch):
    device, *_, dtype = name.split("-")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("GPU test skipped: there is no CUDA device")
    if device == "cuda" and "cuda" not in _grpokern.backends():
        pytest.skip("GPU test skipped: grpokern was built without CUDA")
    monkeypatch.setenv("GRPOKERN_PORTABLE", "1" if "portable" in name else "0")
    return Target(name, torch.device(device), DTYPES[dtype])


@pytest.fixture(params=CPU + CUDA)
def target(request, monkeypatch):
    """Every back end, path and dtype."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=CUDA)
def gpu(request, monkeypatch):
    return select(request.param, monkeypatch)


@pytest.fixture(params=["cpu-fp32", "cuda-bf16"])
def backend(request, monkeypatch):
    """Each back end once, for what depends on neither path nor dtype."""
    return select(request.param, monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gsm8k():
    folder = Path(__file__).parents[2] / "shared" / "data" / "gsm8k"
    if not folder.is_dir():
        pytest.skip("GSM8K is not in ../shared/data/gsm8k")
    return folder


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """The folder of a tiny model and its tokenizer, for training runs."""
    from runs import save_start

    return save_start(tmp_path_factory.mktemp("start"))


@pytest.fixture
def config(start, tmp_path, monkeypatch):
    """A run of two small steps. It draws no plot, which would take most of its time."""
    from runs import small_config

    monkeypatch.setattr("grpokern.training._run.folder.Run._plot", lambda _: None)
    return small_config(start, tmp_path / "run")
