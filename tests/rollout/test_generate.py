"""generate() against stock HF on tiny models."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import grpokern
from chat_model import save_chat_model
from models import FAMILIES, VOCAB, assert_follows, joined, page_bytes, random_prompts, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_hf(target, family):
    model = tiny_model(family, target)
    out = grpokern.generate(model, random_prompts(1, 2, 17, 65, 300), n=2, max_new_tokens=35, temperature=0.8)
    assert out.stats.prefill_tokens == 0 + 1 + 16 + 64 + 299
    assert_follows(model, out, 0.8)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match_hf(family):
    model, prompts = tiny_model(family), random_prompts(1, 7, 65)
    options = {"max_new_tokens": 24, "repetition_penalty": 1.3, "eos_token_id": [4, 9, 100], "min_new_tokens": 3}
    out = grpokern.generate(model, prompts, temperature=0, **options)
    for prompt, completion in zip(prompts, out.completion_ids, strict=True):
        ids = torch.tensor([prompt])
        stock = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **options)
        assert stock[0, len(prompt) :].tolist() == completion


def test_prompts_longer_than_a_prefill_chunk(target):
    model = tiny_model("qwen3", target)
    lengths = (4200, 2500, 1700, 3) if target.device.type == "cuda" else (800, 200, 90, 3)
    assert_follows(model, grpokern.generate(model, random_prompts(*lengths), n=2, max_new_tokens=20))


def test_a_wide_model(gpu):
    model = tiny_model("mistral", gpu, hidden_size=8200, initializer_range=0.02)
    assert_follows(model, grpokern.generate(model, random_prompts(5, 40), n=4, max_new_tokens=20))


def test_rollout_fields(backend):
    model, eos = tiny_model("qwen2", backend), list(range(20))
    a, b = random_prompts(5, 9)
    out = grpokern.generate(model, [a, b, a], n=8, max_new_tokens=12, eos_token_id=eos, seed=3)
    assert out.prompt_ids == [a] * 8 + [b] * 8 + [a] * 8
    assert out.stats.prefill_tokens == 4 + 8, "equal prompts share one prefill"
    assert out.completion_ids[:8] != out.completion_ids[16:]
    assert out.texts is None and len(out) == 24
    assert out.logprobs.shape == out.mask.shape == (24, 12) and out.logprobs.device.type == backend.device.type
    assert out.mask.sum(1).tolist() == [len(ids) for ids in out.completion_ids]
    assert not out.logprobs[~out.mask].any()
    assert 0 < sum(out.truncated) < 24
    for ids, truncated in zip(out.completion_ids, out.truncated, strict=True):
        assert not set(ids[:-1]) & set(eos)
        assert truncated == (ids[-1] not in eos) and (len(ids) == 12 or not truncated)
    assert_follows(model, out)


def test_eos_comes_from_the_checkpoint_and_its_sampling_defaults_do_not():
    model = tiny_model("llama")
    free = grpokern.generate(model, [[1]], n=16, seed=0, eos_token_id=[])
    model.config.eos_token_id = 5
    model.generation_config.update(eos_token_id=[6, 7], do_sample=True, temperature=0.01, top_k=1)
    assert grpokern.generate(model, [[1]], n=16, seed=0, eos_token_id=[]).completion_ids == free.completion_ids
    ended = grpokern.generate(model, [[1]], n=16, seed=0)
    assert {ids[-1] for ids, cut in zip(ended.completion_ids, ended.truncated, strict=True) if not cut} == {5, 6, 7}


def test_seeds(backend):
    model, prompts = tiny_model("llama", backend), random_prompts(5, 400)

    def run(seed):
        out = grpokern.generate(model, prompts, n=9, max_new_tokens=40, eos_token_id=range(8), seed=seed)
        return out.completion_ids, out.logprobs.tolist()

    assert run(1) == run(1) != run(2)
    assert run(1) != run(1 + 2**32)
    torch.manual_seed(7)
    first, second = run(None), run(None)
    torch.manual_seed(7)
    assert run(None) == first != second


def test_waiting_rows_join_as_others_leave(backend):
    model = tiny_model("qwen2", backend)
    n = 300 if backend.device.type == "cuda" else 75  # more rows than decode at once
    options = {"max_new_tokens": 150, "eos_token_id": range(0, VOCAB, 30), "repetition_penalty": 1e6, "top_k": 30}
    out = grpokern.generate(model, random_prompts(3, 30, 270, 1), n=n, **options)
    for prompt, ids in zip(out.prompt_ids, out.completion_ids, strict=True):
        assert len(prompt) > 30 or len(ids) > 20 or len(set(ids) - set(prompt)) == len(ids)
    assert_follows(model, joined([out], slice(None, None, n // 10)))


def test_a_small_cache_preempts_and_stays_correct(target):
    model = tiny_model("qwen3", target)
    out = grpokern.generate(
        model, random_prompts(20, 1, 70), n=4, max_new_tokens=50, kv_cache_bytes=13 * page_bytes(model)
    )
    assert out.stats.preemptions > 0 and out.stats.kv_cache_bytes <= 13 * page_bytes(model)
    assert out.mask.all() and out.mask.shape == (12, 50)
    assert_follows(model, out)


def test_the_cache_grows_with_the_responses(backend):
    model = tiny_model("llama", backend)
    out = grpokern.generate(model, random_prompts(9, 30), n=8, max_new_tokens=8000, eos_token_id=3, seed=2)
    longest = out.mask.shape[1]
    assert longest > 130 and out.stats.preemptions == 0
    assert out.stats.kv_cache_bytes <= 2 * (3 + 16 * (longest // 16 + 2)) * page_bytes(model)
    assert_follows(model, out)


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 60), st.integers(0, 12))
def test_any_cache_that_holds_one_sequence_gives_the_same_tokens(lengths, n, new_tokens, spare_pages):
    torch.manual_seed(0)
    model, prompts = tiny_model("mistral"), random_prompts(*lengths)
    options = {"n": n, "max_new_tokens": new_tokens, "eos_token_id": [1, 2, 3], "repetition_penalty": 1.5, "seed": 0}
    pages = -(-(max(lengths) - 1) // 16) + -(-new_tokens // 16) + spare_pages
    tight = grpokern.generate(model, prompts, kv_cache_bytes=pages * page_bytes(model), **options)
    assert tight.completion_ids == grpokern.generate(model, prompts, **options).completion_ids


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def other_state(model):
    return {name: value + 0.05 * torch.randn_like(value) for name, value in model.state_dict().items()}


def move_and_spoil_the_old_memory(model):
    for parameter in model.parameters():
        old, parameter.data = parameter.data, parameter.data * 1.2
        old.fill_(torch.nan)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda model: model.load_state_dict(other_state(model)),
        lambda model: model.load_state_dict(other_state(model), assign=True),
        move_and_spoil_the_old_memory,
    ],
)
def test_the_next_rollout_follows_new_weights(backend, weights, change):
    model, prompts = tiny_model("llama", backend._replace(dtype=weights)), random_prompts(6, 20)
    grpokern.generate(model, prompts, n=4, max_new_tokens=16)
    change(model)
    state = copy.deepcopy(model.state_dict())
    out = grpokern.generate(model, prompts, n=4, max_new_tokens=16)
    assert_follows(model, out, dtype=torch.bfloat16 if backend.device.type == "cuda" else weights)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


def test_the_model_may_move_between_devices(gpu):
    model = tiny_model("qwen2", gpu._replace(dtype=torch.float32))
    for device, dtype in [("cuda", gpu.dtype), ("cpu", torch.float32), ("cuda", gpu.dtype)]:
        out = grpokern.generate(model.to(device), random_prompts(9), n=8, max_new_tokens=16, dtype=dtype)
        assert_follows(model, out, dtype=dtype)


def test_weights_in_awkward_places_are_staged(backend):
    model = tiny_model("llama", backend)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data = attention.q_proj.weight.data.T.contiguous().T
    k = attention.k_proj.weight
    k.data = torch.cat([k.data[0, :1], k.data.flatten()])[1:].view_as(k)
    out = grpokern.generate(model, random_prompts(9), n=8, max_new_tokens=16)
    k.data = k.data.clone()
    assert_follows(model, out)


def test_training_state_is_no_obstacle():
    model, prompts = tiny_model("qwen3", attention_dropout=0.5), random_prompts(9)
    expected = grpokern.generate(model, prompts, max_new_tokens=9, seed=0).completion_ids
    model(torch.tensor(prompts), output_hidden_states=True)  # leaves HF's recording hooks behind
    model.train().gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.model.layers[0].compile()
    model.model.layers[1] = torch.compile(model.model.layers[1])
    assert grpokern.generate(torch.compile(model), prompts, max_new_tokens=9, seed=0).completion_ids == expected
    assert model.training and model.is_gradient_checkpointing


def test_a_folder_and_array_prompts(tmp_path, backend):
    model = tiny_model("smollm3", backend)
    model.save_pretrained(tmp_path)
    if backend.device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("a folder is loaded onto the GPU")
    expected = grpokern.generate(model, [[1, 2, 3]], max_new_tokens=5, seed=0).completion_ids
    for prompts in ([1, 2, 3], torch.tensor([[1, 2, 3]]), [torch.tensor([1, 2, 3]).numpy()]):
        assert grpokern.generate(tmp_path, prompts, max_new_tokens=5, seed=0).completion_ids == expected


def test_a_model_given_by_name_stops_at_its_tokenizer_s_eos(tmp_path):
    save_chat_model(tmp_path / "chat")
    model = tiny_model("qwen2", head_dim=64, vocab_size=257)  # whose config names no EOS
    for name in ("chat", "bare"):
        model.save_pretrained(tmp_path / name)
    options = {"n": 64, "max_new_tokens": 32, "seed": 0, "temperature": 100.0}
    chat, bare = (grpokern.generate(tmp_path / name, [[5, 6]], **options) for name in ("chat", "bare"))
    assert all(bare.truncated) and not all(chat.truncated)
    assert chat.completion_ids == [ids[: ids.index(0) + 1] if 0 in ids else ids for ids in bare.completion_ids]


def test_keywords_reach_the_chat_template(tmp_path):
    tokenizer, chat = AutoTokenizer.from_pretrained(save_chat_model(tmp_path)), [{"role": "user", "content": "Hi"}]
    tokenizer.chat_template += "{% if enable_thinking is false %} No thinking.{% endif %}"

    def prompt(keywords):
        out = grpokern.generate(tmp_path, chat, tokenizer=tokenizer, max_new_tokens=1, chat_template_kwargs=keywords)
        return tokenizer.decode(out.prompt_ids[0])

    assert prompt({"enable_thinking": False}) == prompt(None) + " No thinking."
    with pytest.raises(ValueError, match="has 'truncation'"):
        prompt({"truncation": True})
    with pytest.raises(TypeError, match="must map names to values"):
        prompt("enable_thinking")
