"""A rollout on the CPU beside HF generate on the same threads: 2x8 samples, P=128, R=64."""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import grpokern
from harness import record, wait_for_turn
from stock import hf_generate
from timing import wall_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()
    wait_for_turn()
    ids = torch.randint(1000, 40000, (2, 128))
    for dtype in args.dtypes:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        ours = partial(grpokern.generate, model, ids.tolist(), n=8, max_new_tokens=64, eos_token_id=[], progress=False)
        rounds = [(wall_seconds(ours), wall_seconds(partial(hf_generate, model, ids, 8, 64))) for _ in range(3)]
        mine, theirs = map(min, zip(*rounds, strict=True))
        record(dtype=dtype, threads=torch.get_num_threads(), seconds=mine, hf_seconds=theirs, ratio=theirs / mine)


if __name__ == "__main__":
    main()
