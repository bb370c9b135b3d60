"""Rows that share prefixes at any depth, and across the border of prompt and completion."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import grpokern
from grpokern._score.packing import pack, read_rows
from models import VOCAB, random_prompts, tiny_model
from passes import layer_calls
from test_pass import assert_each_as_near_as_stock, checkpointed, deterministic, seeded_gradients, with_lora
from test_score import assert_matches_stock, assert_same_gradients, gradients, hook_layers
from trees import random_tree, tree_tokens

__all__ = ["deterministic"]  # a fixture

WAYS = ["plain", "lora", "checkpointed", "lora checkpointed"]


def packed_from(prompts, completions):
    return pack(read_rows("prompts", prompts, VOCAB), read_rows("completions", completions, VOCAB))


def tree_for(target, seed):
    """On a GPU its segments reach across tiles."""
    return random_tree(seed, 32, 70) if target.device.type == "cuda" else random_tree(seed)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("on_modules", [False, True], ids=["pass", "modules"])
def test_every_gradient_matches_stock(backend, on_modules, way):
    model = tiny_model("qwen3", backend)
    model = hook_layers(model) if on_modules else model
    model = checkpointed(model) if "checkpointed" in way else model
    model = with_lora(model, r=16) if "lora" in way else model
    check = assert_matches_stock if backend.dtype == torch.float32 else assert_each_as_near_as_stock
    with layer_calls() as calls:
        check(model, tree_for(backend, 2 * WAYS.index(way) + on_modules))
    assert bool(calls) != on_modules


def test_gradients_on_each_path(target):
    assert_each_as_near_as_stock(tiny_model("llama", target), tree_for(target, 8))


@pytest.mark.parametrize("with_candidates", [False, True])
def test_the_top_and_the_candidates_of_shared_tokens(with_candidates):
    model, (prompts, completions) = tiny_model("qwen2"), random_tree(9)
    ids = torch.randint(VOCAB, (len(prompts), max(map(len, completions)), 2))
    scores = grpokern.score(model, prompts, completions, top_k=3, candidates=ids if with_candidates else None)
    actual = torch.cat([scores.top_logprobs, scores.candidate_logprobs], -1) if with_candidates else scores.top_logprobs

    rows = [model(torch.tensor([p + c])).logits[0, len(p) - 1 : -1] for p, c in zip(prompts, completions, strict=True)]
    log_p, mask = pad_sequence(rows, batch_first=True).log_softmax(-1), scores.mask[..., None]
    top = log_p.topk(3)
    expected = (torch.cat([top.values, log_p.gather(-1, ids)], -1) if with_candidates else top.values) * mask
    assert scores.top_ids.equal(top.indices * mask)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.randn_like(expected)
    assert_same_gradients(*(gradients(model, (values * weights).sum()) for values in (actual, expected)))


@pytest.mark.usefixtures("deterministic")
def test_gradients_have_equal_bits_in_every_run(backend):
    """One packed token predicts hundreds of targets, and each of those serves two rows."""
    model, (prompts, completions) = with_lora(tiny_model("qwen3", backend), lora_dropout=0.1).train(), random_tree(10)
    rows = prompts + [prompts[0]] * 2 * VOCAB, completions + [[token % VOCAB] for token in range(2 * VOCAB)]
    first, second = (seeded_gradients(model, rows) for _ in range(2))
    assert all(second[name].equal(gradient) and gradient.any() for name, gradient in first.items())


def test_rows_share_a_shared_tokens_dropout():
    model, (system, one, other) = with_lora(tiny_model("llama"), lora_dropout=0.5).train(), random_prompts(6, 3, 3)
    rows = [system[:1], system[:3]], [system[1:] + one, system[3:] + other]
    first, second = (grpokern.score(model, *rows).logprobs for _ in range(2))
    assert first[0, 2:5].equal(first[1, :3]) and not first[1, :3].equal(second[1, :3])


def test_tokens_are_those_that_the_model_gets():
    model, seen = tiny_model("qwen2"), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    for seed in range(4):
        rows = list(zip(*random_tree(seed), strict=True))
        tokens = grpokern.score(model, *zip(*rows, strict=True)).tokens
        assert tokens == seen[-1] == tree_tokens(prompt + completion[:-1] for prompt, completion in rows)
        assert type(tokens) is int and tokens <= tree_tokens(prompt + completion for prompt, completion in rows)


def test_the_layout_does_not_depend_on_the_order_of_the_rows():
    prompts, completions = random_tree(11, 40)
    forward, backward = packed_from(prompts, completions), packed_from(prompts[::-1], completions[::-1])
    assert (forward.tokens.tolist(), forward.parents) == (backward.tokens.tolist(), backward.parents)


def test_a_row_that_begins_another_makes_no_segment():
    (episode,) = random_prompts(40)
    turns = range(5, 40, 10)
    assert packed_from([episode[:at] for at in turns], [episode[at : at + 5] for at in turns]).lengths == [39]


@pytest.mark.parametrize("trunk", [1, 3], ids=["sorts first", "sorts last"])
def test_a_deep_trunk_stays_in_one_piece(trunk):
    """Deeper than Python's stack. With its twigs in between, each token would see a span of keys for each level."""
    depth = 1100
    packed = packed_from([[trunk] * level + [2] for level in range(1, depth + 1)], [[]] * depth)
    assert len(packed.tokens) == 2 * depth and packed.tokens[:depth].tolist() == [trunk] * depth
