"""Real weights. GRPOKERN_TEST_MODELS names other checkpoints to try, as hub ids or folders, with commas between."""

import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import grpokern
from models import assert_follows
from test_pass import with_lora
from test_score import assert_matches_stock

MODELS = os.environ.get("GRPOKERN_TEST_MODELS", "HuggingFaceTB/SmolLM2-135M-Instruct").split(",")
pytestmark = [pytest.mark.checkpoint, pytest.mark.parametrize("name", MODELS)]


@pytest.mark.slow
def test_greedy_tokens_on_gsm8k_match_hf(name, gsm8k):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    with (gsm8k / "test.jsonl").open() as lines:
        chats = [[{"role": "user", "content": json.loads(next(lines))["question"]}] for _ in range(6)]
    out = grpokern.generate(model, chats, tokenizer=tokenizer, temperature=0, max_new_tokens=48)
    batch = tokenizer.pad({"input_ids": out.prompt_ids}, return_tensors="pt")
    stock = model.generate(**batch, do_sample=False, max_new_tokens=48, repetition_penalty=1.0)
    for ours, theirs in zip(out.completion_ids, stock[:, batch.input_ids.shape[1] :].tolist(), strict=True):
        assert ours == theirs[: len(ours)] and set(theirs[len(ours) :]) <= {model.generation_config.pad_token_id}


def test_sampled_logprobs_match_hf(name, target):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=target.dtype).to(target.device)
    texts = ["Tom has 12 apples and gives away 5. How many are left?", "Explain why the sky is blue."]
    n, tokens = (8, 128) if target.device.type == "cuda" else (1, 24)
    out = grpokern.generate(model, texts, n=n, max_new_tokens=tokens, eos_token_id=[], seed=0)
    assert_follows(model, out)


def test_score_and_its_gradients_match_hf(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for weight in model.model.layers[0].parameters():  # whose gradients pass through all the others
        weight.requires_grad_(True)
    out = grpokern.generate(model, "The capital of France is", n=2, max_new_tokens=6, seed=0)
    assert_matches_stock(model, (out.prompt_ids, out.completion_ids))


@pytest.mark.slow
def test_4bit_logprobs_and_gradients_match_hf(name):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"dtype": torch.float32, "quantization_config": config, "device_map": {"": "cpu"}}
    model = with_lora(AutoModelForCausalLM.from_pretrained(name, **options), lora_alpha=0.05).train()
    out = grpokern.generate(model, "The capital of France is", n=2, max_new_tokens=6, eos_token_id=[], seed=0)
    scores = grpokern.score(model, out.prompt_ids, out.completion_ids)
    torch.testing.assert_close(out.logprobs, scores.logprobs, atol=1e-3, rtol=0)
    assert_matches_stock(model, (out.prompt_ids, out.completion_ids))
