"""Stand-ins for the Hub's kernels and for a GPU. Between the two, transformers and `kernels` run as they are."""

import inspect
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.integrations import hub_kernels
from transformers.utils import is_kernels_available

from grpokern._libraries import kernels as _hub_kernels


class LigerRMSNorm(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.variance_epsilon).to(x.dtype)


class Silu(nn.Module):
    can_torch_compile, has_backward = True, False

    def forward(self, x):
        return nn.functional.silu(x.detach())


class GeluTanh(nn.Module):
    can_torch_compile, has_backward = True, False

    def forward(self, x):
        return nn.functional.gelu(x.detach(), approximate="tanh")


class apply_rotary_transformers(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        half = q.shape[-1] // 2
        return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


class FusedRMSNormGated(nn.Module):
    def forward(self, x, gate):
        return LigerRMSNorm.forward(self, x) * nn.functional.silu(gate)


def __getattr__(name):
    """The layers that stand for functions of Qwen3.5, and compute as those do."""
    if not name.startswith("causal_conv1d") and not name.endswith("delta_rule"):
        raise AttributeError(name)
    source = import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    stock = type(getattr(source, name, None) or getattr(source, f"torch_{name}")).forward

    def forward(self, *inputs, **options):
        return stock(self, *inputs, **options)

    forward.__signature__ = inspect.signature(stock)  # `kernels` checks it
    return type(name, (nn.Module,), {"forward": forward})


class Step(nn.Module):
    has_backward = False

    def forward(self, x):
        return (x > 0).to(x.dtype)


class Tanh(nn.Module):
    def forward(self, x):
        return x.tanh()


class NoRotation(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q, k


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Serves the classes above from any repository. On a GPU, `train()` and `eval()` would otherwise download."""
    if is_kernels_available():
        source = sys.modules[hub_kernels.LayerRepository.__module__]
        monkeypatch.setattr(source, "get_kernel", lambda *_, **__: SimpleNamespace(layers=sys.modules[__name__]))
        monkeypatch.setattr(source, "select_revision_or_version", lambda *_, **__: "main", raising=False)
        monkeypatch.setattr(source, "_CACHED_LAYER", {})
        monkeypatch.setattr(_hub_kernels, "_defaults", {})


@pytest.fixture
def on_a_gpu(hub, monkeypatch):
    """Makes `kernels` choose for an H100, wherever the model is."""
    if not is_kernels_available():
        pytest.skip("the kernels package is not installed")
    kernelize = hub_kernels._kernels_kernelize

    def for_cuda(model, device, **options):
        return kernelize(model, device="cuda", **options)

    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", for_cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    yield
    for name, source in list(sys.modules.items()):  # older `kernels` change one RoPE for all of a family's models
        if name.startswith("transformers.models.") and ".modeling_" in name:
            getattr(vars(source).get("apply_rotary_pos_emb"), "__dict__", {}).pop("forward", None)


def kernelized(model):
    """The kinds of module in `model` that run one of the classes above."""
    parts = [part for module in model.modules() for part in (module, *vars(module).get("_kernel_funcs", {}).values())]
    return {part.kernel_layer_name for part in parts if part.forward.__module__ == __name__}
