"""Text in and out, with a real checkpoint."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import grpokern
from grpokern._cli import main
from grpokern._rollout.result import Stats
from grpokern._rollout.spelling import spellings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Name three colours."}]


@pytest.fixture(scope="module")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOL)


def spelt(tokenizer, ids):
    data, ends = spellings(tokenizer)
    return b"".join(data[ends[i - 1] if i else 0 : ends[i]].tobytes() for i in ids)


@pytest.mark.checkpoint
def test_strings_and_chats(smol):
    model, tokenizer = smol
    chat_ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    out = grpokern.generate(model, ["Hello", QUESTION, [5, 6]], max_new_tokens=2)
    assert out.prompt_ids == [tokenizer.encode("Hello"), chat_ids, [5, 6]]
    assert out.texts == tokenizer.batch_decode(out.completion_ids, skip_special_tokens=True)
    assert grpokern.generate(model, QUESTION, tokenizer=tokenizer, max_new_tokens=1).prompt_ids == [chat_ids]
    for prompts, message in [("", r"prompts\[0\] is empty"), ([[{"content": "Hi"}]], "is not a chat")]:
        with pytest.raises(ValueError, match=message):
            grpokern.generate(model, prompts, tokenizer=tokenizer)


@pytest.mark.checkpoint
@pytest.mark.parametrize("stop", ["Fri", "day, Sat", ["never", "rsd"], "y, W"])
def test_stop_strings_end_where_hf_does(smol, stop):
    model, tokenizer = smol
    ids = tokenizer("Sunday, Monday, Tuesday,", return_tensors="pt")
    stock = model.generate(**ids, max_new_tokens=12, do_sample=False, stop_strings=stop, tokenizer=tokenizer)
    out = grpokern.generate(model, ids.input_ids, tokenizer=tokenizer, max_new_tokens=12, temperature=0, stop=stop)
    assert out.prompt_ids[0] + out.completion_ids[0] == stock[0].tolist()
    assert out.truncated == [False]


@pytest.mark.checkpoint
def test_byte_level_tokens_spell_their_text(smol):
    text = " 答案 é🙂\n\tx<|im_end|>"
    assert spelt(smol[1], smol[1].encode(text)) == text.encode()


def test_sentencepiece_tokens_spell_their_text():
    backend = Tokenizer(models.BPE({"▁a": 0, "<0xC3>": 1, "<0xA9>": 2, "é": 3}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    assert spelt(PreTrainedTokenizerFast(tokenizer_object=backend), range(4)) == " aéé".encode()


def test_a_notebook_shows_text_as_text():
    stats = Stats(seconds=1, tokens=1, prefill_tokens=0, steps=1, preemptions=0, kv_cache_bytes=0)
    ids = {"prompt_ids": [[1]], "completion_ids": [[2]], "logprobs": torch.zeros(1, 1), "mask": torch.ones(1, 1)}
    html = grpokern.Rollout(**ids, truncated=[False], texts=["<script>a & b</script>"], stats=stats)._repr_html_()
    assert "&lt;script&gt;a &amp; b&lt;/script&gt;" in html and "<script>" not in html


@pytest.mark.checkpoint
def test_the_progress_bar(smol, capsys):
    grpokern.generate(smol[0], [[1]], n=2, max_new_tokens=20, eos_token_id=[], progress=True)
    assert "0/40" in capsys.readouterr().err
    grpokern.generate(smol[0], [[1]], max_new_tokens=2)
    assert capsys.readouterr().err == ""


@pytest.mark.checkpoint
def test_generate_command(capsys):
    prompt = "What is the capital of France?"
    assert (
        main(["generate", "--model", SMOL, prompt, "-n", "2", "--temperature", "0", "--stop", "Paris", "--json"]) == 0
    )
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["prompt"], row["text"]) for row in rows] == [(prompt, "The capital of France is Paris")] * 2
    assert main(["generate", "--model", SMOL, prompt, "--top-p", "7"]) == 1
    assert "grpokern generate: top_p must be between" in capsys.readouterr().err


def test_info_command(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert "back ends built: cpu" in out and "cpu: usable: " in out
    usable = torch.cuda.is_available() and "built: cpu, cuda" in out
    assert ("cuda:0: usable: " if usable else "not usable: ") in out
