"""The sampler beside FlashInfer's, in microseconds a step, alone and with the LM head that may do part of its work.

Ours is read from a profile of a one-layer model's rollout, and gives log-probs too. The peer runs in a CUDA graph, on
that model's fp32 logits from cuBLAS. Random weights give flat logits; a low temperature makes them peaked.
"""

from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from flashinfer_peer import draw, optional
from grpokern._perf.decode import trace_gpu
from harness import record, wait_for_turn
from shapes import DEVICE, WORKLOADS, build, rollout_of
from timing import graph_ms

STEPS = 16
TEMPERATURES = {"flat": 1.0, "peaked": 0.15}
OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "top-p 0.95": {"top_p": 0.95},
    "top-k 20, top-p 0.8": {"top_k": 20, "top_p": 0.8},
}


@torch.no_grad()
def peer_us(model: Any, rows: int, temperature: float, options: dict[str, Any]) -> tuple[float, float]:
    tokens = torch.randint(model.config.vocab_size, (rows, 16), device=DEVICE)
    hidden = model.model(tokens).last_hidden_state[:, -1] / temperature

    def head() -> Tensor:
        return torch.mm(hidden, model.lm_head.weight.T, out_dtype=torch.float32)

    logits = head()
    alone = graph_ms(lambda: [draw(logits, **options) for _ in range(STEPS)], replays=3)
    with_head = graph_ms(lambda: [draw(head(), **options) for _ in range(STEPS)], replays=3)
    return 1e3 * alone / STEPS, 1e3 * with_head / STEPS


def main() -> None:
    model = build("qwen2.5-0.5b", num_hidden_layers=1)
    for options in OPTIONS.values():  # compiles
        with suppress(Exception):  # reported below
            peer_us(model, 16, 1.0, options)
    wait_for_turn()
    for name, (logits, temperature), case in product(["gsm8k", "wide"], TEMPERATURES.items(), OPTIONS):
        work = WORKLOADS[name]._replace(new_tokens=STEPS)
        rollout = partial(rollout_of(model, work), temperature=temperature, **OPTIONS[case])
        ops = trace_gpu(rollout, DEVICE, STEPS).ops
        ours, row = (1e6 * ops["sample"], 1e6 * (ops["head"] + ops["sample"])), {}
        with optional(rows=work.rows, logits=logits, case=case):
            peer = peer_us(model, work.rows, temperature, OPTIONS[case])
            row = {"flashinfer_us": peer[0], "flashinfer_with_head_us": peer[1], "with_head_ratio": peer[1] / ours[1]}
        record(rows=work.rows, logits=logits, case=case, us=ours[0], with_head_us=ours[1], **row)


if __name__ == "__main__":
    main()
