"""Text on the classes that also take images."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import grpokern
from grpokern import UnsupportedError, grpo
from grpokern._cli import main
from grpokern._perf import tune
from models import assert_follows, joined, random_prompts
from multimodal import IMAGE, KINDS, multimodal_model, processor, save_multimodal
from passes import layer_calls, layers_on_the_pass
from runs import low_token, small_config
from test_score import assert_matches_stock, ragged
from trainers import (
    assert_same_gradients,
    datasets,
    make_trainer,
    peft,
    prompts_per_update,
    recorded_rollouts,
    replay,
    train,
)

ROWS = [{"prompt": [{"role": "user", "content": f"<{index}> <7>"}]} for index in range(3, 19)]
PICTURE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "<5>"}]}]

every_kind = pytest.mark.parametrize("kind", KINDS)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


@every_kind
def test_rollouts_over_turns(kind, backend):
    model = multimodal_model(kind, backend)
    with grpokern.Engine(model) as engine:
        first = engine.generate(random_prompts(3, 40), n=2, max_new_tokens=20)
        chats = [[*p, *c, 5] for p, c in zip(first.prompt_ids, first.completion_ids, strict=True)]
        assert_follows(model, joined([first, engine.generate(chats, max_new_tokens=4)]))


@every_kind
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_gradients(kind, lora):
    model = (with_lora(multimodal_model(kind)) if lora else multimodal_model(kind)).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= "language_model" in name or "lm_head" in name
    with layer_calls() as calls:
        assert_matches_stock(model, ragged())
    assert calls["backward"] == layers_on_the_pass(model)


@every_kind
def test_patched_generate_takes_a_processors_text_and_names_its_images(kind):
    model, ids = multimodal_model(kind), torch.tensor([[1, 1, 5], [6, 7, 8]])
    types = {"gemma3": ["token_type_ids"], "mistral3": []}.get(kind, ["mm_token_type_ids"])
    call = {"attention_mask": (ids > 1).long(), "max_new_tokens": 6} | dict.fromkeys(types, ids * 0)
    expected = model.generate(ids, **call)
    assert grpokern.patch(model, strict=True).generate(ids, **call).equal(expected)
    with pytest.raises(UnsupportedError, match=r"text only, and was given images \(pixel_values\)"):
        model.generate(ids, pixel_values=torch.zeros(1, 3, 8, 8), **call)
    for name in types:
        with pytest.raises(UnsupportedError, match=name):
            model.generate(ids, **call | {name: ids * 0 + 1})


def test_a_patched_model_still_sees_images():
    model = multimodal_model("gemma3")
    inputs = processor()(images=Image.new("RGB", (8, 8), "red"), text="<208> <5>", return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=6)
    with pytest.warns(UserWarning, match="using stock generate.*was given images"):
        assert grpokern.patch(model).generate(**inputs, max_new_tokens=6).equal(expected)


@pytest.mark.parametrize(
    ("kind", "lora"), [("gemma3", False), ("qwen3_5", True), ("mistral3", True), ("gemma4", False)]
)
def test_a_patched_trainer_has_stocks_gradients(tmp_path, kind, lora):
    def trainer():
        given = {"model": multimodal_model(kind), "tokenizer": processor() if kind == "gemma3" else None}
        data = datasets.Dataset.from_list(ROWS) if kind == "gemma3" else None
        return make_trainer(tmp_path, **given, data=data, lora=lora, max_steps=1, beta=0.1)

    with recorded_rollouts() as rollouts:
        ours = train(grpokern.patch(trainer(), strict=True))
    assert len(rollouts) == 1 and prompts_per_update(ours) == [1] * 4
    assert_same_gradients(ours, train(replay(trainer(), rollouts)))


def test_a_patched_trainer_still_sees_images(tmp_path):
    def trainer():
        data = datasets.Dataset.from_list([row | {"image": Image.new("RGB", (8, 8), "red")} for row in ROWS])
        settings = {"max_steps": 1, "beta": 0.1, "generation_kwargs": {"suppress_tokens": [208, 209, IMAGE]}}
        return make_trainer(tmp_path, model=multimodal_model("gemma3"), tokenizer=processor(), data=data, **settings)

    with pytest.warns(UserWarning, match="grpokern") as caught, recorded_rollouts() as rollouts:
        ours = train(grpokern.patch(trainer()))
    assert not rollouts and any("the log-prob passes stay stock" in str(warning.message) for warning in caught)
    assert_same_gradients(ours, train(trainer()))


@pytest.mark.filterwarnings("error:the model runs on transformers")
@pytest.mark.parametrize(
    ("kind", "rank"), [("qwen3_5", 0), ("qwen3_5", 2), ("gemma3", 0), ("mistral3", 2), ("gemma4", 2)]
)
def test_a_saved_model_keeps_its_vision_weights_and_processor(tmp_path, kind, rank):
    start, run = save_multimodal(kind, tmp_path / "start"), tmp_path / "run"
    grpo.train(
        replace(small_config(start, run), lora_rank=rank, weight_decay=0.1, kl_coef=0.1, reward_truncated=True),
        low_token,
        ROWS,
    )
    before, after = (AutoModelForImageTextToText.from_pretrained(path).state_dict() for path in (start, run / "model"))
    changed = {name for name, weight in before.items() if not weight.equal(after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert len({(path / "preprocessor_config.json").read_text() for path in (tmp_path / "start", run / "model")}) == 1
    greedy = {"max_new_tokens": 4, "temperature": 0, "eos_token_id": []}
    for_model, *for_adapter = (
        grpokern.generate(run / name, [[5]], **greedy) for name in ("model", "adapter")[: 1 + bool(rank)]
    )
    assert all(out.logprobs.allclose(for_model.logprobs, atol=1e-4) for out in for_adapter)


def test_an_adapter_of_the_text_class_is_not_lost(tmp_path):
    model = with_lora(AutoModelForCausalLM.from_pretrained(save_multimodal("qwen3_5", tmp_path / "start")))
    model.save_pretrained(tmp_path / "adapter")
    assert_follows(model, grpokern.generate(tmp_path / "adapter", [[5, 6]], max_new_tokens=4))


def test_images_in_prompts_and_data_are_refused(tmp_path):
    config = small_config(save_multimodal("gemma3", tmp_path / "start"), tmp_path / "run")
    with pytest.raises(ValueError, match=r"prompts\[0\] has a part of type 'image' in message 0"):
        grpokern.generate(config.model, PICTURE)
    for row, message in ({"prompt": PICTURE}, "type 'image'"), (ROWS[0] | {"images": ["a.png"]}, "column 'images'"):
        with pytest.raises(ValueError, match=f"{message}.*only text is supported"):
            grpo.train(config, low_token, [*(row | {"images": []} for row in ROWS), row])
    assert not (tmp_path / "run").exists()


def test_eval_refuses_images_for_a_model_that_it_loads_without_its_tower(tmp_path, capsys):
    start, data = save_multimodal("qwen3_5", tmp_path / "start"), tmp_path / "data.jsonl"
    data.write_text(json.dumps(ROWS[0] | {"answer": "1", "image": "a.png"}))
    assert main(["eval", "--model", start, "--data", str(data), "--device", "cpu"]) != 0
    assert "column 'image'" in capsys.readouterr().err


def test_a_run_says_so_if_it_finds_no_processor_to_save(tmp_path):
    start = save_multimodal("gemma3", tmp_path / "start")
    (tmp_path / "start" / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match="lacks the settings of a processor"):
        grpo.train(replace(small_config(start, tmp_path / "run"), steps=1), low_token, ROWS)


@every_kind
def test_the_profiler_and_the_tuner(kind, tmp_path):
    multimodal_model(kind).config.save_pretrained(tmp_path)
    sizes = ["--prompts-per-step", "2", "--group-size", "2", "--max-new-tokens", "24", "--json", f"{tmp_path}/p.json"]
    assert main(["profile", "--model", str(tmp_path), "--random-weights", "--device", "cpu", *sizes]) == 0
    assert json.loads((tmp_path / "p.json").read_text())["update"]["why_no_ops"] is None
    weights, layers = tune.random_weights(AutoConfig.from_pretrained(tmp_path), torch.float32, torch.device("cpu"))
    assert len(weights.layers) == (4 if kind == "gemma4" else layers)
