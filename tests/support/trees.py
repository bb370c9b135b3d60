"""Rows that share prefixes, and a plain count of their tree."""

import random

from models import VOCAB


def tree_tokens(rows):
    """The distinct prefixes, by a trie."""
    nodes = {}
    for row in rows:
        node = -1
        for token in row:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def random_tree(seed, rows=12, stretch=9):
    """Prompts and completions. A row repeats, cuts short, continues or leaves an earlier one, or starts anew, and its
    prompt ends anywhere."""
    rng, whole = random.Random(seed), []
    while len(whole) < rows:
        earlier = rng.choice([[], *whole])
        kept = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        if row := kept + rng.choices(range(VOCAB), k=rng.choice([0, 1, stretch, rng.randint(2, 2 * stretch)])):
            whole.append(row)
    borders = [rng.randint(1, len(row)) for row in whole]
    pairs = [(row[:border], row[border:]) for row, border in zip(whole, borders, strict=True)]
    return [prompt for prompt, _ in pairs], [completion for _, completion in pairs]
