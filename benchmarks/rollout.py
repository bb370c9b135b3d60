"""Whole rollouts beside their peers, in ms a decode step: temperature 1, no EOS, log-probs on."""

import argparse
from functools import partial
from typing import Any

import torch

import grpokern
from compiled_graph import step_ms
from shapes import build
from timing import wall_seconds

# shape, prompts, samples, prompt length, new tokens
WORKLOADS = {
    "small": ("qwen2.5-0.5b", 2, 8, 128, 256),
    "gsm8k": ("qwen2.5-0.5b", 8, 8, 128, 256),
    "wide": ("qwen2.5-0.5b", 32, 8, 128, 256),
    "long": ("qwen3-1.7b", 4, 16, 4096, 512),
    "large": ("qwen3-8b", 8, 8, 1024, 512),
}


def hf_generate(model: Any, prompts: torch.Tensor, n: int, tokens: int, **options: Any) -> None:
    ids = prompts.repeat_interleave(n, 0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, pad_token_id=0, **sampling, **options
    )
    assert out.shape[1] == ids.shape[1] + tokens


def run(name: str, with_hf: bool) -> None:
    shape, prompts, n, p, r = WORKLOADS[name]
    model, ids = build(shape), torch.randint(1000, 100000, (prompts, p), device="cuda")
    ours = partial(grpokern.generate, model, ids.tolist(), n=n, max_new_tokens=r, eos_token_id=[], progress=False)
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    first = wall_seconds(ours)
    ms = 1e3 * min(wall_seconds(ours) for _ in range(2)) / r
    extra, cache = (torch.cuda.max_memory_allocated() - weights) >> 20, ours().stats.kv_cache_bytes >> 20
    print(f"{name}: {ms:.3f} ms a step; first call {first:.2f} s; {extra} MiB beyond the weights, {cache} of them KV")

    def report(peer: str, peer_ms: float) -> None:
        print(f"    {peer}: {peer_ms:.3f} ms, {peer_ms / ms:.2f}x", flush=True)

    if with_hf:
        static = partial(hf_generate, model, ids, n, r, cache_implementation="static")
        report("HF static cache, compiled", 1e3 * min(wall_seconds(static) for _ in range(4)) / r)
    del model, ours
    torch.compiler.reset()
    torch.cuda.empty_cache()
    report("compiled graph", step_ms(shape, prompts * n, p + r // 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--hf", nargs="*", choices=WORKLOADS, default=["gsm8k"], help="where to run HF generate too")
    args = parser.parse_args()
    print(torch.cuda.get_device_name())
    for name in args.workloads:
        run(name, name in args.hf)


if __name__ == "__main__":
    main()
