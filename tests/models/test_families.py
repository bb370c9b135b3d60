"""What is special about the families, across forks, turns and preemption."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import grpokern
from grpokern import UnsupportedError
from models import assert_follows, hf_logprobs, joined, page_bytes, random_prompts, state_pages, tiny_model
from passes import layer_calls, layers_on_the_pass
from test_score import assert_matches_stock, assert_same_gradients, gradients, ours, stock
from trees import random_tree

SPECIAL = ["ministral", "gemma3_text", "phi3", "qwen3_5_text", "gemma4_text"]


@pytest.mark.parametrize("family", SPECIAL)
def test_turns_that_fork(backend, family):
    model, (system, *questions) = tiny_model(family, backend), random_prompts(53, 1, 30, 11)
    prompts, turns = [system + question for question in questions], []
    with grpokern.Engine(model) as engine:
        for n in 2, 1, 2:
            turns.append(out := engine.generate(prompts, n=n, max_new_tokens=27))
            rows = zip(out.prompt_ids, out.completion_ids, random_prompts(*range(len(out))), strict=True)
            prompts = [prompt + completion + reply for prompt, completion, reply in rows]
    assert turns[-1].stats.prefill_tokens < 6 * (16 + 6)
    assert_follows(model, joined(turns))


@pytest.mark.parametrize("family", SPECIAL)
def test_preemption(backend, family):
    model = tiny_model(family, backend)
    out = grpokern.generate(
        model,
        random_prompts(40, 33),
        n=3,
        max_new_tokens=70,
        kv_cache_bytes=(16 + 3 * state_pages(model)) * page_bytes(model),
    )
    assert out.stats.preemptions > 0
    assert_follows(model, out)


def test_preemption_with_a_mixer_whose_width_is_no_multiple_of_8(backend):
    model = tiny_model("qwen3_5_text", backend, linear_num_value_heads=2, num_attention_heads=1, num_key_value_heads=1)
    room = (12 + 3 * state_pages(model)) * page_bytes(model)
    out = grpokern.generate(model, random_prompts(18), n=3, max_new_tokens=90, kv_cache_bytes=room)
    assert out.stats.preemptions > 0
    assert_follows(model, out)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": None},
        {"attention_k_eq_v": False, "num_attention_heads": 8, "num_key_value_heads": 1},
    ],
    ids=["large", "small"],
)
def test_the_other_forms_of_gemma_4(backend, settings):
    model = tiny_model("gemma4_text", backend, **settings)
    assert_follows(model, grpokern.generate(model, random_prompts(300, 7), n=5, max_new_tokens=40))


def test_gemma_4_with_adapters_on_every_projection(backend):
    lora = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model("gemma4_text", backend), lora)
    assert_follows(model, grpokern.generate(model, random_prompts(3, 20), n=2, max_new_tokens=9), dtype=backend.dtype)


def test_an_engine_sees_a_layers_scale_change():
    model, prompts = tiny_model("gemma4_text"), random_prompts(40)
    with grpokern.Engine(model) as engine:
        engine.generate(prompts, max_new_tokens=2)
        model.model.layers[0].layer_scalar.data *= -2
        assert_follows(model, engine.generate(prompts, max_new_tokens=4))


def test_gemma_4_with_experts_is_refused():
    model = tiny_model("gemma4_text", enable_moe_block=True, num_experts=2, top_k_experts=1, moe_intermediate_size=8)
    with pytest.raises(UnsupportedError, match="this Gemma 4 has experts"):
        grpokern.generate(model, [[1]])


@pytest.mark.parametrize("trained", ["all", "not the head", "an adapter on the head"])
def test_a_soft_cap(trained):
    model = tiny_model("gemma3_text", final_logit_softcapping=2.0)
    model.lm_head.requires_grad_(trained == "all")
    if "adapter" in trained:
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["lm_head", "q_proj"], init_lora_weights=False))
    out = grpokern.generate(model, random_prompts(3, 20), n=2, max_new_tokens=9, temperature=0.7)
    assert_follows(model, out, 0.7)
    rows = out.prompt_ids, out.completion_ids, 0.7
    assert_matches_stock(model, rows[:2], 0.7)
    # With no entropy in the loss, a frozen head finds its gradient in forward.
    assert_same_gradients(*(gradients(model, method(model, *rows)[0].sum()) for method in (ours, stock)))


def test_code_after_a_soft_cap_is_refused():
    model = tiny_model("gemma3_text", final_logit_softcapping=2.0)
    model.register_forward_hook(lambda _, __, out: type(out)(logits=1.1 * out.logits))
    with pytest.raises(UnsupportedError, match="changes the logits"):
        grpokern.score(model, [[1]], [[2]])


def with_long_rope(switch):
    factors = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch} | factors
    return tiny_model("llama", rope_parameters=rope)


def test_long_rope_takes_the_table_that_holds_for_the_request():
    model = with_long_rope(24)
    for lengths in (3, 17), (25, 40), (17,):  # the stock pass in between leaves its own table on the model
        out = grpokern.generate(model, random_prompts(*lengths), n=2, max_new_tokens=8)
        scores = grpokern.score(model, out.prompt_ids, out.completion_ids)
        assert_follows(model, out)
        assert (
            scores.logprobs[scores.mask] - hf_logprobs(model, out.prompt_ids, out.completion_ids)
        ).abs().max() < 1e-4


def test_long_rope_is_refused_across_its_switch():
    model = with_long_rope(24)
    short, long = random_prompts(18, 25)
    with pytest.raises(UnsupportedError, match="LongRoPE changes its table past 24 tokens"):
        grpokern.generate(model, [short], max_new_tokens=8)
    with pytest.raises(UnsupportedError, match="LongRoPE"):
        grpokern.score(model, [short, long], [[1], [2]])
    with grpokern.Engine(model) as engine, pytest.raises(UnsupportedError, match="LongRoPE"):
        engine.generate([long], max_new_tokens=8)


def test_a_shared_prefix_gives_its_state_to_every_prompt_and_sample(backend):
    model, (system, *questions) = tiny_model("qwen3_5_text", backend), random_prompts(48, 1, 9, 30)
    prompts = [system + question for question in questions]
    out = grpokern.generate(model, [*prompts, prompts[2][:70], [5]], n=3, max_new_tokens=5)
    assert out.stats.prefill_tokens == 48 + 0 + 8 + 29 + (69 - 64)
    assert_follows(model, out)


def test_with_no_room_for_a_snapshot_each_sample_computes_its_state(backend):
    model = tiny_model("qwen3_5_text", backend)
    pages = state_pages(model) + 3
    out = grpokern.generate(model, random_prompts(20), n=2, max_new_tokens=9, kv_cache_bytes=pages * page_bytes(model))
    assert out.stats.prefill_tokens == 2 * 19
    assert_follows(model, out)
    with pytest.raises(MemoryError, match="beside their recurrent state"):
        grpokern.generate(model, [[1]], max_new_tokens=9, kv_cache_bytes=state_pages(model) * page_bytes(model))


def test_a_long_conversation_keeps_few_states():
    model, turns = tiny_model("qwen3_5_text", linear_key_head_dim=48, linear_value_head_dim=48), 24
    (prompt,) = random_prompts(20)
    with grpokern.Engine(model) as engine:
        for _ in range(turns):
            out = engine.generate([prompt], max_new_tokens=17)
            prompt = prompt + out.completion_ids[0] + [1, 2, 3]
    assert out.stats.prefill_tokens < 16 + 3
    assert out.stats.kv_cache_bytes < turns * state_pages(model) * page_bytes(model)
    assert_follows(model, out)


@pytest.mark.parametrize("family", SPECIAL)
@pytest.mark.parametrize("on_modules", [False, True])
def test_gradients_on_a_tree(family, on_modules):
    model = tiny_model(family).train()
    model.gradient_checkpointing_enable()
    for layer in model.model.layers if on_modules else ():
        layer.mlp.register_forward_hook(lambda *_: None)
    with layer_calls() as calls:
        assert_matches_stock(model, random_tree(3, rows=8, stretch=30))
    assert calls["recomputing"] == (0 if on_modules else layers_on_the_pass(model))


def test_a_recurrent_layer_never_runs_its_own_code_on_packed_rows():
    model = tiny_model("qwen3_5_text")
    model.model.layers[2].linear_attn.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match=r"layers\.2\.linear_attn has a forward hook, so its recurrent layers"):
        grpokern.score(model, [[1]], [[2]])


def test_a_recurrent_layers_projections_may_have_adapters_and_biases(backend):
    model = tiny_model("qwen3_5_text", backend)
    strength = model.model.layers[0].linear_attn.in_proj_b
    strength.bias = torch.nn.Parameter(torch.ones_like(strength.weight[:, 0]))
    lora = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    assert_follows(lora, grpokern.generate(lora, random_prompts(3, 20), n=2, max_new_tokens=9), dtype=backend.dtype)
