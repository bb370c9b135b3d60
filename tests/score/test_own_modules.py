"""What the training pass leaves to the model's own modules, which must then give the model's own results."""

import sys
from functools import wraps

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from grpokern._models.decoder import describe
from grpokern._models.trained import Unfit, trained_layers
from models import tiny_model
from passes import layer_calls
from test_pass import assert_each_as_near_as_stock, checkpointed, with_lora
from test_score import assert_matches_stock, ours, ragged, stock


@pytest.mark.parametrize("hooked", range(3))
def test_one_layer_among_others(backend, hooked):
    model = checkpointed(tiny_model("qwen3", backend, num_hidden_layers=3))
    model.model.layers[hooked].mlp.register_forward_hook(lambda _, __, out: out / 2)
    with layer_calls() as calls:
        (assert_each_as_near_as_stock if backend.device.type == "cuda" else assert_matches_stock)(model, ragged())
    assert calls["forward"] == calls["recomputing"] == (4 if backend.device.type == "cuda" else 2)


def test_a_layer_gets_its_own_dtype_under_an_fp32_top():
    model, rows = tiny_model("llama").bfloat16(), ragged()
    model.model.norm.float(), model.lm_head.float()
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert (ours(model, *rows)[0] - stock(model, *rows)[0]).abs().mean() < 0.05


def scale_in_a_pre_hook(owner, layer):
    adapter = layer.mlp.up_proj
    owner.register_forward_pre_hook(lambda *_: adapter.set_scale("default", 3))
    owner.register_forward_hook(lambda *_: adapter.set_scale("default", 1))


def wrap_forward(owner, monkeypatch, name="forward", change=lambda out: 1.5 * out):
    inner = getattr(owner, name)
    monkeypatch.setattr(owner, name, wraps(inner, updated=())(lambda *args, **kwargs: change(inner(*args, **kwargs))))


def checkpoint_body(body, _):
    forward = body.forward
    body.forward = lambda **kwargs: checkpoint(forward, **kwargs, use_reentrant=False)


def learn_scale(body, _):
    adapter = body.layers[0].mlp.up_proj
    adapter.scaling["default"] = adapter.learned = nn.Parameter(torch.tensor(0.7))


def gather_in_hooks(body, _):
    """As ZeRO-3 does."""
    part = body.layers[0].mlp.up_proj.base_layer
    whole, part.weight.data = part.weight.data, torch.empty(0)
    part.register_forward_pre_hook(lambda *_: setattr(part.weight, "data", whole))


def replace_rope(body, monkeypatch):
    source = sys.modules[type(body).__module__]
    wrap_forward(source, monkeypatch, "apply_rotary_pos_emb", lambda both: (both[0], -both[1]))


# Each changes a Llama with LoRA, given its body. The number is of layers that stay on the pass.
CHANGES = {
    "another activation": (lambda body, _: setattr(body.layers[0].mlp, "act_fn", nn.GELU()), 1),
    "a wrapped activation": (lambda body, patch: wrap_forward(type(body.layers[0].mlp.act_fn), patch), 0),
    "a wrapped Identity": (lambda _, patch: wrap_forward(nn.Identity, patch), 0),
    "a hook on RoPE": (lambda body, _: body.rotary_emb.register_forward_hook(lambda *x: (x[2][0], -x[2][1])), 0),
    "another RoPE function": (replace_rope, 0),
    "a pre-hook on the body": (lambda body, _: scale_in_a_pre_hook(body, body.layers[0]), 0),
    "a pre-hook on a layer": (lambda body, _: scale_in_a_pre_hook(body.layers[1], body.layers[1]), 1),
    "a checkpoint by hooks": (lambda body, _: checkpoint_by_hooks(body.layers[0]), 1),
    "a checkpoint in the body": (checkpoint_body, 0),
    "a learned scale": (learn_scale, 1),
    "weights that come in hooks": (gather_in_hooks, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_that_the_pass_would_skip_or_upset(change, monkeypatch):
    model, (apply, on_the_pass) = with_lora(tiny_model("llama")), CHANGES[change]
    apply(model.get_base_model().model, monkeypatch)
    rows = ragged()
    with layer_calls() as calls, torch.no_grad():
        ours(model, *rows)
    assert calls["forward"] == on_the_pass
    assert_matches_stock(model, rows)


def test_a_checkpoint_around_the_body():
    model = tiny_model("llama")
    model.model = checkpoint_wrapper(model.model)
    assert_matches_stock(model, ragged(), stock_model=tiny_model("llama"))


def test_an_adapter_that_is_merged_and_disabled():
    model, rows = with_lora(tiny_model("llama")), ragged()
    model.merge_adapter()
    with model.disable_adapter():
        torch.testing.assert_close(ours(model, *rows), stock(tiny_model("llama"), *rows), atol=1e-3, rtol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_float16_need_autocast(autocast):
    model = with_lora(tiny_model("llama").half())
    layers = trained_layers(model, describe(model), model.device, autocast)
    assert [isinstance(layer, Unfit) for layer in layers] == [not autocast] * 2
