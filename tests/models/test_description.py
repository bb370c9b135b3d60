"""Each layer's own values, and what Granite adds. The tests that take a `family` cover the rest."""

import pytest
import torch
from transformers import AutoConfig

import grpokern
from grpokern import UnsupportedError
from grpokern._models import families
from grpokern._models.update import pass_bytes
from grpokern._perf import tune
from models import FAMILIES, assert_follows, random_prompts, tiny_model
from passes import layer_calls
from test_score import assert_matches_stock, ragged


def rollout(model, **options):
    return grpokern.generate(model, random_prompts(1, 19, 40), n=3, max_new_tokens=24, seed=0, **options)


def test_every_family_has_a_row_in_the_tests():
    assert sorted(FAMILIES) == sorted(families.FAMILIES)


def uneven(target):
    """No two blocks agree on an epsilon or a width, and the residual's scale changes twice."""
    model = tiny_model("granite", target, num_hidden_layers=5)
    for index, layer in enumerate(model.model.layers):
        donor = tiny_model("granite", target, intermediate_size=64 + 40 * index)
        layer.mlp = donor.model.layers[0].mlp
        layer.residual_multiplier = (0.4, 1.0, 1.0, 0.25, 0.25)[index]
        layer.self_attn.scaling *= 1 + index / 4
        layer.input_layernorm.variance_epsilon = 0.5 * index
        layer.post_attention_layernorm.variance_epsilon = 2.0 - 0.3 * index
    model.model.norm.variance_epsilon = 3.0
    return model


def test_each_layer_has_its_own_values(target):
    model = uneven(target)
    assert_follows(model, rollout(model))


def test_score_follows_each_layers_values():
    with layer_calls() as calls:
        assert_matches_stock(uneven(None), ragged())
    assert calls["backward"] == 5


def test_layers_with_other_heads_are_refused():
    model = tiny_model("llama")
    model.model.layers[1].self_attn = tiny_model("llama", num_key_value_heads=3).model.layers[1].self_attn
    with pytest.raises(UnsupportedError, match="layer 1's heads are not those of the layers before it"):
        rollout(model)
    assert_matches_stock(model, ragged())


@pytest.mark.parametrize("family", ["mistral", "granitemoehybrid"])
def test_a_layer_of_another_layout_is_refused(family):
    model = tiny_model(family)
    model.model.layers[1].self_attn = torch.nn.Identity()
    with pytest.raises(UnsupportedError, match="not laid out as"):
        rollout(model)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_logits_scale_counts_at_any_temperature(target, temperature):
    model = tiny_model("granite", target, logits_scaling=6.0)
    assert_follows(model, rollout(model, temperature=temperature, repetition_penalty=1.3), temperature or 1.0)


def test_truncation_sees_scaled_logits(backend):
    model, prompt = tiny_model("granite", backend, logits_scaling=0.5), [[3, 4, 5]]
    with torch.no_grad():
        chances = model(torch.tensor(prompt, device=model.device)).logits[0, -1].float().softmax(0)
    drawn = {ids[0] for ids in grpokern.generate(model, prompt, n=2000, max_new_tokens=1, min_p=0.05).completion_ids}
    ratios = (chances / chances.max()).tolist()
    assert {token for token, ratio in enumerate(ratios) if ratio > 0.06} <= drawn
    assert len(drawn) > 1 and all(ratios[token] > 0.04 for token in drawn)


def test_a_granite_without_rope(backend):
    model = tiny_model("granitemoehybrid", backend, position_embedding_type="nope")
    assert model.model.rotary_emb is None
    assert_follows(model, rollout(model))
    assert_matches_stock(tiny_model("granitemoehybrid", position_embedding_type="nope"), ragged())


def test_an_adapter_on_a_matrix_that_holds_two(backend):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("granitemoehybrid", backend), settings).eval()
    assert_follows(model, rollout(model))
    assert_matches_stock(peft.get_peft_model(tiny_model("granitemoehybrid"), settings).eval(), ragged())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layer_types": ["attention", "mamba"], "mamba_d_state": 8}, "has Mamba layers"),
        ({"num_local_experts": 2}, "has experts"),
        ({"logits_scaling": -1.0}, "logits_scaling is -1.0"),
    ],
)
def test_what_the_description_cannot_express_is_named(settings, words):
    model = tiny_model("granitemoehybrid", **settings)
    for call in rollout, lambda model: grpokern.score(model, *ragged()):
        with pytest.raises(UnsupportedError, match=words):
            call(model)


def test_the_memory_estimate_adds_up_the_layers():
    mlps = sum(64 + 40 * index for index in range(5)) + 64 + 40 * 4  # backward holds the widest again
    assert pass_bytes(uneven(None))[1] == 6 * (8 * 96 + 4 * 6 * 16) + 6 * mlps


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tuner_runs_any_family(family, tmp_path):
    tiny_model(family).config.save_pretrained(tmp_path)
    weights, layers = tune.random_weights(AutoConfig.from_pretrained(tmp_path), torch.float32, torch.device("cpu"))
    assert len(weights.layers) == layers - 2 * (family == "gemma4_text"), "all but those that borrow keys"
    assert tune.step_ms(weights, {}, 2) > 0
