"""`grpokern tune`: its flags and its report."""

import argparse
import re

from grpokern._base.checks import ROWS_AT_ONCE

SUMMARY = "find the fastest matrix kernels for a model on this GPU, and remember them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub id or a folder; only its config is read")
    parser.add_argument("--rows", type=int, default=64, metavar="N", help="prompts x samples in a batch (default: 64)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="(default: bfloat16)")
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")


def run(args: argparse.Namespace) -> None:
    if args.rows < 1:
        raise ValueError(f"--rows must be at least 1, not {args.rows}")
    if not re.fullmatch(r"cuda(:\d+)?", args.device):
        raise ValueError(f"--device must be cuda or cuda:N, not {args.device!r}: the CPU has nothing to tune")
    import torch  # which --help and a bad flag should not wait for
    from transformers import AutoConfig

    from grpokern._perf.tune import tune
    from grpokern._rollout import tuned

    device = torch.device("cuda", torch.device(args.device).index or 0)
    if device.index >= torch.cuda.device_count():
        raise ValueError(f"it needs the GPU {device}, but torch sees {torch.cuda.device_count()} GPUs")
    path, config = tuned.path_for(device), AutoConfig.from_pretrained(args.model)
    for result in tune(config, min(args.rows, ROWS_AT_ONCE["cuda"]), getattr(torch, args.dtype), device):
        tuned.save(path, tuned.load(path) | result.winners)
        print(f"{result.rows} rows: {result.default_ms:.3f} ms a step by default, {result.tuned_ms:.3f} tuned")
        for shape, tiling in result.winners.items():
            if tiling != result.defaults[shape]:
                print(f"  {result.names[shape]}: {_in_words(*tiling)}", flush=True)
    print(f"Saved in {path}")


def _in_words(route: int, rows: int, columns: int, splits: int, stages: int) -> str:
    tiles = f"{rows} x {columns} tiles"
    fused = f"{tiles}, k in {splits}, {stages} stages"
    return ["cuBLAS", f"portable kernel, {tiles}", f"fused kernel, {fused}", f"fused kernel, pairs of {fused}"][route]
