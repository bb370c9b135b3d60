"""How an update's rows are cut into passes."""

from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
import torch

from grpokern import grpo
from grpokern.training import _passes
from models import random_prompts, tiny_model
from trees import tree_tokens


def batch_of(prompts, lengths):
    """Returns the groups too. `lengths` has a list for each prompt. Completions differ in their first token."""
    n = len(lengths[0])
    completions = [[member] * length for group in lengths for member, length in enumerate(group)]
    batch = SimpleNamespace(prompt_ids=[prompt for prompt in prompts for _ in range(n)], completion_ids=completions)
    return [range(first, first + n) for first in range(0, len(completions), n)], batch


def with_systems(systems, question, n, new):
    return batch_of([system + [g] * question for g, system in enumerate(systems)], [[new] * n] * len(systems))


def tokens_of(rows, batch):
    return tree_tokens(batch.prompt_ids[row] + batch.completion_ids[row] for row in rows)


def sizes_of(groups, batch, budget):
    return [cut.tokens for cut in _passes.RowTree(groups, batch).cut(budget)]


@pytest.mark.parametrize("budget", [1, 20, 30, 45, 90, 180, 1000])
def test_passes_count_their_trees_and_keep_groups_whole_where_they_fit(budget):
    first, second = random_prompts(9, 4)
    prompts = [[first, second, first + second][g % 3] + [g] * (1 + g) for g in range(9)]
    groups, batch = batch_of(prompts, torch.randint(0, 9, (9, 4)).tolist())
    del groups[4]
    cuts = _passes.RowTree(groups, batch).cut(budget)
    assert sorted(row for cut in cuts for row in cut.rows) == [row for group in groups for row in group]
    assert all(cut.tokens == tokens_of(cut.rows, batch) and cut.rows == sorted(cut.rows) for cut in cuts)
    assert all(cut.tokens <= budget or len(cut.rows) == 1 for cut in cuts)
    fitting = [set(group) for group in groups if tokens_of(group, batch) <= budget]
    assert all(any(group <= set(cut.rows) for cut in cuts) for group in fitting)


@pytest.mark.parametrize("budget", [40, 55, 90, 150])
def test_no_cut_has_fewer_passes_or_more_even_ones(budget):
    groups, batch = batch_of([[g] * 3 for g in range(8)], torch.randint(1, 9, (8, 4)).tolist())
    sizes = [tokens_of(group, batch) for group in groups]
    borders = [(0, *inner, 8) for count in range(8) for inner in combinations(range(1, 8), count)]
    ways = [[sum(sizes[first:end]) for first, end in pairwise(each)] for each in borders]

    def rank(way):
        return len(way), sum(size**2 for size in way)

    assert rank(sizes_of(groups, batch, budget)) == min(rank(way) for way in ways if max(way) <= budget)


def test_equal_prompts_of_several_groups_count_once():
    groups, batch = batch_of([[7] * 50, [8] * 50] * 2, [[3, 3]] * 4)
    cuts = _passes.RowTree(groups, batch).cut(70)
    assert [cut.rows for cut in cuts] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert all(tokens_of(cut.rows, batch) <= cut.tokens <= 62 for cut in cuts)


@pytest.mark.parametrize(
    ("owners", "budget", "expected"),
    [("abbbabbb", 3000, [1400, 2200]), ("abcabcabcabc", 3500, [1800] * 3)],
    ids=["though uneven", "though one pass more"],
)
def test_groups_that_share_a_long_prefix_share_a_pass(owners, budget, expected):
    groups, batch = with_systems([[ord(owner)] * 1000 for owner in owners], 20, 2, 90)
    assert sizes_of(groups, batch, budget) == expected


def test_a_rank_with_no_groups_makes_no_pass():
    assert sizes_of([], batch_of([[1]], [[2]])[1], 10) == []


@pytest.mark.parametrize(
    ("device", "system", "fitting", "count"),
    [
        *[("cuda", 4096, 10**6, 1), ("cuda", 4096, 22000, 2), ("cuda", 4096, 12800, 4), ("cuda", 25, 10**6, 2)],
        *[("cpu", 4096, 0, 11), ("cpu", 25, 0, 11)],
    ],
)
def test_a_system_prompt_is_computed_once_in_as_few_passes_as_fit(device, system, fitting, count, monkeypatch):
    passes = _passes.Passes(tiny_model("qwen2"), grpo.Config())
    available = (passes._fixed_bytes + (fitting + 1) * passes._token_bytes) / _passes._USABLE
    monkeypatch.setattr(_passes, "available_bytes", lambda _: available)
    passes._model = SimpleNamespace(device=torch.device(device))
    tree = _passes.RowTree(*with_systems([[1] * system] * 32, 64, 8, 128))
    cuts = tree.cut(passes._budget(tree))
    assert len(cuts) == count
    assert sum(cut.tokens for cut in cuts) == count * system + 32 * (64 + 8 * 128)
