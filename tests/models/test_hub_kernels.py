"""Models that transformers gave Hub kernels, as it does by default on a GPU."""

import copy
import functools
import pickle
from types import MethodType
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels

import grpokern
from grpokern._rollout import core
from hub import hub, kernelized, on_a_gpu  # noqa: F401
from models import FAMILIES, assert_follows, random_prompts, tiny_model
from passes import layer_calls, layers_on_the_pass
from test_generate_errors import probe
from test_score import assert_matches_stock, ragged

pytestmark = pytest.mark.usefixtures("on_a_gpu")
KINDS = {"RMSNorm", "SiLU", "rotary_pos_emb"}
OTHER_KINDS = {"gemma3_text": {"GeluTanh", "rotary_pos_emb"}, "phi3": {"RMSNorm", "SiLU"}}
OTHER_KINDS["gemma4_text"] = {"GeluTanh"}
OTHER_KINDS["qwen3_5_text"] = {"SiLU", "RMSNormGated", "causal_conv1d_fn", "causal_conv1d_update"}
OTHER_KINDS["qwen3_5_text"] |= {"chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"}
OTHER_KINDS["qwen3_5_moe_text"] = OTHER_KINDS["qwen3_5_text"]
NO_BACKWARD = {"SiLU", "GeluTanh", "fused_recurrent_gated_delta_rule"}
OWN_MLPS = {"gemma4_text", "granitemoe", "qwen3_5_moe_text"}  # a module that runs with gradients loses such a kernel


@pytest.fixture
def load(tmp_path):
    def load(family="llama"):
        tiny_model(family).save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        if not model.use_kernels:  # before they became the default
            model = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
        assert kernelized(model) == OTHER_KINDS.get(family, KINDS)
        return model

    return load


@pytest.mark.parametrize("family", FAMILIES)
def test_rollouts_and_scores_in_either_mode(load, family):
    model, plain = load(family), tiny_model(family)
    for training in (False, True, False):
        kinds = kernelized(model.train(training))
        assert kinds == OTHER_KINDS.get(family, KINDS) - (NO_BACKWARD if training else set())
        assert_follows(plain, grpokern.generate(model, random_prompts(3, 20), n=2, max_new_tokens=5))
        with layer_calls() as calls:
            assert_matches_stock(model, ragged(), stock_model=plain)
        assert calls["backward"] == layers_on_the_pass(model)
        lost = NO_BACKWARD if family in OWN_MLPS else {"fused_recurrent_gated_delta_rule"}
        assert kernelized(model) == kinds - lost


def test_a_kernel_with_no_backward_does_not_cut_the_gradient_of_hfs_layers(load):
    model = load()
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        grpokern.score(model, *ragged())
    assert kernelized(model) == KINDS
    assert_matches_stock(model, ragged(), stock_model=tiny_model("llama"))
    assert kernelized(model) == KINDS - {"SiLU"}


def test_kernels_that_were_switched_off_or_could_not_be_loaded(load):
    model, expected = load(), probe(tiny_model("llama"))
    with hub_kernels.use_kernel_mapping({}, inherit_mapping=False):
        hub_kernels.kernelize(model)
    assert not kernelized(model) and probe(model) == expected


def test_copies_of_a_patched_model_run_on_the_engine(load):
    model, ids = load(), torch.tensor([[3, 4, 5]])
    expected = model.generate(ids, max_new_tokens=6)
    grpokern.patch(model, strict=True)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert kernelized(copies[0]) == KINDS
    model.lm_head.weight.data.neg_()
    with mock.patch.object(core, "run", wraps=core.run) as run:
        assert all(other.generate(ids, max_new_tokens=6).equal(expected) for other in copies)
    assert run.call_count == 2
    for other in copies:
        assert_matches_stock(other, ragged(), stock_model=tiny_model("llama"))


@pytest.mark.parametrize("remembered", [True, False], ids=["as it is", "if kernels kept no table"])
@pytest.mark.parametrize("part", ["input_layernorm", "mlp.act_fn", "rotary_pos_emb"])
def test_a_forward_put_over_a_kernel_is_refused_and_scored(load, part, remembered):
    model = load()
    if not remembered:
        if "_kernel_repo" not in vars(model.model.norm):
            pytest.skip("this release of kernels leaves no mark")
        hub_kernels.use_kernel_forward_from_hub.__globals__["_CACHED_LAYER"].clear()
    assert probe(model) == probe(tiny_model("llama"))
    layer = model.model.layers[1]
    rope = part == "rotary_pos_emb"
    module = next(iter(layer.self_attn._kernel_funcs.values())) if rope else layer.get_submodule(part)

    kernel = module.forward.__func__

    @functools.wraps(kernel)
    def forward(self, x, *others):
        return x.sin() if part == "mlp.act_fn" else kernel(self, x.sin(), *others)

    module.forward = MethodType(forward, module)
    with pytest.raises(grpokern.UnsupportedError, match=f"forward of .*{part}.* was replaced"):
        probe(model)
    assert_matches_stock(without_silu(model, module), ragged())


def without_silu(model, kept):
    """So that the model's own gradient is whole."""
    for layer in model.model.layers:
        if layer.mlp.act_fn is not kept:
            del layer.mlp.act_fn.forward
    return model


def mapped(kind, repository, name, version=1):
    model, repo = tiny_model("llama"), hub_kernels.LayerRepository(repository, layer_name=name, version=version)
    with hub_kernels.use_kernel_mapping({kind: {"cuda": repo}}, inherit_mapping=False):
        hub_kernels.kernelize(model, hub_kernels.Mode.INFERENCE)
    assert kernelized(model) == {kind}
    return model


@pytest.mark.parametrize(("kind", "name"), [("SiLU", "Tanh"), ("rotary_pos_emb", "NoRotation")])
def test_a_kernel_of_the_users_choice_is_refused_and_scored(kind, name):
    model = mapped(kind, "someone/kernels", name)
    with pytest.raises(grpokern.UnsupportedError, match=f"runs the kernel someone/kernels:{name}"):
        probe(model)
    assert_matches_stock(model, ragged())


def test_a_user_may_pin_another_version_of_transformers_choice():
    assert probe(mapped("RMSNorm", "kernels-community/liger-kernels", "LigerRMSNorm", 99)) == probe(tiny_model("llama"))


def test_a_users_kernel_with_no_backward_gives_no_gradient():
    with pytest.raises(grpokern.UnsupportedError, match="Step has no backward"):
        grpokern.score(mapped("SiLU", "someone/kernels", "Step"), *ragged())
