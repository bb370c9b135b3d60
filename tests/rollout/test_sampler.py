"""The sampler against HF's processors, on a model whose logits are a fixed vector."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import grpokern
from models import tiny_model

VOCAB = 9001  # 71 of the sampler's tiles, the last one ragged


def vocab_for_many_draws(target):
    """A CPU's draw costs a pass over the row, and takes the same path for any number of tiles."""
    return VOCAB if target.device.type == "cuda" else 3501


def fixed_model(target, logits):
    """Returns the model, and the logits as its dtype rounds them."""
    model = tiny_model("llama", target, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    # Sized afterwards, since drawing the weights of a large vocabulary takes seconds.
    model.config.vocab_size = model.lm_head.out_features = model.model.embed_tokens.num_embeddings = len(logits)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data = model.lm_head.weight.new_zeros(len(logits), 8)
    model.lm_head.bias = torch.nn.Parameter(logits.to(target.device, target.dtype))
    return model, model.lm_head.bias.detach().float().cpu()


def hf_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    if min_p:
        scores = MinPLogitsWarper(min_p)(None, scores)
    # HF's sort parts equal logits at the top-p edge by chance; we keep them all.
    kept = logits >= logits[scores[0].isfinite()].min()
    return (logits.double() / temperature).masked_fill(~kept, -torch.inf).softmax(-1)


def assert_distribution(tokens, probabilities):
    counts = torch.bincount(tokens.flatten(), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    counts, probabilities = counts[probabilities > 0], probabilities[probabilities > 0]
    # Rare tokens are pooled by rank into cells that expect about 50 draws, so the tail is tested too.
    expected, order = (probabilities * counts.sum()).sort()
    cells = (expected.cumsum(0) // 50).unique(return_inverse=True)[1]
    assert chisquare(torch.bincount(cells, counts[order]), torch.bincount(cells, expected)).pvalue > 1e-4


def draw(model, rows=256, steps=48, **options):
    out = grpokern.generate(model, [[0]], n=rows, max_new_tokens=steps, **{"seed": 5} | options)
    return torch.tensor(out.completion_ids), out.logprobs.cpu()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.5},
        {"top_k": 20},
        {"top_k": 3000, "temperature": 3.0},
        {"top_p": 0.95},
        {"top_p": 0.3},
        {"min_p": 0.02},
        {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "min_p": 0.01},
    ],
    ids=str,
)
def test_distribution_and_logprobs(target, options):
    model, logits = fixed_model(target, 2.5 * torch.randn(vocab_for_many_draws(target)))
    tokens, logprobs = draw(model, **options)
    probabilities = hf_probabilities(logits, **options)
    assert_distribution(tokens, probabilities)
    assert (torch.bincount(tokens.flatten(), minlength=len(logits))[probabilities * tokens.numel() > 15] > 0).all()
    expected = (logits.double() / options.get("temperature", 1)).log_softmax(-1)[tokens]
    torch.testing.assert_close(logprobs.double(), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.slow
def test_the_far_tail_of_a_large_vocabulary_keeps_its_mass(backend):
    # Each tail token is 17.5 nats down, past the 16.6 that 24 bits of noise can make up.
    logits = torch.full((151_936,), -17.5)
    logits[70_000] = 0
    model, logits = fixed_model(backend, logits)
    tokens, _ = draw(model, steps=512 if backend.device.type == "cuda" else 32)
    expected = tokens.numel() * (1 - logits.double().softmax(-1)[70_000])
    assert abs((tokens != 70_000).sum() - expected) < 4 * expected.sqrt()


def test_draws_are_independent_across_rows_and_positions(backend):
    logits = torch.full((VOCAB,), -torch.inf)
    logits[[1, 2, 5000, 9000]] = 0
    tokens = draw(fixed_model(backend, logits)[0])[0].unique(return_inverse=True)[1]
    for pairs in (4 * tokens[::2] + tokens[1::2], 4 * tokens[:, ::2] + tokens[:, 1::2]):
        assert_distribution(pairs, torch.full((16,), 1 / 16, dtype=torch.float64))


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-25}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}], ids=str
)
def test_limits_are_greedy(target, options):
    logits = torch.randn(VOCAB)
    logits[8200] = 6
    assert (draw(fixed_model(target, logits)[0], 8, 4, **options)[0] == 8200).all()


def test_ties(target):
    logits = torch.zeros(VOCAB)
    logits[[8500, 4100, 4200]] = 1
    model, _ = fixed_model(target, logits)
    tokens, logprobs = draw(model, 4, 2, temperature=0)
    assert (tokens == 4100).all()
    torch.testing.assert_close(logprobs, logits.log_softmax(-1)[tokens])
    assert set(draw(model, 64, 2, top_k=2)[0].flatten().tolist()) == {4100, 4200, 8500}


@pytest.mark.parametrize("top", [8.0, -4.0])
def test_repetition_penalty_counts_the_prompt_and_each_token_once(target, top):
    logits = torch.full((VOCAB,), -50.0)
    logits[[40, 0, 5000, 7, 33]] = top - torch.tensor([0.375, 0.25, 0.5, 0.75, 1.0])
    model, logits = fixed_model(target, logits)
    out = grpokern.generate(model, [[40, 40], [1]], n=2, max_new_tokens=5, temperature=0, repetition_penalty=2.0)
    assert out.completion_ids[:2] == [[0, 5000, 7, 33, 0]] * 2
    assert out.completion_ids[2:] == [[0, 40, 5000, 7, 33]] * 2
    torch.testing.assert_close(out.logprobs.cpu(), logits.log_softmax(-1)[torch.tensor(out.completion_ids)])


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"temperature": 0}], ids=str)
def test_min_new_tokens_bans_every_eos(target, options):
    logits = torch.zeros(VOCAB)
    logits[[3, 8000]] = 40
    model, _ = fixed_model(target, logits)
    out = grpokern.generate(model, [[0]], n=4, eos_token_id=[3, 8000], min_new_tokens=11, **options)
    assert all(len(ids) == 12 and ids[-1] in (3, 8000) for ids in out.completion_ids)


@pytest.mark.parametrize("options", [{}, {"top_k": 5, "top_p": 0.9}, {"temperature": 0}], ids=str)
@pytest.mark.parametrize(("where", "value"), [(0, "nan"), (9000, "nan"), (5000, "inf"), (slice(None), "-inf")])
def test_logits_that_are_not_finite(target, where, value, options):
    logits = torch.zeros(VOCAB)
    logits[where] = float(value)
    with pytest.raises(FloatingPointError, match="logits for new token 0 are not finite"):
        draw(fixed_model(target, logits)[0], 3, 4, **options)


def test_a_seed_means_the_same_on_each_back_end(gpu):
    logits = 2 * torch.randn(VOCAB).to(gpu.dtype).float()
    cpu = gpu._replace(device=torch.device("cpu"), dtype=torch.float32)
    ours, theirs = (draw(fixed_model(target, logits)[0], 32, 16, top_p=0.9)[0] for target in (gpu, cpu))
    assert (ours == theirs).float().mean() > 0.99


# At top-p 0.15 half of the draws fail every proposal. Top-k 100 is more than there are tiles.
TRUNCATIONS = [
    {},
    {"top_p": 0.15},
    {"top_p": 0.6, "min_p": 0.3},
    {"top_p": 0.2, "min_p": 0.01},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 100},
]


@pytest.mark.parametrize("options", TRUNCATIONS, ids=str)
def test_truncation_follows_the_penalty_and_the_ban(backend, options):
    model, logits = fixed_model(backend, torch.randn(vocab_for_many_draws(backend) - 1))
    likely = logits.topk(60).indices
    seen, eos = torch.cat([likely[::3], torch.arange(120, 140)]), likely[[1, 3, 4]]
    out = grpokern.generate(
        model,
        [seen.tolist()],
        n=4096,
        max_new_tokens=1,
        min_new_tokens=1,
        eos_token_id=eos.tolist(),
        repetition_penalty=1.2,
        seed=5,
        **options,
    )
    scores = RepetitionPenaltyLogitsProcessor(1.2)(seen[None], logits[None])[0].index_fill(0, eos, -torch.inf)
    tokens = torch.tensor(out.completion_ids)
    assert_distribution(tokens, hf_probabilities(scores, **options))
    torch.testing.assert_close(out.logprobs.cpu(), logits.log_softmax(-1)[tokens])


@pytest.mark.parametrize("options", TRUNCATIONS, ids=str)
@pytest.mark.parametrize("deviation", [0.6, 3.0])
def test_the_back_ends_agree_on_a_large_vocabulary(gpu, deviation, options):
    logits = (deviation * torch.randn(151_936)).to(gpu.dtype).float()
    cpu = gpu._replace(device=torch.device("cpu"), dtype=torch.float32)
    ours, theirs = (
        draw(fixed_model(target, logits)[0], 16, 8, repetition_penalty=1.1, **options)[0] for target in (gpu, cpu)
    )
    assert (ours == theirs).float().mean() > 0.98


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"top_p": 0.15}, {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}],
    ids=str,
)
@pytest.mark.parametrize("vocab", [6144 * 128, 6144 * 128 + 1, 2**23 + 300], ids=["most", "one more", "65,539 tiles"])
def test_a_vocabulary_whose_sums_outgrow_shared_memory(gpu, vocab, options):
    logits = torch.randn(vocab).to(gpu.dtype).float()
    logits[-1] = 12
    cpu = gpu._replace(device=torch.device("cpu"), dtype=torch.float32)
    (ours, logprobs), (theirs, _) = (draw(fixed_model(t, logits)[0], 8, 4, **options) for t in (gpu, cpu))
    assert (ours == theirs).float().mean() > 0.9
    torch.testing.assert_close(logprobs.double(), logits.double().log_softmax(-1)[ours], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}], ids=str)
@pytest.mark.slow
def test_the_mass_of_2_to_the_24_equal_tokens_does_not_wrap(backend, options):
    steps = 4 if backend.device.type == "cuda" else 1  # few draws, but this seed's reach every quarter
    tokens, _ = draw(fixed_model(backend, torch.zeros(2**24))[0], 8, steps, seed=9, **options)
    assert set((tokens >> 22).flatten().tolist()) == {0, 1, 2, 3}
