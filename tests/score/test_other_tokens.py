"""`top_k` and `candidates`, against the stock model's whole logits."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence

import grpokern
from grpokern._score.heads import chunks
from models import VOCAB, tiny_model

PROMPTS = [[5, 6, 7], [9], [5, 6, 7], [5, 6, 7], [9], [5, 6, 7]]
COMPLETIONS = [[1, 2, 3, 4], [8, 8], [], [1, 2, 3, 4], [200], [1, 7]]  # the first and the fourth are equal
MASK = torch.arange(4) < torch.tensor([len(row) for row in COMPLETIONS])[:, None]
TOP_K, TEMPERATURE = 3, 0.8


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS", {"cpu": 8 * VOCAB, "cuda": 8 * VOCAB})


def some_candidates():
    ids = torch.randint(VOCAB, (*MASK.shape, 4), generator=torch.Generator().manual_seed(0))
    ids[..., 3] = ids[..., 0]
    return ids.masked_fill(~MASK[..., None], -100)


def score(model, **options):
    options = {"temperature": TEMPERATURE, "entropy": True, "top_k": TOP_K, "candidates": some_candidates()} | options
    return grpokern.score(model, PROMPTS, COMPLETIONS, **options)


def joined(scores):
    parts = scores.logprobs[..., None], scores.entropy[..., None], scores.top_logprobs, scores.candidate_logprobs
    return torch.cat(parts, -1)


def stock(model, top_ids):
    """What `joined` gives, and the log-probs of the tokens that are the likeliest to this model."""
    device, rows = top_ids.device, []
    for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True):
        logits = model(torch.tensor([prompt + completion], device=device)).logits[0, len(prompt) - 1 : -1]
        rows.append((logits.float() / TEMPERATURE).log_softmax(-1))
    log_p, mask = pad_sequence(rows, batch_first=True), MASK[..., None].to(device)
    targets = pad_sequence([torch.tensor(row, dtype=torch.int64) for row in COMPLETIONS], batch_first=True)
    others = torch.cat([top_ids, some_candidates().clamp(min=0).to(device)], -1)
    entropy = -(log_p.exp() * log_p).sum(-1, keepdim=True)
    values = torch.cat([log_p.gather(-1, targets[..., None].to(device)), entropy, log_p.gather(-1, others)], -1)
    return values * mask, log_p.topk(TOP_K).values


def gradient(model, values):
    model.zero_grad()
    (values * torch.arange(values.numel(), device=values.device).view_as(values).cos()).sum().backward()
    found = [p.grad for p in model.parameters() if p.requires_grad]
    return torch.cat([(g.full_tensor() if hasattr(g, "full_tensor") else g).float().flatten() for g in found])


def assert_matches_stock(model, plain=None, tolerance=1e-4):
    plain, scores = plain or model, score(model)
    found = gradient(model, joined(scores))
    expected, likeliest = stock(plain, scores.top_ids)
    torch.testing.assert_close(joined(scores), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.top_logprobs, likeliest, atol=1e-4, rtol=0)
    assert scores.top_ids.dtype == torch.int64 and not scores.top_ids[~MASK].any()
    expected = gradient(plain, expected)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", ["qwen2", "granite", "gemma4_text"])
def test_values_and_gradients_match_stock(family):
    assert_matches_stock(tiny_model(family))


def test_error_is_no_larger_than_the_stock_models(target):
    model = tiny_model("qwen2", target)
    precise, scores = copy.deepcopy(model).float(), score(model)
    exact, ours, theirs = (
        (values, gradient(owner, values))
        for owner, values in [
            (precise, stock(precise, scores.top_ids)[0]),
            (model, joined(scores)),
            (model, stock(model, scores.top_ids)[0]),
        ]
    )
    for got, rounded, expected in zip(ours, theirs, exact, strict=True):
        assert (got - expected).abs().mean() <= 1.5 * (rounded - expected).abs().mean() + 1e-5


def test_an_adapter_on_the_head():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    assert_matches_stock(peft.get_peft_model(tiny_model("granite"), config))


def test_a_compiled_model():
    model = tiny_model("llama", num_hidden_layers=1)
    assert_matches_stock(torch.compile(model, backend="aot_eager"), model)


@contextmanager
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def test_ddp():
    with one_rank():
        model = torch.nn.parallel.DistributedDataParallel(tiny_model("llama"), find_unused_parameters=True)
        assert_matches_stock(model, tiny_model("llama"))


def test_fsdp2_that_rounds_the_models_output():
    model, plain = (tiny_model("llama", vocab_size=1000) for _ in range(2))  # bf16 holds no odd id past 256
    with one_rank():
        policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
        assert_matches_stock(model, plain, tolerance=2**-8)


def test_a_token_that_the_head_rules_out():
    model = tiny_model("granite")
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(VOCAB).index_fill(0, torch.tensor(17), -torch.inf))
    scores = score(model, top_k=VOCAB, candidates=torch.full((*MASK.shape, 1), 17))
    assert scores.candidate_logprobs[MASK].isneginf().all() and (scores.top_ids[MASK][:, -1] == 17).all()
    assert gradient(model, scores.top_logprobs.exp()).isfinite().all()


def test_a_teachers_ids_go_straight_in(backend):
    model = tiny_model("qwen2", backend)
    with torch.inference_mode():
        teacher = score(model, candidates=None)
    student = score(model, top_k=0, entropy=False, candidates=teacher.top_ids)
    assert teacher.candidate_logprobs is None and student.top_ids is None and student.top_logprobs is None
    torch.testing.assert_close(student.candidate_logprobs, teacher.top_logprobs, atol=1e-4, rtol=0)
    assert gradient(model, student.candidate_logprobs).any()


@torch.no_grad()
def test_every_form_of_candidates(backend):
    model, ids = tiny_model("qwen2", backend), some_candidates()
    ragged = [row[: len(completion)] for row, completion in zip(ids.to(backend.device), COMPLETIONS, strict=True)]
    expected = score(model).candidate_logprobs
    for form in ids.int().to(backend.device), ids.numpy().astype(np.uint16), ids.tolist(), ragged:
        assert score(model, candidates=form).candidate_logprobs.equal(expected)
    assert score(model, candidates=ids[..., :0]).candidate_logprobs.shape == (*MASK.shape, 0)


def test_no_tokens_at_all(backend):
    model = tiny_model("qwen2", backend)
    scores = grpokern.score(model, [[1]], [[]], top_k=2, candidates=torch.zeros(1, 0, 5, dtype=torch.int64))
    assert scores.top_ids.shape == scores.top_logprobs.shape == (1, 0, 2)
    assert scores.candidate_logprobs.shape == (1, 0, 5) and not gradient(model, scores.candidate_logprobs).any()


def test_equal_bits_with_deterministic_algorithms(backend, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model = tiny_model("qwen2", backend)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = ((values := joined(score(model)), gradient(model, values)) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_bad_input_is_refused_before_the_model_runs():
    model, ids = tiny_model("qwen2"), some_candidates()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    outside = ids.clone()
    outside[3, 2, 1] = VOCAB
    lists = ids.tolist()
    for options, error, message in [
        ({"top_k": -1}, ValueError, "top_k must be between 0 and 211"),
        ({"top_k": VOCAB + 1}, ValueError, "top_k must be between 0 and 211"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"candidates": 3}, TypeError, "candidates must be a tensor"),
        ({"candidates": ids.float()}, TypeError, "must hold token ids"),
        ({"candidates": ids.bool().numpy()}, TypeError, "must hold token ids"),
        ({"candidates": ids[..., 0]}, ValueError, r"here \[6, 4, k\], got \[6, 4\]"),
        ({"candidates": ids[:, :3]}, ValueError, r"got \[6, 3, 4\]"),
        ({"candidates": outside}, ValueError, r"candidates\[3\]\[2\] holds token id 211"),
        ({"candidates": outside.tolist()}, ValueError, r"candidates\[3\]\[2\] holds token id 211"),
        ({"candidates": -ids.numpy()}, ValueError, r"candidates\[0\]\[0\] holds token id -"),
        ({"candidates": lists[1:]}, ValueError, "candidates has 5 rows"),
        ({"candidates": [1] * 6}, TypeError, r"candidates\[0\] must be a list"),
        ({"candidates": ids.float().tolist()}, TypeError, r"candidates\[0\]\[0\] must be a list of token ids"),
        ({"candidates": [lists[0][:3], *lists[1:]]}, ValueError, r"candidates\[0\] has 3 positions"),
        ({"candidates": [[[1]] * 4, *lists[1:]]}, ValueError, "same number of ids"),
    ]:
        with pytest.raises(error, match=message):
            score(model, **options)


def test_scores_can_be_made_of_three_fields():
    scores = grpokern.Scores(torch.zeros(1, 1), None, torch.ones(1, 1, dtype=torch.bool))
    assert scores.top_ids is None and scores.top_logprobs is None and scores.candidate_logprobs is None
