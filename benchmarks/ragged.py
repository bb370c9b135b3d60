"""A rollout whose rows end at different times, beside the sum of fixed-batch steps at its live batch sizes.

The model's embedding and head are set so that a row's first token is its length, drawn from a log-normal, and the
rest count down to the EOS. Shapes, kernels and the call are the ordinary ones.

The steps are cut into stretches. A stretch costs what the same steps of a fixed batch cost, at the stretch's mean
number of live rows: the difference between a call that ends where it ends and one that ends where it starts.
"""

import argparse
import math
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

import grpokern
from grpokern._perf.workload import random_prompts
from harness import record, wait_for_turn
from shapes import WORKLOADS, build
from timing import best_seconds

SIGMA = 0.8  # of the log of the length: 2% of the rows reach the cap
MEDIAN_SHARE = 200 / 1024  # of the cap
EDGES = [0, 2, 4, 6, 8, 10, 12, 16, 20, 26, 32]  # of the stretches, in 32nds of the cap
EOS = 1  # token t is followed by t - 1
MARGIN = 40.0  # nats by which the intended token beats the others
LOUD = 100.0  # an embedding this large drowns what the layers add to it


@torch.no_grad()
def rig(model: Any, cap: int) -> int:
    """Returns the token that must end a prompt. Only it uses the first hidden dimension."""
    embedding, head, start = model.model.embed_tokens.weight, model.lm_head.weight, cap + 1
    width = embedding.shape[1]
    codes = torch.randn(cap, width, device=head.device).sign()
    codes[:, 0] = 0
    embedding[1:start] = LOUD * codes
    embedding[start] = 0
    embedding[start, 0] = LOUD * math.sqrt(width)
    head[:cap] = MARGIN * codes / width
    head[cap] = 0

    below = torch.distributions.LogNormal(math.log(MEDIAN_SHARE * cap), SIGMA).cdf(torch.arange(1, cap) + 0.5)
    chances = below.diff(prepend=torch.zeros(1), append=torch.ones(1))
    head[1:start, 0] = (chances.log().clamp(min=-MARGIN / 2) + MARGIN * 0.75) / math.sqrt(width)
    return start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="wide", help="gives the model, rows and prompts")
    parser.add_argument("--cap", type=int, default=1024)
    args = parser.parse_args()
    work, cap = WORKLOADS[args.workload], args.cap
    torch.manual_seed(0)
    model = build(work.shape, tie_word_embeddings=False)
    start = rig(model, cap)
    prompts = [[*ids, start] for ids in random_prompts(model.config.vocab_size, work.prompts, work.prompt_length - 1)]
    rows = [ids for ids in prompts for _ in range(work.samples)]
    generate = partial(grpokern.generate, model, seed=0, progress=False)
    ragged = partial(generate, rows, max_new_tokens=cap, eos_token_id=EOS)
    lengths = np.array([len(ids) for ids in ragged().completion_ids])
    wait_for_turn()
    seconds = best_seconds(ragged, budget=2)

    def fixed(live: int, steps: int) -> float:
        call = partial(generate, rows[:live], max_new_tokens=steps, eos_token_id=[])
        return best_seconds(call, budget=0.4) if steps else 0.0

    total = 0.0
    for first, last in pairwise(sorted({min(edge * cap // 32, int(lengths.max())) for edge in EDGES})):
        live = round((lengths.clip(first, last) - first).sum() / (last - first))
        stretch = fixed(live, last) - fixed(live, first)
        total += stretch
        record(steps=f"{first}-{last}", live_rows=live, fixed_batch_ms=1e3 * stretch / (last - first))
    spread = {"median": np.median(lengths), "mean": lengths.mean(), "longest": int(lengths.max())}
    record(rows=len(rows), **spread, seconds=seconds, fixed_batch_seconds=total, ratio=seconds / total)


if __name__ == "__main__":
    main()
