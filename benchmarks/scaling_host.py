"""How time and memory grow when one size is ten times the usual. It runs on one CPU thread, with a tiny model.

A tiny model leaves the bookkeeping in plain view. Each size runs in a process of its own. `work` is the larger
growth of the tokens and of the (query, key) pairs that attention must visit.
"""

import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import grpokern
from grpokern._data.load import load_problems
from grpokern.ops import Layout, dualkv_attention
from harness import wait_for_turn

Case = tuple[Callable[[], object], int, int]  # the call, its tokens and its pairs
GROUP, VOCAB = 8, 256


def model_case(op: str, rows: int = 64, prompt: int = 128, response: int = 256) -> Case:
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": VOCAB}
    config = LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=8192)
    model = AutoModelForCausalLM.from_config(config).eval()
    prompts = torch.randint(VOCAB, (rows // GROUP, prompt)).tolist()
    completions = torch.randint(VOCAB, (rows, response)).tolist()
    repeated = [ids for ids in prompts for _ in range(GROUP)]

    def call() -> object:
        if op == "generate":
            return grpokern.generate(model, prompts, n=GROUP, max_new_tokens=response, eos_token_id=[])
        return grpokern.score(model, repeated, completions).logprobs.sum().backward()

    pairs = len(prompts) * prompt**2 // 2 + rows * response * (prompt + response // 2)
    return call, len(prompts) * prompt + rows * response, pairs


def tree_case(depth: int, spine: int, leaf: int) -> Case:
    """A chain of `depth` segments of `spine` tokens, each with a leaf."""
    lengths = [spine, leaf] * depth
    parents = [parent for level in range(depth) for parent in (max(2 * level - 2, -1), 2 * level)]
    q, k, v = torch.randn(3, sum(lengths), 1, 16, requires_grad=True)
    pairs = (depth * spine) ** 2 // 2 + sum(leaf * (level * spine + leaf // 2) for level in range(1, depth + 1))
    return lambda: dualkv_attention(q, k, v, Layout(lengths, parents)).sum().backward(), sum(lengths), pairs


def cache_case(length: int) -> Case:
    k = torch.randn(1, 1, 1, 16)

    def call() -> None:
        cache = grpokern.KVCache(1, 1, 16, length, dtype=k.dtype)
        sequence = cache.add()
        for _ in range(length):
            cache.extend(sequence, k, k)

    return call, length, length


def data_case(suffix: str, rows: int) -> Case:
    questions = [f"Question {index} is as long as most are." + " And so on." * 20 for index in range(rows)]
    lines = [json.dumps({"question": text, "answer": "12"}) for text in questions]
    lines = lines if suffix == ".jsonl" else ["question,answer", *(f"{text},12" for text in questions)]
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, f"rows{suffix}").write_text("\n".join(lines))
    return lambda: load_problems(f"{folder.name}/rows{suffix}", None, 256, need_answers=True), rows, rows


def reward_case(length: int) -> Case:
    texts = [(r"So 1,250 + \frac{3}{4} is $17.50. " * length)[:length]] * 64
    return lambda: grpokern.rewards.math_reward(texts, [7] * 64), length, length


CASES: dict[str, tuple[Callable[..., Case], str, int]] = {
    **{
        f"{op}: {size}": (partial(model_case, op), size, usual)
        for op in ("generate", "score")
        for size, usual in (("rows", 64), ("prompt", 128), ("response", 256))
    },
    "dualkv_attention: depth": (partial(tree_case, spine=32, leaf=32), "depth", 32),
    "dualkv_attention: depth, empty ancestors": (partial(tree_case, spine=0, leaf=2), "depth", 2000),
    "KVCache.extend by one token: length": (cache_case, "length", 4096),
    "JSONL: rows": (partial(data_case, ".jsonl"), "rows", 8000),
    "CSV: rows": (partial(data_case, ".csv"), "rows", 8000),
    "math_reward: characters": (reward_case, "length", 2000),
}


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str, factor: int) -> tuple[float, float, int, int]:
    make, size, usual = CASES[name]
    make(**{size: GROUP})[0]()  # pays for first use
    call, tokens, pairs = make(**{size: usual * factor})
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = resident_mib("VmRSS"), time.process_time()
    call()
    return time.process_time() - started, resident_mib("VmHWM") - before, tokens, pairs


def main() -> None:
    torch.set_num_threads(1)
    model_case("score", GROUP, GROUP, GROUP)[0]()  # so that the processes start with the imports done
    wait_for_turn()
    print("| size x 10 | usual | work | CPU seconds | time | peak MiB |\n|---|---|---|---|---|---|")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, (_, _, usual) in CASES.items():
            small, large = (pool.apply(measure, (name, factor)) for factor in (1, 10))
            work = max(large[2] / small[2], large[3] / small[3])
            times = f"{small[0]:.2f} to {large[0]:.2f} | {large[0] / small[0]:.1f}x"
            print(f"| {name} | {usual} | {work:.1f}x | {times} | {small[1]:.0f} to {large[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
